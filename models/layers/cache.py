"""How a layer declares its cache. Sizing, allocation and the handoff know nothing else of it."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax

from dsa_jax.models.sparse_config import SparseConfig


class LayerCache(NamedTuple):
    """What one layer keeps between steps, as two trees of arrays.

    Every array has the axes `[entries, slots, heads, ...]`. `dp` cuts the first and `tp` the third.

    Attributes:
        paged: Kept for each token. An entry is a page. It can have fewer slots than the page has
            tokens, and then neighbouring tokens share one.
        state: Kept for each running sequence. An entry is a seat, or a snapshot that the prefix
            cache keeps. `Rows.states` says which entries a step reads and writes.
    """

    paged: Any = None
    state: Any = None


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


def total_bytes(tree: Any) -> int:
    """The size of a tree of arrays, or of their shapes."""
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))
