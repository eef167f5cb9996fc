import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsa_jax import RefusalError
from dsa_jax.pallas_kernels import delta_rule
from dsa_jax.pallas_kernels.common.arrays import PRECISION
from dsa_jax.pallas_kernels.common.pooled import Pooled
from dsa_jax.pallas_kernels.delta_rule import CONTINUED, FRESH, reference
from tests.cards import need_triton


def recurrence(memory, q, k, v, beta, decay):
    """One head's states, from before its first row to after its last, and its outputs."""
    memories, outputs = [memory], []
    for t in range(len(q)):
        memory = np.exp(decay[t]) * memories[-1]
        memories.append(memory + beta[t] * np.outer(k[t], v[t] - k[t] @ memory))
        outputs.append(q[t] @ memories[-1])
    return memories, outputs


@pytest.mark.parametrize(("rows", "repeated"), [(1, False), (5, False), (32, False), (32, True)])
def test_a_chunk_and_each_of_its_beginnings_equal_the_recurrence(rows, repeated):
    """A repeated key that never fades is the worst case for the triangular solve."""
    rng = np.random.default_rng(rows)
    q, k, v = rng.standard_normal((3, rows, 8))
    beta, decay = rng.uniform(size=rows), -rng.exponential(size=rows) * rng.choice([0.01, 9], rows)
    if repeated:
        k, beta, decay = k[[0] * rows], np.ones(rows), np.zeros(rows)
    k /= np.linalg.norm(k, axis=1, keepdims=True)
    memories, outputs = recurrence(rng.standard_normal((8, 8)), q, k, v, beta, decay)

    @jax.jit
    def run(memory, inputs):
        chunk = reference.prepare(inputs, PRECISION)
        out, updates = reference.read(memory, chunk, PRECISION)
        folded = reference.fold(
            memory, chunk.k, chunk.decays, updates, np.arange(rows + 1), PRECISION
        )
        return out, folded, *reference.one_row(memory, jax.tree.map(lambda x: x[:1], inputs))

    found = run(memories[0], delta_rule.Inputs(q, k, v, beta, decay))
    for ours, wanted in zip(found, (outputs, memories, outputs[:1], memories[1]), strict=True):
        np.testing.assert_allclose(ours, wanted, atol=1e-4)


