"""What a model needs of each device's memory, worked out before anything is loaded."""

import dataclasses
import math
from collections.abc import Sequence

import jax

from dsa_jax.engine.limits import PARCEL_TOKENS
from dsa_jax.engine.programs import SCORED_ROWS
from dsa_jax.engine.steps import SAMPLED_ROWS
from dsa_jax.loading import parameters
from dsa_jax.options import Options
from dsa_jax.pallas_kernels.indexer import MEMORY_BUDGET
from dsa_jax.sharding import hosts
from dsa_jax.sharding.memory import format_bytes, free_bytes, more_memory_hint

_HOST_CACHE_BYTES = 1 << 30  # A CPU's memory is everyone's, so its cache stays modest.


@dataclasses.dataclass(frozen=True)
class Footprint:
    """In bytes, on one device."""

    weights: int
    page: int  # Over all layers.
    workspace: int  # An upper estimate of a step's temporaries.

    def pages_within(self, size: int) -> int:
        return max((size - self.weights - self.workspace) // self.page, 0)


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
    page = sum(
        math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(options.cache_shapes(1))
    )
    if split:  # A parcel as it is packed, moved and joined.
        workspace += 3 * page // mesh.tp * PARCEL_TOKENS // limits.page_size
    return Footprint(itemsize * weights, page // mesh.tp, workspace + rows * widths * itemsize)


def choose_pages(needs: Footprint, options: Options, devices: Sequence[jax.Device]) -> int:
    """A replica's pages: those asked for if they fit, and by default all that are free and of use.

    `devices` are this process's share of the mesh.
    """
    limits, device = options.limits, devices[0]
    sharing = len(devices) if device.platform == "cpu" else 1
    free = min(hosts.from_all(min(map(free_bytes, devices)) // sharing))
    wanted, longest = limits.num_pages, limits.pages_for(limits.reach(limits.max_model_len) + 1)
    fit = needs.pages_within(free)
    if fit < (wanted or longest):
        setting = f"num_pages={wanted}" if wanted else f"max_model_len={limits.max_model_len}"
        tokens = fit * limits.page_size - (limits.round_rows - 1)
        lower = f"num_pages to {fit}" if wanted else f"max_model_len to {tokens}"
        cure = f"Lower {lower}" if fit else "Use a smaller model"
        raise ValueError(
            f"the model does not fit in memory: {device.device_kind} has {format_bytes(free)} "
            f"free, and it needs {format_bytes(needs.weights)} for weights, "
            f"{format_bytes(needs.workspace)} to work in and "
            f"{format_bytes((wanted or longest) * needs.page)} of cache for {setting}. "
            f"{cure}, or raise the mesh's tp.{more_memory_hint(device)}"
        )
    if device.platform == "cpu":
        fit = min(fit, max(longest, _HOST_CACHE_BYTES // sharing // needs.page))
    return wanted or min(fit, longest * limits.max_num_seqs)
