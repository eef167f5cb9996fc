"""Exact top-k in Triton, by groups of adjacent columns.

Triton cannot scatter into shared memory, so Mosaic's method does not carry over. Instead, rank the
groups by their maxima, with ties to the lowest index. Each group ahead of a column's own holds a
column that beats it, so the best k groups hold the best k columns. One pass finds the maxima, and
what remains is two selections that are small enough for registers.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Int, Shaped

from dsa_jax.pallas_kernels.common.arrays import cdiv
from dsa_jax.pallas_kernels.common.dispatch import Card
from dsa_jax.pallas_kernels.common.triton import Grid, clip, launch, next_power_of_2
from dsa_jax.pallas_kernels.selection.contract import TopKArgs

_MAX_KEYS = 16384  # The most keys that one program holds in registers.
_PASS_COLUMNS = 4096  # The columns that one program reduces to group maxima.
# A *key* is an int32 that orders as its score does.
_MASKED_KEY = tl.constexpr(-(2**31))
_NAN_KEY = tl.constexpr(-0x7F810000)  # Below -inf's key, and zero in the bits that bfloat16 lacks.


def top_k(args: TopKArgs, card: Card) -> Int[Array, "R k"]:
    (rows, width), k = args.scores.shape, args.k
    last_bit = 1 << (32 - 8 * args.scores.dtype.itemsize)  # The lowest in which keys can differ.

    def select(values: Shaped[Array, "R C"], unit: int) -> Int[Array, "R k"]:
        """The top k of `values`, each of which is the maximum of `unit` columns."""
        count = values.shape[1]
        level: dict[str, Any] = {"values": values, "starts": args.starts, "ends": args.ends}
        level |= {"WIDTH": width, "COUNT": count, "UNIT": unit}
        group = _group_size(count, k)
        best_groups, num_keys = None, next_power_of_2(count, 32)
        if group > 1:
            parts = cdiv(count, _PASS_COLUMNS)
            maxima = launch(
                dsa_group_maxima,
                Grid(card, rows * parts),
                jax.ShapeDtypeStruct((rows, parts * _PASS_COLUMNS // group), jnp.int32),
                **level, GROUP=group, SIZE=_PASS_COLUMNS,
            )  # fmt: skip
            best_groups, num_keys = select(maxima, unit * group), next_power_of_2(k * group, 32)
        selected, _scratch = launch(
            dsa_top_k,
            Grid(card, rows, warps=next_power_of_2(max(num_keys // 1024, 1), 1, 16)),
            [jax.ShapeDtypeStruct((rows, n), jnp.int32) for n in (k, num_keys // 16)],
            **level, groups=best_groups, GROUP=group, SIZE=num_keys, K=k, LAST_BIT=last_bit,
        )  # fmt: skip
        return selected

    return select(args.scores, 1)


def _group_size(count: int, k: int) -> int:
    """The group size that makes both selections about equally large, or 1 if one is enough."""
    if count <= min(max(16 * k, _PASS_COLUMNS), _MAX_KEYS):
        return 1
    balanced = next_power_of_2(math.isqrt(count // k))
    return min(max(balanced, 4), _MAX_KEYS // next_power_of_2(k), 256)


@triton.jit
def _interval(
    starts: tl.tensor, ends: tl.tensor, row: tl.tensor, WIDTH: tl.constexpr, UNIT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The range of values, each standing for UNIT columns, that overlaps the row's interval."""
    start, end = 0, WIDTH
    if starts is not None:
        start = clip(tl.load(starts + row), 0, WIDTH)
    if ends is not None:
        end = clip(tl.load(ends + row), start, WIDTH)
    return start // UNIT, tl.where(end > start, (end + (UNIT - 1)) // UNIT, 0)


@triton.jit
def _to_keys(values: tl.tensor) -> tl.tensor:
    """Converts scores to keys. Group maxima are keys already."""
    if values.dtype == tl.int32:
        keys = values
    else:
        # Widened as bits, since a conversion may flush subnormals.
        if values.dtype == tl.bfloat16:
            bits = values.to(tl.int16, bitcast=True).to(tl.int32) << 16
        else:
            bits = values.to(tl.int32, bitcast=True)
        magnitude = bits & 0x7FFFFFFF
        keys = tl.where(magnitude > 0x7F800000, _NAN_KEY, tl.where(bits < 0, -magnitude, magnitude))
    return keys


