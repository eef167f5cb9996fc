"""The rounding to FP8 in `jax.numpy`."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from dsa_jax.pallas_kernels.activations.contract import MIN_MAGNITUDE, QuantizeArgs, Quantized
from dsa_jax.pallas_kernels.common.arrays import FP8, FP8_MAX
from dsa_jax.pallas_kernels.matmul.contract import GROUP_SIZE


def quantize(args: QuantizeArgs) -> Quantized:
    groups = args.x.reshape(len(args.x), -1, GROUP_SIZE).astype(jnp.float32)
    values, scales = round_to_fp8(groups, axis=(2,))
    return values.reshape(args.x.shape), scales.T


def round_to_fp8(
    x: Float[Array, "..."], axis: tuple[int, ...]
) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
    """FP8 values for float32 `x`, and the scales, each of which is shared along `axis`."""
    scales = jnp.maximum(jnp.abs(x).max(axis), MIN_MAGNITUDE) / FP8_MAX
    # e4m3 has no infinity: a cast turns what is too large into NaN.
    return jnp.clip(x / jnp.expand_dims(scales, axis), -FP8_MAX, FP8_MAX).astype(FP8), scales