def check_two_rounds(implementation, heads, key_dim, value_dim, rows, accepted):
    """The rounds have these `rows`. The second takes the seats in another order.

    Each round's last span is padding. The last seat has no span, and all seats' old rows are NaN.
    """
    rng, spans = np.random.default_rng(0), len(accepted) + 1

    def draw(rows):
        q, k = rng.standard_normal((2, spans, heads // 2, rows, key_dim), np.float32)
        v = rng.standard_normal((spans, heads, rows, value_dim), np.float32)
        beta, decay = rng.random((2, spans, heads, rows), np.float32)
        return delta_rule.Inputs(q, k / np.linalg.norm(k, axis=3, keepdims=True), v, beta, -decay)

    verify = jax.jit(lambda *args: delta_rule.verify(*args, True, implementation))
    states = rng.standard_normal((spans, heads, key_dim, value_dim), np.float32)
    (first, second), seats = map(draw, rows), np.int32([*range(spans - 1), spans])
    stale = (np.nan * x[:, :, 1:] for x in (first.k, first.decay, first.v))
    stale = delta_rule.Pending(*stale, np.zeros((spans, heads), np.int32))
    _, between, pending = verify(states, stale, seats, 0 * seats, first)
    seats = np.int32([*seats[-2::-1], spans])  # Not in place: JAX may still be reading them.
    out, after, later = jax.device_get(
        verify(between, pending, seats, np.int32([*accepted, 1]), second)
    )
    np.testing.assert_array_equal(after[-1], states[-1])
    for new, old in zip(later[:3], pending[:3], strict=True):
        assert np.isnan(new[-1]).all()
        np.testing.assert_array_equal(new[:, :, rows[1] - 1 :], old[:, :, rows[1] - 1 :])
    np.testing.assert_array_equal(later.keys[seats[:-1], :, : rows[1] - 1], second.k[:-1, :, 1:])
    first, second = first.with_repeated_keys(), second.with_repeated_keys()
    for span, head in np.ndindex(spans - 1, heads):
        seat = seats[span]
        memories, _ = recurrence(states[seat, head], *(x[seat, head] for x in first))
        memories, outputs = recurrence(
            memories[1 + accepted[span]], *(x[span, head] for x in second)
        )
        np.testing.assert_allclose(after[seat, head], memories[1], atol=1e-4)
        np.testing.assert_allclose(out[span, head], outputs, atol=1e-4)


@pytest.mark.parametrize("rows", [(3, 2), (3, 1)], ids=["a round", "a plain step"])
def test_a_step_goes_on_from_the_accepted_proposals(implementation, rows):
    check_two_rounds(implementation, 2, key_dim=24, value_dim=72, rows=rows, accepted=[2, 0])


@pytest.mark.gpu
def test_full_sized_rounds(kernels):
    check_two_rounds(kernels, 48, 128, 128, rows=(16, 15), accepted=[0, 1, 7, 15])


def check_spans(implementation, dtype, heads, key_heads, key_dim, value_dim, rows, reads, writes):
    """Entry 0 is NaN and entry 1 is never named. The first head repeats a key that never fades."""
    rng, spans, entries = np.random.default_rng(0), len(reads), 6
    q, k = rng.standard_normal((2, spans, key_heads, rows, key_dim), np.float32)
    v = rng.standard_normal((spans, heads, rows, value_dim), np.float32)
    beta, decay = rng.random((2, spans, heads, rows), np.float32)
    decay *= -np.geomspace(1e-3, 10, heads, dtype=np.float32)[:, None]
    k[:, 0], decay[:, 0] = k[0, 0, 0], 0
    q += k  # A first row gives q . k times its value, and no relative bound holds where that is 0.
    q, k = (x / np.linalg.norm(x, axis=3, keepdims=True) for x in (q, k))
    inputs = delta_rule.Inputs(q, k, v, beta, decay)
    states = rng.standard_normal((entries, heads, key_dim, value_dim), np.float32)
    states[0] = np.nan
    rule = delta_rule.decode if rows == 1 else functools.partial(delta_rule.prefill, dtype=dtype)
    run = jax.jit(functools.partial(rule, implementation=implementation))
    out, after = jax.device_get(run(states, inputs, np.int32(reads), np.int32(writes)))

    wanted_out, wanted, inputs = np.empty_like(out), states.copy(), inputs.with_repeated_keys()
    for head in range(heads):
        state = None
        for span, (read, write) in enumerate(zip(reads, writes, strict=True)):
            if read != CONTINUED:
                state = np.zeros((key_dim, value_dim)) if read == FRESH else states[read, head]
            memories, wanted_out[span, head] = recurrence(state, *(x[span, head] for x in inputs))
            state = memories[-1]
            if write < entries:
                wanted[write, head] = state
    untouched = [entry for entry in range(entries) if entry not in writes]
    np.testing.assert_array_equal(after[untouched], states[untouched])
    written = sorted(set(range(entries)) - set(untouched))
    for ours, right in ((out, wanted_out), (after[written], wanted[written])):
        error, size = (np.linalg.norm(x, axis=(2, 3)) for x in (ours - right, right))
        # Each of a chunk's few products rounds both of its operands, by up to 2^-11 in float16.
        assert (error < (1e-5 if dtype == jnp.float32 else 2**-7) * size).all()


# A prompt with a snapshot, one that starts from a snapshot, padding, and one that goes on in place.
READS, WRITES = [FRESH, CONTINUED, 2, FRESH, 4, CONTINUED], [3, 0, 5, 6, 6, 4]


def test_prefills_start_from_and_end_in_their_entries(implementation):
    check_spans(implementation, jnp.bfloat16, 4, 2, 24, 72, 32, READS, WRITES)


@pytest.mark.parametrize("rows", [1, 3, 32], ids=["decoding", "a round", "a prefill"])
def test_states_that_lie_anywhere_in_other_arrays_give_the_same_bits(implementation, rows):
    rng, heads, size, spans = np.random.default_rng(0), 2, 128, np.int32([2, 0])
    q, k, v = rng.standard_normal((3, 2, heads, rows, size), np.float32) / 12
    beta, decay = rng.random((2, 2, heads, rows), np.float32)
    inputs = delta_rule.Inputs(q, k, v, beta, -decay)
    pending = delta_rule.Pending(
        *(x[[0, 1, 0]] for x in (k, -decay, v)), np.zeros((3, 2), np.int32)
    )
    states = rng.standard_normal((3, 1, heads, size, size), np.float32)
    # A CPU widens bfloat16 to write it, which alters the bits that are NaN.
    dtypes = jnp.uint8, jnp.bfloat16 if jax.default_backend() == "gpu" else jnp.float32
    banks, first_rows = np.divmod(rng.permutation(8)[:6].reshape(3, 1, heads), 4)
    places = np.stack([banks, first_rows * size + 5], axis=-1).astype(np.int32)

    def pooled(states):
        floats = np.ones((2, 5 * size, size), np.float32)
        floats[banks[..., None], places[..., 1:] + np.arange(size)] = states
        arrays = tuple(x.view(y).reshape(10, -1) for x, y in zip(floats, dtypes, strict=True))
        return Pooled(places, arrays, (size, size))

    @jax.jit
    def run(states):
        if rows == 1:
            return delta_rule.decode(states, inputs, spans, np.int32([1, 3]), implementation)
        if rows == 3:
            accepted = np.int32([2, 0])
            return delta_rule.verify(states, pending, spans, accepted, inputs, True, implementation)
        writes = np.int32([1, 0])
        return delta_rule.prefill(states, inputs, spans, writes, jnp.bfloat16, implementation)

    found, wanted = jax.device_get((run(pooled(states)), run(states)))
    np.testing.assert_array_equal(found[0], wanted[0])
    for ours, right in zip(found[1].banks, pooled(wanted[1]).banks, strict=True):
        np.testing.assert_array_equal(ours.view(np.uint8), right.view(np.uint8))


def test_a_prefill_of_one_chunk_and_an_odd_number_of_heads(implementation):
    check_spans(implementation, jnp.bfloat16, 3, 1, 128, 128, 32, [2], [2])


def test_a_span_of_nan_leaves_its_neighbours_as_they_are(implementation):
    """An odd number of heads must not make two spans share a matmul."""
    rng, states = np.random.default_rng(0), np.zeros((3, 1, 8, 8), np.float32)
    q, k, v = rng.random((3, 3, 1, 32, 8), np.float32) / 3
    beta = rng.random((3, 1, 32), np.float32)
    reads, writes = np.int32([FRESH] * 3), np.int32([0, 1, 2])

    @jax.jit
    def prefill(k):
        inputs = delta_rule.Inputs(q, k, v, beta, -beta)
        return delta_rule.prefill(states, inputs, reads, writes, jnp.bfloat16, implementation)

    with_nan = np.where(np.arange(3)[:, None, None, None] == 1, np.nan, k)
    for clean, found in zip(prefill(k), prefill(with_nan), strict=True):
        assert np.isnan(found[1]).all()
        np.testing.assert_array_equal(found[::2], clean[::2])


def check_sizes(implementation, heads, chunks, size):
    """Powers of two only move exponents, so a result's other bits must stay as they are."""
    rng, rows, spans = np.random.default_rng(0), delta_rule.CHUNK_ROWS, chunks + 1
    q, k = rng.standard_normal((2, spans, 1, rows, size), np.float32)
    q, k = (x / np.linalg.norm(x, axis=3, keepdims=True) for x in (q, k))
    v = 4 * rng.standard_normal((spans, heads, rows, size), np.float32)
    beta, decay = rng.random((2, spans, heads, rows), np.float32)
    states = rng.standard_normal((2, heads, size, size), np.float32)
    reads, writes = [0, *[CONTINUED] * (chunks - 1), FRESH], [*[2] * (chunks - 1), 0, 1]

    @jax.jit
    def prefill(states, v, beta):
        inputs, entries = delta_rule.Inputs(q, k, v, beta, -decay / 8), np.int32([reads, writes])
        return delta_rule.prefill(states, inputs, *entries, jnp.bfloat16, implementation)

    factors = np.float32(2) ** np.resize(np.float32([14, -14, 30, -30]), size)
    found = prefill(states * factors, v * factors, beta)
    for ours, plain in zip(found, prefill(states, v, beta), strict=True):
        np.testing.assert_array_equal(ours, plain * factors)

    # Tiny betas make tiny updates, which the layer's norm magnifies too.
    beta *= 1e-8
    out, _ = prefill(states, v, beta)
    _, wanted = recurrence(0 * states[0, 0], *(x[-1, 0] for x in (q, k, v, beta, -decay / 8)))
    assert np.linalg.norm(out[-1, 0] - np.array(wanted)) < 2**-7 * np.linalg.norm(wanted)


def test_a_prefill_is_as_precise_for_values_of_any_size(implementation):
    check_sizes(implementation, heads=1, chunks=1, size=8)


@pytest.mark.gpu
def test_a_full_sized_prefill_is_as_precise_for_values_of_any_size(kernels):
    check_sizes(kernels, heads=4, chunks=8, size=128)


def test_a_float32_prefill_is_exact():
    check_spans(None, jnp.float32, 4, 2, 24, 72, 32, READS, WRITES)


def test_the_kernels_refuse_a_float32_prefill(assume_h100):
    with pytest.raises(ValueError, match="takes bfloat16, not float32"):
        check_spans("mosaic", jnp.float32, 1, 1, 8, 8, 32, [FRESH], [2])


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "key_heads", "more_chunks"), [(48, 16, 0), (4, 4, 64)])
def test_full_sized_prefills(kernels, heads, key_heads, more_chunks):
    reads, writes = READS + [CONTINUED] * more_chunks, WRITES[:-1] + [6] * more_chunks + WRITES[-1:]
    check_spans(kernels, jnp.bfloat16, heads, key_heads, 128, 128, 32, reads, writes)


