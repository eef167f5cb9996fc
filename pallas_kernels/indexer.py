"""From queries to selected tokens in one call, for a source layer and for a consumer.

`lengths`, `k`, `keep_first`, `keep_last` and the results count tokens. At `compress_ratio=2` a
key stands for two neighbouring tokens, a page of keys for a page of twice as many tokens, and
selecting a key selects both. An unpaired last token has no key: only `keep_last` selects it.

A caller that holds only some of the heads passes `sum_scores`, which adds the other heads' scores
to each chunk before anything is selected.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from dsa_jax.errors import RefusalError
from dsa_jax.pallas_kernels.common.arrays import BLOCK_SIZE, blank, cdiv, check_count, slice_rows
from dsa_jax.pallas_kernels.common.dispatch import Implementation, choose_backend
from dsa_jax.pallas_kernels.scoring import candidate_scores, check_paged, paged_scores
from dsa_jax.pallas_kernels.scoring_reference import Score, block_positions
from dsa_jax.pallas_kernels.selection import MAX_K, candidate_blocks, top_k

MEMORY_BUDGET = 512 << 20

type SumScores = Callable[[Float[Array, "rows C"]], Float[Array, "rows C"]]


class Selection(NamedTuple):
    """Ascending by position, and padded with -1."""

    positions: Int[Array, "R k"]
    slots: Int[Array, "R k"]
    blocks: Int[Array, "published num_blocks"] | None = None


@dataclasses.dataclass(frozen=True)
class _Rules:
    k: int
    compress_ratio: int
    keep_first: int
    keep_last: int
    memory_budget: int
    score: Score
    sum_scores: SumScores | None
    implementation: Implementation | None

    def __post_init__(self) -> None:
        check_count("compress_ratio", self.compress_ratio, 2)
        check_count("k", self.k, MAX_K * self.compress_ratio)
        if self.k % self.compress_ratio:
            raise RefusalError(f"k must be even at compress_ratio=2, not {self.k}")
        check_count("keep_first", self.keep_first, 1 << 20, least=0)
        check_count("keep_last", self.keep_last, 1 << 20, least=0)
        check_count("memory_budget", self.memory_budget, 1 << 50)
        choose_backend(self.implementation)

    def selectable(self, lengths: Int[Array, " R"]) -> Int[Array, " R"]:
        """The keys that a row has, and the place of its unpaired token if that is kept."""
        ratio = self.compress_ratio
        return cdiv(lengths, ratio) if self.keep_last else lengths // ratio

    def finish(
        self, scores: Float[Array, "R C"], keys: Int[Array, "#R C"], lengths: Int[Array, " R"]
    ) -> Float[Array, "R C"]:
        """The final scores. Kept keys beat all others: the first ones, and then the newest."""
        if self.sum_scores is not None:
            scores = self.sum_scores(scores)
        if not (self.keep_first or self.keep_last):
            return scores
        ratio, count = self.compress_ratio, self.selectable(lengths)[:, None]
        first = keys * ratio < self.keep_first
        last = (keys + 1) * ratio > lengths[:, None] - self.keep_last
        rank = jnp.where(first, keys, self.keep_first + count - keys)
        lifted = lax.bitcast_convert_type(0x7F7FFFFF - rank, jnp.float32)
        return jnp.where((first | last) & (keys >= 0) & (keys < count), lifted, scores)

    def tokens(
        self, keys: Int[Array, "R K"], table: Int[Array, "S W"], lengths: Array, page_keys: int
    ) -> Selection:
        ratio = self.compress_ratio
        positions = (keys[..., None] * ratio + jnp.arange(ratio, dtype=jnp.int32)).reshape(
            -1, self.k
        )
        valid = (positions >= 0) & (positions < lengths[:, None])
        entries, offsets = jnp.divmod(positions, page_keys * ratio)
        pages = jnp.take_along_axis(table, entries.reshape(len(table), -1), axis=1, mode="clip")
        slots = pages.reshape(positions.shape) * (page_keys * ratio) + offsets
        return Selection(jnp.where(valid, positions, -1), jnp.where(valid, slots, -1))


def select_source(
    q: Float[Array, "R H D"],
    key_pages: Float[Array, "pages P *G D"],
    weights: Float[Array, "R H"],
    page_table: Int[Array, "S W"],
    lengths: Int[Array, " R"],
    k: int,
    *,
    key_scales: Float[Array, "pages P *G"] | None = None,
    num_blocks: int | None = 2048,
    publish_rows: Int[Array, " published"] | None = None,
    score: Score = "relu",
    compress_ratio: int = 1,
    keep_first: int = 0,
    keep_last: int = 0,
    memory_budget: int = MEMORY_BUDGET,
    sum_scores: SumScores | None = None,
    implementation: Implementation | None = None,
) -> Selection:
    """Scores every key, selects k tokens a row, and publishes blocks for consumers.

    Blocks are published for all rows, for `publish_rows` alone (in that order), or, with
    `num_blocks=None`, for none. At most `memory_budget` bytes of scores exist at a time, or one
    row's if that is more.
    """
    axes, _, _ = check_paged(q, key_pages, key_scales, weights, page_table, lengths, score)
    rules = _Rules(
        k, compress_ratio, keep_first, keep_last, memory_budget, score, sum_scores, implementation
    )
    if num_blocks is not None:
        check_count("num_blocks", num_blocks, MAX_K)
    if publish_rows is not None:
        axes.check("publish_rows", publish_rows, "published", jnp.int32)
        if num_blocks is None:
            raise RefusalError("publish_rows needs num_blocks")
    return _source(
        q, key_pages, key_scales, weights, page_table, lengths, publish_rows, num_blocks, rules
    )


def select_consumer(
    q: Float[Array, "R H D"],
    key_pages: Float[Array, "pages P *G D"],
    weights: Float[Array, "R H"],
    page_table: Int[Array, "S W"],
    blocks: Int[Array, "R num_blocks"],
    lengths: Int[Array, " R"],
    k: int,
    *,
    key_scales: Float[Array, "pages P *G"] | None = None,
    score: Score = "relu",
    compress_ratio: int = 1,
    keep_first: int = 0,
    keep_last: int = 0,
    memory_budget: int = MEMORY_BUDGET,
    sum_scores: SumScores | None = None,
    implementation: Implementation | None = None,
) -> Selection:
    """Selects k tokens a row from the blocks that a source published for the same lengths.

    Where the page table holds no more keys than `blocks` can name, a source has published every
    block, so `blocks` is not read.
    """
    axes, _, _ = check_paged(q, key_pages, key_scales, weights, page_table, lengths, score)
    axes.check("blocks", blocks, "rows num_blocks", jnp.int32)
    rules = _Rules(
        k, compress_ratio, keep_first, keep_last, memory_budget, score, sum_scores, implementation
    )
    if axes["max_pages"] * axes["page_size"] <= axes["num_blocks"] * BLOCK_SIZE:
        return _source(q, key_pages, key_scales, weights, page_table, lengths, None, None, rules)
    return _consumer(q, key_pages, key_scales, weights, page_table, blocks, lengths, rules)


@functools.partial(jax.jit, static_argnames=("num_blocks", "rules"))
def _source(
    q: Float[Array, "R H D"],
    key_pages: Float[Array, "pages P *G D"],
    key_scales: Float[Array, "pages P *G"] | None,
    weights: Float[Array, "R H"],
    page_table: Int[Array, "S W"],
    lengths: Int[Array, " R"],
    publish_rows: Int[Array, " published"] | None,
    num_blocks: int | None,
    rules: _Rules,
) -> Selection:
    page_keys, ratio = key_pages.shape[1], rules.compress_ratio
    width = page_table.shape[1] * page_keys
    run: dict[str, Any] = {"implementation": rules.implementation}

    def some_rows(
        result: Selection, first: Array, table: Array, q: Array, weights: Array, lengths: Array
    ) -> Selection:
        scores = paged_scores(
            q, key_pages, weights, table, lengths // ratio, key_scales=key_scales,
            score=rules.score, **run,
        )  # fmt: skip
        scores = rules.finish(scores, jnp.arange(width, dtype=jnp.int32)[None], lengths)
        ends = rules.selectable(lengths)
        keys = top_k(scores, rules.k // ratio, ends=ends, **run)
        found, blocks = rules.tokens(keys, table, lengths, page_keys), result.blocks
        if blocks is not None:
            publish: Any = functools.partial(candidate_blocks, num_blocks=blocks.shape[1], **run)
            if publish_rows is None:
                blocks = _write(blocks, publish(scores, ends), first)
            else:
                local = jnp.clip(publish_rows - first, 0, len(q) - 1)
                here = (local + first == publish_rows)[:, None]
                blocks = jnp.where(here, publish(scores[local], ends[local]), blocks)
        return _write_tokens(result, found, first)._replace(blocks=blocks)

    result = _unfilled(q, rules.k)
    if num_blocks is not None and publish_rows is None:
        result = result._replace(blocks=blank((len(q), num_blocks), jnp.int32, after=q))
    elif num_blocks is not None and publish_rows is not None:
        result = result._replace(blocks=jnp.full((len(publish_rows), num_blocks), -1, jnp.int32))
    per_row = q, weights, jnp.clip(lengths, 0, width * ratio)
    return _fold_chunks(some_rows, result, page_table, per_row, rules.memory_budget // (4 * width))


@functools.partial(jax.jit, static_argnames="rules")
def _consumer(
    q: Float[Array, "R H D"],
    key_pages: Float[Array, "pages P *G D"],
    key_scales: Float[Array, "pages P *G"] | None,
    weights: Float[Array, "R H"],
    page_table: Int[Array, "S W"],
    blocks: Int[Array, "R num_blocks"],
    lengths: Int[Array, " R"],
    rules: _Rules,
) -> Selection:
    page_keys, ratio = key_pages.shape[1], rules.compress_ratio

    def some_rows(
        result: Selection, first: Array, table: Array,
        q: Array, weights: Array, blocks: Array, lengths: Array,
    ) -> Selection:  # fmt: skip
        scores = candidate_scores(
            q, key_pages, weights, table, blocks, lengths // ratio, key_scales=key_scales,
            score=rules.score, implementation=rules.implementation,
        )  # fmt: skip
        scores = rules.finish(scores, block_positions(blocks), lengths)
        # Blocks ascend, so the columns that a row sees come first.
        firsts = block_positions(blocks)[:, ::BLOCK_SIZE]
        seen = jnp.clip(rules.selectable(lengths)[:, None] - firsts, 0, BLOCK_SIZE)
        ends = jnp.where(blocks >= 0, seen, 0).sum(1)
        columns = top_k(scores, rules.k // ratio, ends=ends, implementation=rules.implementation)
        chosen = jnp.take_along_axis(firsts, columns // BLOCK_SIZE, axis=1, mode="clip")
        keys = jnp.where(columns >= 0, chosen + columns % BLOCK_SIZE, -1)
        return _write_tokens(result, rules.tokens(keys, table, lengths, page_keys), first)

    per_row = q, weights, blocks, jnp.clip(lengths, 0, page_table.shape[1] * page_keys * ratio)
    most = rules.memory_budget // (4 * BLOCK_SIZE * blocks.shape[1])
    return _fold_chunks(some_rows, _unfilled(q, rules.k), page_table, per_row, most)


def _unfilled(q: Float[Array, "R H D"], k: int) -> Selection:
    return Selection(*[blank((len(q), k), jnp.int32, after=q)] * 2)


def _write(whole: Int[Array, "R K"], part: Int[Array, "rows K"], first: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(whole, part, first, axis=0)


def _write_tokens(whole: Selection, part: Selection, first: Array) -> Selection:
    positions = _write(whole.positions, part.positions, first)
    return whole._replace(positions=positions, slots=_write(whole.slots, part.slots, first))


def _fold_chunks(
    update: Callable[..., Selection],
    result: Selection,
    page_table: Int[Array, "S W"],
    per_row: tuple[Array, ...],
    most_rows: int,
) -> Selection:
    """Calls `update(result, first_row, table, *per_row)` on whole spans, or on parts of one.

    A last chunk overlaps the one before it, so that nothing is padded.
    """
    spans, most_rows = len(page_table), max(most_rows, 1)
    span_rows = len(per_row[0]) // spans
    row_parts, span_parts = cdiv(span_rows, most_rows), cdiv(spans, max(most_rows // span_rows, 1))
    chunk_rows, chunk_spans = cdiv(span_rows, row_parts), cdiv(spans, span_parts)

    def one_chunk(i: Array, result: Selection) -> Selection:
        span = jnp.minimum(i // row_parts * chunk_spans, spans - chunk_spans)
        first = span * span_rows + jnp.minimum(i % row_parts * chunk_rows, span_rows - chunk_rows)
        rows = (slice_rows(x, first, chunk_spans * chunk_rows) for x in per_row)
        return update(result, first, lax.dynamic_slice_in_dim(page_table, span, chunk_spans), *rows)

    if row_parts * span_parts == 1:
        return update(result, jnp.int32(0), page_table, *per_row)
    return lax.fori_loop(0, row_parts * span_parts, one_chunk, result)
