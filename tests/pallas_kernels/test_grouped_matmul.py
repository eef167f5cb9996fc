import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsa_jax.pallas_kernels import grouped_matmul
from dsa_jax.pallas_kernels.common.arrays import FP8
from tests.cards import on_gpu
from tests.pallas_kernels.test_matmul import (
    assert_gated,
    assert_product,
    assert_rounded,
    check_layers,
    operands,
)

FORMATS = [("bf16", None), ("bf16", "square"), ("group", "square"), ("row", "channel")]


def check(implementation, tile_rows, tile_experts, channels, width, activations, weight_scales):
    """Experts that no tile names hold NaN, and so do the rows of skipped tiles."""
    tile_experts, experts = np.array(tile_experts, np.int32), 5
    rows, squares = tile_rows * len(tile_experts), -(-channels // 128)
    x, weights, scales, x_scales = operands(
        rows, experts * squares * 128, width, activations, weight_scales
    )
    x, weights = np.array(x), weights.reshape(experts, -1, width)[:, :channels]
    scales = scales.reshape(experts, -1, scales.shape[1])[:, :channels]
    if weight_scales is None:
        weights, scales = weights.astype(x.dtype), None
    unused = np.setdiff1d(range(experts), tile_experts)
    (weights if scales is None else scales)[unused] = np.nan
    used = (tile_experts >= 0) & (tile_experts < experts)
    x[~used.repeat(tile_rows)] = np.nan

    def run():
        options = {"scales": scales, "x_scales": x_scales, "implementation": implementation}
        return np.asarray(grouped_matmul(x, weights, tile_experts, **options))

    found = run()
    assert found.shape == (rows, channels)
    assert found.dtype == jnp.bfloat16
    for _ in range(3 if on_gpu() else 0):
        assert (run() == found)[used.repeat(tile_rows)].all()
    for expert in np.unique(tile_experts[used]):
        own = (tile_experts == expert).repeat(tile_rows)
        own_scales = None if scales is None else scales[expert]
        own_x_scales = None if x_scales is None else np.asarray(x_scales)[own]
        assert_product(found[own], x[own], weights[expert], own_scales, own_x_scales, activations)


@pytest.mark.parametrize(
    ("tile_rows", "tile_experts", "channels", "activations", "weight_scales"),
    [
        (8, [4, 1, -1], 70, "bf16", None),
        (16, [3, 5, 2], 136, "bf16", "square"),
        (128, [3, -1, 1, -1], 70, "group", "square"),
        pytest.param(128, [4, 2, 9], 136, "bf16", None, marks=pytest.mark.slow),
        pytest.param(64, [1, 3], 70, "bf16", None, marks=pytest.mark.slow),
        pytest.param(128, [4], 70, "bf16", "channel", marks=pytest.mark.slow),
        pytest.param(32, [1, 4], 70, "row", "channel", marks=pytest.mark.slow),
        pytest.param(256, [2], 70, "row", "channel", marks=pytest.mark.slow),
    ],
)
def test_each_tile_meets_its_expert(
    implementation, tile_rows, tile_experts, channels, activations, weight_scales
):
    check(implementation, tile_rows, tile_experts, channels, 200, activations, weight_scales)


def three_experts(rows, channels, width, activations, weight_scales):
    x, weights, scales, x_scales = operands(rows, 3 * channels, width, activations, weight_scales)
    weights = weights.reshape(3, channels, width)
    if weight_scales is None:
        return x, (weights.astype(np.float32) / 512).astype(x.dtype), None, x_scales
    return x, weights, scales.reshape(3, -1, scales.shape[1]), x_scales


def check_gathered(implementation, tile_rows, tiles, channels, width, activations, weight_scales):
    """An expert's first matmul, which gathers its rows and gates. Some rows are out of range."""
    rng, experts = np.random.default_rng(tiles), 3
    x, weights, scales, x_scales = three_experts(21, channels, width, activations, weight_scales)
    rows = rng.integers(-2, 23, (tiles + 1) * tile_rows, np.int32)
    tile_experts = np.append(rng.integers(experts, size=tiles), experts).astype(np.int32)

    def run(x, x_scales, **options):
        options |= {"scales": scales, "x_scales": x_scales, "implementation": implementation}
        return np.asarray(grouped_matmul(x, weights, tile_experts, **options))[:-tile_rows]

    copies = jax.tree.map(lambda x: np.asarray(x)[rows.clip(0, 20)], (x, x_scales))
    assert_gated(run(x, x_scales, rows=rows, gated=True), run(*copies))


@pytest.mark.parametrize(
    ("tile_rows", "channels", "activations", "weight_scales"),
    [
        (8, 70, "bf16", None),
        pytest.param(16, 256, "bf16", "square", marks=pytest.mark.slow),
        pytest.param(128, 256, "group", "square", marks=pytest.mark.slow),
    ],
)
def test_rows_are_gathered_and_gated(
    implementation, tile_rows, channels, activations, weight_scales
):
    check_gathered(implementation, tile_rows, 2, channels, 300, activations, weight_scales)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tile_rows", "tiles", "width", "activations", "weight_scales"),
    [
        (8, 7, 2048, "bf16", None),
        (16, 40, 2200, "bf16", "square"),
        (32, 40, 2048, "row", "channel"),
        (64, 40, 2048, "bf16", None),
        (16, 1, 2048, "bf16", "channel"),
        (128, 40, 2048, "bf16", None),
        (128, 40, 2048, "group", "square"),
    ],
)
def test_gathering_at_full_sizes(kernels, tile_rows, tiles, width, activations, weight_scales):
    check_gathered(kernels, tile_rows, tiles, 1536, width, activations, weight_scales)


