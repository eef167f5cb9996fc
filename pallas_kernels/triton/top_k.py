"""Exact top-k, by groups of neighbouring columns.

Rank the groups by their maxima, with ties to the lowest index. Each group ahead of a column's own
holds a column that beats it, so the best k groups hold the best k columns. One pass finds the
maxima, and what remains is two selections that are small enough for registers.
"""

import functools
import math

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Float, Int, Shaped

from dsa_jax.pallas_kernels.common.arrays import cdiv
from dsa_jax.pallas_kernels.common.dispatch import Card
from dsa_jax.pallas_kernels.triton.launch import Grid, clip, launch, power_of_two

_CAPACITY = 16384  # Keys that one program holds.
_PASS_COLUMNS = 4096
_UNSEEN = tl.constexpr(-(2**31))
_NAN = tl.constexpr(-0x7F810000)  # Below -inf, and with bfloat16's low bits.


@functools.partial(jax.jit, static_argnames=("k", "card"))
def top_k(
    scores: Float[Array, "R N"],
    starts: Int[Array, " R"] | None,
    ends: Int[Array, " R"] | None,
    k: int,
    card: Card,
) -> Int[Array, "R k"]:
    rows, width = scores.shape
    common = {"starts": starts, "ends": ends, "WIDTH": width}
    last_bit = 1 << (32 - 8 * scores.dtype.itemsize)

    def best(values: Shaped[Array, "R C"], unit: int) -> Int[Array, "R k"]:
        """Among `values`, which each stand for `unit` columns."""
        count, groups = values.shape[1], None
        level = common | {"values": values, "COUNT": count, "UNIT": unit}
        size, group = power_of_two(count, 32), _group_size(count, k)
        if group > 1:
            parts = cdiv(count, _PASS_COLUMNS)
            shape = jax.ShapeDtypeStruct((rows, parts * _PASS_COLUMNS // group), jnp.int32)
            grid = Grid(card, rows * parts)
            maxima = launch(dsa_group_maxima, grid, shape, **level, GROUP=group, SIZE=_PASS_COLUMNS)
            groups, size = best(maxima, unit * group), power_of_two(k * group, 32)
        return launch(
            dsa_top_k,
            Grid(card, rows, warps=power_of_two(max(size // 1024, 1), 1, 16)),
            [jax.ShapeDtypeStruct((rows, n), jnp.int32) for n in (k, size // 16)],
            **level, groups=groups, GROUP=group, SIZE=size, K=k, LAST_BIT=last_bit,
        )[0]  # fmt: skip

    return best(scores, 1)


def _group_size(count: int, k: int) -> int:
    """1 for a single selection. Otherwise the maxima and the best groups are about as many."""
    if count <= min(max(16 * k, _PASS_COLUMNS), _CAPACITY):
        return 1
    even = power_of_two(math.isqrt(count // k))
    return min(max(even, 4), _CAPACITY // power_of_two(k), 256)


@triton.jit
def _interval(
    starts: tl.tensor, ends: tl.tensor, row: tl.tensor, WIDTH: tl.constexpr, UNIT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The units that hold some of the row's columns."""
    start, end = 0, WIDTH
    if starts is not None:
        start = clip(tl.load(starts + row), 0, WIDTH)
    if ends is not None:
        end = clip(tl.load(ends + row), start, WIDTH)
    return start // UNIT, tl.where(end > start, (end + (UNIT - 1)) // UNIT, 0)


@triton.jit
def _keys(values: tl.tensor) -> tl.tensor:
    """Integers that order as the scores do. Maxima are such already."""
    if values.dtype == tl.int32:
        keys = values
    else:
        # Widened as bits, since a conversion may flush subnormals.
        if values.dtype == tl.bfloat16:
            bits = values.to(tl.int16, bitcast=True).to(tl.int32) << 16
        else:
            bits = values.to(tl.int32, bitcast=True)
        size = bits & 0x7FFFFFFF
        keys = tl.where(size > 0x7F800000, _NAN, tl.where(bits < 0, -size, size))
    return keys


@triton.jit
def dsa_group_maxima(
    values: tl.tensor, starts: tl.tensor, ends: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, COUNT: tl.constexpr, UNIT: tl.constexpr, GROUP: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:  # fmt: skip
    parts: tl.constexpr = (COUNT + SIZE - 1) // SIZE
    row, first = tl.program_id(0) // parts, tl.program_id(0) % parts * SIZE
    start, end = _interval(starts, ends, row, WIDTH, UNIT)
    # What is skipped lies outside the next level's interval too.
    if (first < end) & (first + SIZE > start):
        column = first + tl.arange(0, SIZE)
        # Under the interval as a mask, the loads would not be vectors.
        keys = _keys(tl.load(values + row.to(tl.int64) * COUNT + column, column < COUNT))
        keys = tl.where((column >= start) & (column < end), keys, _UNSEEN)
        maxima = tl.max(tl.reshape(keys, (SIZE // GROUP, GROUP)), 1)
        out += tl.program_id(0).to(tl.int64) * (SIZE // GROUP)
        tl.store(out + tl.arange(0, SIZE // GROUP), maxima)


@triton.jit
def dsa_top_k(
    values: tl.tensor, starts: tl.tensor, ends: tl.tensor, groups: tl.tensor, out: tl.tensor,
    scratch: tl.tensor, WIDTH: tl.constexpr, COUNT: tl.constexpr, UNIT: tl.constexpr,
    GROUP: tl.constexpr, SIZE: tl.constexpr, K: tl.constexpr, LAST_BIT: tl.constexpr,
) -> None:  # fmt: skip
    """The best K of a row's values, or of those in its `groups`, as offsets from its start."""
    row = tl.program_id(0).to(tl.int64)
    start, end = _interval(starts, ends, row, WIDTH, UNIT)
    column = _columns(tl.arange(0, SIZE), groups, row, start, GROUP, K)
    keys = _keys(tl.load(values + row * COUNT + column, (column >= 0) & (column < COUNT)))
    keys = tl.where((column >= start) & (column < end), keys, _UNSEEN)

    # Raises a threshold bit by bit while K keys reach it, until no more than K do.
    reached = _count(keys > _UNSEEN)
    threshold, bit = tl.full((), _UNSEEN, tl.int32), tl.full((), 1 << 31, tl.uint32)
    while (reached > K) & (bit >= LAST_BIT):
        trial = threshold ^ bit.to(tl.int32, bitcast=True)
        count = _count(keys >= trial)
        threshold = tl.where(count >= K, trial, threshold)
        reached = tl.where(count >= K, count, reached)
        bit >>= 1

    # In words of 32 flags, since a scan over the flags themselves costs as much as the search.
    # They pass through memory, or Triton would rearrange them between threads for each store.
    word = scratch + row * (SIZE // 16) + tl.arange(0, SIZE // 32)
    tl.store(word, _pack(keys > threshold))
    tl.store(word + SIZE // 32, _pack(keys == tl.maximum(threshold, _UNSEEN + 1)))
    tl.debug_barrier()
    sure, tied = tl.load(word), tl.load(word + SIZE // 32)
    counts = _ones(sure) + (_ones(tied) << 16)
    before = tl.cumsum(counts, 0) - counts
    room = K - (tl.sum(counts) & 0xFFFF)
    place = (before & 0xFFFF) + tl.minimum(before >> 16, room)
    room -= before >> 16
    out += row * K
    for i in tl.static_range(32):
        if i % GROUP == 0:
            first = _columns(32 * tl.arange(0, SIZE // 32) + i, groups, row, start, GROUP, K)
        wins = (sure >> i | tl.where(room > 0, tied >> i, 0)) & 1
        tl.store(out + place, first + (i % GROUP - start), wins > 0)
        place, room = place + wins, room - (tied >> i & 1)
    for offset in range(reached, K, 256):
        padding = offset + tl.arange(0, 256)
        tl.store(out + padding, -1, padding < K)


@triton.jit
def _columns(
    index: tl.tensor, groups: tl.tensor, row: tl.tensor, start: tl.tensor,
    GROUP: tl.constexpr, K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Of a program's keys. They are negative beyond its groups."""
    if groups is not None:
        group = tl.load(groups + row * K + index // GROUP, index // GROUP < K, other=-1)
        index = tl.where(group < 0, -1, group + start // GROUP) * GROUP + index % GROUP
    return index


@triton.jit
def _count(flags: tl.tensor) -> tl.tensor:
    # In floats, whose adders are idle while the integer units compare.
    return tl.sum(tl.where(flags, 1.0, 0.0)).to(tl.int32)


@triton.jit
def _pack(flags: tl.tensor) -> tl.tensor:
    bits = tl.where(flags, 1 << (tl.arange(0, flags.shape[0]) % 32), 0)
    return tl.sum(tl.reshape(bits, (flags.shape[0] // 32, 32)), 1)


@triton.jit
def _ones(word: tl.tensor) -> tl.tensor:
    word -= word >> 1 & 0x55555555
    word = (word & 0x33333333) + (word >> 2 & 0x33333333)
    return ((word + (word >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24
