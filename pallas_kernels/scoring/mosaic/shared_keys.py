"""Index scores for many rows that read the same keys.

A CTA holds a *chunk* of 128 keys, and streams a *pack* of up to 64 rows past them one head at a
time, so the sum over heads stays in registers. A smaller pack *folds* several heads into wgmma's
64 rows. "mass" takes two launches: one for each head's softmax normalizer, and one for the sum.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int, Shaped

from dsa_jax.pallas_kernels.common.arrays import LOG2_E, MIN_LOGIT, cdiv, pad_axis, round_up
from dsa_jax.pallas_kernels.common.dispatch import Card
from dsa_jax.pallas_kernels.common.mosaic.intrinsics import Intrinsics
from dsa_jax.pallas_kernels.common.mosaic.launch import (
    MATRIX,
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
from dsa_jax.pallas_kernels.scoring.contract import SharedKeyArgs

_CHUNK_KEYS = 128

type _Index = Int[Array, ""] | int
type _Scores = Float[Array, "64 128"]


def shared_key_scores(args: SharedKeyArgs, card: Card) -> Float[Array, "R N"]:
    """Rearranges the queries into the kernel's steps, and launches it once or twice."""
    rows, heads, _ = args.q.shape
    _, page_size, kv_heads, head_dim = args.key_pages.shape
    spans, table_width = (1, 1) if args.page_table is None else args.page_table.shape
    span_rows, group, width = rows // spans, heads // kv_heads, table_width * page_size
    pack_rows = min(WGMMA_ROWS, max(8, 1 << (span_rows - 1).bit_length()))
    fold = WGMMA_ROWS // pack_rows
    padded_rows = round_up(span_rows, pack_rows)

    def by_pack(x: Shaped[Array, "R ..."]) -> Shaped[Array, "packs pack_rows ..."]:
        x = pad_axis(x.reshape(spans, span_rows, *x.shape[1:]), 1, padded_rows)
        return x.reshape(-1, pack_rows, *x.shape[2:])

    def by_step(x: Shaped[Array, "R H ..."]) -> Shaped[Array, "packs steps 64 ..."]:
        """A step is `fold` heads of one KV head, for each of a pack's rows."""
        rest = x.shape[2:]
        x = by_pack(pad_axis(x.reshape(rows, kv_heads, group, *rest), 2, round_up(group, fold)))
        return jnp.moveaxis(x, 1, 3).reshape(len(x), -1, WGMMA_ROWS, *rest)

    starts, ends = by_pack(args.starts), by_pack(args.ends)
    nonempty = ends > starts
    # The range of columns that any row of a pack sees, and the range that all of its rows see.
    union = jnp.where(nonempty, starts, width).min(1), jnp.where(nonempty, ends, 0).max(1)
    intersection = starts.max(1), ends.min(1)
    # TMA copies 8 keys at a time. Only the single page of packed keys can need this padding.
    key_pages = pad_axis(args.key_pages, 1, round_up(page_size, 8))
    operands = drop_none(
        {
            "q": by_step(args.q),
            "weights": by_step(args.weights if args.score == "relu" else args.weights * LOG2_E),
            "keys": key_pages.reshape(-1, kv_heads, head_dim),
            "scales": None if args.key_scales is None else args.key_scales.reshape(-1),
            "table": args.page_table,
            "intervals": jnp.tile(jnp.stack([starts, ends], 1), fold),
            "bounds": jnp.stack([*union, *intersection], axis=1),
        }
    )
    if args.score == "mass":
        chunk_lse = _launch(operands, "normaliser", page_size, fold, False, card)
        firsts = _CHUNK_KEYS * jnp.arange(chunk_lse.shape[1])
        is_written = (firsts < union[1][:, None]) & (firsts + _CHUNK_KEYS > union[0][:, None])
        chunk_lse = jnp.where(is_written[:, :, None, None], chunk_lse, MIN_LOGIT)
        max_lse = chunk_lse.max(1)
        lse = max_lse + jnp.log2(jnp.exp2(chunk_lse - max_lse[:, None]).sum(1))
        # An infinite normalizer makes the padding heads add nothing.
        operands["normalisers"] = jnp.where(by_step(jnp.ones((rows, heads), bool)), lse, jnp.inf)
    scores = _launch(operands, args.score, page_size, fold, args.fill, card)
    return scores.reshape(spans, padded_rows, -1)[:, :span_rows, :width].reshape(rows, width)


