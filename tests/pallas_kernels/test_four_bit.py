import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsa_jax.pallas_kernels import four_bit_matmul, grouped_matmul, pack_four_bit, unpack_four_bit
from dsa_jax.pallas_kernels.common.arrays import FP8
from dsa_jax.pallas_kernels.matmul.contract import MatmulArgs
from dsa_jax.pallas_kernels.matmul.mosaic.plan import GemmPlan, StreamingPlan, plan_four_bit
from tests.cards import H100, on_gpu
from tests.pallas_kernels.oracle import f64
from tests.pallas_kernels.test_matmul import assert_gated, assert_product

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


class Weights(NamedTuple):
    packed: object
    wide: np.ndarray  # Rounded to the activations' dtype, before any channel scales.


def weights_of(form, channels, width, dtype=jnp.bfloat16, seed=0):
    """`form` is "symmetric", "zeros", "nvfp4" or "mxfp4", and then a group's size."""
    rng, (kind, group) = np.random.default_rng(seed), form.split()
    groups, options = (channels, width // int(group)), {}
    codes = rng.integers(16, size=(channels, width), dtype=np.uint8)
    scale_dtype = {"nvfp4": FP8, "mxfp4": jnp.float8_e8m0fnu}.get(kind, dtype)
    scales = (2 ** rng.uniform(-9, -3, groups)).astype(np.float32).astype(scale_dtype)
    values, factors = E2M1[codes], np.ones(channels, np.float32)
    if kind == "symmetric":
        values = codes - 8.0
    elif kind == "zeros":
        options["zeros"] = rng.integers(16, size=groups, dtype=np.uint8)
        values = codes - f64(options["zeros"]).repeat(int(group), 1)
    elif kind == "nvfp4":
        factors = options["channel_scales"] = rng.uniform(0.5, 2, channels).astype(np.float32)
    wide = f64((values * f64(scales).repeat(int(group), 1)).astype(np.float32).astype(dtype))
    return Weights(pack_four_bit(codes, scales, **options), wide * factors[:, None])


def rows_of(rows, width, dtype=jnp.bfloat16):
    rng = np.random.default_rng(rows)
    x = rng.standard_normal((rows, width), np.float32) * 2 ** rng.uniform(-2, 2, (rows, 1))
    x[1:2] = 0
    return x.astype(dtype)


def stacked(matrices):
    return jax.tree.map(lambda *arrays: np.stack(arrays), *matrices)


def check(implementation, form, rows, channels, width, gated=False):
    """The matrix is the middle one of three layers."""
    x, weights = rows_of(rows, width), weights_of(form, channels, width)
    other = weights.packed.map(np.ones_like)
    options = {"layer": np.int32(1), "implementation": implementation}
    run = functools.partial(four_bit_matmul, x, stacked([other, weights.packed, other]), **options)
    found = run()
    assert (found.shape, found.dtype) == ((rows, channels), jnp.bfloat16)
    assert_product(found, x, weights.wide, None, None, "bf16")
    for _ in range(3 if on_gpu() else 0):
        assert jnp.array_equal(run(), found)
    if gated:
        assert_gated(run(gated=True), found)


@pytest.mark.parametrize(
    ("form", "rows", "channels", "width", "gated"),
    [
        ("symmetric 128", 1, 80, 384, False),
        ("zeros 32", 19, 160, 160, True),
        ("nvfp4 16", 3, 96, 144, True),
        ("mxfp4 32", 9, 16, 128, False),
        ("nvfp4 16", 300, 160, 128, True),
        pytest.param("zeros 64", 131, 144, 320, False, marks=pytest.mark.slow),
    ],
)
def test_ragged_sizes_match_the_dequantized_product(
    implementation, form, rows, channels, width, gated
):
    check(implementation, form, rows, channels, width, gated)


FULL_SIZES = [
    ("symmetric 128", 1, 4096, 4096),
    ("zeros 128", 13, 1056, 2944),
    ("zeros 32", 30, 6176, 1184),
    ("nvfp4 16", 5, 2080, 1040),
    ("mxfp4 32", 60, 992, 2080),
    ("zeros 16", 150, 544, 1168),
    ("zeros 128", 900, 3872, 1152),
    ("nvfp4 16", 3500, 2080, 528),
    ("symmetric 128", 1000, 8288, 384),
]


@pytest.mark.gpu
@pytest.mark.parametrize(("form", "rows", "channels", "width"), FULL_SIZES)
def test_full_sizes(kernels, form, rows, channels, width):
    check(kernels, form, rows, channels, width, gated=True)


def check_grouped(implementation, form, tile_rows, tiles, channels, width):
    """The second layer's experts, with gathered rows. The last tile is skipped."""
    rng, x = np.random.default_rng(tiles), rows_of(21, width)
    experts = [weights_of(form, channels, width, seed=i) for i in range(3)]
    layers = stacked([stacked([x.packed for x in own]) for own in (experts[::-1], experts)])
    rows = rng.integers(-2, 23, (tiles + 1) * tile_rows, np.int32)
    tile_experts = np.append(rng.integers(3, size=tiles), 3).astype(np.int32)
    options = {"rows": rows, "layer": np.int32(1), "implementation": implementation}
    found, gated = (
        np.asarray(grouped_matmul(x, layers, tile_experts, gated=gated, **options))[:-tile_rows]
        for gated in (False, True)
    )
    for tile, expert in enumerate(tile_experts[:-1]):
        own = slice(tile * tile_rows, (tile + 1) * tile_rows)
        assert_product(
            found[own], x[rows[own].clip(0, 20)], experts[expert].wide, None, None, "bf16"
        )
    assert_gated(gated, found)


@pytest.mark.parametrize(
    ("form", "tile_rows"), [("zeros 64", 8), pytest.param("nvfp4 16", 128, marks=pytest.mark.slow)]
)
def test_each_tile_meets_its_expert(implementation, form, tile_rows):
    check_grouped(implementation, form, tile_rows, 2, 96, 128)


GROUPED_SIZES = [("zeros 128", 8), ("mxfp4 32", 32), ("symmetric 32", 64), ("nvfp4 16", 128)]


@pytest.mark.gpu
@pytest.mark.parametrize(("form", "tile_rows"), GROUPED_SIZES)
def test_experts_at_full_sizes(kernels, form, tile_rows):
    check_grouped(kernels, form, tile_rows, 20, 1536, 896)


@pytest.mark.parametrize("form", ["symmetric 64", "zeros 16", "nvfp4 16", "mxfp4 32"])
def test_float32_equals_the_dequantized_arithmetic(form):
    x, weights = rows_of(7, 192, np.float32), weights_of(form, 48, 192, np.float32)
    unpacked = np.asarray(unpack_four_bit(weights.packed))
    np.testing.assert_array_equal(unpacked, np.pad(weights.wide, [(0, 0), (0, 64)]).astype("f4"))
    found = four_bit_matmul(x, weights.packed)
    assert found.dtype == np.float32
    assert_product(found, x, weights.wide, None, None, "f32")


CODES, SCALES = np.zeros((32, 128), np.uint8), np.ones((32, 2), np.float32)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("codes", lambda: pack_four_bit(CODES.astype(np.int8), SCALES)),
        ("codes", lambda: pack_four_bit(CODES[:20], SCALES[:20])),
        ("scales", lambda: pack_four_bit(CODES, SCALES.astype(np.float16))),
        ("scales", lambda: pack_four_bit(CODES[:, :100], SCALES)),
        ("zeros", lambda: pack_four_bit(CODES, SCALES, zeros=CODES)),
        ("zeros", lambda: pack_four_bit(CODES, SCALES.astype(FP8), zeros=CODES[:, :2])),
        ("channel_scales", lambda: pack_four_bit(CODES, SCALES, channel_scales=SCALES)),
        ("weights", lambda: four_bit_matmul(rows_of(1, 128), CODES)),
        ("weights", lambda: four_bit_matmul(rows_of(1, 128), pack_four_bit(CODES, SCALES))),
        ("x", lambda: four_bit_matmul(rows_of(1, 256, "f4"), pack_four_bit(CODES, SCALES))),
    ],
)
def test_a_wrong_argument_is_named(name, call):
    with pytest.raises(ValueError, match=f"^{name} "):
        call()


