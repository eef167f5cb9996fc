"""Each block's largest logit, for the few rows that judge a tile.

A step multiplies the i-th key of many blocks by all of a KV head's queries, so that a block's
maximum never leaves a thread.
"""

import functools

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Float, Int

from dsa_jax.pallas_kernels.common.arrays import BLOCK_SIZE, cdiv
from dsa_jax.pallas_kernels.common.dispatch import Card
from dsa_jax.pallas_kernels.triton.launch import (
    MINUS_INF,
    MMA_ROWS,
    Grid,
    addresses,
    clip,
    launch,
    power_of_two,
)

_LARGEST = tl.constexpr(60000.0)  # Within float16.


@functools.partial(jax.jit, static_argnames="card")
def block_logits(
    q: Float[Array, "S G N D"],
    key_pages: Float[Array, "pages P G D"],
    key_scales: Float[Array, "pages P G"] | None,
    weights: Float[Array, "S G N"],
    blocks: Int[Array, "S B"],
    card: Card,
) -> Float[Array, "S G N B"]:
    """In float16. `blocks` are physical, and -1 only at a row's end, where results are junk."""
    (spans, kv_heads, queries, head_dim), count = q.shape, blocks.shape[1]
    wide = head_dim * q.dtype.itemsize > 256
    tile = 32 if wide else 64
    return launch(
        dsa_block_logits,
        Grid(card, kv_heads * cdiv(count, tile) * spans, stages=2 if wide else 3),
        jax.ShapeDtypeStruct((spans, kv_heads, queries, count), jnp.float16),
        q=q, keys=key_pages, scales=key_scales, weights=weights, blocks=blocks, spans=spans,
        last_block=len(key_pages) * key_pages.shape[1] // BLOCK_SIZE - 1, B=count, N=queries,
        G=kv_heads, D=head_dim, BLOCK=BLOCK_SIZE, WIDTH=power_of_two(queries, MMA_ROWS), TILE=tile,
    )  # fmt: skip


@triton.jit
def dsa_block_logits(
    q: tl.tensor, keys: tl.tensor, scales: tl.tensor, weights: tl.tensor, blocks: tl.tensor,
    spans: tl.tensor, last_block: tl.tensor, out: tl.tensor,
    B: tl.constexpr, N: tl.constexpr, G: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr,
    WIDTH: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    # KV heads go one after another, so that one's keys stay in L2.
    tiles: tl.constexpr = (B + TILE - 1) // TILE
    span, rest = (tl.program_id(0) % spans).to(tl.int64), tl.program_id(0) // spans
    kv_head, first = rest // tiles, rest % tiles * TILE
    if tl.load(blocks + span * B + first) >= 0:
        column, real = first + tl.arange(0, TILE), tl.arange(0, WIDTH) < N
        block = clip(tl.load(blocks + span * B + column, column < B, other=0), 0, last_block)
        query = (span * G + kv_head) * N + tl.arange(0, WIDTH)
        queries = tl.trans(tl.load(addresses(q, query, D), real[:, None], other=0.0))
        best = tl.full((TILE, WIDTH), MINUS_INF, tl.float32)
        for key in range(BLOCK):
            vector = (block * BLOCK + key) * G + kv_head
            dots = tl.dot(tl.load(addresses(keys, vector, D)), queries)
            if scales is not None:
                dots *= tl.load(scales + vector)[:, None]
            best = tl.maximum(best, dots)
        logits = clip(best * tl.load(weights + query, real, other=0.0), -_LARGEST, _LARGEST)
        where = out + query * B + column[:, None]
        tl.store(where, logits.to(tl.float16), real & (column < B)[:, None])
