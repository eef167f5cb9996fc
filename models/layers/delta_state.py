"""A DeltaNet layer's state, and all that lies between the layer's two projections.

A draft's round folds only its first row into the recurrent memory, and stores the proposals'
updates beside it. The next step is told how many were accepted, and folds only those in. So the
memory is written once a round, and nothing ever has to be undone.

In plain steps, `delta_step` keeps its latest rows in the same place. A sequence never prefills
after it has decoded, so snapshots and the handoff find no rows pending.
"""

from typing import Literal, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from dsa_jax.models.layers.cache import CacheLayer
from dsa_jax.models.layers.spans import Spans
from dsa_jax.pallas_kernels import delta_rule, delta_step
from dsa_jax.pallas_kernels.common.pooled import Pooled
from dsa_jax.pallas_kernels.convolution import ConvolutionArgs, convolve
from dsa_jax.pallas_kernels.norms import GatedNormArgs, NormArgs


class DeltaState(NamedTuple):
    """H is value heads and G key heads. K and V are their sizes, and P is the pending rows."""

    memory: delta_rule.States  # [seats, 1, H, K, V]
    conv_inputs: Float[Array, "seats rows G C"]  # The last rows, and any proposals.
    # Rows that are not in the memory yet: the last round's proposals, or `counts` decoded rows.
    keys: Float[Array, "seats 1 G P K"] | None = None
    decays: Float[Array, "seats 1 H P"] | None = None
    updates: Float[Array, "seats 1 H P V"] | None = None
    counts: Int[Array, "seats 1 H"] | None = None

    @property
    def pending(self) -> delta_rule.Pending:
        return delta_rule.Pending._make(getattr(self, x)[:, 0] for x in delta_rule.Pending._fields)

    def with_pending(self, pending: delta_rule.Pending) -> "DeltaState":
        return self._replace(**{name: x[:, None] for name, x in pending._asdict().items()})


class Operands(NamedTuple):
    """The convolution's first operands, for the heads that a rank computes."""

    projected: Float[Array, "R N"]  # All of q, and then of k, v and z.
    gates: Float[Array, "R M"]  # It ends with b and a.
    taps: Float[Array, "layers G*C width"]
    decay: Float[Array, "layers 2*H"]
    layer: Int[Array, " 1"]


class OutputNorm(NamedTuple):
    norm: NormArgs
    activation: Literal["silu", "sigmoid"]  # Of its gate.


def run_spans(
    operands: Operands, output: OutputNorm, state: DeltaState, spans: Spans
) -> tuple[GatedNormArgs, DeltaState]:
    """Runs a prefill, rounds, or rows that write the memory at once, up to the gated norm."""
    spans, accepted, dtype = (
        spans.cut(delta_rule.CHUNK_ROWS),
        spans.accepted,
        operands.projected.dtype,
    )
    reads, writes = spans.sources, spans.kept_writes(len(state.conv_inputs))
    if accepted is not None:
        writes = reads  # The same entries. A second array would take a launch in each layer.
    rows, conv_inputs = convolve(
        ConvolutionArgs(
            *operands, state.conv_inputs, reads, writes, spans.counts, accepted,
            spans.real.shape[1], state.memory.shape[-2], rounded=spans.is_prefill,
        )
    )  # fmt: skip
    if accepted is not None:
        heads, memory, pending = delta_rule.verify(
            state.memory, state.pending, writes, accepted, rows, exact=dtype == jnp.float32
        )
        state = state.with_pending(pending)
    elif spans.is_prefill:
        heads, memory = delta_rule.prefill(state.memory, rows, reads, writes, dtype)
        if state.counts is not None:
            zeros = jnp.zeros((len(reads), *state.counts.shape[1:]), jnp.int32)
            state = state._replace(counts=spans.store(state.counts, zeros))
    else:
        heads, memory = delta_rule.decode(state.memory, rows, reads, writes)
    gate = operands.projected, operands.taps.shape[1], output.activation
    state = state._replace(memory=memory, conv_inputs=conv_inputs)
    return GatedNormArgs(output.norm, heads, *gate), state


def run_step(
    operands: Operands, output: OutputNorm, state: DeltaState, spans: Spans, layer: CacheLayer
) -> tuple[Float[Array, "S H*V"], DeltaState]:
    """Runs decoding rows through `delta_step`, which includes the gated norm."""
    out, memory, conv_inputs, pending = delta_step.delta_step(
        delta_step.StepArgs(
            *operands, *output, Pooled.of(state.memory), state.conv_inputs, state.pending,
            spans.accepted, spans.lone_seats, spans.starts,
            jnp.asarray(layer.number, jnp.int32)[None], layer.layers,
        )
    )  # fmt: skip
    matrices = memory if isinstance(state.memory, Pooled) else memory.banks[0]
    return out, DeltaState(matrices, conv_inputs).with_pending(pending)
