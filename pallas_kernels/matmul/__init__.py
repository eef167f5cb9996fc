"""Matrix multiplication by FP8 weights that stay in FP8, with float32 scales.

The dtype of the activations decides the arithmetic. Unquantized ones give a *weight-only* product,
which rounds nothing but its result. FP8 ones, from `quantize_activations`, give W8A8, which runs at
twice the rate and so pays once there are enough rows to be compute-bound.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from dsa_jax.errors import RefusalError
from dsa_jax.pallas_kernels.common import dispatch
from dsa_jax.pallas_kernels.common.arrays import FP8, cdiv, pad_axis
from dsa_jax.pallas_kernels.common.checks import Axes
from dsa_jax.pallas_kernels.common.dispatch import Implementation
from dsa_jax.pallas_kernels.matmul.contract import GROUP_SIZE, MatmulArgs

_FP8_MAX = 448.0


def scaled_matmul(
    x: Float[Array, "M K"],
    weights: Float[Array, "N K"],
    scales: Float[Array, "N/128 K/128"] | Float[Array, "N 1"],
    *,
    x_scales: Float[Array, "M K/128"] | Float[Array, "M 1"] | None = None,
    implementation: Implementation | None = None,
) -> Float[Array, "M N"]:
    """Computes `(x * x_scales) @ (weights * scales).T`, accumulating in float32.

    `weights` are FP8 e4m3, without NaN. `scales` has one value for each 128 x 128 square of them,
    with short squares at the edges, or one for each output channel.

    bfloat16 or float32 `x` takes no `x_scales`, and the result has its dtype. FP8 `x` needs them,
    for each row or for each group of 128 channels in a row, and the result is bfloat16.
    """
    axes = Axes()
    axes.check("x", x, "rows in_channels", jnp.bfloat16, jnp.float32, FP8)
    axes.check("weights", weights, "out_channels in_channels", FP8)
    rows, channels = axes["rows"], axes["out_channels"]
    groups = cdiv(axes["in_channels"], GROUP_SIZE)
    weight_scales = _split_scales("scales", scales, (cdiv(channels, GROUP_SIZE), groups), channels)
    if (x_scales is None) == (x.dtype == FP8):
        raise RefusalError(f"x_scales must be given for FP8 x and for no other, and x is {x.dtype}")
    activation_scales = (
        (None, None)
        if x_scales is None
        else _split_scales("x_scales", x_scales, (rows, groups), rows)
    )
    backend = dispatch.choose_backend(implementation, dispatch.dtype_obstacle(x.dtype))
    args = MatmulArgs(x, weights, *activation_scales, *weight_scales)
    return dispatch.run(__name__, "scaled_matmul", args, backend)


def quantize_activations(
    x: Float[Array, "M K"], *, per_row: bool = False
) -> tuple[Float[Array, "M K"], Float[Array, "M K/128"] | Float[Array, "M 1"]]:
    """Rounds activations to FP8, and returns them with the `x_scales` for `scaled_matmul`.

    Each group of 128 channels, or with `per_row` each row, is scaled so that its largest magnitude
    is 448. This is plain `jax.numpy`, so that XLA can fuse it with what produces `x`.
    """
    Axes().check("x", x, "rows in_channels", jnp.bfloat16, jnp.float32)
    rows, width = x.shape
    size = width if per_row else GROUP_SIZE
    groups = pad_axis(x, 1, cdiv(width, size) * size).reshape(rows, -1, size).astype(jnp.float32)
    values, scales = round_to_fp8(groups, axis=(2,))
    return values.reshape(rows, -1)[:, :width], scales


def round_to_fp8(
    x: Float[Array, "..."], axis: tuple[int, ...]
) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
    """FP8 values for float32 `x`, and the scales, each of which is shared along `axis`."""
    scales = jnp.maximum(jnp.abs(x).max(axis), 1e-10) / _FP8_MAX
    # e4m3 has no infinity: a cast turns what is too large into NaN.
    return jnp.clip(x / jnp.expand_dims(scales, axis), -_FP8_MAX, _FP8_MAX).astype(FP8), scales


def _split_scales(
    name: str, scales: Float[Array, "A B"], group_shape: tuple[int, int], rows: int
) -> tuple[Float[Array, "A B"] | None, Float[Array, " rows"] | None]:
    """Checks scales, and returns them as (for each group, for each row), one of which is None."""
    Axes().check(name, scales, "rows groups", jnp.float32)
    if scales.shape == (rows, 1):
        return None, scales[:, 0]
    if scales.shape == group_shape:
        return scales, None
    raise RefusalError(
        f"{name} must have shape {list(group_shape)} or {[rows, 1]}, not {list(scales.shape)}"
    )
