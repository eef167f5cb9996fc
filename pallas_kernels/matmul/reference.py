"""The matmuls in `jax.numpy`: they dequantize both operands to float32."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from dsa_jax.pallas_kernels.activations.contract import QuantizeArgs
from dsa_jax.pallas_kernels.activations.reference import quantize
from dsa_jax.pallas_kernels.common.arrays import PRECISION
from dsa_jax.pallas_kernels.matmul.contract import GROUP_SIZE, MatmulArgs
from dsa_jax.pallas_kernels.matmul.four_bit import FourBit, unpack_four_bit


def matmul(args: MatmulArgs) -> Any:
    """The product, which is `Quantized` if it is `rounded`."""
    plain = args.own_layer().gathered().ungated()
    out = _scaled(plain) if args.tile_experts is None else _grouped(plain, args.tile_experts)
    out = swiglu(out) if args.gated else out
    return quantize(QuantizeArgs(out)) if args.rounded else out


def swiglu(gate_up: Float[Array, "R 2*I"]) -> Float[Array, "R I"]:
    """`silu(gate) * value` of each row's two halves."""
    gate, up = jnp.split(gate_up, 2, axis=1)
    return (jax.nn.silu(gate.astype(jnp.float32)) * up).astype(gate_up.dtype)


def _grouped(args: MatmulArgs, tile_experts: Int[Array, " tiles"]) -> Float[Array, "M N"]:
    """Takes one tile at a time. `lax.ragged_dot` would multiply every row by every expert."""
    rows, channels, _ = args.sizes
    by_tile = _cut((args.x, args.x_group_scales, args.x_row_scales), len(tile_experts))
    by_expert = _cut(
        (args.weights, args.weight_group_scales, args.weight_channel_scales), args.experts
    )

    def multiply(expert: Int[Array, ""], tile: tuple) -> Float[Array, "T N"]:
        (x, *x_scales), (weights, *scales) = tile, jax.tree.map(lambda x: x[expert], by_expert)
        return _scaled(MatmulArgs(x, weights, *x_scales, *scales))

    def skip(expert: Int[Array, ""], tile: tuple) -> Float[Array, "T N"]:
        return jnp.zeros((len(tile[0]), channels), args.out_dtype)

    out = lax.map(
        lambda x: lax.cond(args.has_matrix(x[0]), multiply, skip, *x), (tile_experts, by_tile)
    )
    return out.reshape(rows, channels)


def _cut[T](arrays: T, parts: int) -> T:
    return jax.tree.map(lambda x: x.reshape(parts, -1, *x.shape[1:]), arrays)


def _scaled(args: MatmulArgs) -> Float[Array, "M N"]:
    channels, width = args.weights.shape
    # On a GPU, XLA would cancel a cast to float32 against the one before it, and skip the rounding.
    x = lax.optimization_barrier(args.x).astype(jnp.float32)
    if isinstance(args.weights, FourBit):  # Rounded as the kernels round it.
        bits = jnp.finfo(args.x.dtype)
        weights = lax.reduce_precision(unpack_four_bit(args.weights), bits.nexp, bits.nmant)
    else:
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
