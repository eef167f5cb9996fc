import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsa_jax.pallas_kernels import grouped_matmul, quantize_activations, scaled_matmul
from dsa_jax.pallas_kernels.activations import round_groups
from dsa_jax.pallas_kernels.common import dispatch
from dsa_jax.pallas_kernels.common.arrays import FP8
from dsa_jax.pallas_kernels.matmul import rounded_swiglu, streamed_matmul
from dsa_jax.pallas_kernels.matmul.mosaic.plan import GemmPlan, plan_matmul
from tests.cards import H100, need_fp8, on_gpu
from tests.pallas_kernels.oracle import f64

# Relative to the sum of the terms' magnitudes. Hopper sums a group's FP8 products in about 14 bits.
SUM_TOLERANCE = {"bf16": 1e-6, "f32": 1e-6, "group": 1e-3, "row": 1e-3}

GEMM_SHAPES = [(250, 4104, 1100), (300, 4104, 1100), (1500, 4104, 1100), (500, 8192, 384)]


def expand(scales, rows, width, row_group):
    """One scale for each element."""
    scales = f64(scales)
    if scales.shape == (rows, 1):
        return scales
    return scales.repeat(row_group, 0).repeat(128, 1)[:rows, :width]


def operands(rows, channels, width, activations, weight_scales):
    """With a zero row, a zero channel, outliers, and scales that differ by up to 16 times."""
    rng = np.random.default_rng(rows)
    x = rng.standard_normal((rows, width), np.float32) * 2 ** rng.uniform(-2, 2, (rows, 1))
    x[2::5, rng.integers(width, size=2)] *= 1000
    x[1:2] = 0
    weights = (rng.standard_normal((channels, width), np.float32) * 100).clip(-448, 448).astype(FP8)
    weights[1:2] = 0
    shape = (channels, 1) if weight_scales == "channel" else (-(-channels // 128), -(-width // 128))
    scales = (2 ** rng.uniform(-12, -8, shape)).astype(np.float32)
    x, x_scales = x.astype(np.float32 if activations == "f32" else jnp.bfloat16), None
    if activations in ("group", "row"):
        need_fp8()
        options = {"per_row": activations == "row", "implementation": "xla"}
        x, x_scales = jax.jit(lambda x: quantize_activations(x, **options))(x)
    return x, weights, scales, x_scales


def check(implementation, rows, channels, width, activations, weight_scales):
    x, weights, scales, x_scales = operands(rows, channels, width, activations, weight_scales)
    options = {"x_scales": x_scales, "implementation": implementation}
    found = scaled_matmul(x, weights, scales, **options)
    assert found.shape == (rows, channels)
    assert found.dtype == (np.float32 if activations == "f32" else jnp.bfloat16)
    for _ in range(3 if on_gpu() else 0):
        assert jnp.array_equal(scaled_matmul(x, weights, scales, **options), found)
    assert_product(found, x, weights, scales, x_scales, activations)


def assert_product(found, x, weights, scales, x_scales, activations):
    x = f64(x) * (1 if x_scales is None else expand(x_scales, *x.shape, 1))
    weights = f64(weights) * (1 if scales is None else expand(scales, *weights.shape, 128))
    expected, sizes = x @ weights.T, np.abs(x) @ np.abs(weights).T
    rounding = 0 if activations == "f32" else 2**-8
    # This is zero for a zero row or channel, which must come out exactly.
    bound = rounding * np.abs(expected) + SUM_TOLERANCE[activations] * sizes
    wrong = ~(np.abs(f64(found) - expected) <= bound)
    assert not wrong.any(), f"rows {np.flatnonzero(wrong.any(1))} are wrong"


def assert_gated(found, halves):
    """`halves` is the same product without its gate."""
    gate, value = np.split(f64(halves), 2, axis=1)
    assert found.dtype == halves.dtype
    assert found.shape == gate.shape
    # Summed in another order, a gate or a value can round to its neighbour in bfloat16.
    gates = gate * np.array([1, 1 - 2**-7, 1 + 2**-7])[:, None, None]
    with np.errstate(over="ignore"):
        wanted, *neighbours = gates / (1 + np.exp(-gates)) * value
    bound = np.abs(neighbours - wanted).max(0) + (2**-7 + 2**-8) * np.abs(wanted)
    assert (np.abs(f64(found) - wanted) <= bound + 1e-25).all()  # A sigmoid can underflow.


def check_gated(implementation, rows, channels, width, activations, weight_scales):
    x, weights, scales, x_scales = operands(rows, channels, width, activations, weight_scales)
    options = {"x_scales": x_scales, "implementation": implementation}
    results = (scaled_matmul(x, weights, scales, gated=y, **options) for y in (True, False))
    assert_gated(*results)


@pytest.mark.parametrize(
    ("rows", "channels", "width", "activations", "weight_scales"),
    [
        (1, 192, 320, "bf16", "square"),
        (11, 70, 1100, "bf16", "channel"),
        (9, 192, 320, "group", "square"),
        (3, 70, 200, "row", "channel"),
        (300, 192, 200, "group", "square"),
        (131, 70, 200, "row", "channel"),
    ],
)
def test_ragged_edges_outliers_and_zero_rows(
    implementation, rows, channels, width, activations, weight_scales
):
    check(implementation, rows, channels, width, activations, weight_scales)


@pytest.mark.parametrize(
    ("rows", "channels", "activations", "weight_scales"),
    [
        (3, 70, "bf16", "channel"),
        (70, 256, "group", "square"),
        pytest.param(3, 512, "bf16", "square", marks=pytest.mark.slow),
        pytest.param(131, 140, "row", "channel", marks=pytest.mark.slow),
    ],
)
def test_one_half_gates_the_other(implementation, rows, channels, activations, weight_scales):
    check_gated(implementation, rows, channels, 200, activations, weight_scales)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "channels", "width", "activations", "weight_scales"),
    [
        (1, 512, 4096, "bf16", "square"),
        (20, 24576, 512, "bf16", "square"),
        (100, 1000, 2890, "row", "channel"),
        (60, 34816, 384, "group", "square"),
        (1500, 4096, 1100, "group", "square"),
        (190, 4104, 1100, "row", "channel"),
    ],
)
def test_gates_at_full_sizes(kernels, rows, channels, width, activations, weight_scales):
    check_gated(kernels, rows, channels, width, activations, weight_scales)


