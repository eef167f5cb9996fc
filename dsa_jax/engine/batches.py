"""Lays a scheduled step out as the padded arrays that its program takes."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from dsa_jax.engine import shared_prefixes
from dsa_jax.engine.scheduler import Work
from dsa_jax.engine.sequence import Sequence
from dsa_jax.engine.step import Step
from dsa_jax.pallas_kernels.common.arrays import cdiv
from dsa_jax.runtime.limits import Limits
from dsa_jax.runtime.step_types import Batch, Bucket, SegmentShape, pack_batches
from dsa_jax.sharding.rows import Assignment, assign


class Placement(NamedTuple):
    """Where each sequence's results are in a segment's outputs."""

    emitters: dict[int, Sequence]  # By index in `Emitted`.
    # For work that needs prompt logprobs: its rows' indices in the hidden states.
    prompt_rows: list[tuple[Work, Int[np.ndarray, " rows"]]]


def build_batch(
    step: Step, bucket: Bucket, limits: Limits
) -> tuple[Int[np.ndarray, "ranks N"], list[Placement]]:
    """The packed batches of every rank, and where each segment's results will be."""
    segments, decode_rows = [], 0
    if bucket.decode is not None:
        assignment = _assign_spans(step.decode, np.ones(len(step.decode), int), limits)
        segments.append(_decode_batch(step, bucket.decode, assignment, limits))
        decode_rows = assignment.max_per_rank * step.round_rows
    if bucket.prefill is not None:
        segments.insert(0, _prefill_batch(step.prefill, bucket.prefill, decode_rows, limits))
    batches, placements = zip(*segments, strict=True)
    return pack_batches(list(batches), limits.mesh.dp * limits.mesh.cp), list(placements)


def _decode_batch(
    step: Step, shape: SegmentShape, assignment: Assignment, limits: Limits
) -> tuple[Batch, Placement]:
    """A span for each sequence, which takes its token and its position from its seat."""
    work, count = step.decode, len(step.decode)
    ends, seats = np.array([(x.end, x.sequence.seat) for x in work], np.int32).T
    tokens, starts = np.zeros((count, shape.span_rows), np.int32), np.full(count, -1, np.int32)
    per_span = tokens, starts, ends, seats, seats, seats, _page_table(work, shape.table_width)
    emitting = _Emitting(work, np.arange(count), np.zeros(count, np.int32))
    batch, emitters = _by_rank(per_span, emitting, assignment, shape, limits)
    if shape.shared_chunks:
        spans_of = (
            np.where(assignment.rank == rank, assignment.local_index, -1)
            for rank in range(assignment.ranks)
        )
        shared = [shared_prefixes.lay_out(step.groups, x, shape.spans) for x in spans_of]
        batch = batch._replace(shared=jax.tree.map(lambda *xs: np.stack(xs), *shared))
    return batch, Placement(emitters, [])


def _prefill_batch(
    work: list[Work], shape: SegmentShape, decode_rows: int, limits: Limits
) -> tuple[Batch, Placement]:
    """Its spans follow the rows that decoding takes on each rank."""
    span_rows = shape.span_rows
    starts, ends, seats = np.array([(x.start, x.end, x.sequence.seat) for x in work], np.int32).T
    counts = (ends - starts + span_rows - 1) // span_rows
    work_of_span, last_spans = np.arange(len(work)).repeat(counts), counts.cumsum() - 1
    assignment = _assign_spans(work, counts, limits)
    local_index = assignment.local_index + cdiv(decode_rows, span_rows)
    assignment = assignment._replace(local_index=local_index)

    tokens = np.zeros((len(work_of_span), span_rows), np.int32)
    span_starts, span_seats = np.zeros(len(work_of_span), np.int32), seats[work_of_span]
    state_reads, state_writes = span_seats.copy(), span_seats.copy()
    first_rows, prompt_rows = assignment.indices(shape.spans) * span_rows, []
    for piece, count, last in zip(work, counts, last_spans, strict=True):
        spans, rows = slice(last + 1 - count, last + 1), piece.end - piece.start
        tokens[spans].reshape(-1)[:rows] = piece.sequence.token_ids[piece.start : piece.end]
        span_starts[spans] = range(piece.start, piece.end, span_rows)
        for position, entry in piece.snapshots:
            state_writes[spans][(position - piece.start - 1) // span_rows] = entry
        state_reads[spans][1:] = state_writes[spans][:-1]
        if piece.state_source is not None:
            state_reads[spans.start] = piece.state_source
        if piece.sequence.needs_prompt_logprobs:
            indices = first_rows[spans, None] + np.arange(span_rows)
            prompt_rows.append((piece, indices.ravel()[:rows]))

    entries, table = (span_seats, state_reads, state_writes), _page_table(work, shape.table_width)
    per_span = tokens, span_starts, ends[work_of_span], *entries, table[work_of_span]
    emits = np.flatnonzero([piece.emits for piece in work])
    offsets = (ends - starts - 1) % span_rows
    emitting = _Emitting([work[i] for i in emits], last_spans[emits], offsets[emits])
    batch, emitters = _by_rank(per_span, emitting, assignment, shape, limits)
    return batch, Placement(emitters, prompt_rows)


class _Emitting(NamedTuple):
    """The work that yields a token, and the row that it comes from: a span and an offset in it."""

    work: list[Work]
    spans: Int[np.ndarray, " B"]
    offsets: Int[np.ndarray, " B"]


def _by_rank(
    per_span: tuple[np.ndarray, ...],
    emitting: _Emitting,
    assignment: Assignment,
    shape: SegmentShape,
    limits: Limits,
) -> tuple[Batch, dict[int, Sequence]]:
    """Orders the first fields of a `Batch` by rank and pads them, and adds the emitters' fields."""
    fields = [assignment.scatter(values, shape.spans) for values in per_span]
    # The table gets its full width last, as a long `max_model_len` makes it megabytes to copy.
    fields[-1] = _widen(fields[-1], shape.table_width)
    rows = assignment.local_index[emitting.spans] * shape.span_rows + emitting.offsets
    seats = np.array([piece.sequence.seat for piece in emitting.work], np.int32)
    emitters = assignment.subset(emitting.spans)
    fields.append(emitters.scatter(rows.astype(np.int32), shape.emitters))
    fields.append(emitters.scatter(seats, shape.emitters, padding=limits.max_num_seqs))
    places = zip(emitters.indices(shape.emitters).tolist(), emitting.work, strict=True)
    return Batch._make([*fields, None]), {index: piece.sequence for index, piece in places}


def _page_table(work: list[Work], widest: int) -> Int[np.ndarray, "work used"]:
    width = min(max(len(piece.sequence.pages) for piece in work), widest)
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
