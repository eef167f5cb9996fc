"""Exact top-k in `jax.numpy`, by a radix search for the k-th score and without a sort."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Num, UInt

from dsa_jax.pallas_kernels.common.arrays import clip_intervals
from dsa_jax.pallas_kernels.selection.contract import TopKArgs


def top_k(args: TopKArgs) -> Int[Array, "R k"]:
    (rows, width), k = args.scores.shape, args.k
    starts, ends = clip_intervals(args.starts, args.ends, rows, width)
    columns = jnp.arange(width)
    visible = (columns >= starts[:, None]) & (columns < ends[:, None])
    keys = jnp.where(visible, ordered_keys(args.scores), 0)
    kth_key = threshold_key(keys, jnp.int32(1), jnp.full(rows, k))[:, None]
    above = keys > kth_key
    tied = visible & (keys == kth_key)
    selected = above | (tied & (tied.cumsum(1) <= k - above.sum(1, keepdims=True)))
    # The i-th selected column is where the running count first reaches i.
    found = jax.vmap(jnp.searchsorted, (0, None))(selected.cumsum(1), jnp.arange(1, k + 1))
    return jnp.where(found < width, found - starts[:, None], -1).astype(jnp.int32)


def ordered_keys(x: Float[Array, "*B"]) -> UInt[Array, "*B"]:
    """Maps floats to uint32 keys in the same order, with -0.0 equal to 0.0 and NaN lowest (0)."""
    # Widened as bits, since a float conversion may flush subnormals.
    width = 8 * x.dtype.itemsize
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"uint{width}")).astype(jnp.uint32) << (32 - width)
    sign_bit = jnp.uint32(1 << 31)  # Also the key of zero.
    keys = jnp.where(bits >= sign_bit, sign_bit - (bits - sign_bit), sign_bit + bits)
    is_nan = bits & ~sign_bit > 0x7F800000
    return jnp.where(is_nan, 0, keys)


def threshold_key(
    keys: UInt[Array, "R N"],
    weights: Num[Array, "#R #N"],
    needed: Num[Array, " R"],
    unroll: bool = False,
) -> UInt[Array, " R"]:
    """Finds each row's highest key t such that the keys >= t weigh at least `needed`, or else 0.

    With weights of 1 that is top-k's threshold, and with probabilities it is top-p's.
    """

    def fix_two_bits(threshold: UInt[Array, " R"], step: UInt[Array, ""]) -> tuple[Array, None]:
        # XLA fuses these three sums into one read. The 15 sums of four bits are slower on a GPU.
        step = lax.optimization_barrier(step)  # As data, it lets unrolled rounds share kernels.
        for trial in [threshold + digit * step for digit in (1, 2, 3)]:
            enough = jnp.where(keys >= trial[:, None], weights, 0).sum(1) >= needed
            threshold = jnp.where(enough, trial, threshold)
        return threshold, None

    steps = jnp.array([1 << bit for bit in range(30, -1, -2)], jnp.uint32)
    return lax.scan(fix_two_bits, jnp.zeros(len(keys), jnp.uint32), steps, unroll=unroll)[0]
