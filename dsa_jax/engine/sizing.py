"""What a model needs of a device's memory, worked out before anything is loaded."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from dsa_jax.engine.limits import Limits
from dsa_jax.engine.runner import SCORED_ROWS
from dsa_jax.models.cache import cache_shapes
from dsa_jax.models.config import ModelConfig
from dsa_jax.models.qwen3 import tensor_shapes
from dsa_jax.models.sparse_config import SparseConfig
from dsa_jax.pallas_kernels.indexer import MEMORY_BUDGET
from dsa_jax.sharding.memory import format_bytes, free_bytes, more_memory_hint

_HOST_CACHE_BYTES = 1 << 30  # A CPU's memory is everyone's, so its cache stays modest.


@dataclasses.dataclass(frozen=True)
class Footprint:
    """In bytes."""

    weights: int
    page: int  # Over all layers.
    workspace: int  # An upper estimate of a step's temporaries.

    def pages_within(self, size: int) -> int:
        return max((size - self.weights - self.workspace) // self.page, 0)


def footprint(
    config: ModelConfig, sparse: SparseConfig | None, dtype: DTypeLike, limits: Limits
) -> Footprint:
    itemsize, rows = jnp.dtype(dtype).itemsize, limits.max_num_batched_tokens
    page = jax.tree.leaves(cache_shapes(config, sparse, dtype, 1, limits.page_size))
    widths = 4 * config.mlp + 8 * max(config.hidden, config.heads * config.head_dim)
    workspace = (
        rows * widths * itemsize + 8 * 4 * max(limits.max_num_seqs, SCORED_ROWS) * config.vocab
    )
    if sparse is not None:
        workspace += 4 * min(MEMORY_BUDGET, 4 * rows * limits.max_model_len)
        workspace += 4 * rows * (4 * sparse.top_k + 2 * sparse.candidate_blocks)
    return Footprint(
        weights=itemsize * sum(map(math.prod, tensor_shapes(config).values())),
        page=sum(math.prod(x.shape) * x.dtype.itemsize for x in page),
        workspace=workspace,
    )


def choose_pages(needs: Footprint, limits: Limits, wanted: int | None, device: jax.Device) -> int:
    """`wanted` pages if they fit. By default, as many as are free and of use."""
    free, longest = free_bytes(device), limits.pages_for(limits.max_model_len)
    fit = needs.pages_within(free)
    if fit < (wanted or longest):
        setting = f"num_pages={wanted}" if wanted else f"max_model_len={limits.max_model_len}"
        lower = f"num_pages to {fit}" if wanted else f"max_model_len to {fit * limits.page_size}"
        raise ValueError(
            f"the model does not fit in memory: {device.device_kind} has {format_bytes(free)} "
            f"free, and it needs {format_bytes(needs.weights)} for weights, "
            f"{format_bytes(needs.workspace)} to work in and "
            f"{format_bytes((wanted or longest) * needs.page)} of cache for {setting}. "
            f"{f'Lower {lower}' if fit else 'Use a smaller model'}.{more_memory_hint(device)}"
        )
    if device.platform == "cpu":
        fit = min(fit, max(longest, _HOST_CACHE_BYTES // needs.page))
    return wanted or min(fit, longest * limits.max_num_seqs)
