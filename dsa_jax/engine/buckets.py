"""Chooses the padded shape of a step, and lists all the shapes that an engine can come to need."""

import collections
import itertools
from collections.abc import Iterable
from typing import NamedTuple

from dsa_jax.engine.round_sizes import possible_rows
from dsa_jax.engine.scheduler import Work
from dsa_jax.engine.shared_prefixes import chunk_capacity
from dsa_jax.engine.step import Step
from dsa_jax.models.layers.sparse_attention import Sparsity
from dsa_jax.pallas_kernels.common.arrays import cdiv
from dsa_jax.runtime.limits import COSTLY_MIXED_SEQUENCES, Limits, Stage
from dsa_jax.runtime.runner_config import RunnerConfig
from dsa_jax.runtime.step_types import Bucket, SegmentShape


class _Attention(NamedTuple):
    """The part of a segment's shape that follows from where in their sequences its rows stand."""

    sparsity: Sparsity | None
    table_width: int


class _Prefill(NamedTuple):
    stage: Stage
    attention: _Attention
    spans: int  # On the busiest rank.


class _Decode(NamedTuple):
    round_rows: int
    attention: _Attention
    spans: int  # On the busiest rank.
    shares: bool = False


def choose_bucket(step: Step, config: RunnerConfig) -> Bucket:
    """The smallest of the compiled shapes that holds the step."""
    limits, prefill, decode = config.limits, None, None
    if step.prefill:
        first = step.prefill[0]
        stage, _ = limits.stage(first.start, first.sequence.prompt_len)
        rows = limits.span_rows(stage)
        spans = _busiest(step.prefill, (cdiv(x.end - x.start, rows) for x in step.prefill), limits)
        prefill = _Prefill(stage, _attention(stage, *_extent(step.prefill), limits), spans)
    if step.decode:
        attention = _attention(None, *_extent(step.decode), limits)
        spans = _busiest(step.decode, itertools.repeat(1, len(step.decode)), limits)
        decode = _Decode(step.round_rows, attention, spans, bool(step.groups))
    if prefill and decode:
        return _mixed(prefill, decode, config)
    return Bucket(prefill and _prefill_alone(prefill, limits), decode and _decoding(decode, config))


def every_bucket(config: RunnerConfig, prefills: bool = True, decodes: bool = True) -> list[Bucket]:
    """Each bucket that `choose_bucket` can return for such steps."""
    limits = config.limits
    all_prefills = _every_prefill(limits) if prefills else []
    # Sequences that another mesh has prefilled each get their own copy of a prefix.
    all_decodes = [x for x in _every_decode(limits) if decodes and (prefills or not x.shares)]
    buckets = [Bucket(decode=_decoding(decode, config)) for decode in all_decodes]
    buckets += [Bucket(prefill=_prefill_alone(prefill, limits)) for prefill in all_prefills]
    # The smallest batch of each kind meets every size of a mixed step.
    smallest = {(x.round_rows, x.attention): x for x in reversed(all_decodes) if not x.shares}
    for prefill, decode in itertools.product(all_prefills, reversed(smallest.values())):
        fits = _mixed_rows(prefill, decode, limits) <= limits.max_num_batched_tokens
        if fits and limits.can_mix(decode.spans, decode.round_rows, _is_plain(decode, limits)):
            buckets.append(_mixed(prefill, decode, config))
    return list(dict.fromkeys(buckets))


def likely_buckets(config: RunnerConfig, prefills: bool, decodes: bool) -> list[Bucket]:
    """The buckets of short requests, in the order in which a large batch of them comes to each."""

    def is_common(bucket: Bucket) -> bool:
        return not any(shape.sparsity or shape.shared_chunks for shape in bucket.segments)

    def place(bucket: Bucket) -> tuple[bool, int]:
        rows = bucket.segments[0].rows
        is_last = bucket.decode is None and rows < config.limits.max_num_batched_tokens
        return is_last, -rows

    return sorted(filter(is_common, every_bucket(config, prefills, decodes)), key=place)


def _turning_points(limits: Limits) -> tuple[list[int], int]:
    """The positions at which attention can change, and the end of the longest sequence."""
    end = min(limits.cached_positions(limits.max_model_len), limits.num_pages * limits.page_size)
    sparse = limits.sparse
    first_sparse = [sparse.dense_length, sparse.row_dense_length] if sparse else []
    return [*range(0, end, limits.page_size), *(x for x in first_sparse if x < end)], end


