"""Lays a scheduled step out as the padded arrays that its program takes."""

import collections
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from dsa_jax.engine.scheduler import Step, Work
from dsa_jax.engine.sequence import Sequence
from dsa_jax.models.layers.sparse_attention import Sparsity
from dsa_jax.pallas_kernels.common.arrays import cdiv
from dsa_jax.runtime.limits import Limits, Stage
from dsa_jax.runtime.runner_config import RunnerConfig
from dsa_jax.runtime.step_types import Batch, Bucket
from dsa_jax.sharding.rows import Assignment, assign


class Placement(NamedTuple):
    """Where each sequence's results are in a step's outputs."""

    emitters: dict[int, Sequence]  # By index in `Emitted`.
    # For work that needs prompt logprobs: its rows' indices in the hidden states.
    prompt_rows: list[tuple[Work, Int[np.ndarray, " rows"]]]


class _Attention(NamedTuple):
    """The part of a bucket that follows from where in their sequences a step's rows stand."""

    stage: Stage | None  # None for a decode step.
    sparsity: Sparsity | None
    table_width: int


def choose_bucket(step: Step, config: RunnerConfig) -> Bucket:
    """The smallest of the compiled shapes that holds the step."""
    limits, first = config.limits, step.work[0]
    stage = None if step.is_decode else limits.stage(first.start, first.sequence.prompt_len)[0]
    spans_by_replica: collections.Counter[int] = collections.Counter()
    for work, count in zip(step.work, _span_counts(step, _span_rows(stage, limits)), strict=True):
        spans_by_replica[work.sequence.replica] += count
    busiest = cdiv(max(spans_by_replica.values()), limits.mesh.cp)
    earliest, longest = min(x.start for x in step.work), max(x.end for x in step.work)
    return _bucket(_attention(stage, earliest, longest, config), busiest, config)


def every_bucket(config: RunnerConfig, prefills: bool = True, decodes: bool = True) -> list[Bucket]:
    """Each bucket that `choose_bucket` can return for such steps."""
    limits = config.limits
    end = min(limits.cached_positions(limits.max_model_len), limits.num_pages * limits.page_size)
    # Attention changes only with a new page, or where it turns sparse.
    first_sparse = [config.sparse.dense_length] if config.sparse else []
    kinds = []
    for position in [*range(0, end, limits.page_size), *(x for x in first_sparse if x < end)]:
        if prefills:  # The row is its prompt's last, or lies inside the longest prompt.
            stages = [limits.stage(position, length)[0] for length in (position + 1, end)]
            kinds += [_attention(stage, position, position + 1, config) for stage in stages]
        if decodes:  # The row is alone, or beside a short sequence.
            kinds += [
                _attention(None, earliest, position + 1, config) for earliest in (position, 0)
            ]
    buckets = []
    for kind in dict.fromkeys(kinds):
        most_spans = cdiv(limits.max_num_seqs, limits.mesh.cp)
        if kind.stage is not None:
            most_spans = limits.max_num_batched_tokens // limits.span_rows(kind.stage)
        buckets += [_bucket(kind, spans, config) for spans in range(1, most_spans + 1)]
    return list(dict.fromkeys(buckets))


def _bucket(attention: _Attention, busiest: int, config: RunnerConfig) -> Bucket:
    """`busiest` is the most spans that any one rank has."""
    (stage, sparsity, table_width), limits = attention, config.limits
    span_rows, rollout = _span_rows(stage, limits), None
    if stage is None:
        spans = emitters = limits.padded_batch_size(busiest)
        rollout = config.draft.rollout(busiest) if config.draft else None
    else:
        spans = limits.padded_prefill_rows(busiest * span_rows) // span_rows
        emitters = limits.padded_batch_size(1 if stage == "tiles" else spans)
    return Bucket(spans, span_rows, table_width, emitters, sparsity, rollout)


def _attention(
    stage: Stage | None, earliest: int, longest: int, config: RunnerConfig
) -> _Attention:
    """For a step whose rows all lie in the positions `[earliest, longest)`."""
    sparse, limits = config.sparse, config.limits
    if sparse is None or longest <= sparse.dense_length:
        return _Attention(stage, None, limits.table_width(None))
    if stage == "tiles":
        sparsity = Sparsity(sparse, "tiles")
    else:
        # Within top_k, a row's selection is its whole context, so it needs no dense attention.
        mixed = earliest < sparse.dense_length and sparse.dense_length > sparse.top_k
        sparsity = Sparsity(sparse, "mixed" if mixed else "rows")
    return _Attention(stage, sparsity, limits.table_width(longest))