# Requests in their seats, one that starts in a seat that holds NaN, and padding.
DECODING = [4, FRESH, 2, FRESH], [4, 0, 2, 6]


def test_decoding_updates_its_seats_exactly(implementation):
    check_spans(implementation, jnp.float32, 4, 2, 24, 72, 1, *DECODING)


@pytest.mark.gpu
def test_full_sized_decoding(kernels):
    check_spans(kernels, jnp.float32, 48, 16, 128, 128, 1, *DECODING)


def test_only_mosaic_limits_the_heads_that_share_a_key_in_a_round(assume_h100):
    def trace(implementation):
        keys, values = (np.zeros((1, heads, 2, 128), np.float32) for heads in (1, 8))
        gates, first = values[..., 0], np.int32([0])
        pending = delta_rule.Pending(keys, gates, values, np.zeros((1, 8), np.int32))
        inputs = delta_rule.Inputs(keys, keys, values, gates, gates)
        verify = jax.jit(lambda *args: delta_rule.verify(*args, False, implementation))
        states = np.zeros((1, 8, 128, 128), np.float32)
        return str(verify.trace(states, pending, first, first, inputs).jaxpr)

    with pytest.raises(RefusalError, match="1024 value channels"):
        trace("mosaic")
    assert "dsa_delta_rule" not in trace(None)
    need_triton()
    assert "dsa_delta_rule" in trace("triton")


