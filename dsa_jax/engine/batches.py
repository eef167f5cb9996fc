"""Lays a scheduled step out as the arrays that the mesh takes."""

import collections
import operator
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, UInt

from dsa_jax.engine.scheduler import Step, Work
from dsa_jax.engine.sequence import Sequence
from dsa_jax.models.layers.sparse_attention import Sparsity
from dsa_jax.pallas_kernels.common.arrays import cdiv
from dsa_jax.runtime.limits import Limits
from dsa_jax.runtime.runner_config import Options
from dsa_jax.runtime.steps import Batch, Bucket
from dsa_jax.sampling.sampler import Settings
from dsa_jax.sampling_params import SamplingParams
from dsa_jax.sharding.rows import Deal, deal

_GREEDY = SamplingParams(temperature=0)
_FLOATS = operator.attrgetter(*Settings._fields[:6])


class Placed(NamedTuple):
    """Where the host finds a step's results."""

    emitters: dict[int, Sequence]  # By index in `Emitted`.
    scored_rows: list[tuple[Work, Int[np.ndarray, " extend_len"]]]  # For prompt logprobs.


def choose_bucket(step: Step, options: Options) -> Bucket:
    limits, work, rollout = options.limits, step.work, None
    stage = (
        "rows" if step.decode else limits.stage(work[0].cached_len, work[0].sequence.prompt_len)[0]
    )
    span_rows = limits.round_rows if step.decode else limits.span_rows(stage)
    by_replica: collections.Counter[int] = collections.Counter()
    for piece, count in zip(work, _span_counts(step, span_rows), strict=True):
        by_replica[piece.sequence.replica] += count
    busiest = cdiv(max(by_replica.values()), limits.mesh.cp)
    if step.decode:
        spans = emitters = limits.sequences(busiest)
        rollout = options.draft.rollout(busiest) if options.draft else None
    else:
        spans = limits.prefill_rows(busiest * span_rows) // span_rows
        emitters = limits.sequences(1 if stage == "tiles" else spans)
    sparse, sparsity, longest = options.sparse, None, max(piece.end for piece in work)
    if sparse is not None and longest > sparse.dense_length:
        mixed = min(piece.cached_len for piece in work) < sparse.dense_length > sparse.top_k
        sparsity = Sparsity(sparse, "tiles" if stage == "tiles" else "mixed" if mixed else "rows")
    width = limits.table_width(longest if sparsity else None)
    return Bucket(spans, span_rows, width, emitters, sparsity, rollout)


def _span_counts(step: Step, span_rows: int) -> list[int]:
    return [1 if step.decode else cdiv(piece.extend_len, span_rows) for piece in step.work]


def build_batch(
    step: Step, bucket: Bucket, limits: Limits
) -> tuple[Int[np.ndarray, "ranks N"], Placed]:
    work, size, span_rows = step.work, bucket.spans, bucket.span_rows
    counts = np.array(_span_counts(step, span_rows))
    lasts, owner = counts.cumsum() - 1, np.arange(len(work)).repeat(counts)
    dealt = _deal_spans(work, counts, limits)

    table = np.zeros((len(work), bucket.table_width), np.int32)
    for row, piece in zip(table, work, strict=True):
        pages = piece.sequence.pages[: len(row)]
        row[: len(pages)] = pages
    bounds = [(piece.cached_len, piece.end, piece.sequence.seat) for piece in work]
    cached, ends, seats = np.array(bounds, np.int32).T
    tokens, starts = np.zeros((len(owner), span_rows), np.int32), np.full(len(owner), -1, np.int32)
    scored_rows, spans = [], dealt.indices(size)
    for piece, count, last in () if step.decode else zip(work, counts, lasts, strict=True):
        own, ids = slice(last + 1 - count, last + 1), piece.sequence.token_ids
        tokens[own].reshape(-1)[: piece.extend_len] = ids[piece.cached_len : piece.end]
        starts[own] = range(piece.cached_len, piece.end, span_rows)
        if piece.sequence.owes_prompt_logprobs:
            rows = spans[own, None] * span_rows + np.arange(span_rows)
            scored_rows.append((piece, rows.ravel()[: piece.extend_len]))

    emitting = np.flatnonzero([w.emits for w in work])
    tail, emit_size = dealt.tail(lasts[emitting]), bucket.emitters
    offsets = 0 if step.decode else (ends - cached - 1)[emitting] % span_rows
    batch = [
        dealt.spread(x, size) for x in (tokens, starts, ends[owner], seats[owner], table[owner])
    ]
    batch += [
        tail.spread(
            (dealt.place[lasts[emitting]] * span_rows + offsets).astype(np.int32), emit_size
        ),
        tail.spread(seats[emitting], emit_size, padding=limits.max_num_seqs),
    ]
    indices = tail.indices(emit_size).tolist()
    emitters = {index: work[i].sequence for index, i in zip(indices, emitting, strict=True)}
    return Batch.pack(batch, dealt.ranks), Placed(emitters, scored_rows)


def _deal_spans(work: list[Work], counts: Int[np.ndarray, " work"], limits: Limits) -> Deal:
    """Over all (dp, cp) ranks. Work comes in the order of its replicas."""
    mesh, replicas = limits.mesh, np.array([w.sequence.replica for w in work])
    ranks = [
        i * mesh.cp + deal(counts[replicas == i].tolist(), mesh.cp, limits.cp_layout).rank
        for i in range(mesh.dp)
    ]
    return Deal.to(np.concatenate(ranks), mesh.dp * mesh.cp)


def build_settings(
    emitters: Mapping[int, Sequence], size: int, vocab: int
) -> UInt[np.ndarray, "B 10"]:
    """As `Settings.unpack` reads them."""
    words = np.zeros((size, 10), np.uint32)
    floats = words[:, :6].view(np.float32)
    floats[:], words[:, 6] = _FLOATS(_GREEDY), vocab
    for i, sequence in emitters.items():
        top_k = sequence.params.top_k if 0 < sequence.params.top_k < vocab else vocab
        floats[i] = _FLOATS(sequence.params)
        words[i, 6:] = top_k, *divmod(sequence.seed, 2**32), sequence.index
    return words


def build_counts(sequence: Sequence, vocab: int) -> Int[np.ndarray, " V"]:
    """The sequence's tokens so far, as `sampler.sample` counts them."""
    ids = np.array(sequence.token_ids)
    counts = 2 * np.bincount(ids[sequence.prompt_len :], minlength=vocab)
    counts[ids[: sequence.prompt_len]] |= 1
    return counts.astype(np.int32)