def _launch(
    operands: dict[str, Shaped[Array, "..."]],
    mode: str,
    page_size: int,
    fold: int,
    fill: bool,
    card: Card,
) -> Float[Array, "packs ..."]:
    """Runs one pass over the keys.

    Modes "relu" and "mass" return scores `[packs, pack_rows, N]`. Mode "normaliser" returns each
    chunk's base-2 log-sum-exp, `[packs, chunks, steps, 64]`. A chunk that no row of a pack sees
    gets -inf with `fill`, and is otherwise not written.
    """
    packs, steps, _, head_dim = operands["q"].shape
    slots, kv_heads, _ = operands["keys"].shape
    dtype = operands["q"].dtype
    paged, scaled = "table" in operands, "scales" in operands
    spans, table_width = operands["table"].shape if paged else (1, 1)
    chunks = cdiv(table_width * page_size, _CHUNK_KEYS)
    # One TMA copy must stay within a page.
    copy_keys = math.gcd(page_size, _CHUNK_KEYS) if paged else _CHUNK_KEYS
    pack_rows, steps_per_kv_head = WGMMA_ROWS // fold, steps // kv_heads
    # Folding has a buffer of its own. Beside four stages, it would leave an SM one CTA fewer.
    key_stages, q_stages = min(kv_heads, 2), min(steps, 2 if fold > 1 and mode == "relu" else 4)
    scale_after_sum = mode == "relu" and kv_heads == 1  # All heads then share a key's scale.
    per_thread = plgpu.Layout.WG_STRIDED((_CHUNK_KEYS,), vec_size=1)
    ops = Intrinsics(card.interpreted)

    def body(
        refs: dict[str, Ref], out: Ref, q_smem: Ref, key_smem: Ref, scale_smem: Ref,
        fold_smem: Ref, q_full: Ref, keys_full: Ref,
    ) -> None:  # fmt: skip
        work = lax.axis_index("work")
        pack, chunk = lax.div(work, chunks), lax.rem(work, chunks)
        span, first = lax.div(pack, packs // spans), chunk * _CHUNK_KEYS
        columns = pl.ds(first, _CHUNK_KEYS)
        any_start, any_end, all_start, all_end = (refs["bounds"][pack, i] for i in range(4))
        any_visible = (first < any_end) & (first + _CHUNK_KEYS > any_start)
        all_visible = (first >= all_start) & (first + _CHUNK_KEYS <= all_end)

        def load_per_row(name: str, index: _Index) -> Shaped[Array, " 64"]:
            return plgpu.load(refs[name].at[pack, index], layout=PER_ROW, optimized=False)

        def load_scales(kv_head: _Index) -> Float[Array, " 128"]:
            return plgpu.load(scale_smem.at[kv_head], layout=PER_COLUMN, optimized=False)

        def mask(x: _Scores) -> _Scores:
            column = plgpu.broadcasted_iota(jnp.int32, x.shape, 1, layout=MATRIX)
            start, end = (per_row(load_per_row("intervals", i) - first, x) for i in range(2))
            return jnp.where((column >= start) & (column < end), x, -jnp.inf)

        def slot_of(position: Int[Array, "*N"]) -> Int[Array, "*N"]:
            if not paged:
                return position
            entry = jnp.minimum(lax.div(position, page_size), table_width - 1)
            table = refs["table"].at[span]
            page = ops.gather(table, entry, per_thread) if entry.ndim else table[entry]
            last_page = slots // page_size - 1
            return jnp.clip(page, 0, last_page) * page_size + lax.rem(position, page_size)

        def copy_queries(step: _Index) -> None:
            stage = lax.rem(step, q_stages)
            plgpu.copy_gmem_to_smem(refs["q"].at[pack, step], q_smem.at[stage], q_full.at[stage])

        def score_chunk(masked: bool) -> None:
            first_slots = [slot_of(first + i) for i in range(0, _CHUNK_KEYS, copy_keys)]

            def copy_key_head(kv_head: _Index) -> None:
                stage = lax.rem(kv_head, key_stages)
                for i, slot in enumerate(first_slots):
                    plgpu.copy_gmem_to_smem(
                        refs["keys"].at[pl.ds(pl.multiple_of(slot, 8), copy_keys), kv_head],
                        key_smem.at[stage, pl.ds(i * copy_keys, copy_keys)],
                        keys_full.at[stage],
                    )

            for stage in range(key_stages):
                copy_key_head(stage)
            for stage in range(q_stages):
                copy_queries(stage)
            if scaled:
                index = slot_of(first + iota(_CHUNK_KEYS, per_thread)) * kv_heads
                # All loads come before the stores, so that they are in flight together.
                scales = [
                    ops.gather(refs["scales"], index + g, per_thread) for g in range(kv_heads)
                ]
                for kv_head, values in enumerate(scales):
                    scale_smem[kv_head] = values

            def add_step(step: Int[Array, ""], total: _Scores, kv_head: Int[Array, ""]) -> _Scores:
                weights = load_per_row("weights", step)
                lse = load_per_row("normalisers", step) if mode == "mass" else None
                stage = lax.rem(step, q_stages)
                plgpu.barrier_wait(q_full.at[stage])
                qk = matmul_nt(q_smem.at[stage], key_smem.at[lax.rem(kv_head, key_stages)])
                pl.when(step + q_stages < steps)(lambda: copy_queries(step + q_stages))
                if mode == "relu":
                    qk = jnp.maximum(qk, 0)
                if scaled and not scale_after_sum:
                    qk *= per_column(load_scales(kv_head), qk)
                qk *= per_row(weights, qk)
                if mode == "relu":
                    return total + qk
                if lse is not None:
                    return total + jnp.exp2(qk - per_row(lse, qk))
                qk = mask(qk) if masked else qk
                row_max = jnp.maximum(qk.max(axis=1), MIN_LOGIT)
                row_sum = jnp.exp2(qk - per_row(row_max, qk)).sum(axis=1)
                out[pack, chunk, step] = row_max + jnp.log2(jnp.maximum(row_sum, 1e-30))
                return total

            def add_kv_head(kv_head: Int[Array, ""], total: _Scores) -> _Scores:
                plgpu.barrier_wait(keys_full.at[lax.rem(kv_head, key_stages)])
                total = lax.fori_loop(
                    0,
                    steps_per_kv_head,
                    lambda i, total: add_step(kv_head * steps_per_kv_head + i, total, kv_head),
                    total,
                )
                more_heads = kv_head + key_stages < kv_heads
                pl.when(more_heads)(lambda: copy_key_head(kv_head + key_stages))
                return total

            zeros = full((WGMMA_ROWS, _CHUNK_KEYS), 0, MATRIX)
            total = lax.fori_loop(0, kv_heads, add_kv_head, zeros)
            if mode == "normaliser":
                return
            if scaled and scale_after_sum:
                total *= per_column(load_scales(0), total)
            if fold == 1:
                out[pack, :, columns] = mask(total)
                return
            # Folded heads lie in different threads, so they are summed through shared memory.
            # JAX 0.12 refuses a plain store here for its bank conflicts, which are paid only once.
            ops.scatter_rows(fold_smem, iota(WGMMA_ROWS, PER_ROW), mask(total))
            plgpu.commit_smem()
            parts = (fold_smem[pl.ds(i * pack_rows, pack_rows)] for i in range(fold))
            out[pack, :, columns] = functools.reduce(jnp.add, parts)

        if mode == "normaliser":
            pl.when(all_visible)(lambda: score_chunk(masked=False))
            pl.when(any_visible & ~all_visible)(lambda: score_chunk(masked=True))
        else:
            pl.when(any_visible)(lambda: score_chunk(masked=True))

        if fill:

            @pl.when(~any_visible)
            def _fill_masked() -> None:
                out[pack, :, columns] = jnp.full((pack_rows, _CHUNK_KEYS), -jnp.inf, jnp.float32)

    out_shape: tuple[int, ...] = (packs, pack_rows, chunks * _CHUNK_KEYS)
    if mode == "normaliser":
        out_shape = (packs, chunks, steps, WGMMA_ROWS)
    fold_rows = WGMMA_ROWS if fold > 1 and mode != "normaliser" else 1
    kernel = launch(
        body,
        f"dsa_tile_{mode}",
        card,
        {"work": packs * chunks},
        out_type=jax.ShapeDtypeStruct(out_shape, jnp.float32),
        scratch_types=[
            operand_buffer((q_stages, WGMMA_ROWS, head_dim), dtype),
            operand_buffer((key_stages, _CHUNK_KEYS, head_dim), dtype),
            plgpu.SMEM((kv_heads, _CHUNK_KEYS), jnp.float32),
            plgpu.SMEM((fold_rows, _CHUNK_KEYS), jnp.float32),
            plgpu.Barrier(num_barriers=q_stages),
            plgpu.Barrier(num_arrivals=_CHUNK_KEYS // copy_keys, num_barriers=key_stages),
        ],
    )
    return kernel(operands)
