"""Stacked weights and caches outgrow 32-bit offsets.

Each case runs a kernel on a small array, and then on the same entries at the far end of a huge one.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsa_jax import RefusalError
from dsa_jax import pallas_kernels as ops
from dsa_jax.pallas_kernels import delta_rule, few_rows, row_selection, tiles
from dsa_jax.pallas_kernels.common import dispatch
from dsa_jax.pallas_kernels.common.arrays import FP8
from dsa_jax.pallas_kernels.convolution import ConvolutionArgs, convolve
from dsa_jax.pallas_kernels.heads import KVCache, prepare_heads
from dsa_jax.pallas_kernels.latent import KeyList, attend_with_sink
from tests.cards import need_fp8
from tests.pallas_kernels.test_four_bit import stacked, weights_of

BYTES, ELEMENTS = 1 << 32, 1 << 31  # At least this many of both come before the entries.
ENTRIES, PAGE, HEADS, KV_HEADS, DIM = 4, 64, 8, 2, 128
TABLE = np.int32([[3, 1, 0, 2]])


def normal(rng, dtype, *shape):
    if dtype == FP8:
        need_fp8()
    return rng.standard_normal(shape, np.float32).astype(dtype)


def pages(rng, dtype):
    return normal(rng, dtype, ENTRIES, PAGE, KV_HEADS, DIM)


def lengths(rows):
    return np.arange(200, 200 + rows, dtype=np.int32)


# Each case returns the arrays to move, the other operands, and a function of both and of the first
# entry's number. That function returns its results, and any moved arrays that it has written to.


def matmul(rng, dtype, rows):
    weights = normal(rng, np.float32, ENTRIES, 4096, 512).astype(FP8)  # Any card takes these.
    stack = weights, rng.random((ENTRIES, 32, 4), np.float32)
    x_scales = rng.random((rows, 4), np.float32) if dtype == FP8 else None

    def run(first, stack, x, x_scales):
        return ops.scaled_matmul(x, *stack, x_scales=x_scales, gated=True, layer=first + 3), ()

    return stack, (normal(rng, dtype, rows, 512), x_scales), run


def four_bits(rng, dtype, rows):
    def run(first, stack, x):
        return ops.four_bit_matmul(x, stack, gated=True, layer=first + 3), ()

    stack = stacked([weights_of("zeros 32", 512, 512, seed=i).packed for i in range(ENTRIES)])
    return stack, (normal(rng, dtype, rows, 512),), run


def few_rows_experts(rng, dtype, rows):
    def run(first, stacks, x, logits):
        gate_up, down = (few_rows.Stacked(*own, jnp.int32([first + 3])) for own in stacks)
        args = few_rows.MixArgs(x, logits, jnp.ones(rows, bool), 2, True, gate_up, down, None)
        return few_rows.mix_experts(args), ()

    def stack(channels, width):
        scales = rng.random((ENTRIES, channels // 128, width // 128), np.float32) / 16
        return normal(rng, dtype, ENTRIES, channels, width), scales

    operands = normal(rng, jnp.bfloat16, rows, 512), normal(rng, np.float32, rows, 4)
    return (stack(4 * 512, 512), stack(4 * 512, 256)), operands, run


def experts(rng, dtype, tile_rows):
    def run(first, stack, x):
        return ops.grouped_matmul(x, stack, jnp.int32([2, 0]), layer=first + 3), ()

    stack = normal(rng, dtype, ENTRIES, 3, 512, 512)
    return stack, (normal(rng, dtype, 2 * tile_rows, 512),), run


def heads(rng, dtype, rows):
    pools = pages(rng, dtype), pages(rng, dtype)
    cache = KVCache(*(x.view(np.uint8) if dtype == FP8 else x for x in pools))
    slots = rng.permutation(ENTRIES * PAGE)[:rows].astype(np.int32)
    angles = tuple(normal(rng, np.float32, 2, rows, 1, DIM // 2))

    def run(first, cache, qkv, angles, slots):
        queries, cache = prepare_heads(qkv, None, 0.0, angles, cache, first * PAGE + slots)
        return queries.heads, cache

    return cache, (normal(rng, jnp.bfloat16, rows, HEADS + 2 * KV_HEADS, DIM), angles, slots), run


def attention(rng, dtype, rows):
    def run(first, pools, q, lengths):
        return ops.paged_attention(q, *pools, first + TABLE, lengths), ()

    q = normal(rng, jnp.bfloat16, rows, HEADS, DIM)
    return (pages(rng, dtype), pages(rng, dtype)), (q, lengths(rows)), run


def scoring(rng, dtype, rows):
    index = pages(rng, dtype), rng.random((ENTRIES, PAGE, KV_HEADS), np.float32)

    def run(first, index, q, weights, lengths):
        options = {"key_scales": index[1], "score": "mass"}
        return ops.paged_scores(q, index[0], weights, first + TABLE, lengths, **options), ()

    weights = rng.random((rows, HEADS), np.float32) / 8
    return index, (normal(rng, dtype, rows, HEADS, DIM), weights, lengths(rows)), run


def selecting(rng, dtype, rows):
    index = pages(rng, dtype), rng.random((ENTRIES, PAGE, KV_HEADS), np.float32)

    def run(first, index, q, weights, lengths):
        if not row_selection.can_select_rows(q, index[0]):
            pytest.skip("only Mosaic has this kernel")
        operands = q, *index, weights, first + TABLE, lengths, row_selection.new_counters()
        found = row_selection.select_rows(row_selection.RowSelectionArgs(*operands, 32, 64, 8, 8))
        return found.slots - first * PAGE, ()

    weights = rng.random((rows, HEADS), np.float32) / 8
    return index, (normal(rng, dtype, rows, HEADS, DIM), weights, lengths(rows)), run


def tile_scoring(rng, dtype, count):
    index = pages(rng, dtype), rng.random((ENTRIES, PAGE, KV_HEADS), np.float32)

    def run(first, index, q, weights, ends):
        scored = (256 - tiles.TILE_ROWS) // 8
        return tiles.tile_mass(q, *index, weights, first + TABLE, ends)[:, :scored], ()

    weights, ends = rng.random((count, 4, HEADS), np.float32) / 8, np.full(count, 256, np.int32)
    return index, (normal(rng, dtype, count, 4, HEADS, DIM), weights, ends), run


def consumer(rng, dtype, rows):
    def run(first, keys, q, weights, blocks, lengths):
        found = ops.select_consumer(q, keys, weights, first + TABLE, blocks, lengths, 64)
        return found.slots - first * PAGE, ()

    blocks = np.sort(np.argsort(rng.random((rows, 32)))[:, :16]).astype(np.int32)
    operands = normal(rng, dtype, rows, 32, DIM), normal(rng, np.float32, rows, 32), blocks
    return normal(rng, dtype, ENTRIES, PAGE, DIM), (*operands, np.full(rows, 256, np.int32)), run


def latent(rng, dtype, rows):
    def run(first, keys, q, slots, sinks):
        chosen = KeyList(keys.reshape(-1, 512), first * PAGE + slots, jnp.full(rows, 128))
        return attend_with_sink(q, [chosen], sinks), ()

    slots = np.argsort(rng.random((rows, ENTRIES * PAGE)))[:, :128].astype(np.int32)
    q, sinks = normal(rng, jnp.bfloat16, rows, 64, 512) / 16, normal(rng, np.float32, 64)
    return normal(rng, dtype, ENTRIES, PAGE, 512), (q, slots, sinks), run


def delta_net(rng, dtype, rows):
    """One row decodes, 16 verify a round, and 32 prefill."""
    q, k, v = normal(rng, dtype, 3, 2, HEADS, rows, DIM) / 12
    beta, decay = rng.random((2, 2, HEADS, rows), np.float32)
    pending = None
    if rows == 16:
        keys, updates = normal(rng, dtype, 2, ENTRIES, HEADS, rows, DIM) / 12
        decays, counts = -rng.random(keys.shape[:3], np.float32), np.zeros((ENTRIES, HEADS), "i4")
        pending = delta_rule.Pending(keys, decays, updates, counts)

    def run(first, stored, inputs):
        (states, pending), seats = stored, first + jnp.int32([3, 0])
        if rows == 1:
            return delta_rule.decode(states, inputs, seats, seats)
        if rows == 16:
            accepted = jnp.int32([5, 16])
            out, states, later = delta_rule.verify(states, pending, seats, accepted, inputs, True)
            return out, (states, later.keys, later.updates)
        return delta_rule.prefill(states, inputs, seats, seats, jnp.bfloat16)

    states = normal(rng, dtype, ENTRIES, HEADS, DIM, DIM)
    return (states, pending), (delta_rule.Inputs(q, k, v, beta, -decay),), run


def convolution(rng, dtype, rows):
    channels = 3 * HEADS * DIM

    def run(first, stored, projected, taps, decay):
        entries, layer = first + jnp.int32([3, 0]), jnp.zeros(1, jnp.int32)
        spans = entries, entries, jnp.int32([rows, rows]), None, rows
        operands = projected, projected, taps, decay, layer, stored
        inputs, stored = convolve(ConvolutionArgs(*operands, *spans, DIM, rounded=False))
        return inputs.v, stored

    weights = normal(rng, np.float32, 1, channels, 4), normal(rng, np.float32, 1, 2 * HEADS)
    stored = normal(rng, dtype, ENTRIES, 3, HEADS, 3 * DIM)
    return stored, (normal(rng, dtype, 2 * rows, channels), *weights), run


CASES = [
    (matmul, jnp.bfloat16, 8),
    (matmul, FP8, 512),
    (four_bits, jnp.bfloat16, 8),
    (few_rows_experts, FP8, 2),
    (experts, jnp.bfloat16, 16),
    (experts, jnp.bfloat16, 128),
    (heads, jnp.bfloat16, 7),
    (heads, FP8, 7),
    (attention, FP8, 1),
    (attention, jnp.bfloat16, 32),
    (scoring, FP8, 1),
    (scoring, jnp.bfloat16, 32),
    (selecting, FP8, 1),
    (tile_scoring, FP8, 1),
    (tile_scoring, FP8, 8),
    (consumer, FP8, 128),
    (latent, FP8, 1),
    (latent, jnp.bfloat16, 256),
    (convolution, jnp.bfloat16, 1),
    (delta_net, np.float32, 1),
    (delta_net, np.float32, 16),
    (delta_net, np.float32, 32),
]


def moved(run, first):
    """`run`, with `first` entries of zeros before each moved array's own."""

    def run_moved(arrays, *operands):
        huge = jax.tree.map(lambda x: jnp.pad(x, [(first, 0)] + [(0, 0)] * (x.ndim - 1)), arrays)
        results, written = run(first, huge, *operands)
        return results, jax.tree.map(lambda x: x[first:], written)

    return jax.jit(run_moved)


