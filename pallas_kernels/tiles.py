"""Sparse prefill: the 16 rows of a tile select blocks together, and attend to them together.

Every fourth row is a *judge*. For each head of each judge, a block's logit is the largest of its
keys', and a softmax runs over the blocks scored. A block's *mass* is the sum of those softmaxes.
Only blocks before the tile are scored: its own are always kept.

`ends` counts the tokens up to each tile's end, or is 0 for padding. A block is 8 index keys, and so
16 tokens at `compress_ratio=2`.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from dsa_jax.pallas_kernels import row_scores, scoring_reference
from dsa_jax.pallas_kernels.attention import paged_attention
from dsa_jax.pallas_kernels.common.arrays import BLOCK_SIZE, PRECISION, cdiv, map_chunks
from dsa_jax.pallas_kernels.common.dispatch import Implementation, choose_backend, head_obstacle
from dsa_jax.pallas_kernels.indexer import MEMORY_BUDGET
from dsa_jax.pallas_kernels.selection import top_k

TILE_ROWS = 16
SCORING_ROWS = 4
_REFERENCE_ELEMENTS = 1 << 25
_MOST_QUERIES = 128  # Of one KV head, in a kernel. Their maxima live in registers.


class Blocks(NamedTuple):
    """Ascending by position, and padded with -1."""

    logical: Int[Array, "tiles B"]
    physical: Int[Array, "tiles B"]  # Counting through the pages.

    @staticmethod
    def all_of(page_table: Int[Array, "S W"], per_page: int) -> "Blocks":
        physical = (page_table[..., None] * per_page + jnp.arange(per_page)).reshape(
            len(page_table), -1
        )
        return Blocks(jnp.broadcast_to(jnp.arange(physical.shape[1]), physical.shape), physical)


def mass_obstacle(dtype: DTypeLike, queries: int, head_dim: int) -> str | None:
    """`queries` are those of one tile's judges and one KV head."""
    too_many = f"it takes {_MOST_QUERIES} queries a KV head, not {queries}"
    return head_obstacle(dtype, head_dim) or (too_many if queries > _MOST_QUERIES else None)