def test_the_mosaic_kernels_lower(assume_h100):
    block, gates = np.zeros((1, 48, 16, 128), np.float32), np.zeros((1, 48, 16), np.float32)
    pending = delta_rule.Pending(block, gates, block, np.zeros((1, 48), np.int32))
    traced = jax.jit(delta_rule.verify, static_argnames="exact").trace(
        np.zeros((1, 48, 128, 128), np.float32), pending,
        np.int32([0]), np.int32([3]), delta_rule.Inputs(block, block, block, gates, gates), False,
    )  # fmt: skip
    assert "dsa_delta_rule" in traced.lower(lowering_platforms=("cuda",)).as_text()
    states, entry = np.zeros((3, 48, 128, 128), np.float32), np.int32([2])
    prefill = functools.partial(delta_rule.prefill, dtype=jnp.bfloat16)
    for rule, rows, name in ((prefill, 32, "chunks"), (delta_rule.decode, 1, "decode")):
        block, gates = np.zeros((1, 48, rows, 128), np.float32), np.zeros((1, 48, rows), np.float32)
        inputs = delta_rule.Inputs(block, block, block, gates, gates)
        traced = jax.jit(rule).trace(states, inputs, entry, entry)
        assert f"dsa_delta_{name}" in traced.lower(lowering_platforms=("cuda",)).as_text()
