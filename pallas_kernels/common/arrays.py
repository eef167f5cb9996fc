"""Argument checks and small array helpers that the operations share."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from dsa_jax.errors import RefusalError

BLOCK_SIZE = 8
FP8 = jnp.float8_e4m3fn
# Without it, a GPU rounds float32 operands to TF32. Narrower types are not affected.
PRECISION = lax.Precision.HIGHEST


class Axes(dict[str, int]):
    """The sizes of named axes, learnt from the first argument that has each."""

    def check(self, name: str, array: Any, axes: str, *dtypes: DTypeLike) -> None:
        """Raises unless `array` has these axes and one of these dtypes."""
        if not (hasattr(array, "shape") and hasattr(array, "dtype")):
            raise RefusalError(f"{name} must be an array, not {type(array).__name__}")
        names = axes.split()
        wanted = ", ".join(f"{axis}={self[axis]}" if axis in self else axis for axis in names)
        if array.ndim != len(names) or any(
            self.setdefault(axis, size) != size
            for axis, size in zip(names, array.shape, strict=True)
        ):
            raise RefusalError(f"{name} must have shape [{wanted}], not {list(array.shape)}")
        if 0 in array.shape:
            raise RefusalError(f"{name} is empty: its shape is {list(array.shape)}")
        if jax.dtypes.canonicalize_dtype(array.dtype) not in dtypes:
            allowed = " or ".join(jnp.dtype(dtype).name for dtype in dtypes)
            raise RefusalError(f"{name} must be {allowed}, not {array.dtype}")

    def check_multiple(self, name: str, axis: str, divisor: str) -> None:
        if self[axis] % self[divisor]:
            raise RefusalError(
                f"{name} has {self[divisor]} {divisor}, which must divide q's {self[axis]} {axis}"
            )


def check_count(name: str, value: Any, most: int, least: int = 1) -> None:
    whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
    if not whole or not least <= value <= most:
        raise RefusalError(f"{name} must be an integer from {least} to {most}, not {value!r}")


def check_intervals(axes: Axes, starts: Any, ends: Any) -> None:
    for name, bounds in (("starts", starts), ("ends", ends)):
        if bounds is not None:
            axes.check(name, bounds, "rows", jnp.int32)


def clip_intervals(
    starts: Int[Array, " R"] | None, ends: Int[Array, " R"] | None, rows: int, width: int
) -> tuple[Int[Array, " R"], Int[Array, " R"]]:
    """Each row's interval, with 0 <= start <= end <= width."""
    starts = jnp.zeros(rows, jnp.int32) if starts is None else jnp.clip(starts, 0, width)
    ends = jnp.full(rows, width, jnp.int32) if ends is None else jnp.clip(ends, starts, width)
    return starts, ends


def cdiv(a: Any, b: int) -> Any:
    return (a + (b - 1)) // b


def round_up(a: int, b: int) -> int:
    return cdiv(a, b) * b


def pad_axis(x: Shaped[Array, "..."], axis: int, size: int, value: float = 0) -> Array:
    widths = [(0, size - n if i == axis else 0) for i, n in enumerate(x.shape)]
    return jnp.pad(x, widths, constant_values=jnp.asarray(value, x.dtype))


def blank(shape: tuple[int, ...], dtype: DTypeLike, after: Shaped[Array, "..."]) -> Array:
    """An array for a loop to fill, with arbitrary contents, that exists only once `after` does.

    XLA would make the constant arrays of all layers at once, and hold them until they are used.
    """
    return jnp.full(shape, after[(0,) * after.ndim].astype(dtype))


def slice_rows(x: Shaped[Array, "R ..."], first: Array, count: int) -> Shaped[Array, "count ..."]:
    # With a free layout, XLA would rearrange a copy of all rows before a loop over them.
    rows = lax.dynamic_slice_in_dim(x, first, count)
    return with_layout_constraint(rows, Layout(tuple(range(x.ndim))))


def map_chunks[T](function: Callable[..., T], arrays: Sequence[Any], most: int) -> T:
    """`function(*arrays)`, at most `most` leading entries at a time, to bound its temporaries.

    The last chunk overlaps the one before it. Results, and `arrays` but the first, may be trees.
    """
    size = len(arrays[0])
    chunks = cdiv(size, max(most, 1))
    if chunks == 1:
        return function(*arrays)
    step = cdiv(size, chunks)

    def chunk(first: Array) -> T:
        return function(*jax.tree.map(lambda x: slice_rows(x, first, step), arrays))

    def fill(i: Array, whole: T) -> T:
        first = jnp.minimum(i * step, size - step)
        return jax.tree.map(
            lambda x, part: lax.dynamic_update_slice_in_dim(x, part, first, 0), whole, chunk(first)
        )

    parts = jax.eval_shape(chunk, 0)
    unfilled = jax.tree.map(lambda x: blank((size, *x.shape[1:]), x.dtype, arrays[0]), parts)
    return lax.fori_loop(0, chunks, fill, unfilled)


def quantize_fp8(x: Float[Array, "*B D"]) -> tuple[Float[Array, "*B D"], Float[Array, "*B"]]:
    """Each vector as FP8 e4m3, and the power of two that multiplies it back."""
    x = x.astype(jnp.float32)
    scales = fp8_scale(jnp.abs(x).max(-1))
    return (x / scales[..., None]).astype(FP8), scales


def fp8_scale(largest: Float[Array, "*B"]) -> Float[Array, "*B"]:
    # 448 is 1.75 * 2^8. Rounding up on the bits is exact, which log2 and a division are not.
    bits = lax.bitcast_convert_type(jnp.maximum(largest, 1e-4), jnp.int32)
    return lax.bitcast_convert_type((((bits + 0x1FFFFF) >> 23) - 8) << 23, jnp.float32)
