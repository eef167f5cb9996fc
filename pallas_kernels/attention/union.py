"""Joins the selections of neighbouring rows, so that a key which several chose is read once.

A *tile* of rows gets one list of slots. Each slot has a mask whose bit t says that the tile's row t
chose it, so every row still attends to exactly its own selection.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from dsa_jax.pallas_kernels.common.arrays import MEMORY_BUDGET, map_chunks

MAX_TILE_ROWS = 16
_PAIRS = 64  # The (row, query head) pairs that a kernel multiplies by a key at no extra cost.


class Union(NamedTuple):
    """For each of S tiles of T rows, the entries that any row chose. Zeros follow them."""

    entries: Int[Array, "S T*K"]
    row_masks: Int[Array, "S T*K"]
    counts: Int[Array, " S"]


def max_tile_rows(heads_per_kv_head: int) -> int:
    """The largest power of two of rows whose queries a kernel multiplies by a key at once."""
    rows = MAX_TILE_ROWS
    while rows > 1 and rows * heads_per_kv_head > _PAIRS:
        rows //= 2
    return rows


def union(ids: Int[Array, "S T K"], entries: Int[Array, "S T K"], num_ids: int) -> Union:
    """Keeps one of the `entries` for each id in a tile. A row's ids are distinct, or -1."""

    def join(ids: Int[Array, "tiles T K"], entries: Int[Array, "tiles T K"]) -> Union:
        tiles, rows, _ = ids.shape
        tile, bit = jnp.arange(tiles)[:, None], (1 << jnp.arange(rows)).repeat(ids.shape[2])
        ids, entries = ids.reshape(tiles, -1), entries.reshape(tiles, -1)
        by_id = jnp.zeros((tiles, num_ids), jnp.int32).at[tile, ids]
        masks = by_id.add(bit, mode="drop", wrap_negative_indices=False)[tile, ids]
        # The first row that chose an id contributes it.
        kept = (ids >= 0) & (masks & (bit - 1) == 0)
        places = jnp.where(kept, kept.cumsum(1) - 1, ids.shape[1])
        packed = (jnp.zeros_like(x).at[tile, places].set(x, mode="drop") for x in (entries, masks))
        return Union._make([*packed, kept.sum(1)])

    return map_chunks(join, (ids, entries), MEMORY_BUDGET // (4 * num_ids))
