import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsa_jax.pallas_kernels import quantize_activations
from dsa_jax.pallas_kernels.common.arrays import FP8
from tests.cards import need_fp8
from tests.pallas_kernels.oracle import f64
from tests.pallas_kernels.test_matmul import expand


def check(rows, width, dtype, **options):
    """With a zero row and an outlier."""
    need_fp8()
    group = width if options.get("per_row") else 128
    x = np.random.default_rng(0).standard_normal((rows, width)).astype(dtype)
    x[1], x[2, -50] = 0, -3e30
    values, scales = jax.jit(lambda x: quantize_activations(x, **options))(x)
    wanted = f64(x)
    largest = np.maximum.reduceat(np.abs(wanted), np.arange(0, width, group), axis=1)
    np.testing.assert_allclose(scales, np.maximum(largest, 1e-10) / 448, rtol=1e-6)
    assert values.dtype == FP8
    # Half a step of 3 mantissa bits, or of the subnormals.
    scaled = wanted / expand(scales, rows, width, 1)
    np.testing.assert_allclose(f64(values), scaled, rtol=2**-4, atol=2**-10 + 1e-7)


@pytest.mark.parametrize(("rows", "width"), [(3, 200), (70, 128)])
def test_groups_fill_the_fp8_range(implementation, rows, width):
    check(rows, width, jnp.bfloat16, implementation=implementation)


@pytest.mark.parametrize("per_row", [False, True])
def test_float32_fills_the_fp8_range(per_row):
    check(3, 200, np.float32, per_row=per_row)


@pytest.mark.gpu
def test_full_sizes(kernels):
    check(1001, 12288, jnp.bfloat16, implementation=kernels)


def test_the_mosaic_kernel_lowers(assume_h100):
    x = jax.ShapeDtypeStruct((8192, 24576), jnp.bfloat16)
    traced = jax.jit(quantize_activations).trace(x)
    assert "dsa_quantize" in traced.lower(lowering_platforms=("cuda",)).as_text()