@pytest.mark.parametrize(
    ("tile_rows", "tiles", "channels", "width"),
    [
        (128, 2, 256, 256),
        pytest.param(64, 150, 1024, 2048, marks=pytest.mark.gpu),
        pytest.param(128, 150, 1024, 2048, marks=pytest.mark.gpu),
    ],
)
def test_gathered_and_gated_rows_can_be_rounded_too(
    implementation, tile_rows, tiles, channels, width
):
    rng = np.random.default_rng(0)
    x, weights, scales, x_scales = three_experts(21, channels, width, "group", "square")
    rows = rng.integers(-2, 23, (tiles + 1) * tile_rows, np.int32)
    tile_experts = np.append(rng.integers(3, size=tiles), 3).astype(np.int32)
    assert_rounded(implementation, x, x_scales, weights, scales, tile_experts, rows)


def check_stacked(implementation, layers, gated, tile_rows, channels, width, *formats):
    """The last tile is skipped: its expert's number would be the next layer's first."""
    tile_experts = np.array([2, 0, 3], np.int32)
    x, weights, scales, x_scales = three_experts(3 * tile_rows, channels, width, *formats)

    def multiply(weights, scales, layer=None):
        return grouped_matmul(
            x, weights, tile_experts, scales=scales, x_scales=x_scales, gated=gated, layer=layer,
            implementation=implementation,
        )[:-tile_rows]  # fmt: skip

    check_layers(multiply, weights, scales, layers)


@pytest.mark.parametrize(
    ("layers", "gated", "tile_rows", "channels", "activations", "weight_scales"),
    [
        ([1, 5], True, 8, 48, "bf16", None),
        ([1, -1], False, 16, 40, "bf16", "channel"),
        ([1], True, 64, 256, "group", "square"),
    ],
)
def test_one_layer_of_a_stack_is_read_and_its_number_is_clipped(
    implementation, layers, gated, tile_rows, channels, activations, weight_scales
):
    formats = activations, weight_scales
    check_stacked(implementation, layers, gated, tile_rows, channels, 128, *formats)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("gated", "tile_rows", "activations", "weight_scales"),
    [
        (True, 8, "bf16", "square"),
        (False, 32, "row", "channel"),
        (False, 64, "bf16", None),
        (True, 128, "group", "square"),
    ],
)
def test_stacks_at_full_sizes(kernels, gated, tile_rows, activations, weight_scales):
    check_stacked(kernels, [-1, 1, 7], gated, tile_rows, 1536, 2048, activations, weight_scales)


@pytest.mark.parametrize("dtype", [np.float32, FP8])
def test_float32_stays_float32(dtype):
    """Sums of these integers are exact in float32, and TF32 would round x."""
    rng = np.random.default_rng(0)
    x, weights = rng.integers(-9000, 9000, (32, 200)), rng.integers(-8, 8, (3, 70, 200))
    scales = np.ones((3, 1, 2), np.float32) if dtype == FP8 else None
    tile_experts = np.array([2, 0], np.int32)
    found = grouped_matmul(x.astype("f4"), weights.astype(dtype), tile_experts, scales=scales)
    assert found.dtype == np.float32
    np.testing.assert_array_equal(found, np.vstack([x[:16] @ weights[2].T, x[16:] @ weights[0].T]))


def test_a_launch_whose_tiles_are_all_skipped_ends(implementation):
    check(implementation, 128, [-1], 64, 128, "bf16", None)


def test_square_matrices_are_outputs_by_inputs():
    weights = np.triu(np.ones((1, 16, 16), np.float32))
    found = grouped_matmul(np.eye(16, dtype=np.float32), weights, np.zeros(1, np.int32))
    np.testing.assert_array_equal(found, weights[0].T)