@pytest.mark.parametrize(
    ("form", "rows", "kernel"),
    [
        ("zeros 128", 1, "dsa_streaming_matmul"),
        ("mxfp4 32", 200, "dsa_streaming_matmul"),
        ("zeros 32", 8192, "dsa_persistent_gemm"),
        pytest.param("zeros 16", 8192, "dsa_persistent_gemm", marks=pytest.mark.slow),
        pytest.param("nvfp4 16", 8192, "dsa_persistent_gemm", marks=pytest.mark.slow),
    ],
)
def test_the_mosaic_kernels_lower_and_fit_in_shared_memory(assume_h100, form, rows, kernel):
    x, weights = jax.ShapeDtypeStruct((rows, 512), jnp.bfloat16), weights_of(form, 512, 512).packed
    traced = jax.jit(functools.partial(four_bit_matmul, gated=True)).trace(x, weights)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert kernel in text and "tensor<8x512xbf16>" not in text  # One row is not padded.


def test_the_full_sizes_reach_each_kind_of_plan():
    def plan(form, rows, channels, width):
        weights = weights_of(form, 16, width).packed
        weights = weights.map(
            lambda x: np.broadcast_to(x[:1], (len(x) * channels // 16, x.shape[1]))
        )
        x = jax.ShapeDtypeStruct((rows, weights.shape[1]), jnp.bfloat16)
        return plan_four_bit(H100, MatmulArgs(x, weights, None, None, None, None))

    plans = [plan(*sizes) for sizes in FULL_SIZES]
    assert [x.cluster for x in plans if isinstance(x, GemmPlan)] == [1, 2, 2]
    assert {x.step for x in plans if isinstance(x, StreamingPlan) and x.splits > 1} == {128, 256}