@functools.partial(jax.jit, static_argnames=("compress_ratio", "implementation"))
def tile_mass(
    q: Float[Array, "tiles J H D"],
    key_pages: Float[Array, "pages P G D"],
    key_scales: Float[Array, "pages P G"] | None,
    weights: Float[Array, "tiles J H"],
    blocks: Blocks,
    ends: Int[Array, " tiles"],
    compress_ratio: int = 1,
    implementation: Implementation | None = None,
) -> Float[Array, "tiles B"]:
    """The mass of each block, or -inf. Neighbouring tiles may share a row of `blocks`."""
    tiles, judges, heads, head_dim = q.shape
    (lists, width), kv_heads = blocks.logical.shape, key_pages.shape[2]
    per_tile = judges * heads // kv_heads
    backend = choose_backend(implementation, mass_obstacle(q.dtype, per_tile, head_dim))
    sharing = tiles // lists
    while backend and sharing * per_tile > _MOST_QUERIES:
        sharing = max(n for n in range(1, sharing) if sharing % n == 0)
    blocks = jax.tree.map(lambda x: x.repeat(tiles // sharing // lists, axis=0), blocks)

    def by_kv_head(x: Float[Array, "tiles J H ..."]) -> Float[Array, "lists G N ..."]:
        x = x.reshape(-1, sharing * judges, kv_heads, heads // kv_heads, *x.shape[3:]).swapaxes(
            1, 2
        )
        return x.reshape(len(x), kv_heads, -1, *x.shape[4:])

    def some_lists(q: Array, weights: Array, blocks: Blocks, before: Array) -> Array:
        seen = (blocks.logical >= 0)[:, None] & (blocks.logical[:, None] < before[..., None])
        operands = q, key_pages, key_scales, weights, jnp.where(seen.any(1), blocks.physical, -1)
        if backend:
            logits = backend.kernels.block_logits(*operands, backend.card)
        else:
            logits = _block_logits(*operands)
        logits = logits.reshape(len(q), kv_heads, sharing, per_tile, width).astype(jnp.float32)
        mass = (row_scores if backend else scoring_reference).softmax_mass
        logits = jnp.where(seen[:, None, :, None], logits, -jnp.inf)
        # Fused with the store of a chunk, XLA's sum takes twice as long.
        return lax.optimization_barrier(mass(logits, heads=(1, 3)))

    before = ((ends - TILE_ROWS) // (BLOCK_SIZE * compress_ratio)).reshape(-1, sharing)
    elements = kv_heads * sharing * per_tile * width
    most = MEMORY_BUDGET // (2 * elements)
    if not backend:
        most = _REFERENCE_ELEMENTS // (BLOCK_SIZE * (elements + width * kv_heads * head_dim))
    per_list = by_kv_head(q), by_kv_head(weights), blocks, before
    return map_chunks(some_lists, per_list, most).reshape(tiles, width)


def _block_logits(
    q: Float[Array, "S G N D"],
    key_pages: Float[Array, "pages P G D"],
    key_scales: Float[Array, "pages P G"] | None,
    weights: Float[Array, "S G N"],
    blocks: Int[Array, "S B"],
) -> Float[Array, "S G N B"]:
    keys, scales = jax.tree.map(
        lambda x: jnp.take(x.reshape(-1, BLOCK_SIZE, *x.shape[2:]), blocks, axis=0, mode="clip"),
        (key_pages, key_scales),
    )
    wide = (x.astype(jnp.float32) for x in (q, keys))
    dots = jnp.einsum("sgnd,sbigd->sgnbi", *wide, precision=PRECISION)
    if scales is not None:
        dots *= scales.transpose(0, 3, 1, 2)[:, :, None]
    return dots.max(-1) * weights[..., None]


def scoring_rows(x: Float[Array, "R ..."]) -> Float[Array, "tiles J ..."]:
    return x.reshape(-1, TILE_ROWS, *x.shape[1:])[:, 3 :: TILE_ROWS // SCORING_ROWS]


def best_blocks(
    mass: Float[Array, "tiles B"],
    blocks: Blocks,
    ends: Int[Array, " tiles"],
    count: int,
    *,
    compress_ratio: int,
    keep_first: int,
    keep_last: int,
) -> Blocks:
    """Within `count`, the first tokens come before all others, and then each row's latest."""
    size, ends = BLOCK_SIZE * compress_ratio, ends[:, None]
    logical, physical = (x.repeat(len(mass) // len(x), axis=0) for x in blocks)
    first, last = logical * size < keep_first, (logical + 1) * size > ends - TILE_ROWS - keep_last
    rank = jnp.where(first, logical, keep_first + cdiv(ends, size) - logical)
    scores = jnp.where(first | last, lax.bitcast_convert_type(0x7F7FFFFF - rank, jnp.float32), mass)
    seen = ((logical >= 0) & (logical * size < ends)).sum(1)
    columns = top_k(scores, min(count, mass.shape[1]), ends=seen)
    chosen = (jnp.take_along_axis(x, columns, axis=1, mode="clip") for x in (logical, physical))
    return Blocks._make(jnp.where(columns >= 0, x, -1) for x in chosen)


def tile_attention(
    q: Float[Array, "R H D"],
    key_pages: Float[Array, "pages P G D"],
    value_pages: Float[Array, "pages P G D"],
    blocks: Blocks,
    compress_ratio: int,
    implementation: Implementation | None = None,
) -> Float[Array, "R H D"]:
    """Each row's causal attention to its tile's blocks, which must end with the tile's own."""
    size = BLOCK_SIZE * compress_ratio
    lengths = size * (blocks.logical >= 0).sum(1, keepdims=True) - jnp.arange(TILE_ROWS)[::-1]
    # A list of blocks is a page table whose pages hold one block.
    keys, values = (x.reshape(-1, size, *x.shape[2:]) for x in (key_pages, value_pages))
    return paged_attention(
        q, keys, values, blocks.physical, lengths.ravel(), implementation=implementation
    )
