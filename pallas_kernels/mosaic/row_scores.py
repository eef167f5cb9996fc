"""Index scores for rows that each read their own keys: candidate blocks, and decoding.

Keys are wgmma's left operand and a KV head's query heads its columns, so a row's few heads waste
no arithmetic.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from dsa_jax.pallas_kernels.common.arrays import BLOCK_SIZE, cdiv, round_up
from dsa_jax.pallas_kernels.common.dispatch import Card
from dsa_jax.pallas_kernels.mosaic.intrinsics import Intrinsics
from dsa_jax.pallas_kernels.mosaic.launch import (
    COLUMNS,
    ROWS,
    Ref,
    across,
    dot_rows,
    down,
    iota,
    launch,
    operand_buffer,
)
from dsa_jax.pallas_kernels.scoring_reference import Score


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
) -> Float[Array, "R planes padded_C"]:
    """One plane of ReLU scores, or a plane of logits for each head."""
    rows, heads, head_dim = q.shape
    pages, page_size, kv_heads, _ = key_pages.shape
    capacity = page_table.shape[1] * page_size
    group = heads // kv_heads
    width = round_up(group, 8)
    planes = 1 if score == "relu" else heads
    step_keys, stages = 64, 2 if kv_heads == 1 else 3
    # A thread block's share of a row: as long as leaves every SM several blocks.
    part_columns = 128
    while part_columns < min(1024, columns) and (
        rows * columns >= 2 * part_columns * 8 * card.sm_count
    ):
        part_columns *= 2
    parts = cdiv(columns, part_columns)
    if kv_heads > 2 and q.dtype.itemsize == 1 and rows * parts <= 2 * card.sm_count:
        stages = 6  # With few thread blocks, each must keep more in flight.
    steps = part_columns // step_keys * kv_heads
    flat = plgpu.Layout.WG_STRIDED((part_columns,), vec_size=1)
    ops = Intrinsics(card.interpreted)

    def body(refs: dict[str, Ref], out: Ref, q_buffer: Ref, key_buffer: Ref, slots: Ref) -> None:
        work = lax.axis_index("work")
        row, first = lax.div(work, parts), lax.rem(work, parts) * part_columns
        span = refs["spans"][row] if "spans" in refs else lax.div(row, rows // len(page_table))

        def vectors(kv_head: Array | int, column: Int[Array, " N"]) -> Int[Array, " N"]:
            """Of q. A KV head's columns are padded to whole tiles, with -1."""
            return jnp.where(column < group, (row * kv_heads + kv_head) * group + column, -1)

        held = iota(q_buffer.shape[0], ROWS)
        ops.copy_rows(refs["q"], vectors(lax.div(held, width), lax.rem(held, width)), q_buffer)
        ops.end_group()

        position = column = first + iota(part_columns, flat)
        valid = column < columns
        if blocks is not None:
            block = ops.take(refs["blocks"].at[row], lax.div(column, BLOCK_SIZE), flat)
            valid &= block >= 0
            position = jnp.clip(block, 0, capacity) * BLOCK_SIZE + lax.rem(column, BLOCK_SIZE)
        valid &= position < jnp.minimum(refs["lengths"][row], capacity)
        page = ops.take(refs["table"].at[span], lax.div(position, page_size), flat)
        slot = jnp.clip(page, 0, pages - 1) * page_size + lax.rem(position, page_size)
        slot = jnp.where(valid, slot, -1)
        slots[...] = slot
        any_valid = slot.max() >= 0

        def sources(step: Array | int) -> Int[Array, " N"]:
            """The key vectors of one KV head for a tile of columns; negative where masked."""
            tile = lax.div(jnp.minimum(step, steps - 1), kv_heads)
            held = plgpu.load(
                slots.at[pl.ds(tile * step_keys, step_keys)], layout=ROWS, optimized=False
            )
            return jnp.where(step < steps, held * kv_heads + lax.rem(step, kv_heads), -1)

        def fetch(step: Array | int) -> tuple[Array, Array]:
            source = sources(step)
            ops.copy_rows(refs["keys"], source, key_buffer.at[lax.rem(step, stages)])
            ops.end_group()
            if key_scales is None:
                return source, plgpu.layout_cast(jnp.ones(step_keys, jnp.float32), ROWS)
            return source, ops.take(refs["scales"], source, ROWS)

        def head_weights(kv_head: Array | int) -> Float[Array, " width"]:
            return ops.take(refs["weights"], vectors(kv_head, iota(width, COLUMNS)), COLUMNS)

        @pl.when(any_valid)
        def _score() -> None:
            only_weights = head_weights(0) if kv_heads == 1 else None

            def one_step(step: Array, carry: tuple[list, Array]) -> tuple[list, Array]:
                ((source, scale), *ahead), total = carry
                kv_head = lax.rem(step, kv_heads)
                tile = pl.ds(first + lax.div(step, kv_heads) * step_keys, step_keys)
                weight = head_weights(kv_head) if only_weights is None else only_weights
                ops.wait_groups(stages - 2)
                ahead.append(fetch(step + stages - 1))
                queries = q_buffer.at[pl.ds(pl.multiple_of(kv_head * width, 8), width)]
                dots = dot_rows(key_buffer.at[lax.rem(step, stages)], queries)
                if score == "relu":
                    summed = (jnp.maximum(dots, 0) * across(weight, dots)).sum(axis=1) * scale
                    total = jnp.where(kv_head == 0, summed, total + summed)

                    @pl.when(kv_head == kv_heads - 1)
                    def _() -> None:
                        out[row, 0, tile] = jnp.where(source >= 0, total, -jnp.inf)
                else:
                    logits = dots * across(weight, dots) * down(scale, dots)
                    logits = jnp.where(down(source, dots) >= 0, logits, -jnp.inf)
                    ops.put_transposed(out.at[row, pl.ds(kv_head * group, group), tile], logits)
                return ahead, total

            zeros = plgpu.layout_cast(jnp.zeros(step_keys, jnp.float32), ROWS)
            lax.fori_loop(0, steps, one_step, ([fetch(step) for step in range(stages - 1)], zeros))

        ops.wait_groups(0)

        @pl.when(~any_valid)
        def _skip() -> None:
            @pl.loop(0, planes)
            def _(plane: Array) -> None:
                masked = plgpu.layout_cast(jnp.full(part_columns, -jnp.inf, jnp.float32), flat)
                out[row, plane, pl.ds(first, part_columns)] = masked

    refs = {
        "q": q.reshape(-1, head_dim),
        "weights": weights.ravel(),
        "keys": key_pages.reshape(-1, head_dim),
        "scales": None if key_scales is None else key_scales.reshape(-1),
        "table": page_table,
        "blocks": blocks,
        "lengths": lengths,
        "spans": spans,
    }
    return launch(
        body,
        "dsa_row_scores",
        card,
        {"work": rows * parts},
        out_type=jax.ShapeDtypeStruct((rows, planes, parts * part_columns), jnp.float32),
        scratch_types=[
            operand_buffer((round_up(kv_heads * width, 64), head_dim), q.dtype),
            operand_buffer((stages, step_keys, head_dim), q.dtype),
            plgpu.SMEM((part_columns,), jnp.int32),
        ],
    )({name: x for name, x in refs.items() if x is not None})
