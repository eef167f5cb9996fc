"""Scores and selects a chunk of rows at a time, so that the scores stay within a memory budget."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from dsa_jax.pallas_kernels.common.arrays import BLOCK_SIZE, cdiv, empty_after, slice_rows
from dsa_jax.pallas_kernels.indexer.rules import Selection, SelectionRules
from dsa_jax.pallas_kernels.scoring import candidate_scores, paged_scores
from dsa_jax.pallas_kernels.scoring.reference import block_positions
from dsa_jax.pallas_kernels.selection import candidate_blocks, top_k

_FEW_SCORES = 1 << 18


@functools.partial(jax.jit, static_argnames=("num_blocks", "rules"))
def select_from_all_keys(
    q: Float[Array, "R H D"],
    key_pages: Float[Array, "pages P *G D"],
    key_scales: Float[Array, "pages P *G"] | None,
    weights: Float[Array, "R H"],
    page_table: Int[Array, "S W"],
    lengths: Int[Array, " R"],
    publish_rows: Int[Array, " published"] | None,
    num_blocks: int | None,
    rules: SelectionRules,
) -> Selection:
    """Implements `select_source` for checked arguments."""
    keys_per_page, ratio = key_pages.shape[1], rules.compress_ratio
    width = page_table.shape[1] * keys_per_page

    def select_chunk(
        result: Selection,
        first_row: Int[Array, ""],
        table: Int[Array, "spans W"],
        q: Float[Array, "rows H D"],
        weights: Float[Array, "rows H"],
        lengths: Int[Array, " rows"],
    ) -> Selection:
        scores = paged_scores(
            q, key_pages, weights, table, lengths // ratio, key_scales=key_scales,
            score=rules.score, fill=False, implementation=rules.implementation,
        ).astype(rules.score_dtype)  # fmt: skip
        # XLA fuses a pass over a few scores with their last kernel, where a scatter is a launch.
        columns = jnp.arange(width, dtype=jnp.int32)[None] if scores.size <= _FEW_SCORES else None
        scores = rules.final_scores(scores, columns, lengths)
        ends = rules.selectable_keys(lengths)
        keys = top_k(scores, rules.k // ratio, ends=ends, implementation=rules.implementation)
        tokens = rules.keys_to_tokens(keys, table, lengths, keys_per_page)
        result = _store_tokens(result, tokens, first_row)
        if result.blocks is None:
            return result
        publish = functools.partial(
            candidate_blocks, num_blocks=result.blocks.shape[1], implementation=rules.implementation
        )
        if publish_rows is None:
            blocks = _store_rows(result.blocks, publish(scores, ends), first_row)
        else:
            local = jnp.clip(publish_rows - first_row, 0, len(q) - 1)
            in_chunk = (local + first_row == publish_rows)[:, None]
            blocks = jnp.where(in_chunk, publish(scores[local], ends[local]), result.blocks)
        return result._replace(blocks=blocks)

    result = _empty_selection(q, rules.k)
    if num_blocks is not None and publish_rows is None:
        result = result._replace(blocks=empty_after((len(q), num_blocks), jnp.int32, q))
    elif num_blocks is not None and publish_rows is not None:
        result = result._replace(blocks=jnp.full((len(publish_rows), num_blocks), -1, jnp.int32))
    per_row = q, weights, jnp.clip(lengths, 0, width * ratio)
    max_rows = rules.memory_budget // (4 * width)
    return _for_each_chunk(select_chunk, result, page_table, per_row, max_rows)


@functools.partial(jax.jit, static_argnames="rules")
def select_from_blocks(
    q: Float[Array, "R H D"],
    key_pages: Float[Array, "pages P *G D"],
    key_scales: Float[Array, "pages P *G"] | None,
    weights: Float[Array, "R H"],
    page_table: Int[Array, "S W"],
    blocks: Int[Array, "R num_blocks"],
    lengths: Int[Array, " R"],
    rules: SelectionRules,
) -> Selection:
    """Implements `select_consumer` for checked arguments."""
    keys_per_page, ratio = key_pages.shape[1], rules.compress_ratio

    def select_chunk(
        result: Selection,
        first_row: Int[Array, ""],
        table: Int[Array, "spans W"],
        q: Float[Array, "rows H D"],
        weights: Float[Array, "rows H"],
        blocks: Int[Array, "rows num_blocks"],
        lengths: Int[Array, " rows"],
    ) -> Selection:
        scores = candidate_scores(
            q, key_pages, weights, table, blocks, lengths // ratio, key_scales=key_scales,
            score=rules.score, score_dtype=rules.score_dtype, implementation=rules.implementation,
        )  # fmt: skip
        candidate_keys = block_positions(blocks)
        scores = rules.final_scores(scores, candidate_keys, lengths)
        # Blocks ascend, so the columns that a row sees are a prefix.
        first_keys = candidate_keys[:, ::BLOCK_SIZE]
        visible = jnp.clip(rules.selectable_keys(lengths)[:, None] - first_keys, 0, BLOCK_SIZE)
        ends = jnp.where(blocks >= 0, visible, 0).sum(1)
        columns = top_k(scores, rules.k // ratio, ends=ends, implementation=rules.implementation)
        block_starts = jnp.take_along_axis(first_keys, columns // BLOCK_SIZE, axis=1, mode="clip")
        keys = jnp.where(columns >= 0, block_starts + columns % BLOCK_SIZE, -1)
        tokens = rules.keys_to_tokens(keys, table, lengths, keys_per_page)
        return _store_tokens(result, tokens, first_row)

    capacity = page_table.shape[1] * keys_per_page * ratio
    per_row = q, weights, blocks, jnp.clip(lengths, 0, capacity)
    max_rows = rules.memory_budget // (4 * BLOCK_SIZE * blocks.shape[1])
    result = _empty_selection(q, rules.k)
    return _for_each_chunk(select_chunk, result, page_table, per_row, max_rows)


def _empty_selection(q: Float[Array, "R H D"], k: int) -> Selection:
    empty = empty_after((len(q), k), jnp.int32, q)
    return Selection(empty, empty)


def _store_rows(
    whole: Int[Array, "R K"], chunk: Int[Array, "rows K"], first_row: Int[Array, ""]
) -> Int[Array, "R K"]:
    return lax.dynamic_update_slice_in_dim(whole, chunk, first_row, axis=0)


def _store_tokens(whole: Selection, chunk: Selection, first_row: Int[Array, ""]) -> Selection:
    return whole._replace(
        positions=_store_rows(whole.positions, chunk.positions, first_row),
        slots=_store_rows(whole.slots, chunk.slots, first_row),
    )


def _for_each_chunk(
    update: Callable[..., Selection],
    result: Selection,
    page_table: Int[Array, "S W"],
    per_row: tuple[Shaped[Array, "R ..."], ...],
    max_rows: int,
) -> Selection:
    """Runs `result = update(result, first_row, table, *per_row)` on chunks of up to `max_rows`.

    A chunk is several whole spans, or part of one. A last chunk overlaps the one before it, so
    nothing is padded.
    """
    spans, max_rows = len(page_table), max(max_rows, 1)
    span_rows = len(per_row[0]) // spans
    chunks_per_span = cdiv(span_rows, max_rows)
    span_groups = cdiv(spans, max(max_rows // span_rows, 1))
    chunk_rows, chunk_spans = cdiv(span_rows, chunks_per_span), cdiv(spans, span_groups)

    def run_chunk(i: Int[Array, ""], result: Selection) -> Selection:
        span = jnp.minimum(i // chunks_per_span * chunk_spans, spans - chunk_spans)
        span_start = span * span_rows
        row_in_span = jnp.minimum(i % chunks_per_span * chunk_rows, span_rows - chunk_rows)
        first_row = span_start + row_in_span
        table = lax.dynamic_slice_in_dim(page_table, span, chunk_spans)
        rows = [slice_rows(x, first_row, chunk_spans * chunk_rows) for x in per_row]
        return update(result, first_row, table, *rows)

    if chunks_per_span * span_groups == 1:
        return update(result, jnp.int32(0), page_table, *per_row)
    return lax.fori_loop(0, chunks_per_span * span_groups, run_chunk, result)
