"""Lays a scheduled step out as the padded arrays that its program takes."""

import collections
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from dsa_jax.engine.scheduler import Step, Work
from dsa_jax.engine.sequence import Sequence
from dsa_jax.models.layers.sparse_attention import Sparsity
from dsa_jax.models.sparse_config import SparseConfig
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


def choose_bucket(step: Step, config: RunnerConfig) -> Bucket:
    """The smallest of the compiled shapes that holds the step."""
    limits, first = config.limits, step.work[0]
    stage = "rows" if step.is_decode else limits.stage(first.start, first.sequence.prompt_len)[0]
    span_rows = limits.round_rows if step.is_decode else limits.span_rows(stage)
    spans_by_replica: collections.Counter[int] = collections.Counter()
    for work, count in zip(step.work, _span_counts(step, span_rows), strict=True):
        spans_by_replica[work.sequence.replica] += count
    busiest = cdiv(max(spans_by_replica.values()), limits.mesh.cp)

    rollout = None
    if step.is_decode:
        spans = emitters = limits.padded_batch_size(busiest)
        rollout = config.draft.rollout(busiest) if config.draft else None
    else:
        spans = limits.padded_prefill_rows(busiest * span_rows) // span_rows
        emitters = limits.padded_batch_size(1 if stage == "tiles" else spans)
    longest = max(work.end for work in step.work)
    sparsity = _sparsity(step, stage, longest, config.sparse)
    table_width = limits.table_width(longest if sparsity else None)
    return Bucket(spans, span_rows, table_width, emitters, sparsity, rollout)


def _sparsity(
    step: Step, stage: Stage, longest: int, sparse: SparseConfig | None
) -> Sparsity | None:
    if sparse is None or longest <= sparse.dense_length:
        return None
    if stage == "tiles":
        return Sparsity(sparse, "tiles")
    # Within top_k, a row's selection is its whole context, so it needs no dense attention.
    has_dense_rows = min(work.start for work in step.work) < sparse.dense_length
    mixed = has_dense_rows and sparse.dense_length > sparse.top_k
    return Sparsity(sparse, "mixed" if mixed else "rows")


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
    table = _page_table(step.work, bucket.table_width)
    entries = span_seats, state_reads, state_writes
    per_span = tokens, span_starts, ends[work_of_span], *entries, table[work_of_span]
    fields = [assignment.scatter(values, bucket.spans) for values in per_span]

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


def _assign_spans(work: list[Work], counts: Int[np.ndarray, " work"], limits: Limits) -> Assignment:
    """Gives each span to one of the (dp, cp) ranks. Work comes in the order of its replicas."""
    mesh, replicas = limits.mesh, np.array([piece.sequence.replica for piece in work])
    ranks = [
        i * mesh.cp + assign(counts[replicas == i].tolist(), mesh.cp, limits.cp_layout).rank
        for i in range(mesh.dp)
    ]
    return Assignment.of(np.concatenate(ranks), mesh.dp * mesh.cp)
