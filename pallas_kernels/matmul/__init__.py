"""Matrix multiplication by FP8 weights that stay in FP8, and by the matrices of experts.

The dtype of the activations decides the arithmetic. Unquantized ones give a *weight-only* product,
which rounds nothing but its result. FP8 ones, from `quantize_activations`, give W8A8, which runs at
twice the rate and so pays once there are enough rows to be compute-bound.
"""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from dsa_jax.errors import RefusalError
from dsa_jax.pallas_kernels.common import dispatch
from dsa_jax.pallas_kernels.common.arrays import FP8, cdiv
from dsa_jax.pallas_kernels.common.checks import Axes
from dsa_jax.pallas_kernels.common.dispatch import Implementation
from dsa_jax.pallas_kernels.matmul.contract import GROUP_SIZE, MIN_TILE_ROWS, MatmulArgs

_MAX_STREAMED_ROWS = 32

# Scales for each group, or for each row. At least one of the two is None.
type _Scales = tuple[Float[Array, "rows groups"] | None, Float[Array, " rows"] | None]


def scaled_matmul(
    x: Float[Array, "M K"],
    weights: Float[Array, "N K"],
    scales: Float[Array, "N/128 K/128"] | Float[Array, "N 1"],
    *,
    x_scales: Float[Array, "M K/128"] | Float[Array, "M 1"] | None = None,
    gated: bool = False,
    layer: Int[Array, ""] | None = None,
    implementation: Implementation | None = None,
) -> Float[Array, "M N"] | Float[Array, "M N/2"]:
    """Computes `(x * x_scales) @ (weights * scales).T`, accumulating in float32.

    `weights` are FP8 e4m3, without NaN. `scales` has one value for each 128 x 128 square of them,
    with short squares at the edges, or one for each output channel.

    bfloat16 or float32 `x` takes no `x_scales`, and the result has its dtype. FP8 `x` needs them,
    for each row or for each group of 128 channels in a row, and the result is bfloat16.

    With `gated`, the two halves of the output channels are a gate and a value, and the result is
    `silu(gate) * value` (SwiGLU). No square of the weights may lie in both halves.

    With `layer`, `weights` and `scales` have a first axis of layers, and only that one is read. A
    loop over the layers then copies no weights. A layer that is out of range is clipped.
    """
    axes = Axes()
    axes.check("x", x, "rows in_channels", jnp.bfloat16, jnp.float32, FP8)
    axes.check("weights", weights, f"{_layers_axis(layer)}out_channels in_channels", FP8)
    all_scales = *_x_scales(x, x_scales), *_weight_scales(weights, scales)
    return _run(MatmulArgs(x, weights, *all_scales, gated=gated), layer, implementation)


def grouped_matmul(
    x: Float[Array, "M K"],
    weights: Float[Array, "E N K"],
    tile_experts: Int[Array, " tiles"],
    *,
    scales: Float[Array, "E N/128 K/128"] | Float[Array, "E N 1"] | None = None,
    x_scales: Float[Array, "M K/128"] | Float[Array, "M 1"] | None = None,
    rows: Int[Array, " slots"] | None = None,
    gated: bool = False,
    layer: Int[Array, ""] | None = None,
    implementation: Implementation | None = None,
) -> Float[Array, "M N"] | Float[Array, "M N/2"]:
    """Cuts the rows into equal tiles, and computes `tile @ weights[expert].T` for each.

    A tile has a power of two of rows, from 8 up. Only the matrices that `tile_experts` names are
    read. A tile whose expert is not in `[0, E)` gets an unspecified result, and costs no work if
    all tiles after it are such ones too.

    With `rows`, the tiles are cut from `x[rows]`. Those that are out of range are clipped.

    `weights` have the dtype of `x`, or are FP8 with `scales`. Each matrix, its scales, `x_scales`,
    `gated` and `layer` are as in `scaled_matmul`.
    """
    axes = Axes()
    axes.check("x", x, "rows in_channels", jnp.bfloat16, jnp.float32, FP8)
    weight_axes = f"{_layers_axis(layer)}experts out_channels in_channels"
    axes.check("weights", weights, weight_axes, *dict.fromkeys([x.dtype, FP8]))
    axes.check("tile_experts", tile_experts, "tiles", jnp.int32)
    if rows is not None:
        axes.check("rows", rows, "slots", jnp.int32)
    slots = len(x if rows is None else rows)
    tile_rows, rest = divmod(slots, axes["tiles"])
    if rest or tile_rows < MIN_TILE_ROWS or tile_rows.bit_count() > 1:
        raise RefusalError(
            f"tile_experts has {axes['tiles']} tiles, which must cut the {slots} rows into "
            f"a power of two from {MIN_TILE_ROWS} up"
        )
    args = MatmulArgs(
        x,
        weights,
        *_x_scales(x, x_scales),
        *_weight_scales(weights, scales),
        tile_experts,
        axes["experts"],
        rows,
        gated,
    )
    return _run(args, layer, implementation)