@triton.jit
def dsa_group_maxima(
    values: tl.tensor, starts: tl.tensor, ends: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, COUNT: tl.constexpr, UNIT: tl.constexpr, GROUP: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the largest key of each group, for SIZE values of one row."""
    parts: tl.constexpr = (COUNT + SIZE - 1) // SIZE
    row, first = tl.program_id(0) // parts, tl.program_id(0) % parts * SIZE
    start, end = _interval(starts, ends, row, WIDTH, UNIT)
    # What is skipped lies outside the next level's interval too.
    if (first < end) & (first + SIZE > start):
        column = first + tl.arange(0, SIZE)
        # With the interval as their mask, the loads would not be vectorized.
        keys = _to_keys(tl.load(values + row.to(tl.int64) * COUNT + column, column < COUNT))
        keys = tl.where((column >= start) & (column < end), keys, _MASKED_KEY)
        maxima = tl.max(tl.reshape(keys, (SIZE // GROUP, GROUP)), 1)
        out += tl.program_id(0).to(tl.int64) * (SIZE // GROUP)
        tl.store(out + tl.arange(0, SIZE // GROUP), maxima)


@triton.jit
def dsa_top_k(
    values: tl.tensor, starts: tl.tensor, ends: tl.tensor, groups: tl.tensor, out: tl.tensor,
    scratch: tl.tensor, WIDTH: tl.constexpr, COUNT: tl.constexpr, UNIT: tl.constexpr,
    GROUP: tl.constexpr, SIZE: tl.constexpr, K: tl.constexpr, LAST_BIT: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the top K of a row's values, or of those in `groups`, as offsets from its start."""
    row = tl.program_id(0).to(tl.int64)
    start, end = _interval(starts, ends, row, WIDTH, UNIT)
    column = _columns(tl.arange(0, SIZE), groups, row, start, GROUP, K)
    keys = _to_keys(tl.load(values + row * COUNT + column, (column >= 0) & (column < COUNT)))
    keys = tl.where((column >= start) & (column < end), keys, _MASKED_KEY)

    # Sets the threshold's bits from the top while at least K keys reach it, until exactly K do.
    reached = _count(keys > _MASKED_KEY)
    threshold, bit = tl.full((), _MASKED_KEY, tl.int32), tl.full((), 1 << 31, tl.uint32)
    while (reached > K) & (bit >= LAST_BIT):
        trial = threshold ^ bit.to(tl.int32, bitcast=True)
        count = _count(keys >= trial)
        threshold = tl.where(count >= K, trial, threshold)
        reached = tl.where(count >= K, count, reached)
        bit >>= 1

    # The flags are packed 32 to a word, since a scan over single flags costs as much as the search.
    # The words pass through memory, or Triton would shuffle them between threads for each store.
    word = scratch + row * (SIZE // 16) + tl.arange(0, SIZE // 32)
    tl.store(word, _pack_bits(keys > threshold))
    tl.store(word + SIZE // 32, _pack_bits(keys == tl.maximum(threshold, _MASKED_KEY + 1)))
    tl.debug_barrier()
    sure, tied = tl.load(word), tl.load(word + SIZE // 32)
    # One scan counts both: sure keys in the low 16 bits, and ties in the high ones.
    counts = _popcount(sure) + (_popcount(tied) << 16)
    before = tl.cumsum(counts, 0) - counts
    tie_quota = K - (tl.sum(counts) & 0xFFFF)
    out_index = (before & 0xFFFF) + tl.minimum(before >> 16, tie_quota)
    tie_quota -= before >> 16
    out += row * K
    for i in tl.static_range(32):
        if i % GROUP == 0:
            first = _columns(32 * tl.arange(0, SIZE // 32) + i, groups, row, start, GROUP, K)
        selected = (sure >> i | tl.where(tie_quota > 0, tied >> i, 0)) & 1
        tl.store(out + out_index, first + (i % GROUP - start), selected > 0)
        out_index, tie_quota = out_index + selected, tie_quota - (tied >> i & 1)
    for offset in range(reached, K, 256):
        padding = offset + tl.arange(0, 256)
        tl.store(out + padding, -1, padding < K)


@triton.jit
def _columns(
    index: tl.tensor, groups: tl.tensor, row: tl.tensor, start: tl.tensor,
    GROUP: tl.constexpr, K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The column of each of a program's keys, which is negative past its last group."""
    if groups is not None:
        group = tl.load(groups + row * K + index // GROUP, index // GROUP < K, other=-1)
        index = tl.where(group < 0, -1, group + start // GROUP) * GROUP + index % GROUP
    return index


@triton.jit
def _count(flags: tl.tensor) -> tl.tensor:
    # In floats, whose adders are idle while the integer units compare.
    return tl.sum(tl.where(flags, 1.0, 0.0)).to(tl.int32)


@triton.jit
def _pack_bits(flags: tl.tensor) -> tl.tensor:
    """Packs each 32 flags into a word."""
    bits = tl.where(flags, 1 << (tl.arange(0, flags.shape[0]) % 32), 0)
    return tl.sum(tl.reshape(bits, (flags.shape[0] // 32, 32)), 1)


@triton.jit
def _popcount(word: tl.tensor) -> tl.tensor:
    word -= word >> 1 & 0x55555555
    word = (word & 0x33333333) + (word >> 2 & 0x33333333)
    return ((word + (word >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24
