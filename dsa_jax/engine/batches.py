"""Lays a scheduled step out as the arrays that the device takes."""

from typing import Any

import numpy as np
from jaxtyping import Int

from dsa_jax.engine.limits import SPAN_ROWS, Limits
from dsa_jax.engine.sampler import Settings
from dsa_jax.engine.scheduler import Step
from dsa_jax.engine.sequence import Sequence
from dsa_jax.engine.steps import Batch
from dsa_jax.pallas_kernels.arrays import cdiv
from dsa_jax.sampling_params import SamplingParams

_GREEDY = SamplingParams(temperature=0)


def build_batch(step: Step, limits: Limits, top_k: int | None) -> tuple[Batch, list[int]]:
    """The batch, and the first row of each piece of work."""
    span_rows = 1 if step.decode else SPAN_ROWS
    needed = sum(cdiv(work.extend_len, span_rows) for work in step.work)
    spans = limits.sequences(needed) if step.decode else limits.prefill_spans(needed)
    width = limits.table_width(max(w.cached_len + w.extend_len for w in step.work), top_k)
    emitters = limits.sequences(spans)
    shapes = (spans, span_rows), spans, spans, spans, (spans, width), emitters, emitters
    batch: Any = Batch._make(np.zeros(shape, np.int32) for shape in shapes)
    batch.emit_seats[:] = limits.max_num_seqs
    first_rows, span, emitted = [], 0, 0
    for sequence, start, count, emits in step.work:
        row, mine = span * span_rows, slice(span, span + cdiv(count, span_rows))
        if step.decode:
            batch.starts[span], batch.counts[span], batch.seats[span] = -1, 1, sequence.seat
        else:
            batch.tokens.reshape(-1)[row : row + count] = sequence.token_ids[start : start + count]
            batch.starts[mine] = range(start, start + count, span_rows)
            batch.counts[mine] = np.minimum(start + count - batch.starts[mine], span_rows)
        pages = sequence.pages[:width]
        batch.page_table[mine, : len(pages)] = pages
        if emits:
            batch.emit_rows[emitted], batch.emit_seats[emitted] = row + count - 1, sequence.seat
            emitted += 1
        first_rows.append(row)
        span = mine.stop
    return batch, first_rows


def build_settings(sequences: list[Sequence], size: int, vocab: int) -> Settings:
    padding = size - len(sequences)
    params = [s.params for s in sequences] + [_GREEDY] * padding
    floats = [
        np.array([getattr(p, name) for p in params], np.float32) for name in Settings._fields[:6]
    ]
    top_k = [p.top_k if 0 < p.top_k < vocab else vocab for p in params]
    streams = [(*divmod(s.seed, 2**32), s.index) for s in sequences] + [(0, 0, 0)] * padding
    return Settings._make([*floats, np.array(top_k, np.int32), np.array(streams, np.uint32)])


def build_counts(sequence: Sequence, vocab: int) -> Int[np.ndarray, " V"]:
    """The sequence's tokens so far, as `sampler.sample` counts them."""
    ids = np.array(sequence.token_ids)
    counts = 2 * np.bincount(ids[sequence.prompt_len :], minlength=vocab)
    counts[ids[: sequence.prompt_len]] |= 1
    return counts.astype(np.int32)