def _span_rows(stage: Stage | None, limits: Limits) -> int:
    return limits.round_rows if stage is None else limits.span_rows(stage)


def _span_counts(step: Step, span_rows: int) -> list[int]:
    if step.is_decode:
        return [1] * len(step.work)
    return [cdiv(work.end - work.start, span_rows) for work in step.work]


def build_batch(
    step: Step, bucket: Bucket, limits: Limits
) -> tuple[Int[np.ndarray, "ranks N"], Placement]:
    """The packed `Batch` of every rank, and where its results will be."""
    span_rows = bucket.span_rows
    counts = np.array(_span_counts(step, span_rows))
    work_of_span, last_spans = np.arange(len(counts)).repeat(counts), counts.cumsum() - 1
    assignment = _assign_spans(step.work, counts, limits)
    bounds = [(work.start, work.end, work.sequence.seat) for work in step.work]
    starts, ends, seats = np.array(bounds, np.int32).T

    # A decoding span takes its token and its position from its seat.
    tokens = np.zeros((len(work_of_span), span_rows), np.int32)
    span_starts = np.full(len(work_of_span), -1, np.int32)
    span_seats = seats[work_of_span]
    state_reads, state_writes = span_seats.copy(), span_seats.copy()
    prompt_rows = []
    if not step.is_decode:
        first_rows = assignment.indices(bucket.spans) * span_rows
        for work, count, last in zip(step.work, counts, last_spans, strict=True):
            spans, rows = slice(last + 1 - count, last + 1), work.end - work.start
            tokens[spans].reshape(-1)[:rows] = work.sequence.token_ids[work.start : work.end]
            span_starts[spans] = range(work.start, work.end, span_rows)
            for position, entry in work.snapshots:
                state_writes[spans][(position - work.start - 1) // span_rows] = entry
            state_reads[spans][1:] = state_writes[spans][:-1]
            if work.state_source is not None:
                state_reads[spans.start] = work.state_source
            if work.sequence.needs_prompt_logprobs:
                indices = first_rows[spans, None] + np.arange(span_rows)
                prompt_rows.append((work, indices.ravel()[:rows]))
    # The table has its full width last, as a long `max_model_len` makes it megabytes to copy.
    used_width = min(max(len(work.sequence.pages) for work in step.work), bucket.table_width)
    table = _page_table(step.work, used_width)
    entries = span_seats, state_reads, state_writes
    per_span = tokens, span_starts, ends[work_of_span], *entries, table[work_of_span]
    fields = [assignment.scatter(values, bucket.spans) for values in per_span]
    fields[-1] = _widen(fields[-1], bucket.table_width)

    emitting = np.flatnonzero([work.emits for work in step.work])
    emit_rows = assignment.local_index[last_spans[emitting]] * span_rows
    if not step.is_decode:
        emit_rows += (ends - starts - 1)[emitting] % span_rows
    emitters = assignment.subset(last_spans[emitting])
    fields.append(emitters.scatter(emit_rows.astype(np.int32), bucket.emitters))
    fields.append(emitters.scatter(seats[emitting], bucket.emitters, padding=limits.max_num_seqs))
    places = zip(emitters.indices(bucket.emitters).tolist(), emitting, strict=True)
    placement = Placement({index: step.work[i].sequence for index, i in places}, prompt_rows)
    return Batch.pack(fields, assignment.ranks), placement


def _page_table(work: list[Work], width: int) -> Int[np.ndarray, "work W"]:
    # Padding is a sequence's own page. Masked values are still multiplied by 0, and another
    # sequence's might be NaN.
    first_pages = np.array([piece.sequence.pages[0] for piece in work], np.int32)
    table = first_pages[:, None].repeat(width, axis=1)
    for row, piece in zip(table, work, strict=True):
        pages = piece.sequence.pages[:width]
        row[: len(pages)] = pages
    return table


def _widen(table: Int[np.ndarray, "S used"], width: int) -> Int[np.ndarray, "S W"]:
    """Pads each row with its first page, as `_page_table` does."""
    wide = table[:, :1].repeat(width, axis=1)
    wide[:, : table.shape[1]] = table
    return wide


def _assign_spans(work: list[Work], counts: Int[np.ndarray, " work"], limits: Limits) -> Assignment:
    """Gives each span to one of the (dp, cp) ranks. Work comes in the order of its replicas."""
    mesh, replicas = limits.mesh, np.array([piece.sequence.replica for piece in work])
    ranks = [
        i * mesh.cp + assign(counts[replicas == i].tolist(), mesh.cp, limits.cp_layout).rank
        for i in range(mesh.dp)
    ]
    return Assignment.of(np.concatenate(ranks), mesh.dp * mesh.cp)
