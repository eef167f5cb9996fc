"""Index scores for many rows that read the same keys.

A program holds a tile of keys and streams a tile of rows past them, a head at a time. Mass takes
two passes: one for each head's normaliser, and one for the sum.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Float, Int

from dsa_jax.pallas_kernels.common.arrays import cdiv
from dsa_jax.pallas_kernels.common.dispatch import Card
from dsa_jax.pallas_kernels.scoring_reference import Score
from dsa_jax.pallas_kernels.triton.launch import (
    FLOOR,
    MINUS_INF,
    MMA_ROWS,
    Grid,
    addresses,
    find_slots,
    launch,
    power_of_two,
)

_KEY_BYTES = 32 << 10


@functools.partial(jax.jit, static_argnames=("score", "card"))
def tile_scores(
    q: Float[Array, "R H D"],
    key_pages: Float[Array, "pages P G D"],
    key_scales: Float[Array, "pages P G"] | None,
    weights: Float[Array, "R H"],
    page_table: Int[Array, "S W"] | None,
    starts: Int[Array, " R"],
    ends: Int[Array, " R"],
    score: Score,
    card: Card,
) -> Float[Array, "R N"]:
    """Without a page table, all rows read the one page. Intervals must be clipped."""
    rows, heads, head_dim = q.shape
    pages, page_size, kv_heads, _ = key_pages.shape
    spans, table_width = (1, 1) if page_table is None else page_table.shape
    span_rows, width = rows // spans, table_width * page_size
    vector_bytes = head_dim * q.dtype.itemsize
    tile_keys = min(_KEY_BYTES // vector_bytes, 128)
    tile_rows = power_of_two(span_rows, MMA_ROWS, 64 if vector_bytes <= 256 else 32)
    row_tiles, key_tiles = spans * cdiv(span_rows, tile_rows), cdiv(width, tile_keys)

    def run(mode: str, shape: tuple[int, ...], normalisers: Any = None) -> Array:
        return launch(
            dsa_tile_scores,
            Grid(card, row_tiles * key_tiles, stages=3),
            jax.ShapeDtypeStruct(shape, jnp.float32),
            q=q, keys=key_pages, scales=key_scales, weights=weights, table=page_table,
            starts=starts, ends=ends, normalisers=normalisers, rows=rows, span_rows=span_rows,
            row_tiles=row_tiles, pages=pages, N=width, H=heads, G=kv_heads, D=head_dim,
            PAGE=page_size, ROWS=tile_rows, KEYS=tile_keys, MODE=mode,
        )  # fmt: skip

    if score == "relu":
        return run("relu", (rows, width))
    normalisers = jax.nn.logsumexp(run("normaliser", (key_tiles, heads, rows)), axis=0)
    return run("mass", (rows, width), normalisers)


@triton.jit
def dsa_tile_scores(
    q: tl.tensor, keys: tl.tensor, scales: tl.tensor, weights: tl.tensor, table: tl.tensor,
    starts: tl.tensor, ends: tl.tensor, normalisers: tl.tensor, rows: tl.tensor,
    span_rows: tl.tensor, row_tiles: tl.tensor, pages: tl.tensor, out: tl.tensor,
    N: tl.constexpr, H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, MODE: tl.constexpr,
) -> None:  # fmt: skip
    # Rows vary fastest, so that a tile of keys is read from memory once.
    key_tile, row_tile = tl.program_id(0) // row_tiles, tl.program_id(0) % row_tiles
    per_span = (span_rows + (ROWS - 1)) // ROWS
    span, within = row_tile // per_span, row_tile % per_span * ROWS + tl.arange(0, ROWS)
    real, row = within < span_rows, span * span_rows + tl.minimum(within, span_rows - 1)
    start, end = tl.load(starts + row), tl.load(ends + row)
    first = key_tile * KEYS
    column = first + tl.arange(0, KEYS)
    seen = (column >= start[:, None]) & (column < end[:, None])
    slot = tl.minimum(column, N - 1)
    if table is not None:
        slot = find_slots(table + span.to(tl.int64) * (N // PAGE), slot, pages, PAGE)
    if MODE == "normaliser":
        out += key_tile.to(tl.int64) * H * rows

    total = tl.zeros((ROWS, KEYS), tl.float32)
    if tl.max(((start < first + KEYS) & (end > first)).to(tl.int32)) > 0:
        for kv_head in range(G):
            vector = slot * G + kv_head
            held = tl.trans(tl.load(addresses(keys, vector, D)))
            scale = 1.0 if scales is None else tl.load(scales + vector)
            for member in range(H // G):
                head = kv_head * (H // G) + member
                dots = tl.dot(tl.load(addresses(q, row * H + head, D)), held)
                weight = tl.load(weights + row * H + head)[:, None]
                if MODE == "relu" and G == 1:
                    total += tl.maximum(dots, 0.0) * weight
                elif MODE == "relu":
                    total += tl.maximum(dots, 0.0) * scale * weight
                elif MODE == "mass":
                    normaliser = tl.load(normalisers + head * rows + row)
                    total += tl.exp(dots * scale * weight - normaliser[:, None])
                else:
                    logits = tl.where(seen, dots * scale * weight, MINUS_INF)
                    peak = tl.maximum(tl.max(logits, 1), FLOOR)
                    log = peak + tl.log(tl.sum(tl.exp(logits - peak[:, None]), 1))
                    tl.store(out + head * rows + row, log, real)
            if MODE == "relu" and G == 1:  # One scale serves all heads.
                total *= scale
    elif MODE == "normaliser":
        for head in range(H):
            tl.store(out + head * rows + row, MINUS_INF, real)
    if MODE != "normaliser":
        where = out + row.to(tl.int64)[:, None] * N + column
        tl.store(where, tl.where(seen, total, MINUS_INF), real[:, None] & (column < N))
