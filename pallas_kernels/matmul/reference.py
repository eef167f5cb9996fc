"""The scaled FP8 matmul in `jax.numpy`: it dequantizes both operands to float32."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from dsa_jax.pallas_kernels.common.arrays import PRECISION
from dsa_jax.pallas_kernels.matmul.contract import GROUP_SIZE, MatmulArgs


def scaled_matmul(args: MatmulArgs) -> Float[Array, "M N"]:
    channels, width = args.weights.shape
    # On a GPU, XLA would cancel this cast against the caller's to FP8, and so skip the rounding.
    x = lax.optimization_barrier(args.x).astype(jnp.float32)
    weights = args.weights.astype(jnp.float32)
    if args.x_group_scales is not None:
        x *= args.x_group_scales.repeat(GROUP_SIZE, 1)[:, :width]
    if args.x_row_scales is not None:
        x *= args.x_row_scales[:, None]
    if args.weight_group_scales is not None:
        scales = args.weight_group_scales.repeat(GROUP_SIZE, 0).repeat(GROUP_SIZE, 1)
        weights *= scales[:channels, :width]
    if args.weight_channel_scales is not None:
        weights *= args.weight_channel_scales[:, None]
    return jnp.einsum("mk,nk->mn", x, weights, precision=PRECISION).astype(args.out_dtype)
