"""Gated DeltaNet: a linear-attention mixer that keeps a state for each sequence, and no pages.

Rows depend on each other and heads do not. So between the two projections, `cp` ranks trade their
share of the rows for a share of the key heads, and each keeps the state of only those heads.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from dsa_jax.models.layers.cache import CacheLayer, CacheSizes, LayerCache
from dsa_jax.models.layers.delta_state import (
    DeltaState,
    Operands,
    OutputNorm,
    run_spans,
    run_step,
)
from dsa_jax.models.layers.linear import Linear
from dsa_jax.models.layers.norm import Input, NormSpec, RMSNorm
from dsa_jax.models.layers.segments import Context, Segment, overlay
from dsa_jax.models.layers.state_pages import InPages
from dsa_jax.models.layers.weights import Weights
from dsa_jax.models.sparse_config import Role
from dsa_jax.pallas_kernels import delta_rule, delta_step
from dsa_jax.pallas_kernels.activations import round_groups
from dsa_jax.pallas_kernels.activations.contract import Quantized
from dsa_jax.pallas_kernels.common.arrays import pad_axis, split_into_shares
from dsa_jax.pallas_kernels.few_rows import Following
from dsa_jax.pallas_kernels.norms import GatedNormArgs, gated_norm, gated_norm_and_round
from dsa_jax.sharding.collectives import heads_to_rows, own_heads, rows_to_heads, sum_tp
from dsa_jax.sharding.mesh import CP, MeshShape
from dsa_jax.sharding.parameters import Tensor

# A segment's output, or what is left to do for it, if that kernel can round it too.
type _Mixed = Float[Array, "R H*V"] | GatedNormArgs


@dataclasses.dataclass(frozen=True)
class DeltaNetSpec:
    hidden_size: int
    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    output_norm: NormSpec
    output_gate: Literal["silu", "sigmoid"]
    # The input projections give one key head's q, k, v and z after another's, and so for b and a.
    inputs_by_key_head: bool = False

    def build(self, weights: Weights) -> "DeltaNet":
        return DeltaNet(weights / "linear_attn", self)

    def cache_shapes(self, sizes: CacheSizes, role: Role) -> LayerCache:
        repeats = self._repeats(sizes.cp, sizes.tp)
        key_heads, value_heads = repeats * self.num_key_heads, repeats * self.num_value_heads

        def per_head(*shape: int, heads: int = value_heads, dtype: Any = jnp.float32) -> Any:
            return jax.ShapeDtypeStruct((sizes.seats, 1, heads, *shape), dtype)

        proposals = sizes.round_rows - 1
        channels = 2 * self.key_dim + self.num_value_heads // self.num_key_heads * self.value_dim
        conv_shape = sizes.seats, self.conv_width - 1 + proposals, key_heads, channels
        memory = per_head(self.key_dim, self.value_dim)
        is_in_pages = sizes.states_in_pages and delta_rule.takes_pooled(*memory.shape[3:])
        shapes: list[Any] = [
            InPages.like(memory) if is_in_pages else memory,
            jax.ShapeDtypeStruct(conv_shape, sizes.dtype),
        ]
        waiting = delta_step.MOST_WAITING if self.suits_delta_step(sizes.dtype) else 0
        if rows := max(proposals, waiting):
            shapes += [per_head(rows, self.key_dim, heads=key_heads), per_head(rows)]
            shapes += [per_head(rows, self.value_dim), per_head(dtype=jnp.int32)]
        return LayerCache(state=DeltaState(*shapes))

    def suits_delta_step(self, dtype: DTypeLike) -> bool:
        heads_per_key = self.num_value_heads // self.num_key_heads
        return delta_step.suits(self.key_dim, self.value_dim, heads_per_key, dtype)

    def mesh_obstacle(self, mesh: MeshShape) -> str | None:
        return f"{self.num_key_heads} DeltaNet key heads" if self.num_key_heads % mesh.tp else None

    def workspace_per_row(self, mesh: MeshShape, itemsize: int) -> int:
        # A chunk's operands are float32 in any dtype.
        operands = 3 * 4 * self.num_value_heads * (self.key_dim + self.value_dim)
        projected = 2 * (self.num_key_heads * self.key_dim + self.num_value_heads * self.value_dim)
        traded = 2 * projected * itemsize if mesh.cp > 1 else 0  # As it is sent, and as it arrives.
        return (operands + traded) * self._repeats(mesh.cp, mesh.tp) // mesh.tp

    def cp_shares(self, cp: int, tp: int) -> int:
        """Into how many equal shares `cp` ranks cut the key heads of a `tp` rank."""
        return math.gcd(self.num_key_heads // tp, cp)

    def _repeats(self, cp: int, tp: int) -> int:
        """How many `cp` ranks compute each share."""
        return cp // self.cp_shares(cp, tp)


class DeltaNet(nnx.Module):
    def __init__(self, weights: Weights, spec: DeltaNetSpec) -> None:
        self.spec, self.tp = spec, weights.tp
        hidden, heads = spec.hidden_size, spec.num_value_heads
        keys, values = spec.num_key_heads * spec.key_dim, heads * spec.value_dim

        def split_qkv(name: str, *rest: int) -> list[Tensor]:
            """A fused tensor as its three parts, so that `tp` cuts each of them."""
            whole = weights.tensor(name, 2 * keys + values, *rest)
            parts = range(keys), range(keys, 2 * keys), range(2 * keys, 2 * keys + values)
            return [whole._replace(rows=rows) for rows in parts]

        if spec.inputs_by_key_head:
            inputs = [
                weights.tensor("in_proj_qkvz", 2 * keys + 2 * values, hidden),
                weights.tensor("in_proj_ba", 2 * heads, hidden, quantizable=False),
            ]
        else:
            inputs = [
                *split_qkv("in_proj_qkv", hidden),
                weights.tensor("in_proj_z", values, hidden),
                weights.tensor("in_proj_b", heads, hidden, quantizable=False),
                weights.tensor("in_proj_a", heads, hidden, quantizable=False),
            ]
        self.inputs = Linear(weights, *inputs, axes=("heads", "embed"), adaptable=True)
        self.conv = weights.for_kernels(*split_qkv("conv1d", 1, spec.conv_width), axes=("heads",))
        decay = (Tensor(weights.prefix + name, (heads,)) for name in ("A_log", "dt_bias"))
        self.decay = weights.for_kernels(*decay, axes=("heads",))
        self.norm = RMSNorm(weights, "norm", spec.value_dim, spec.output_norm)
        output = weights.tensor("out_proj", hidden, values)
        self.output = Linear(weights, output, axes=("embed", "heads"), adaptable=True)

    def __call__(
        self, x: Input, cache: LayerCache, context: Context, role: Role
    ) -> tuple[Float[Array, "R E"], LayerCache, Context]:
        (taps, layer), (decay, _) = self.conv.by_layer, self.decay.by_layer
        operands = Operands(*self._project(x), taps[:, :, 0], decay, layer)
        state, outputs = cache.state, []
        for segment in context.segments:
            mix = self._mix if segment.joined is None else self._mix_own_heads
            out, state = mix(operands, state, segment, context.layer)
            outputs.append(out)
        return self._project_back(outputs, context.segments, x), LayerCache(state=state), context

    def _project_back(
        self, outputs: list[_Mixed], segments: Sequence[Segment], x: Input
    ) -> Float[Array, "R E"]:
        def join(parts: Iterable[Array]) -> Array:
            return pad_axis(overlay(segments, list(parts)), 0, len(x))

        if (matrix := self.output.w8a8(x)) is None:
            return self.output(join(map(_finish, outputs)))
        values, scales = zip(*map(_finish_in_fp8, outputs), strict=True)
        return sum_tp(matrix.project((join(values), join(own.T for own in scales).T)))

    def lead_to(self, following: Following) -> Following:
        return self.inputs.lead_to(self.output.lead_to(following))

    def _project(self, x: Input) -> tuple[Float[Array, "R N"], Float[Array, "R M"]]:
        """`Operands.projected` and `gates`. They are one array, unless their formats differ."""
        parts, spec = self.inputs.parts(x), self.spec
        if spec.inputs_by_key_head:
            parts = [self._by_part(jnp.hstack(parts))]
        elif len(parts) > 1 and parts[-1].shape[1] == 2 * spec.num_value_heads // self.tp:
            return jnp.hstack(parts[:-1]), parts[-1]
        projected = jnp.hstack(parts)
        return projected, projected

    def _by_part(self, projected: Float[Array, "R N"]) -> Float[Array, "R N"]:
        """From one key head's columns after another's, to all of q, then of k, v, z, b and a."""
        rows, spec = len(projected), self.spec
        key_heads, group = spec.num_key_heads // self.tp, spec.num_value_heads // spec.num_key_heads
        qkvz, ba = jnp.split(projected, [-2 * key_heads * group], axis=1)
        starts = itertools.accumulate([spec.key_dim, spec.key_dim, group * spec.value_dim])
        parts = jnp.split(qkvz.reshape(rows, key_heads, -1), list(starts), axis=2)
        parts += jnp.split(ba.reshape(rows, key_heads, -1), 2, axis=2)
        return jnp.concatenate([part.reshape(rows, -1) for part in parts], axis=1)

    def _mix_own_heads(
        self, operands: Operands, state: DeltaState, segment: Segment, layer: CacheLayer
    ) -> tuple[_Mixed, DeltaState]:
        """Computes all `cp` ranks' rows for a share of the heads, and returns its own rows."""
        spec, joined = self.spec, segment.joined
        assert joined is not None
        shares = spec.cp_shares(lax.axis_size(CP), self.tp)
        keys, heads = spec.num_key_heads // self.tp * spec.key_dim, spec.num_value_heads // self.tp
        qkv = [keys, keys, heads * spec.value_dim]
        qkvz = [*qkv, heads * spec.value_dim]

        def own(weight: Array, widths: list[int]) -> Array:
            by_share = split_into_shares(weight[operands.layer[0]].T, widths, shares)
            return own_heads(by_share, 1, axis=-2).squeeze(-2).T[None]

        gates = operands.gates[:, -2 * heads :]
        projected = jnp.hstack([operands.projected[:, : sum(qkvz)], gates])
        projected = split_into_shares(segment.take(projected), [*qkvz, heads, heads], shares)
        projected = joined.sort(rows_to_heads(projected))
        weights = own(operands.taps, qkv), own(operands.decay, [heads, heads])
        operands = Operands(projected, projected, *weights, jnp.zeros_like(operands.layer))
        out, state = self._mix(operands, state, segment, layer)
        out = heads_to_rows(joined.unsort(_finish(out)), shares)
        return out.reshape(len(out), -1), state

    def _mix(
        self, operands: Operands, state: DeltaState, segment: Segment, layer: CacheLayer
    ) -> tuple[_Mixed, DeltaState]:
        """One segment's rows, for the state's heads."""
        spans, output = segment.spans, OutputNorm(self.norm.arguments, self.spec.output_gate)
        defers = state.counts is not None and self.spec.suits_delta_step(operands.projected.dtype)
        if defers and spans.real.shape[1] == 1:
            return run_step(operands, output, state, spans, layer)
        return run_spans(operands, output, state, spans)


def _finish(x: _Mixed) -> Float[Array, "R H*V"]:
    return gated_norm(x) if isinstance(x, GatedNormArgs) else x


def _finish_in_fp8(x: _Mixed) -> Quantized:
    return gated_norm_and_round(x) if isinstance(x, GatedNormArgs) else round_groups(x)