def assert_rounded(implementation, x, x_scales, weights, scales, *grouping):
    """The gated product in FP8 has the bits that rounding it by itself gives."""
    with dispatch.requested(implementation):
        found = jax.jit(rounded_swiglu)((x, x_scales.T), weights, scales, None, *grouping)
        options = {"x_scales": x_scales, "gated": True}
        if grouping:
            tiles, rows = grouping
            wide = grouped_matmul(x, weights, tiles, scales=scales, rows=rows, **options)
            used = (tiles < len(weights)).repeat(len(rows) // len(tiles))
        else:
            wide, used = scaled_matmul(x, weights, scales, **options), slice(None)
        (values, own), (wanted, wanted_scales) = jax.device_get((found, round_groups(wide)))
    np.testing.assert_array_equal(own[:, used], wanted_scales[:, used])
    np.testing.assert_array_equal(values[used].view(np.uint8), wanted[used].view(np.uint8))


@pytest.mark.parametrize(
    ("rows", "channels", "width"),
    [
        pytest.param(500, 512, 256, marks=pytest.mark.slow),
        pytest.param(2400, 8448, 384, marks=pytest.mark.gpu),
    ],
)
def test_a_gated_product_can_be_rounded_too(implementation, rows, channels, width):
    x, weights, scales, x_scales = operands(rows, channels, width, "group", "square")
    assert_rounded(implementation, x, x_scales, weights, scales)


def among_nan(layer, x):
    return np.stack([x if i == layer else np.full_like(x, np.nan) for i in range(3)])


def check_layers(multiply, weights, scales, layers):
    """`multiply(weights, scales, layer=)` on a stack of three, whose other layers hold NaN."""
    multiply = jax.jit(multiply)
    wanted = np.asarray(multiply(weights, scales))
    assert np.isfinite(f64(wanted)).all() and wanted.any()
    for layer in layers:
        stack = functools.partial(among_nan, np.clip(layer, 0, 2))
        found = multiply(*jax.tree.map(stack, (weights, scales)), layer=np.int32(layer))
        np.testing.assert_array_equal(f64(found), f64(wanted))


def check_stacked(implementation, layers, gated, rows, channels, width, *formats):
    x, weights, scales, x_scales = operands(rows, channels, width, *formats)
    options = {"x_scales": x_scales, "gated": gated, "implementation": implementation}
    check_layers(functools.partial(scaled_matmul, x, **options), weights, scales, layers)


@pytest.mark.parametrize(
    ("layers", "gated", "rows", "channels", "width", "activations", "weight_scales"),
    [
        ([1, -4], False, 3, 136, 128, "bf16", "square"),
        ([1, 3], True, 3, 80, 128, "bf16", "channel"),
        ([1, 3], False, 3, 70, 200, "row", "channel"),
        ([1], True, 70, 256, 128, "group", "square"),
    ],
)
def test_one_layer_of_a_stack_is_read_and_its_number_is_clipped(
    implementation, layers, gated, rows, channels, width, activations, weight_scales
):
    check_stacked(implementation, layers, gated, rows, channels, width, activations, weight_scales)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("gated", "rows", "channels", "width", "activations", "weight_scales"),
    [
        (False, 1, 4096, 4096, "bf16", "square"),
        (True, 20, 1008, 2048, "bf16", "channel"),
        (True, 1500, 4096, 1024, "group", "square"),
        (False, 300, 4104, 1024, "row", "channel"),
    ],
)
def test_stacks_at_full_sizes(kernels, gated, rows, channels, width, activations, weight_scales):
    check_stacked(kernels, [-1, 1, 7], gated, rows, channels, width, activations, weight_scales)