def streams_faster(x: Float[Array, "..."], weights: Float[Array, "layers N K"]) -> bool:
    """Whether `streamed_matmul` beats XLA here. On an H100 it gains 3% on a decode step."""
    backend = dispatch.choose_backend(None, dispatch.dtype_obstacle(x.dtype))
    channels, width = weights.shape[-2:]
    # The kernel would pad any other size, which copies the weights of all layers.
    fits = channels % GROUP_SIZE == 0 and width % GROUP_SIZE == 0
    is_mosaic = backend is not None and backend.name == "mosaic"
    return is_mosaic and fits and x.ndim == 2 and len(x) <= _MAX_STREAMED_ROWS


def streamed_matmul(
    x: Float[Array, "M K"], weights: Float[Array, "layers N K"], layer: Int[Array, ""], gated: bool
) -> Float[Array, "M N"] | Float[Array, "M N/2"]:
    """`scaled_matmul` for weights in the dtype of `x`, which have no scales."""
    return _run(MatmulArgs(x, weights, None, None, None, None, gated=gated), layer, None)


def _layers_axis(layer: Int[Array, ""] | None) -> str:
    return "" if layer is None else "layers "


def _run(
    args: MatmulArgs, layer: Int[Array, ""] | None, implementation: Implementation | None
) -> Float[Array, "M N"]:
    """The weights in `args` still have any axes of layers and experts."""
    channels, width = args.weights.shape[-2:]
    if layer is not None:
        layer, layers = jnp.asarray(layer), len(args.weights)
        Axes().check("layer", layer, "", jnp.int32)
        args = dataclasses.replace(args, layer=layer[None], layers=layers)
    args = dataclasses.replace(args, weights=args.weights.reshape(-1, width))
    multiple = 2 if args.weight_group_scales is None else 2 * GROUP_SIZE
    if args.gated and channels % multiple:
        raise RefusalError(
            f"weights must have a multiple of {multiple} output channels for a gate, not {channels}"
        )
    backend = dispatch.choose_backend(implementation, dispatch.dtype_obstacle(args.x.dtype))
    return dispatch.run(__name__, "matmul", args, backend)


def _x_scales(x: Float[Array, "M K"], scales: Float[Array, "M _"] | None) -> _Scales:
    return _split_scales("x_scales", scales, "x", x, group_rows=1)


def _weight_scales(weights: Float[Array, "*E N K"], scales: Float[Array, "..."] | None) -> _Scales:
    return _split_scales("scales", scales, "weights", weights, group_rows=GROUP_SIZE)


def _split_scales(
    name: str,
    scales: Float[Array, "..."] | None,
    operand_name: str,
    operand: Float[Array, "*E rows K"],
    group_rows: int,
) -> _Scales:
    """Checks an operand's scales, of which `group_rows` rows share those for a group."""
    if (scales is None) == (operand.dtype == FP8):
        raise RefusalError(
            f"{name} must be given for FP8 {operand_name} and for no other, "
            f"and the dtype of {operand_name} is {operand.dtype}"
        )
    if scales is None:
        return None, None
    *experts, rows, width = operand.shape
    leading = ("layers", "experts")[2 - len(experts) :]
    Axes().check(name, scales, " ".join((*leading, "rows groups")), jnp.float32)
    for_rows = [*experts, rows, 1]
    for_groups = [*experts, cdiv(rows, group_rows), cdiv(width, GROUP_SIZE)]
    if list(scales.shape) == for_rows:
        return None, scales.ravel()
    if list(scales.shape) == for_groups:
        return scales.reshape(-1, for_groups[-1]), None
    raise RefusalError(
        f"{name} must have shape {for_groups} or {for_rows}, not {list(scales.shape)}"
    )
