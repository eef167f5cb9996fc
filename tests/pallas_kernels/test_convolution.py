import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsa_jax.pallas_kernels.convolution import ConvolutionArgs, convolve
from dsa_jax.pallas_kernels.delta_rule import CONTINUED, FRESH
from tests.pallas_kernels.oracle import f64

ENTRIES, LAYER = 5, 1
# Each span's entry to read, entry to write and real rows. The prefill's third span overwrites what
# its first one reads.
SPANS = {
    "decode": (1, [(2, 2, 1), (FRESH, 0, 1), (FRESH, ENTRIES, 0)]),
    "round": (5, [(3, 3, 5), (FRESH, FRESH, 0), (0, 0, 2)]),
    "prefill": (8, [(1, ENTRIES, 8), (CONTINUED, 4, 2), (FRESH, 1, 1), (3, 3, 2)]),
}


def arguments(kind, key_heads, heads, width):
    rng, (rows, spans) = np.random.default_rng(0), SPANS[kind]
    reads, writes, counts = np.array(spans, np.int32).T
    channels = (2 * key_heads + heads) * width

    def draw(*shape, dtype=jnp.bfloat16, scale=1):
        return (scale * rng.standard_normal(shape, np.float32)).astype(dtype)

    return ConvolutionArgs(
        projected=draw(len(spans) * rows + 3, channels + 12),
        gates=draw(len(spans) * rows, 2 * heads + 1, scale=6),
        taps=draw(2, channels, 4, dtype=np.float32),
        decay=draw(2, 2 * heads, dtype=np.float32),
        layer=np.array([LAYER], np.int32),
        stored=draw(ENTRIES, 9, key_heads, channels // key_heads),
        reads=reads, writes=writes, counts=counts,
        accepted=np.array([4, 0, 1], np.int32) if kind == "round" else None,
        span_rows=rows, key_dim=width, rounded=kind == "prefill",
    )  # fmt: skip


def by_part(stored, width):
    parts = np.split(f64(stored), [width, 2 * width], axis=-1)
    return np.concatenate([x.reshape(*x.shape[:-2], -1) for x in parts], -1)


def check(args):
    found, stored = jax.device_get(convolve(args))
    rows, width, heads, keys = args.span_rows, args.key_dim, args.value_heads, args.key_heads
    before, after, taps = by_part(args.stored, width), by_part(stored, width), args.taps[LAYER]
    projected = f64(args.projected)[:, : len(taps)]
    for span, (read, write, count) in enumerate(
        zip(args.reads, args.writes, args.counts, strict=True)
    ):
        first, skipped = span * rows, 0 if args.accepted is None else args.accepted[span]
        earlier = {FRESH: 0 * projected[:3], CONTINUED: projected[first - 3 : first]}
        earlier = earlier.get(read, before[read, skipped : skipped + 3])
        window = np.concatenate([earlier, projected[first : first + rows]])
        x = sum(taps[:, i] * window[i : i + rows] for i in range(4))
        x = (x / (1 + np.exp(-x))).reshape(rows, -1, width).swapaxes(0, 1)
        unit = x / np.sqrt(np.square(x).sum(2, keepdims=True) + 1e-6)
        b, a = np.split(f64(args.gates)[first : first + rows, -2 * heads :].T, 2)
        a_log, dt_bias = np.split(f64(args.decay)[LAYER, :, None], 2)
        real = np.arange(rows) < count
        wanted = unit[:keys] / width**0.5, unit[keys : 2 * keys], x[2 * keys :]
        wanted += real / (1 + np.exp(-b)), real * -np.exp(a_log) * np.logaddexp(a + dt_bias, 0)
        for own, expected in zip(found, wanted, strict=True):
            rtol = max(float(jnp.finfo(own.dtype).eps), 2e-5)
            atol = 2e-6 if own.ndim == 4 else 0  # A slow decay must keep its digits.
            np.testing.assert_allclose(f64(own[span]), expected, rtol=rtol, atol=atol)
        if 0 <= write < ENTRIES:
            kept = window[1:] if args.accepted is not None else window[count : count + 3]
            np.testing.assert_array_equal(after[write, : len(kept)], kept)
    untouched = np.setdiff1d(np.arange(ENTRIES), args.writes)
    np.testing.assert_array_equal(after[untouched], before[untouched])


@pytest.mark.parametrize("kind", SPANS)
def test_the_rule_gets_its_operands_and_the_state_its_last_rows(fusion, kind):
    check(arguments(kind, key_heads=1, heads=3, width=64))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", SPANS)
def test_the_heads_of_a_published_model(kind):
    check(arguments(kind, key_heads=16, heads=48, width=128))


@pytest.mark.parametrize("kind", SPANS)
def test_the_kernel_lowers(assume_h100, kind):
    args = arguments(kind, key_heads=2, heads=4, width=128)
    text = jax.jit(convolve).trace(args).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @mosaic") == 1