@pytest.mark.parametrize("implementation", ["mosaic"], indirect=True)
@pytest.mark.parametrize(("rows", "channels"), [(3, 24), (75, 96)])
def test_a_narrow_matrix_streams_into_float32(implementation, rows, channels):
    x, weights, *_ = operands(rows, channels, 2048 if on_gpu() else 256, "bf16", "channel")
    weights = weights.astype(x.dtype)
    with dispatch.requested(implementation):
        found = streamed_matmul(x, among_nan(1, weights), np.int32(1), float32_result=True)
    assert found.dtype == np.float32
    assert_product(found, x, weights, None, None, "f32")


def test_mosaic_pads_one_layer_and_not_the_stack(assume_h100):
    shaped = jax.ShapeDtypeStruct
    x, weights = shaped((8, 576), jnp.bfloat16), shaped((30, 1536, 576), FP8)
    scales, layer = shaped((30, 12, 5), np.float32), shaped((), np.int32)
    traced = str(jax.jit(scaled_matmul).trace(x, weights, scales, layer=layer).jaxpr)
    assert "[1536,640]" in traced and f"[{30 * 1536},640]" not in traced


@pytest.mark.parametrize("weight_scales", ["square", "channel"])
def test_float32_stays_float32(weight_scales):
    check(None, 7, 192, 320, "f32", weight_scales)


def test_every_weight_is_widened_exactly(implementation):
    codes = np.arange(256, dtype=np.uint8)
    codes[codes & 0x7F == 0x7F] = 0  # NaN.
    weights = codes[np.add.outer(4 * np.arange(64), np.arange(128)) % 256].view(FP8)
    x = np.eye(128, dtype=jnp.bfloat16)[:: 1 if on_gpu() else 17]
    found = scaled_matmul(x, weights, np.ones((1, 1), np.float32), implementation=implementation)
    np.testing.assert_array_equal(f64(found), f64(x) @ f64(weights).T)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [8, 2048])
