"""Attention by a layer's role: dense, or over tokens that the model's own heads select."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from dsa_jax.models.cache import LayerCache, Rows
from dsa_jax.models.sparse_config import Role, SparseConfig
from dsa_jax.pallas_kernels import (
    paged_attention,
    quantize_fp8,
    select_consumer,
    select_source,
    selected_attention,
)
from dsa_jax.pallas_kernels.arrays import cdiv

KEEP_FIRST, KEEP_LAST = 8, 128


class Selected(NamedTuple):
    """What later layers take from earlier ones."""

    slots: Int[Array, "R top_k"] | None = None  # The latest selection.
    blocks: Int[Array, "R candidate_blocks"] | None = None  # The latest source's.


def attend(
    q: Float[Array, "R H D"],
    cache: LayerCache,
    rows: Rows,
    selected: Selected,
    role: Role,
    sparse: SparseConfig | None,
) -> tuple[Float[Array, "R H D"], Selected]:
    table, page_size = rows.page_table, cache.keys.shape[1]
    if sparse is None or role == "dense" or table.shape[1] * page_size <= sparse.top_k:
        return paged_attention(q, cache.keys, cache.values, table, rows.lengths), selected
    # Rows within the budget would select everything. Where they share keys, dense is faster.
    dense_lengths = jnp.where(rows.lengths <= sparse.top_k, rows.lengths, 0)
    sharing = len(table) < len(q)
    if role != "reuse":
        lengths = rows.lengths - dense_lengths if sharing else rows.lengths
        selected = _select(q, cache, table, lengths, selected, role, sparse)
    assert selected.slots is not None
    out = selected_attention(q, cache.keys, cache.values, selected.slots)
    if sharing:
        first_pages = table[:, : cdiv(sparse.top_k, page_size)]
        out += paged_attention(q, cache.keys, cache.values, first_pages, dense_lengths)
    return out, selected


def _select(
    q: Float[Array, "R H D"],
    cache: LayerCache,
    table: Int[Array, "S W"],
    lengths: Int[Array, " R"],
    selected: Selected,
    role: Role,
    sparse: SparseConfig,
) -> Selected:
    assert cache.index_keys is not None
    keys, weights = cache.index_keys, jnp.full(q.shape[:2], q.shape[2] ** -0.5, jnp.float32)
    if cache.index_scales is not None:
        q, scales = quantize_fp8(q)
        keys, weights = keys.view(q.dtype), weights * scales
    options: dict[str, Any] = {
        "k": sparse.top_k,
        "key_scales": cache.index_scales,
        "score": "mass",
        "compress_ratio": sparse.compress_ratio,
        "keep_first": KEEP_FIRST,
        "keep_last": KEEP_LAST,
    }
    operands = q, keys, weights, table
    if role == "consumer":
        assert selected.blocks is not None
        found = select_consumer(*operands, selected.blocks, lengths, **options)
        return selected._replace(slots=found.slots)
    num_blocks = sparse.candidate_blocks if "consumer" in (sparse.roles or ()) else None
    found = select_source(*operands, lengths, num_blocks=num_blocks, **options)
    return Selected(found.slots, found.blocks)
