"""What an engine needs of each device's memory, worked out before anything is loaded."""

import dataclasses
import math
from collections.abc import Callable, Iterable

from dsa_jax.models.layers.cache import total_bytes
from dsa_jax.pallas_kernels.common import dispatch
from dsa_jax.pallas_kernels.indexer import MEMORY_BUDGET
from dsa_jax.runtime.adapter_layout import AdapterLayout
from dsa_jax.runtime.buckets import buckets_of
from dsa_jax.runtime.limits import CHUNKS_ON_THEIR_WAY, SPAN_ROWS, TRANSFER_CHUNK_TOKENS
from dsa_jax.runtime.page_copy import travelling_shapes
from dsa_jax.runtime.runner_config import RunnerConfig
from dsa_jax.runtime.sampler import SAMPLER_CHUNK_ROWS
from dsa_jax.runtime.step import PROMPT_LOGPROB_CHUNK_ROWS
from dsa_jax.runtime.weights import draft_head_bytes, parameters, quantized_parameters

_WORD = 4  # Bytes in a float32 or an int32.
_FOR_GAPS = 1.25  # Arrays of many sizes come and go, and cannot fill their memory exactly.


@dataclasses.dataclass(frozen=True)
class Footprint:
    """Bytes on one device."""

    weights: int
    page: int  # One page, over all layers.
    workspace: int  # An upper estimate of a step's temporaries.
    states: int  # What layers keep outside the pages, over all seats and snapshots.

    @property
    def fixed(self) -> int:
        """All but the pages."""
        return self.weights + self.workspace + self.states

    def pages_within(self, size: int) -> int:
        return max((size - self.fixed) // self.page, 0)


def footprint(config: RunnerConfig) -> Footprint:
    limits, (_, cp, tp), itemsize = config.limits, config.mesh, config.dtype.itemsize
    sizes = [parameter.local_bytes for part in parameters(config) for parameter in part]
    weights = sum(sizes) + AdapterLayout.of(config).local_bytes
    if config.draft:
        weights += sum(x.derived_values for x in config.draft.spec.proposers) * itemsize
        weights += draft_head_bytes(config)

    page = total_bytes(config.cache_shapes(pages=1, seats=0)) // tp
    state = total_bytes(config.cache_shapes(pages=0, seats=1)) // (tp * cp)
    workspace = _workspace(config, sizes) + _chunks(config, page)
    return Footprint(weights, page, workspace, state * limits.state_entries)


def state_bytes(config: RunnerConfig) -> int:
    """One whole state on a device, as it is copied."""
    return total_bytes(travelling_shapes(config, "state")) // config.mesh.tp


def _workspace(config: RunnerConfig, weight_sizes: list[int]) -> int:
    """Programs run one at a time, so the largest counts, with what lasts from one to the next.

    Each program's shapes depend on the number of pages, so none can be compiled first and asked.
    The terms follow what XLA reports for programs that have been.
    """
    limits, model, row = config.limits, config.model, _WORD * config.model.vocab_size
    logit_rows = max(bucket.emitted_rows for bucket in buckets_of(limits))
    # The logits of two steps and of a draft, and the counts for penalties.
    lasting = ((3 if config.draft else 2) * logit_rows + limits.max_num_seqs) * row
    sampler = 5 * max(min(logit_rows, SAMPLER_CHUNK_ROWS), PROMPT_LOGPROB_CHUNK_ROWS) * row
    quantized = [math.prod(x.local_shape) for x in quantized_parameters(config)]
    if _runs_kernels(config):
        # A step may copy one layer's matrix out of its stack, or widen it.
        head = model.vocab_size * model.hidden_size * config.dtype.itemsize // config.mesh.tp
        copied = [x for x in weight_sizes if x < head] + [2 * x for x in quantized]
        step = _activations(config, max) + max(copied, default=0)
    else:
        step = _activations(config, sum) + max(weight_sizes + [_WORD * x for x in quantized])
        # It gathers, updates and scatters one layer's states at a time.
        states = limits.max_num_seqs * state_bytes(config) // config.mesh.cp
        step += 3 * states // max(model.layers_with_state, 1)
    # An update's new tensor arrives before the old one is freed.
    return int(_FOR_GAPS * (max(step, sampler, *weight_sizes) + lasting))


def _runs_kernels(config: RunnerConfig) -> bool:
    """On a CPU, it answers for a GPU that is being planned for."""
    if config.implementation == "xla" or dispatch.dtype_obstacle(config.dtype):
        return False
    return dispatch.default_card() is None or dispatch.choose_backend(None) is not None


def _chunks(config: RunnerConfig, page: int) -> int:
    """Parts of the cache on their way to or from another mesh, and the host."""
    limits, total = config.limits, 0
    if config.has_handoff:  # A chunk, as it is packed, moved and joined.
        total += 3 * (page * TRANSFER_CHUNK_TOKENS // limits.page_size + state_bytes(config))
    if limits.host_pages:
        total += page * (CHUNKS_ON_THEIR_WAY * limits.chunk_pages + 2 * limits.snapshot_pages)
    return total


def _activations(config: RunnerConfig, over_parts: Callable[[Iterable[int]], int]) -> int:
    """The temporaries that grow with a step's rows."""
    limits, model, itemsize = config.limits, config.model, config.dtype.itemsize
    rows = max(limits.rank_rows, limits.max_num_seqs * limits.round_rows + SPAN_ROWS)
    per_row = over_parts(part.workspace_per_row(config.mesh, itemsize) for part in model.parts)
    per_row += model.residual.workspace_per_row(itemsize)
    if config.draft:
        per_row += 2 * len(config.draft.spec.taps) * model.hidden_size * itemsize
    if config.sparse:
        per_row += _WORD * (4 * config.sparse.top_k + 2 * config.sparse.candidate_blocks)
    if not (config.sparse or model.attention.indexer):
        return rows * per_row
    # Of the scores. Only the kernels of sparse attention are known to need so few.
    copies = 2 if config.sparse and _runs_kernels(config) else 4
    return rows * per_row + copies * min(MEMORY_BUDGET, _WORD * rows * limits.max_model_len)
