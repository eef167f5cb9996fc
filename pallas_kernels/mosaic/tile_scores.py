"""Index scores for many rows that read the same keys.

A thread block holds 128 keys and streams the queries past them, a head at a time, so the sum over
heads never leaves a thread. With fewer than 64 rows, several heads are folded into wgmma's rows.
Mass takes two passes: one for each head's normaliser, and one for the sum.
"""

import functools
import math
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int, Shaped

from dsa_jax.pallas_kernels.common.arrays import cdiv, pad_axis, round_up
from dsa_jax.pallas_kernels.common.dispatch import Card
from dsa_jax.pallas_kernels.mosaic.intrinsics import Intrinsics
from dsa_jax.pallas_kernels.mosaic.launch import (
    COLUMNS,
    LOG2_E,
    MATRIX,
    ROWS,
    WGMMA_ROWS,
    Ref,
    across,
    dot_rows,
    down,
    iota,
    launch,
    operand_buffer,
)
from dsa_jax.pallas_kernels.mosaic.softmax import FLOOR
from dsa_jax.pallas_kernels.scoring_reference import Score

TILE_KEYS = 128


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
    rows, heads, _ = q.shape
    _, page_size, kv_heads, _ = key_pages.shape
    spans, table_width = (1, 1) if page_table is None else page_table.shape
    span_rows, group = rows // spans, heads // kv_heads
    tile_rows = min(WGMMA_ROWS, max(8, 1 << (span_rows - 1).bit_length()))
    fold, padded_rows = WGMMA_ROWS // tile_rows, round_up(span_rows, tile_rows)

    def by_tile(x: Shaped[Array, "R ..."]) -> Shaped[Array, "tiles tile_rows ..."]:
        x = pad_axis(x.reshape(spans, span_rows, *x.shape[1:]), 1, padded_rows)
        return x.reshape(-1, tile_rows, *x.shape[2:])

    def by_step(x: Shaped[Array, "R H ..."]) -> Shaped[Array, "tiles steps 64 ..."]:
        rest = x.shape[2:]
        x = by_tile(pad_axis(x.reshape(rows, kv_heads, group, *rest), 2, round_up(group, fold)))
        return jnp.moveaxis(x, 1, 3).reshape(len(x), -1, WGMMA_ROWS, *rest)

    starts, ends = by_tile(starts), by_tile(ends)
    used, far = ends > starts, table_width * page_size
    refs = {
        "q": by_step(q),
        "weights": by_step(weights if score == "relu" else weights * LOG2_E),
        # Copies move whole tiles of 8 keys. Only packed keys can fall short.
        "keys": pad_axis(key_pages, 1, round_up(page_size, 8)).reshape(-1, *key_pages.shape[2:]),
        "intervals": jnp.tile(jnp.stack([starts, ends], 1), fold),
        # The columns that some row of a tile sees, and those that all see.
        "bounds": jnp.stack(
            [
                *(jnp.where(used, starts, far).min(1), jnp.where(used, ends, 0).max(1)),
                *(starts.max(1), ends.min(1)),
            ],
            axis=1,
        ),
    }
    if key_scales is not None:
        refs["scales"] = key_scales.reshape(-1)
    if page_table is not None:
        refs["table"] = page_table
    run = functools.partial(_launch, page_size=page_size, fold=fold, card=card)
    if score == "mass":
        partial = run(refs, "normaliser")
        peak = partial.max(1)
        logs = peak + jnp.log2(jnp.exp2(partial - peak[:, None]).sum(1))
        refs["normalisers"] = jnp.where(by_step(jnp.ones((rows, heads), bool)), logs, jnp.inf)
    scores = run(refs, score).reshape(spans, padded_rows, -1)
    return scores[:, :span_rows, :far].reshape(rows, far)


