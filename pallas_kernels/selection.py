"""Exact top-k, and the candidate blocks that a source layer publishes."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from dsa_jax.pallas_kernels.common.arrays import (
    BLOCK_SIZE,
    Axes,
    cdiv,
    check_count,
    check_intervals,
    clip_intervals,
    pad_axis,
)
from dsa_jax.pallas_kernels.common.dispatch import Implementation, choose_backend

MAX_K = 4096


def top_k(
    scores: Float[Array, "R N"],
    k: int,
    *,
    starts: Int[Array, " R"] | None = None,
    ends: Int[Array, " R"] | None = None,
    implementation: Implementation | None = None,
) -> Int[Array, "R k"]:
    """The k largest of each row's `[start, end)`, as ascending offsets from `start`.

    Short rows are padded with -1. Ties go to the lowest index, -0.0 ties with 0.0, and NaN ranks
    below -inf. Intervals are clipped to the row.
    """
    axes = Axes()
    axes.check("scores", scores, "rows columns", jnp.float32, jnp.bfloat16)
    check_intervals(axes, starts, ends)
    check_count("k", k, MAX_K)
    k = int(k)
    if backend := choose_backend(implementation):
        return backend.kernels.top_k(scores, starts, ends, k, backend.card)
    return _top_k_reference(scores, starts, ends, k)


@functools.partial(jax.jit, static_argnames="k")
def _top_k_reference(
    scores: Float[Array, "R N"],
    starts: Int[Array, " R"] | None,
    ends: Int[Array, " R"] | None,
    k: int,
) -> Int[Array, "R k"]:
    rows, width = scores.shape
    starts, ends = clip_intervals(starts, ends, rows, width)
    columns = jnp.arange(width)
    visible = (columns >= starts[:, None]) & (columns < ends[:, None])
    keys = jnp.where(visible, ordered_keys(scores), 0)
    kth = threshold_key(keys, jnp.int32(1), jnp.full(rows, k))[:, None]
    above, tied = keys > kth, visible & (keys == kth)
    wins = above | (tied & (tied.cumsum(1) <= k - above.sum(1, keepdims=True)))
    found = jax.vmap(jnp.searchsorted, (0, None))(wins.cumsum(1), jnp.arange(1, k + 1))
    return jnp.where(found < width, found - starts[:, None], -1).astype(jnp.int32)


def ordered_keys(x: Float[Array, "*B"]) -> Int[Array, "*B"]:
    """Unsigned integers that order as `x` does, with -0.0 as 0.0 and NaN as 0."""
    # Widened as bits, since a conversion may flush subnormals.
    size = 8 * x.dtype.itemsize
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"uint{size}")).astype(jnp.uint32) << (32 - size)
    zero = jnp.uint32(1 << 31)
    keys = jnp.where(bits >= zero, zero - (bits - zero), zero + bits)
    return jnp.where(bits & ~zero > 0x7F800000, 0, keys)


def threshold_key(keys: Int[Array, "R N"], weights: Array, needed: Array) -> Int[Array, " R"]:
    """The highest key from which up each row's weights reach `needed`, or 0. It needs no sort."""

    def settle_two_bits(i: Array, found: Int[Array, " R"]) -> Int[Array, " R"]:
        # XLA makes these three sums in one read. The 15 sums of four bits are slower on a GPU.
        step = jnp.uint32(1 << 30) >> 2 * i.astype(jnp.uint32)
        for trial in [found + digit * step for digit in (1, 2, 3)]:
            enough = jnp.where(keys >= trial[:, None], weights, 0).sum(1) >= needed
            found = jnp.where(enough, trial, found)
        return found

    return lax.fori_loop(0, 16, settle_two_bits, jnp.zeros(len(keys), jnp.uint32))


def candidate_blocks(
    scores: Float[Array, "R N"],
    lengths: Int[Array, " R"],
    *,
    num_blocks: int = 2048,
    block_size: int = BLOCK_SIZE,
    implementation: Implementation | None = None,
) -> Int[Array, "R num_blocks"]:
    """Each row's newest block and its best others, ascending and padded with -1.

    A block scores the maximum of its columns below the row's length.
    """
    axes = Axes()
    axes.check("scores", scores, "rows columns", jnp.float32, jnp.bfloat16)
    axes.check("lengths", lengths, "rows", jnp.int32)
    check_count("num_blocks", num_blocks, MAX_K)
    check_count("block_size", block_size, MAX_K)
    choose_backend(implementation)
    rows, width = scores.shape
    newest = cdiv(jnp.clip(lengths, 0, width), block_size) - 1
    older = jnp.full((rows, num_blocks), -1, jnp.int32)
    if num_blocks > 1:
        # Only whole blocks compete, so no column needs masking.
        blocks = pad_axis(scores, 1, cdiv(width, block_size) * block_size)
        best = jnp.nanmax(blocks.reshape(rows, -1, block_size), axis=2)
        older = top_k(best, num_blocks - 1, ends=newest, implementation=implementation)
        older = pad_axis(older, 1, num_blocks, -1)
    last = jnp.clip(newest, 0, num_blocks - 1)
    return jnp.where(jnp.arange(num_blocks) == last[:, None], newest[:, None], older)