def test_the_work_of_the_reference_does_not_grow_with_the_experts():
    def flops(experts):
        x, weights = jnp.zeros((64, 128)), jnp.zeros((experts, 128, 128))
        lowered = jax.jit(grouped_matmul).lower(x, weights, jnp.zeros(4, jnp.int32))
        return lowered.cost_analysis()["flops"]

    with jax.default_device(jax.devices("cpu")[0]):
        assert flops(64) == flops(2) > 0


@pytest.mark.gpu
@pytest.mark.parametrize(("activations", "weight_scales"), FORMATS)
@pytest.mark.parametrize(
    ("tile_rows", "tiles", "channels", "width"),
    [(16, 2, 512, 4096), (8, 8, 1536, 2048), (64, 40, 2048, 768), (128, 40, 1416, 2048)],
)
def test_full_sizes(kernels, tile_rows, tiles, channels, width, activations, weight_scales):
    tile_experts = np.sort(np.random.default_rng(tiles).integers(1, 7, tiles))
    tile_experts[0] = 1
    check(kernels, tile_rows, tile_experts, channels, width, activations, weight_scales)


@pytest.mark.gpu
@pytest.mark.memory_hungry
@pytest.mark.parametrize("tile_rows", [64, 128])
def test_offsets_past_32_bits(kernels, tile_rows):
    """65,536 rows with 10 experts each, of 4,096 channels."""
    rows = 655360
    x = jnp.broadcast_to((jnp.arange(rows) % 251).astype(jnp.bfloat16)[:, None], (rows, 4096))
    weights = jnp.full((2, 128, 4096), 2**-12, jnp.bfloat16)
    tile_experts = jnp.ones(rows // tile_rows, jnp.int32)
    found = grouped_matmul(x, weights, tile_experts, implementation=kernels)
    assert jnp.array_equal(found, x[:, :128])


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("weights", {"weights": np.zeros((130, 200), jnp.bfloat16)}),
        ("weights", {"weights": np.zeros((3, 130, 200), np.float32)}),
        ("tile_experts", {"tile_experts": np.zeros(4, np.int32)}),
        ("tile_experts", {"tile_experts": np.zeros(5, np.int32)}),
        ("tile_experts", {"tile_experts": np.zeros(24, np.int32)}),
        ("tile_experts", {"rows": np.zeros(40, np.int32)}),
        ("rows", {"rows": np.zeros((6, 8), np.int32)}),
        ("weights", {"weights": np.zeros((3, 131, 200), jnp.bfloat16), "gated": True}),
        ("scales", {"scales": np.zeros((3, 2, 2), np.float32)}),
        ("scales", {"weights": np.zeros((3, 130, 200), FP8)}),
        ("scales", {"weights": np.zeros((3, 130, 200), FP8), "scales": np.zeros((2, 2, 2), "f4")}),
    ],
)
def test_a_wrong_argument_is_named(name, changes):
    valid = {
        "x": np.zeros((96, 200), jnp.bfloat16),
        "weights": np.zeros((3, 130, 200), jnp.bfloat16),
        "tile_experts": np.zeros(6, np.int32),
    }
    with pytest.raises(ValueError, match=f"^{name} "):
        grouped_matmul(**valid | changes)


@pytest.mark.parametrize(
    ("tile_rows", "x_dtype", "weight_dtype", "kernel"),
    [
        (16, jnp.bfloat16, jnp.bfloat16, "dsa_streaming_matmul"),
        (128, jnp.bfloat16, jnp.bfloat16, "dsa_persistent_gemm"),
        pytest.param(64, jnp.bfloat16, FP8, "dsa_streaming_matmul", marks=pytest.mark.slow),
        pytest.param(128, FP8, FP8, "dsa_persistent_gemm", marks=pytest.mark.slow),
    ],
)
def test_the_mosaic_kernels_lower(assume_h100, tile_rows, x_dtype, weight_dtype, kernel):
    shaped, rows = jax.ShapeDtypeStruct, 100 * tile_rows
    traced = jax.jit(functools.partial(grouped_matmul, gated=True)).trace(
        shaped((rows, 2048), x_dtype),
        shaped((48, 128, 1536, 2048), weight_dtype),
        shaped((100,), np.int32),
        rows=shaped((rows,), np.int32),
        layer=np.int32(0),
        scales=shaped((48, 128, 12, 16), np.float32) if weight_dtype == FP8 else None,
        x_scales=shaped((rows, 16), np.float32) if x_dtype == FP8 else None,
    )
    assert kernel in traced.lower(lowering_platforms=("cuda",)).as_text()
