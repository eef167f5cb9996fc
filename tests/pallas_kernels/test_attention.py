import jax.numpy as jnp
import numpy as np
import pytest

from dsa_jax.pallas_kernels import paged_attention, selected_attention
from dsa_jax.pallas_kernels.attention.shared_prefix import SharedPrefixes, shared_prefix_attention
from tests.cards import on_gpu
from tests.pallas_kernels import oracle


def operands(rng, rows, heads, kv_heads, head_dim, pages, page_size, dtype=jnp.bfloat16):
    q = 2 * rng.standard_normal((rows, heads, head_dim), np.float32)
    keys, values = rng.standard_normal((2, pages, page_size, kv_heads, head_dim), np.float32)
    return q.astype(dtype), keys.astype(dtype), values.astype(dtype)


def assert_row(found, q, keys, values):
    # bf16 rounds the weights and the result, each by up to 2^-8 of values that reach 4.
    tolerance = 2e-2 if q.dtype == jnp.bfloat16 else 1e-5
    expected = oracle.attention_row(q, keys, values)
    np.testing.assert_allclose(oracle.f64(found), expected, atol=tolerance, rtol=0)


def check_paged(implementation, span_rows, heads, page_size, ends, dtype=jnp.bfloat16, window=None):
    rng = np.random.default_rng(span_rows)
    spans, width = len(ends), -(-max(ends) // page_size)
    q, keys, values = operands(rng, spans * span_rows, *heads, spans * width, page_size, dtype)
    table = rng.permutation(spans * width).reshape(spans, width).astype(np.int32)
    lengths = np.concatenate([end - np.arange(span_rows)[::-1] for end in ends], dtype=np.int32)
    options = {"implementation": implementation, "starts": window and lengths - window}
    found = paged_attention(q, keys, values, table, lengths, **options)
    assert found.dtype == dtype
    found = np.asarray(found)
    for _ in range(20 if on_gpu() else 0):
        again = paged_attention(q, keys, values, table, lengths, **options)
        np.testing.assert_array_equal(again, found)
    for r, length in enumerate(lengths):
        where = table[r // span_rows], range(max(length - window, 0) if window else 0, length)
        assert_row(found[r], q[r], oracle.gather(keys, *where), oracle.gather(values, *where))


@pytest.mark.parametrize(
    ("span_rows", "heads", "page_size", "ends"),
    [
        (1, (4, 1, 128), 16, [333, 1]),
        (1, (9, 3, 64), 64, [70, 0]),
        (16, (4, 2, 256), 5, [70]),
        (32, (4, 1, 128), 64, [420, 20, 0]),
        (32, (10, 2, 64), 48, [140]),
        (32, (3, 1, 256), 16, [150]),
    ],
)
def test_paged(implementation, span_rows, heads, page_size, ends):
    check_paged(implementation, span_rows, heads, page_size, ends)


def test_a_window(implementation):
    check_paged(implementation, 16, (4, 1, 64), 16, [400, 20], window=90)


def test_float32():
    check_paged("xla", 3, (4, 2, 24), 16, [300, 2, *[40] * 70], np.float32)


@pytest.mark.gpu
@pytest.mark.parametrize(("span_rows", "ends"), [(1, [9000, 5, 4097]), (32, [1000, 130, 64])])
def test_full_sized_heads(kernels, span_rows, ends):
    check_paged(kernels, span_rows, (32, 8, 128), 64, ends)


def test_selected_slots(implementation):
    rng = np.random.default_rng(0)
    q, keys, values = operands(rng, 4, 4, 2, 128, 20, 16)
    counts = [200, 65, 0, 1]
    slots = np.stack([oracle.padded(rng.permutation(320)[:n], 200) for n in counts])
    slots[3, 5] = 7  # After the list's end.
    found = selected_attention(q, keys, values, slots, implementation=implementation)
    for r, count in enumerate(counts):
        where = np.arange(20), slots[r, :count]
        assert_row(found[r], q[r], oracle.gather(keys, *where), oracle.gather(values, *where))


def test_shared_prefixes(implementation):
    """Rows 0, 2 and 3 share 96 positions in two chunks. Row 1 shares none, and row 4 is padding."""
    q, keys, values = operands(np.random.default_rng(0), 5, 4, 1, 128, 40, 16)
    table = np.arange(40, dtype=np.int32).reshape(5, 8)
    table[[2, 3], :6] = table[0, :6]
    lengths = np.array([128, 70, 97, 110, 0], np.int32)
    rows, places = np.zeros((3, 16), np.int32), np.full((5, 8), -1, np.int32)
    rows[:2, :3] = 3, 0, 2
    places[[3, 0, 2], :2] = [[0, 16], [1, 17], [2, 18]]
    bounds = [0, 27, 0], [27, 96, 0], [96, 0, 96, 96, 0]
    starts, ends, own_starts = (np.array(x, np.int32) for x in bounds)
    shared = SharedPrefixes(rows, starts, ends, places, own_starts)
    found = shared_prefix_attention(
        q, keys, values, table, lengths, shared, implementation=implementation
    )
    for r, length in enumerate(lengths):
        where = table[r], range(length)
        assert_row(found[r], q[r], oracle.gather(keys, *where), oracle.gather(values, *where))
