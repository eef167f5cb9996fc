"""The settings with which every kernel here is launched."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from dsa_jax.pallas_kernels.common.dispatch import Card

type Ref = Any  # Pallas has no public type for references.

WGMMA_ROWS = 64
MATRIX = plgpu.Layout.WGMMA
ROWS, COLUMNS = MATRIX.reduce(1), MATRIX.reduce(0)
LOG2_E = 1.4426950408889634


def launch(
    body: Callable[..., None], name: str, card: Card, grid: dict[str, int], **options: Any
) -> Callable[..., Any]:
    """`plgpu.kernel`. The grid's last axis varies fastest, and alone may exceed 65,535."""
    kernel = plgpu.kernel(
        body,
        kernel_name=name,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            reduction_scratch_bytes=128,
        ),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if card.interpreted else None,
        **options,
    )
    # XLA would pass a slice of an array in place, at an address that Mosaic refuses as unaligned.
    return lambda *operands: lax.optimization_barrier(kernel(*lax.optimization_barrier(operands)))


def swizzle_bytes(width: int, dtype: DTypeLike) -> int:
    return min(128, width * jnp.dtype(dtype).itemsize)


def operand_transforms(width: int, dtype: DTypeLike) -> tuple[Any, ...]:
    swizzle = swizzle_bytes(width, dtype)
    tile = (8, swizzle // jnp.dtype(dtype).itemsize)
    return plgpu.TilingTransform(tile), plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]


def operand_buffer(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Shared memory in the layout that wgmma reads."""
    return plgpu.SMEM(shape, dtype, transforms=operand_transforms(shape[-1], dtype))


def iota(size: int, layout: Any) -> Int[Array, " size"]:
    return plgpu.broadcasted_iota(jnp.int32, (size,), 0, layout=layout)


def down(per_row: Shaped[Array, " M"], like: Shaped[Array, "M N"]) -> Shaped[Array, "M N"]:
    """One value for each row of a matrix, repeated over its columns."""
    return lax.broadcast_in_dim(per_row, like.shape, [0])


def across(per_column: Shaped[Array, " N"], like: Shaped[Array, "M N"]) -> Shaped[Array, "M N"]:
    """One value for each column of a matrix, repeated over its rows."""
    return lax.broadcast_in_dim(per_column, like.shape, [1])


def dot_rows(left: Ref, right: Ref) -> Float[Array, "M N"]:
    """`left @ right.T` of two operand buffers."""

    def product(sums: Ref) -> Float[Array, "M N"]:
        plgpu.wgmma(sums, left, right.transpose((1, 0)))
        return sums[...]

    return pl.run_scoped(product, plgpu.ACC((left.shape[0], right.shape[0]), jnp.float32))