def _every_prefill(limits: Limits) -> list[_Prefill]:
    (positions, end), kinds = _turning_points(limits), []
    for position in positions:
        # The row is its prompt's last, or lies inside the longest prompt.
        for stage in (limits.stage(position, length)[0] for length in (position + 1, end)):
            kinds.append((stage, _attention(stage, position, position + 1, limits)))
    return [
        _Prefill(stage, attention, spans)
        for stage, attention in dict.fromkeys(kinds)
        for spans in range(1, limits.max_num_batched_tokens // limits.span_rows(stage) + 1)
    ]


def _every_decode(limits: Limits) -> list[_Decode]:
    positions, _ = _turning_points(limits)
    # The row is alone, or beside a short sequence.
    kinds = [_attention(None, earliest, x + 1, limits) for x in positions for earliest in (x, 0)]
    decodes = []
    for attention in dict.fromkeys(kinds):
        for spans in range(1, cdiv(limits.max_num_seqs, limits.mesh.cp) + 1):
            for rows in possible_rows(limits.round_rows, spans):
                decodes.append(_Decode(rows, attention, spans))
                if limits.can_share(spans, rows, attention.sparsity is not None):
                    decodes.append(_Decode(rows, attention, spans, shares=True))
    return decodes


def _extent(work: list[Work]) -> tuple[int, int]:
    return min(piece.start for piece in work), max(piece.end for piece in work)


def _busiest(work: list[Work], spans: Iterable[int], limits: Limits) -> int:
    """The most spans that any one rank has."""
    by_replica: collections.Counter[int] = collections.Counter()
    for piece, count in zip(work, spans, strict=True):
        by_replica[piece.sequence.replica] += count
    return cdiv(max(by_replica.values()), limits.mesh.cp)


def _attention(stage: Stage | None, earliest: int, longest: int, limits: Limits) -> _Attention:
    """For rows that all lie in the positions `[earliest, longest)`. Decoding has no stage."""
    sparse = limits.sparse
    if sparse is None or not limits.is_sparse(longest, in_tiles=stage == "tiles"):
        return _Attention(None, limits.table_width(None))
    if stage == "tiles":
        sparsity = Sparsity(sparse, "tiles")
    else:
        # Within top_k, a row's selection is its whole context, so it needs no dense attention.
        mixed = sparse.row_dense_length > max(earliest, sparse.top_k)
        sparsity = Sparsity(sparse, "mixed" if mixed else "rows")
    return _Attention(sparsity, limits.table_width(longest))


def _prefill_alone(prefill: _Prefill, limits: Limits) -> SegmentShape:
    rows = limits.padded_prefill_rows(prefill.spans * limits.span_rows(prefill.stage))
    return _prefilling(prefill, rows, limits)


def _prefilling(prefill: _Prefill, rows: int, limits: Limits) -> SegmentShape:
    span_rows, (sparsity, table_width) = limits.span_rows(prefill.stage), prefill.attention
    emitters = limits.padded_batch_size(1 if prefill.stage == "tiles" else rows // span_rows)
    return SegmentShape(rows // span_rows, span_rows, table_width, emitters, sparsity)


def _decoding(decode: _Decode, config: RunnerConfig, spans: int | None = None) -> SegmentShape:
    """It is padded to `spans`, or else to the next batch size."""
    rows, (sparsity, table_width), _, shares = decode
    spans = spans or config.limits.padded_batch_size(decode.spans)
    rollout = config.draft.rollout(decode.spans) if config.draft and rows > 1 else None
    chunks = chunk_capacity(spans) if shares else 0
    return SegmentShape(spans, rows, table_width, spans, sparsity, rollout, chunks)


def _is_plain(decode: _Decode, limits: Limits) -> bool:
    return limits.decoding_is_plain(decode.round_rows, decode.attention.sparsity is not None)


def _mixed_rows(prefill: _Prefill, decode: _Decode, limits: Limits) -> int:
    """The rows of the busiest rank, before they are padded to a size."""
    span_rows = limits.span_rows(prefill.stage)
    return (cdiv(decode.spans * decode.round_rows, span_rows) + prefill.spans) * span_rows


def _mixed(prefill: _Prefill, decode: _Decode, config: RunnerConfig) -> Bucket:
    """The decoding gets its most general shape, so that few programs serve all mixed steps."""
    limits, plain = config.limits, _is_plain(decode, config.limits)
    needed = _mixed_rows(prefill, decode, limits)
    rows = next(size for size in limits.mixed_rows(prefill.stage, plain) if size >= needed)
    spans = min(cdiv(limits.max_num_seqs, limits.mesh.cp), rows // decode.round_rows)
    if not plain:
        spans = min(spans, COSTLY_MIXED_SEQUENCES)
    if decode.attention.sparsity is not None:
        longest = limits.cached_positions(limits.max_model_len)
        decode = decode._replace(attention=_attention(None, 0, longest, limits))
    decoding = _decoding(decode._replace(spans=spans), config, spans)
    return Bucket(_prefilling(prefill, rows, limits), decoding)