def test_small_terms_survive_a_large_sum(kernels, rows):
    """The first group sums to 2^14. Left in the tensor cores, that would swallow the others."""
    need_fp8()
    x, weights = np.ones((rows, 8192), FP8), np.full((4096, 8192), 0.25, FP8)
    weights[:, :128] = 128
    ones = np.ones((4096, 1), np.float32)
    found = scaled_matmul(x, weights, ones, x_scales=ones[:rows], implementation=kernels)
    np.testing.assert_allclose(f64(found), 2**14 + 8064 / 4, rtol=2**-8)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("activations", "weight_scales"),
    [("bf16", "square"), ("bf16", "channel"), ("group", "square"), ("row", "channel")],
)
@pytest.mark.parametrize(
    ("rows", "channels", "width"),
    [(1, 4096, 4096), (20, 6144, 1024), (100, 1000, 2890), (3, 200, 5000), *GEMM_SHAPES],
)
def test_full_sizes(kernels, rows, channels, width, activations, weight_scales):
    check(kernels, rows, channels, width, activations, weight_scales)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "formats"),
    [(150, ("group", "square")), (100, ("row", "channel")), (40, ("group", "square"))],
)
def test_few_rows_and_many_inputs(kernels, rows, formats):
    assert plan_matmul(H100, rows, 4360, 12400, must_stream=False).splits == 3
    check(kernels, rows, 4360, 12400, *formats)


@pytest.mark.gpu
@pytest.mark.parametrize("activations", ["bf16", "group"])
def test_an_output_narrower_than_one_store(kernels, activations):
    check(kernels, 9000, 56, 256, activations, "square")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("activations", "weight_scales"), [("group", "channel"), ("row", "square")]
)
@pytest.mark.parametrize("rows", [5, 1100])
def test_the_kinds_of_scale_mix(kernels, rows, activations, weight_scales):
    check(kernels, rows, 2100, 700, activations, weight_scales)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("x", {"x": np.zeros((4, 200), np.float16)}),
        ("weights", {"weights": np.zeros((130, 200), jnp.bfloat16)}),
        ("weights", {"weights": np.zeros((200, 130), FP8)}),
        ("weights", {"gated": True}),
        ("weights", {"layer": np.int32(0)}),
        ("scales", {"weights": np.zeros((3, 130, 200), FP8), "layer": np.int32(0)}),
        ("scales", {"scales": np.zeros((1, 2), np.float32)}),
        ("scales", {"scales": np.zeros(130, np.float32)}),
        ("scales", {"scales": np.zeros((2, 2), jnp.bfloat16)}),
        ("x_scales", {"x_scales": np.zeros((4, 1), np.float32)}),
        ("x_scales", {"x": np.zeros((4, 200), FP8)}),
        ("x_scales", {"x": np.zeros((4, 200), FP8), "x_scales": np.zeros((4, 3), np.float32)}),
    ],
)
def test_a_wrong_argument_is_named(name, changes):
    valid = {
        "x": np.zeros((4, 200), jnp.bfloat16),
        "weights": np.zeros((130, 200), FP8),
        "scales": np.zeros((2, 2), np.float32),
    }
    with pytest.raises(ValueError, match=f"^{name} "):
        scaled_matmul(**valid | changes)


def test_the_full_sizes_reach_each_kind_of_gemm():
    plans = [plan_matmul(H100, *shape, must_stream=False) for shape in GEMM_SHAPES]
    assert all(isinstance(plan, GemmPlan) for plan in plans)
    assert {(plan.consumers, plan.cluster) for plan in plans} == {(1, 1), (2, 1), (2, 2), (3, 2)}


def test_both_mosaic_kernels_lower(assume_h100):
    shaped = jax.ShapeDtypeStruct
    weights, scales = shaped((36, 4096, 4096), FP8), shaped((36, 32, 32), np.float32)
    for x, x_scales, kernel in (
        (shaped((1, 4096), jnp.bfloat16), None, "dsa_streaming_matmul"),
        (shaped((8192, 4096), FP8), shaped((8192, 32), np.float32), "dsa_persistent_gemm"),
    ):
        gated = jax.jit(functools.partial(scaled_matmul, gated=True))
        traced = gated.trace(x, weights, scales, x_scales=x_scales, layer=np.int32(0))
        assert kernel in traced.lower(lowering_platforms=("cuda",)).as_text()
