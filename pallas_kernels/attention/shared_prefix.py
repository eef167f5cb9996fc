"""Attention for rows that share their first pages, which are then read once for several rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from dsa_jax.pallas_kernels.attention import attention_obstacle
from dsa_jax.pallas_kernels.attention.contract import AttentionArgs, Partials
from dsa_jax.pallas_kernels.common import dispatch
from dsa_jax.pallas_kernels.common.dispatch import Implementation

CHUNK_ROWS = 16  # With 4 query heads to a KV head, these fill a tensor core's 64 rows.
MAX_CHUNKS_PER_ROW = 8


class SharedPrefixes(NamedTuple):
    """C chunks. A chunk is a range of positions, and up to 16 rows whose pages there are the same.

    A row's chunks cover its positions up to `own_starts`, once each.
    """

    rows: Int[Array, "C 16"]  # Any row may stand in as padding, after the first.
    starts: Int[Array, " C"]
    ends: Int[Array, " C"]
    places: Int[Array, "R 8"]  # Where each row is in the flattened `rows`, padded with -1.
    own_starts: Int[Array, " R"]

    @staticmethod
    def shapes(rows: int) -> "SharedPrefixes":
        """The shape of each array, for this many rows. 32 chunks fill a GPU."""
        chunks = max(rows // 4, 32)
        shapes = (chunks, CHUNK_ROWS), (chunks,), (chunks,), (rows, MAX_CHUNKS_PER_ROW), (rows,)
        return SharedPrefixes._make(jax.ShapeDtypeStruct(shape, jnp.int32) for shape in shapes)


def shared_prefix_attention(
    q: Float[Array, "R H D"],
    key_pages: Float[Array, "pages P G D"],
    value_pages: Float[Array, "pages P G D"],
    page_table: Int[Array, "S W"],
    lengths: Int[Array, " R"],
    shared: SharedPrefixes,
    *,
    implementation: Implementation | None = None,
) -> Float[Array, "R H D"]:
    """What `paged_attention` gives. This way to get it is known as cascade attention."""
    backend = dispatch.choose_backend(implementation, attention_obstacle(q, key_pages))

    def attend(q: Array, table: Array, starts: Array, ends: Array) -> Partials:
        args = AttentionArgs(q, key_pages, value_pages, table, starts, ends)
        return dispatch.run(__package__, "partial_attention", args, backend)

    own = attend(q, page_table, shared.own_starts, lengths)
    bounds = shared.starts.repeat(CHUNK_ROWS), shared.ends.repeat(CHUNK_ROWS)
    spans = shared.rows[:, 0] // (len(q) // len(page_table))
    chunks = attend(q[shared.rows.ravel()], page_table[spans], *bounds)

    places = shared.places.T
    used = (places >= 0)[..., None]
    # Both are masked, since an unused place belongs to another row, whose values may be NaN.
    chunk_lse = jnp.where(used, chunks.lse[:, places], -jnp.inf)
    chunk_outputs = jnp.where(used[..., None], chunks.outputs[:, places], 0)
    largest = jnp.maximum(own.lse.max(0), chunk_lse.max((0, 1)))
    own_weights, chunk_weights = jnp.exp2(own.lse - largest), jnp.exp2(chunk_lse - largest)
    total = (own_weights[..., None] * own.outputs).sum(0)
    total += (chunk_weights[..., None] * chunk_outputs).sum((0, 1))
    return (total / (own_weights.sum(0) + chunk_weights.sum((0, 1)))[..., None]).astype(q.dtype)
