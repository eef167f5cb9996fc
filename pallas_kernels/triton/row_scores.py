"""Index scores for rows that each read their own keys: candidate blocks, and decoding.

Keys are the left operand and a KV head's query heads the columns, so a row's few heads waste
little arithmetic. A step takes one KV head of a tile of keys.
"""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Float, Int

from dsa_jax.pallas_kernels.common.arrays import BLOCK_SIZE, cdiv
from dsa_jax.pallas_kernels.common.dispatch import Card
from dsa_jax.pallas_kernels.scoring_reference import Score
from dsa_jax.pallas_kernels.triton.launch import (
    MINUS_INF,
    MMA_ROWS,
    Grid,
    addresses,
    clip,
    find_slots,
    launch,
    power_of_two,
)

_TILE_BYTES = 16 << 10


def row_planes(
    q: Float[Array, "R H D"],
    key_pages: Float[Array, "pages P G D"],
    key_scales: Float[Array, "pages P G"] | None,
    weights: Float[Array, "R H"],
    page_table: Int[Array, "S W"],
    blocks: Int[Array, "R B"] | None,
    lengths: Int[Array, " R"],
    spans: Int[Array, " R"] | None,
    columns: int,
    score: Score,
    card: Card,
) -> Float[Array, "R planes C"]:
    """One plane of ReLU scores, or a plane of logits for each head."""
    rows, heads, head_dim = q.shape
    pages, page_size, kv_heads, _ = key_pages.shape
    width = power_of_two(heads // kv_heads, MMA_ROWS)
    # Over several KV heads, a program keeps more than one tile in flight.
    tile = min(_TILE_BYTES // (head_dim * q.dtype.itemsize), 128 if kv_heads == 1 else 64)
    return launch(
        dsa_row_scores,
        Grid(card, rows * cdiv(columns, tile), stages=3 if width <= 32 else 1),
        jax.ShapeDtypeStruct((rows, 1 if score == "relu" else heads, columns), jnp.float32),
        q=q, keys=key_pages, scales=key_scales, weights=weights, table=page_table, blocks=blocks,
        lengths=lengths, spans=spans, span_rows=rows // len(page_table), pages=pages,
        table_width=page_table.shape[1], COLUMNS=columns, H=heads, G=kv_heads, D=head_dim,
        PAGE=page_size, BLOCK=BLOCK_SIZE, WIDTH=width, TILE=tile, RELU=score == "relu",
    )  # fmt: skip


@triton.jit
def dsa_row_scores(
    q: tl.tensor, keys: tl.tensor, scales: tl.tensor, weights: tl.tensor, table: tl.tensor,
    blocks: tl.tensor, lengths: tl.tensor, spans: tl.tensor, span_rows: tl.tensor,
    pages: tl.tensor, table_width: tl.tensor, out: tl.tensor,
    COLUMNS: tl.constexpr, H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
    BLOCK: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, RELU: tl.constexpr,
) -> None:  # fmt: skip
    tiles: tl.constexpr = (COLUMNS + TILE - 1) // TILE
    row = (tl.program_id(0) // tiles).to(tl.int64)
    column = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    span = tl.program_id(0) // tiles // span_rows if spans is None else tl.load(spans + row)
    capacity, inside, position = table_width * PAGE, column < COLUMNS, column
    if blocks is not None:
        block = tl.load(blocks + row * (COLUMNS // BLOCK) + column // BLOCK, inside, other=-1)
        position = clip(block, -1, capacity) * BLOCK + column % BLOCK
    seen = (position >= 0) & (position < tl.minimum(tl.load(lengths + row), capacity))
    table += span.to(tl.int64) * table_width
    slot = find_slots(table, tl.where(seen, position, 0), pages, PAGE)

    member = tl.arange(0, WIDTH)
    real = member < H // G
    total = tl.zeros((TILE,), tl.float32)
    for kv_head in range(G):
        head, vector = row * H + kv_head * (H // G) + member, slot * G + kv_head
        queries = tl.load(addresses(q, head, D), real[:, None], other=0.0)
        held = tl.load(addresses(keys, vector, D), seen[:, None], other=0.0)
        weight = tl.load(weights + head, real, other=0.0)
        scale = 1.0 if scales is None else tl.load(scales + vector)
        dots = tl.dot(held, tl.trans(queries))
        if RELU:
            total += tl.sum(tl.maximum(dots, 0.0) * weight[None, :], 1) * scale
        else:
            logits = tl.where(seen, tl.trans(dots) * weight[:, None] * scale, MINUS_INF)
            tl.store(out + head[:, None] * COLUMNS + column, logits, real[:, None] & inside)
    if RELU:
        tl.store(out + row * COLUMNS + column, tl.where(seen, total, MINUS_INF), inside)
