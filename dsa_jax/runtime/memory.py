"""What a model needs of each device's memory, worked out before anything is loaded."""

import dataclasses
import math
import warnings
from collections.abc import Sequence
from typing import Any

import jax

from dsa_jax.errors import RefusalError
from dsa_jax.pallas_kernels.indexer import MEMORY_BUDGET
from dsa_jax.runtime.compilation import SCORED_ROWS
from dsa_jax.runtime.limits import TRANSFER_CHUNK_TOKENS
from dsa_jax.runtime.runner_config import Options
from dsa_jax.runtime.steps import SAMPLED_ROWS
from dsa_jax.runtime.weights import parameters
from dsa_jax.sharding import hosts
from dsa_jax.sharding.gaps import GAP_BYTES
from dsa_jax.sharding.memory import format_bytes, free_bytes, more_memory_hint

_HOST_CACHE_BYTES = 1 << 30  # A CPU's memory is everyone's, so its cache stays modest.


@dataclasses.dataclass(frozen=True)
class Footprint:
    """In bytes, on one device."""

    weights: int
    page: int  # Over all layers.
    workspace: int  # An upper estimate of a step's temporaries.
    states: int  # DeltaNet's, for all seats.

    def pages_within(self, size: int) -> int:
        return max((size - self.weights - self.workspace - self.states) // self.page, 0)


def footprint(options: Options, split: bool = False) -> Footprint:
    config, limits, mesh, sparse = options.config, options.limits, options.mesh, options.sparse
    itemsize, run_rows = options.dtype.itemsize, limits.max_num_seqs * limits.round_rows
    sizes = [math.prod(p.local_shape) for part in parameters(options) for p in part]
    weights = sum(sizes)
    rows = max(limits.max_num_batched_tokens, run_rows)
    widths = 4 * config.mlp // mesh.tp + 8 * max(config.hidden, config.heads * config.head_dim)
    widths += 2 * mesh.cp * config.kv_heads * config.head_dim
    sampled = max(limits.max_num_seqs, min(run_rows, SAMPLED_ROWS), SCORED_ROWS)
    # To compile a step, XLA times each matmul on a copy of its weight.
    workspace = 8 * 4 * sampled * config.vocab + max(sizes) * itemsize
    if draft := options.draft:
        widths += 2 * len(draft.config.taps) * config.hidden
        # The draft's logits, and the target's of this round and the last.
        workspace += (
            3
            * 4
            * run_rows
            * config.vocab
            // (mesh.tp if draft.path != "gather" and draft.pool_size else 1)
        )
        if domino := draft.config.domino:
            weights += 3 * domino.state * (config.vocab - config.hidden)
    if sparse is not None:
        workspace += 4 * min(MEMORY_BUDGET, 4 * rows * limits.max_model_len)
        workspace += 4 * rows * (4 * sparse.top_k + 2 * sparse.candidate_blocks)
    page, state = (cache_bytes(options.cache_shapes(*n)) // mesh.tp for n in ((1, 0), (0, 1)))
    if delta := config.delta:
        # A layer's chunks in float32, and a decode step's copies of its states.
        widths += (
            12 * delta.value_heads * (delta.key_dim + delta.value_dim) * 2 // itemsize // mesh.tp
        )
        workspace += 3 * limits.max_num_seqs * state // max(len(delta.layers), 1)
    if split:  # A parcel as it is packed, moved and joined.
        workspace += 3 * (page * TRANSFER_CHUNK_TOKENS // limits.page_size + state)
    workspace += rows * widths * itemsize
    return Footprint(itemsize * weights, page, workspace, state * limits.max_num_seqs)


def cache_bytes(shapes: Any) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(shapes))


def fit_memory(options: Options, devices: Sequence[jax.Device], split: bool) -> Options:
    """With its number of pages, and with fewer seats if their states would crowd the pages out."""
    free, wanted = _free(devices), options.limits.max_num_seqs
    while (needs := footprint(options, split)).states and options.limits.max_num_seqs > 1:
        limits, fit = options.limits, needs.pages_within(free)
        longest = limits.pages_for(limits.reach(limits.max_model_len) + 1)
        if fit >= (limits.num_pages or max(longest, needs.states // needs.page)):
            break
        options = options.with_limits(max_num_seqs=limits.max_num_seqs // 2)
    pages = choose_pages(needs, options, devices)
    if (seats := options.limits.max_num_seqs) < wanted:
        warnings.warn(f"max_num_seqs is {seats}: more DeltaNet states would not fit", stacklevel=4)
    return options.with_limits(num_pages=pages)


def _free(devices: Sequence[jax.Device]) -> int:
    sharing = len(devices) if devices[0].platform == "cpu" else 1
    return min(hosts.from_all(min(map(free_bytes, devices)) // sharing))


def choose_pages(needs: Footprint, options: Options, devices: Sequence[jax.Device]) -> int:
    """A replica's pages: those asked for if they fit, and by default all that are free and of use.

    `devices` are this process's share of the mesh.
    """
    limits, device = options.limits, devices[0]
    free = _free(devices)
    wanted, longest = limits.num_pages, limits.pages_for(limits.reach(limits.max_model_len) + 1)
    fit = needs.pages_within(free)
    if fit < (wanted or longest):
        setting = f"num_pages={wanted}" if wanted else f"max_model_len={limits.max_model_len}"
        tokens = fit * limits.page_size - (limits.round_rows - 1)
        lower = f"num_pages to {fit}" if wanted else f"max_model_len to {tokens}"
        cure = f"Lower {lower}" if fit else "Use a smaller model"
        raise RefusalError(
            f"the model does not fit in memory: {device.device_kind} has {format_bytes(free)} "
            f"free, and it needs {format_bytes(needs.weights)} for weights, "
            f"{format_bytes(needs.workspace + needs.states)} to work in and "
            f"{format_bytes((wanted or longest) * needs.page)} of cache for {setting}. "
            f"{cure}, or raise the mesh's tp.{more_memory_hint(device)}"
        )
    if device.platform == "cpu":
        fit = min(fit, max(longest, _HOST_CACHE_BYTES // len(devices) // needs.page))
    else:
        fit = max(longest, needs.pages_within(free - GAP_BYTES))
    return wanted or min(fit, longest * limits.max_num_seqs)
