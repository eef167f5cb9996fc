"""Index scores for rows that each read their own keys: candidate blocks, and decoding.

A CTA scores a range of one row's columns, 64 keys of one KV head at a step. The keys are wgmma's
M dimension and that KV head's query heads its N, so a row's few heads waste no arithmetic.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from dsa_jax.pallas_kernels.common.arrays import BLOCK_SIZE, cdiv, round_up
from dsa_jax.pallas_kernels.common.dispatch import Card
from dsa_jax.pallas_kernels.common.mosaic.intrinsics import Intrinsics
from dsa_jax.pallas_kernels.common.mosaic.launch import (
    PER_COLUMN,
    PER_ROW,
    WGMMA_ROWS,
    Ref,
    drop_none,
    full,
    iota,
    launch,
    matmul_nt,
    operand_buffer,
    per_column,
    per_row,
)
from dsa_jax.pallas_kernels.scoring.contract import PerRowArgs
from dsa_jax.pallas_kernels.scoring.planes import scores_from_planes

_STEP_KEYS = WGMMA_ROWS

type _Index = Int[Array, ""] | int
type _Copy = tuple[Int[Array, " 64"], Float[Array, " 64"]]  # The keys' indices and scales.
type _Carry = tuple[list[_Copy], Float[Array, " 64"]]  # Copies in flight, and the sum over heads.


def per_row_scores(args: PerRowArgs, card: Card) -> Float[Array, "R C"]:
    return scores_from_planes(_planes, args, card)


def _plan(args: PerRowArgs, card: Card) -> tuple[int, int]:
    """The columns that a CTA scores, and the stages of its copy pipeline."""
    rows, columns, kv_heads = len(args.q), args.columns, args.key_pages.shape[2]
    # As many columns as still leave every SM several CTAs.
    cta_columns = 128
    while cta_columns < min(1024, columns) and rows * columns >= 16 * cta_columns * card.sm_count:
        cta_columns *= 2
    few_ctas = rows * cdiv(columns, cta_columns) <= 2 * card.sm_count
    if few_ctas and kv_heads > 2 and args.q.dtype.itemsize == 1:
        return cta_columns, 6  # To saturate memory, each CTA must keep more bytes in flight.
    return cta_columns, 2 if kv_heads == 1 else 3


def _planes(
    args: PerRowArgs, spans: Int[Array, " R"] | None, card: Card
) -> Float[Array, "R planes padded_C"]:
    rows, heads, head_dim = args.q.shape
    pages, page_size, kv_heads, _ = args.key_pages.shape
    capacity = args.page_table.shape[1] * page_size
    span_rows = rows // len(args.page_table)
    group = heads // kv_heads
    padded_group = round_up(group, 8)  # wgmma's N is a multiple of 8.
    planes = 1 if args.score == "relu" else heads
    cta_columns, stages = _plan(args, card)
    ctas_per_row = cdiv(args.columns, cta_columns)
    steps = cta_columns // _STEP_KEYS * kv_heads
    per_thread = plgpu.Layout.WG_STRIDED((cta_columns,), vec_size=1)
    ops = Intrinsics(card.interpreted)

    def body(refs: dict[str, Ref], out: Ref, q_smem: Ref, key_smem: Ref, slot_smem: Ref) -> None:
        work = lax.axis_index("work")
        row = lax.div(work, ctas_per_row)
        first = lax.rem(work, ctas_per_row) * cta_columns
        span = refs["spans"][row] if "spans" in refs else lax.div(row, span_rows)

        def q_index(kv_head: _Index, member: Int[Array, " N"]) -> Int[Array, " N"]:
            """The index into `[R * H]` of a KV head's query heads, or -1 for padding."""
            return jnp.where(member < group, (row * kv_heads + kv_head) * group + member, -1)

        smem_row = iota(q_smem.shape[0], PER_ROW)
        queries = q_index(lax.div(smem_row, padded_group), lax.rem(smem_row, padded_group))
        ops.async_gather_rows(refs["q"], queries, q_smem)
        ops.commit_group()

        # Each column's slot is looked up once, for all KV heads. It is -1 where masked.
        position = column = first + iota(cta_columns, per_thread)
        visible = column < args.columns
        if "blocks" in refs:
            block = ops.gather(refs["blocks"].at[row], lax.div(column, BLOCK_SIZE), per_thread)
            visible &= block >= 0
            position = jnp.clip(block, 0, capacity) * BLOCK_SIZE + lax.rem(column, BLOCK_SIZE)
        visible &= position < jnp.minimum(refs["lengths"][row], capacity)
        page = ops.gather(refs["table"].at[span], lax.div(position, page_size), per_thread)
        slot = jnp.clip(page, 0, pages - 1) * page_size + lax.rem(position, page_size)
        slot = jnp.where(visible, slot, -1)
        slot_smem[...] = slot
        any_visible = slot.max() >= 0

        def start_copy(step: _Index) -> _Copy:
            """Starts to gather a step's keys. Their indices are negative where masked."""
            chunk = lax.div(jnp.minimum(step, steps - 1), kv_heads)
            chunk_slots = slot_smem.at[pl.ds(chunk * _STEP_KEYS, _STEP_KEYS)]
            slots = plgpu.load(chunk_slots, layout=PER_ROW, optimized=False)
            key_index = jnp.where(step < steps, slots * kv_heads + lax.rem(step, kv_heads), -1)
            buffer = key_smem.at[lax.rem(step, stages)]
            ops.async_gather_rows(refs["keys"], key_index, buffer)
            ops.commit_group()
            if "scales" not in refs:
                return key_index, full(_STEP_KEYS, 1, PER_ROW)
            return key_index, ops.gather(refs["scales"], key_index, PER_ROW)

        def load_weights(kv_head: _Index) -> Float[Array, " padded_group"]:
            members = iota(padded_group, PER_COLUMN)
            return ops.gather(refs["weights"], q_index(kv_head, members), PER_COLUMN)

        @pl.when(any_visible)
        def _score() -> None:
            hoisted_weights = load_weights(0) if kv_heads == 1 else None

            def score_step(step: Int[Array, ""], carry: _Carry) -> _Carry:
                ((key_index, scale), *in_flight), total = carry
                kv_head = lax.rem(step, kv_heads)
                columns = pl.ds(first + lax.div(step, kv_heads) * _STEP_KEYS, _STEP_KEYS)
                weights = load_weights(kv_head) if hoisted_weights is None else hoisted_weights
                ops.wait_group(stages - 2)
                in_flight.append(start_copy(step + stages - 1))
                first_query = pl.multiple_of(kv_head * padded_group, 8)
                queries = q_smem.at[pl.ds(first_query, padded_group)]
                kq = matmul_nt(key_smem.at[lax.rem(step, stages)], queries)
                if args.score == "relu":
                    summed = (jnp.maximum(kq, 0) * per_column(weights, kq)).sum(axis=1) * scale
                    total = jnp.where(kv_head == 0, summed, total + summed)

                    @pl.when(kv_head == kv_heads - 1)
                    def _() -> None:
                        scores = jnp.where(key_index >= 0, total, -jnp.inf)
                        out[row, 0, columns] = scores.astype(out.dtype)
                else:
                    logits = kq * per_column(weights, kq) * per_row(scale, kq)
                    logits = jnp.where(per_row(key_index, kq) >= 0, logits, -jnp.inf)
                    target = out.at[row, pl.ds(kv_head * group, group), columns]
                    ops.store_transposed(target, logits)
                return in_flight, total

            zeros = full(_STEP_KEYS, 0, PER_ROW)
            in_flight = [start_copy(step) for step in range(stages - 1)]
            lax.fori_loop(0, steps, score_step, (in_flight, zeros))

        ops.wait_group(0)

        @pl.when(~any_visible)
        def _fill_masked() -> None:
            @pl.loop(0, planes)
            def _(plane: Int[Array, ""]) -> None:
                masked = full(cta_columns, -jnp.inf, per_thread).astype(out.dtype)
                out[row, plane, pl.ds(first, cta_columns)] = masked

    kernel = launch(
        body,
        "dsa_row_scores",
        card,
        {"work": rows * ctas_per_row},
        out_type=jax.ShapeDtypeStruct((rows, planes, ctas_per_row * cta_columns), args.plane_dtype),
        scratch_types=[
            operand_buffer((round_up(kv_heads * padded_group, 64), head_dim), args.q.dtype),
            operand_buffer((stages, _STEP_KEYS, head_dim), args.q.dtype),
            plgpu.SMEM((cta_columns,), jnp.int32),
        ],
    )
    operands = {
        "q": args.q.reshape(-1, head_dim),
        "weights": args.weights.ravel(),
        "keys": args.key_pages.reshape(-1, head_dim),
        "scales": None if args.key_scales is None else args.key_scales.reshape(-1),
        "table": args.page_table,
        "blocks": args.blocks,
        "lengths": args.lengths,
        "spans": spans,
    }
    return kernel(drop_none(operands))