def _launch(
    refs: dict[str, Array],
    result: Literal["relu", "mass", "normaliser"],
    page_size: int,
    fold: int,
    card: Card,
) -> Array:
    """Scores [tiles, tile_rows, N], or log2 normalisers [tiles, N / 128, steps, 64]."""
    tiles, steps, _, head_dim = refs["q"].shape
    slots, kv_heads, _ = refs["keys"].shape
    dtype, paged, scaled = refs["q"].dtype, "table" in refs, "scales" in refs
    spans, table_width = refs["table"].shape if paged else (1, 1)
    key_tiles = cdiv(table_width * page_size, TILE_KEYS)
    piece = math.gcd(page_size, TILE_KEYS) if paged else TILE_KEYS
    tile_rows, head_steps = WGMMA_ROWS // fold, steps // kv_heads
    key_stages, q_stages = min(kv_heads, 2), min(steps, 4)
    scale_once = result == "relu" and kv_heads == 1
    flat = plgpu.Layout.WG_STRIDED((TILE_KEYS,), vec_size=1)
    ops = Intrinsics(card.interpreted)

    def body(
        refs: dict[str, Ref], out: Ref, q_buffer: Ref, key_buffer: Ref, scales: Ref, folds: Ref,
        q_ready: Ref, keys_ready: Ref,
    ) -> None:  # fmt: skip
        work = lax.axis_index("work")
        tile, key_tile = lax.div(work, key_tiles), lax.rem(work, key_tiles)
        span, first = lax.div(tile, tiles // spans), key_tile * TILE_KEYS
        columns = pl.ds(first, TILE_KEYS)
        some_from, some_to, all_from, all_to = (refs["bounds"][tile, i] for i in range(4))
        seen = (first < some_to) & (first + TILE_KEYS > some_from)
        whole = (first >= all_from) & (first + TILE_KEYS <= all_to)

        def per_row(name: str, index: Array | int) -> Shaped[Array, " 64"]:
            return plgpu.load(refs[name].at[tile, index], layout=ROWS, optimized=False)

        def per_key(kv_head: Array | int) -> Float[Array, " 128"]:
            return plgpu.load(scales.at[kv_head], layout=COLUMNS, optimized=False)

        def mask(x: Float[Array, "64 128"]) -> Float[Array, "64 128"]:
            column = plgpu.broadcasted_iota(jnp.int32, x.shape, 1, layout=MATRIX)
            start, end = (down(per_row("intervals", i) - first, x) for i in range(2))
            return jnp.where((column >= start) & (column < end), x, -jnp.inf)

        def slot_of(position: Array) -> Array:
            if not paged:
                return position
            entry = jnp.minimum(lax.div(position, page_size), table_width - 1)
            table = refs["table"].at[span]
            page = ops.take(table, entry, flat) if entry.ndim else table[entry]
            last_page = slots // page_size - 1
            return jnp.clip(page, 0, last_page) * page_size + lax.rem(position, page_size)

        def fetch_queries(step: Array | int) -> None:
            stage = lax.rem(step, q_stages)
            plgpu.copy_gmem_to_smem(refs["q"].at[tile, step], q_buffer.at[stage], q_ready.at[stage])

        def score(masked: bool) -> None:
            pieces = [slot_of(first + offset) for offset in range(0, TILE_KEYS, piece)]

            def fetch_keys(kv_head: Array | int) -> None:
                stage = lax.rem(kv_head, key_stages)
                for i, slot in enumerate(pieces):
                    plgpu.copy_gmem_to_smem(
                        refs["keys"].at[pl.ds(pl.multiple_of(slot, 8), piece), kv_head],
                        key_buffer.at[stage, pl.ds(i * piece, piece)],
                        keys_ready.at[stage],
                    )

            for stage in range(key_stages):
                fetch_keys(stage)
            for stage in range(q_stages):
                fetch_queries(stage)
            if scaled:
                vector = slot_of(first + iota(TILE_KEYS, flat)) * kv_heads
                loaded = [ops.take(refs["scales"], vector + g, flat) for g in range(kv_heads)]
                for kv_head, values in enumerate(loaded):
                    scales[kv_head] = values

            def one_head(step: Array, total: Array, kv_head: Array) -> Array:
                weight = per_row("weights", step)
                normaliser = per_row("normalisers", step) if result == "mass" else None
                stage = lax.rem(step, q_stages)
                plgpu.barrier_wait(q_ready.at[stage])
                dots = dot_rows(q_buffer.at[stage], key_buffer.at[lax.rem(kv_head, key_stages)])
                pl.when(step + q_stages < steps)(lambda: fetch_queries(step + q_stages))
                if result == "relu":
                    dots = jnp.maximum(dots, 0)
                if scaled and not scale_once:
                    dots *= across(per_key(kv_head), dots)
                dots *= down(weight, dots)
                if result == "relu":
                    return total + dots
                if normaliser is not None:
                    return total + jnp.exp2(dots - down(normaliser, dots))
                dots = mask(dots) if masked else dots
                peak = jnp.maximum(dots.max(axis=1), FLOOR)
                summed = jnp.exp2(dots - down(peak, dots)).sum(axis=1)
                out[tile, key_tile, step] = peak + jnp.log2(jnp.maximum(summed, 1e-30))
                return total

            def one_kv_head(kv_head: Array, total: Array) -> Array:
                plgpu.barrier_wait(keys_ready.at[lax.rem(kv_head, key_stages)])
                total = lax.fori_loop(
                    0,
                    head_steps,
                    lambda i, total: one_head(kv_head * head_steps + i, total, kv_head),
                    total,
                )
                pl.when(kv_head + key_stages < kv_heads)(lambda: fetch_keys(kv_head + key_stages))
                return total

            zeros = plgpu.layout_cast(jnp.zeros((WGMMA_ROWS, TILE_KEYS), jnp.float32), MATRIX)
            total = lax.fori_loop(0, kv_heads, one_kv_head, zeros)
            if result == "normaliser":
                return
            if scaled and scale_once:
                total *= across(per_key(0), total)
            if fold == 1:
                out[tile, :, columns] = mask(total)
            else:
                # JAX 0.12 refuses a plain store here for its bank conflicts, which are paid once.
                ops.put_rows(folds, iota(WGMMA_ROWS, ROWS), mask(total))
                plgpu.commit_smem()
                parts = (folds[pl.ds(i * tile_rows, tile_rows)] for i in range(fold))
                out[tile, :, columns] = functools.reduce(jnp.add, parts)

        if result == "normaliser":
            pl.when(whole)(lambda: score(masked=False))
            pl.when(seen & ~whole)(lambda: score(masked=True))
        else:
            pl.when(seen)(lambda: score(masked=True))

        @pl.when(~seen)
        def _skip() -> None:
            if result == "normaliser":
                floor = plgpu.layout_cast(jnp.full(WGMMA_ROWS, FLOOR, jnp.float32), ROWS)

                @pl.loop(0, steps)
                def _(step: Array) -> None:
                    out[tile, key_tile, step] = floor
            else:
                out[tile, :, columns] = jnp.full((tile_rows, TILE_KEYS), -jnp.inf, jnp.float32)

    shape: tuple[int, ...] = (tiles, tile_rows, key_tiles * TILE_KEYS)
    if result == "normaliser":
        shape = (tiles, key_tiles, steps, WGMMA_ROWS)
    fold_rows = WGMMA_ROWS if fold > 1 and result != "normaliser" else 1
    return launch(
        body,
        f"dsa_tile_{result}",
        card,
        {"work": tiles * key_tiles},
        out_type=jax.ShapeDtypeStruct(shape, jnp.float32),
        scratch_types=[
            operand_buffer((q_stages, WGMMA_ROWS, head_dim), dtype),
            operand_buffer((key_stages, TILE_KEYS, head_dim), dtype),
            plgpu.SMEM((kv_heads, TILE_KEYS), jnp.float32),
            plgpu.SMEM((fold_rows, TILE_KEYS), jnp.float32),
            plgpu.Barrier(num_barriers=q_stages),
            plgpu.Barrier(num_arrivals=TILE_KEYS // piece, num_barriers=key_stages),
        ],
    )(refs)
