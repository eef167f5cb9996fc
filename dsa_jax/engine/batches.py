"""Lays a scheduled step out as the padded arrays that its program takes."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from dsa_jax.engine import shared_prefixes
from dsa_jax.engine.sequence import Sequence
from dsa_jax.engine.step import Step, Work
from dsa_jax.pallas_kernels.common.arrays import cdiv
from dsa_jax.runtime.batch import Batch, Prefill
from dsa_jax.runtime.buckets import Bucket
from dsa_jax.runtime.limits import Limits
from dsa_jax.sharding.rows import Assignment, assign


class Placement(NamedTuple):
    """Where each sequence's results are in a step's outputs, counted in sequences of all ranks."""

    decoding: dict[int, Sequence]
    prefilled: dict[int, Sequence]  # Those whose prefill ends.
    # For work that needs prompt logprobs: its rows' indices in the hidden states.
    prompt_rows: list[tuple[Work, Int[np.ndarray, " rows"]]]

    @property
    def emitters(self) -> dict[int, Sequence]:
        return self.decoding | self.prefilled


def build_batch(step: Step, limits: Limits) -> tuple[Int[np.ndarray, "ranks N"], Placement]:
    """The packed batches of every rank, and where the results will be."""
    bucket, sequences = step.bucket, [work.sequence for work in step.decode]
    assignment = _assign_spans(step.decode, np.ones(len(sequences), int), limits)
    decoding = dict(zip(assignment.indices(bucket.sequences).tolist(), sequences, strict=True))
    batch, placement = Batch(None, None, None), Placement(decoding, {}, [])
    if bucket.round_rows:
        seats = np.array([sequence.seat for sequence in sequences], np.int32)
        padded = assignment.scatter(seats, bucket.sequences, padding=limits.max_num_seqs)
        batch = batch._replace(decode=padded)
    if bucket.shares:
        rows_of: list[dict[Sequence, range]] = [{} for _ in range(assignment.ranks)]
        for index, sequence in decoding.items():
            rank, first = divmod(index * bucket.round_rows, bucket.emitted_rows)
            rows_of[rank][sequence] = range(first, first + bucket.round_rows)
        shared = [shared_prefixes.lay_out(step.groups, x, bucket.emitted_rows) for x in rows_of]
        batch = batch._replace(shared=jax.tree.map(lambda *xs: np.stack(xs), *shared))
    if bucket.rows:
        prefill = _prefill(step.prefill, bucket, assignment.max_per_rank, placement, limits)
        batch = batch._replace(prefill=prefill)
    return batch.pack(assignment.ranks), placement


def _prefill(
    work: list[Work], bucket: Bucket, decoding: int, placement: Placement, limits: Limits
) -> Prefill:
    """Follows the rows of `decoding` sequences, and adds its own results to `placement`."""
    span_rows, spans = bucket.span_rows, bucket.rows // bucket.span_rows
    starts, ends, seats = np.array([(x.start, x.end, x.sequence.seat) for x in work], np.int32).T
    counts = cdiv(ends - starts, span_rows)
    work_of_span, last_spans = np.arange(len(work)).repeat(counts), counts.cumsum() - 1
    assignment = _assign_spans(work, counts, limits)
    local_index = assignment.local_index + cdiv(decoding * bucket.round_rows, span_rows)
    assignment = assignment._replace(local_index=local_index)

    tokens = np.zeros((len(work_of_span), span_rows), np.int32)
    span_starts, span_seats = np.zeros(len(work_of_span), np.int32), seats[work_of_span]
    state_reads, state_writes = span_seats.copy(), span_seats.copy()
    first_rows = assignment.indices(spans) * span_rows
    for piece, count, last in zip(work, counts, last_spans, strict=True):
        own, rows = slice(last + 1 - count, last + 1), piece.end - piece.start
        tokens[own].reshape(-1)[:rows] = piece.sequence.token_ids[piece.start : piece.end]
        span_starts[own] = range(piece.start, piece.end, span_rows)
        for position, entry in piece.snapshots:
            state_writes[own][(position - piece.start - 1) // span_rows] = entry
        state_reads[own][1:] = state_writes[own][:-1]
        if piece.state_source is not None:
            state_reads[own.start] = piece.state_source
        if piece.sequence.needs_prompt_logprobs:
            indices = first_rows[own, None] + np.arange(span_rows)
            placement.prompt_rows.append((piece, indices.ravel()[:rows]))

    emit_rows = np.full((assignment.ranks * bucket.sequences, max(bucket.round_rows, 1)), -1)
    at = np.fromiter(placement.decoding, int)
    first_decoding_rows = at % bucket.sequences * bucket.round_rows
    emit_rows[at] = first_decoding_rows[:, None] + np.arange(emit_rows.shape[1])
    emits = np.flatnonzero([piece.emits for piece in work])
    emitters = assignment.subset(last_spans[emits])
    taken = np.bincount(at // bucket.sequences, minlength=assignment.ranks)
    at = emitters.indices(bucket.sequences) + taken[emitters.rank]
    offsets = (ends - starts - 1)[emits] % span_rows
    emit_rows[at, 0] = local_index[last_spans[emits]] * span_rows + offsets
    placement.prefilled.update(zip(at.tolist(), (work[i].sequence for i in emits), strict=True))

    per_span = tokens, span_starts, ends[work_of_span], span_seats, state_reads, state_writes
    return Prefill._make([*(assignment.scatter(x, spans) for x in per_span), emit_rows])


def _assign_spans(work: list[Work], counts: Int[np.ndarray, " work"], limits: Limits) -> Assignment:
    """Gives each span to one of the (dp, cp) ranks. Work comes in the order of its replicas."""
    mesh, replicas = limits.mesh, np.array([piece.sequence.replica for piece in work], int)
    ranks = [
        i * mesh.cp + assign(counts[replicas == i].tolist(), mesh.cp, limits.cp_layout).rank
        for i in range(mesh.dp)
    ]
    return Assignment.of(np.concatenate(ranks), mesh.dp * mesh.cp)
