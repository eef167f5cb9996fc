"""How a layer declares its cache. Sizing, allocation and the handoff know nothing else of it."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax

from dsa_jax.models.sparse_config import SparseConfig
from dsa_jax.sharding.mesh import CACHE, STATE


class LayerCache(NamedTuple):
    """What one layer keeps between steps, as two trees of arrays.

    Every array has the axes `[entries, slots, heads, ...]`. `dp` cuts the first and `tp` the third.

    Attributes:
        paged: Kept for each token. An entry is a page. It can have fewer slots than the page has
            tokens, and then neighbouring tokens share one.
        state: Kept for each running sequence. An entry is a seat, or a snapshot that the prefix
            cache keeps. `Rows.states` says which entries a step reads and writes. `cp` cuts each
            `tp` rank's heads again, into equal shares. With fewer shares than `cp` ranks, the
            array repeats them in turn, so that it still has a part for each rank.
    """

    paged: Any = None
    state: Any = None


def cache_specs(layers: int) -> list[LayerCache]:
    """How the caches of this many layers are split over the mesh."""
    return [LayerCache(paged=CACHE, state=STATE)] * layers


@dataclasses.dataclass(frozen=True)
class CacheSizes:
    """All that the shapes of a cache depend on, beside the layer itself."""

    dtype: Any
    pages: int
    page_size: int
    seats: int
    round_rows: int  # A sequence's rows in a decode step: 1, or a draft's block.
    tp: int
    sparse: SparseConfig | None
    cp: int = 1
    fp8: bool = False  # Whether attention's keys and values are FP8, in place of `dtype`.


def total_bytes(tree: Any) -> int:
    """The size of a tree of arrays, or of their shapes."""
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))