def entries_to_skip(arrays):
    largest = jax.tree.leaves(arrays)[0][0]
    return math.ceil(max(BYTES / largest.nbytes, ELEMENTS / largest.size))


@pytest.mark.gpu
@pytest.mark.memory_hungry
@pytest.mark.parametrize(("case", "dtype", "rows"), CASES)
def test_kernels_reach_the_far_end_of_huge_arrays(kernels, case, dtype, rows):
    arrays, operands, run = case(np.random.default_rng(0), dtype, rows)
    with dispatch.requested(kernels):
        near, far = (moved(run, first)(arrays, *operands) for first in (0, entries_to_skip(arrays)))
    for wanted, found in zip(jax.tree.leaves(near), jax.tree.leaves(far), strict=True):
        assert (np.asarray(wanted, np.float32) > 0).any()
        np.testing.assert_array_equal(np.asarray(found, np.float32), np.asarray(wanted, np.float32))


def test_mosaic_refuses_a_cache_whose_keys_it_cannot_number(assume_h100):
    def trace(pages):
        pool = jax.ShapeDtypeStruct((pages, PAGE, 8, 64), jnp.uint8)
        qkv, angles = np.zeros((1, 24, 64), jnp.bfloat16), (np.zeros((1, 1, 32), np.float32),) * 2
        write = jax.jit(lambda cache: prepare_heads(qkv, None, 0.0, angles, cache, np.int32([0])))
        return write.trace(KVCache(pool, pool))

    assert "dsa_prepare_heads" in str(trace(2**21 - 1).jaxpr)
    with pytest.raises(RefusalError, match="lower num_pages"):
        trace(2**21)
