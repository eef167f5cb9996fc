"""Argument checks. Each raises a `RefusalError` that starts with the argument's name."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from dsa_jax.errors import RefusalError


class Axes(dict[str, int]):
    """The sizes of named axes. The first argument that has an axis fixes its size."""

    def check(self, name: str, array: Any, axes: str, *dtypes: DTypeLike) -> None:
        """Requires a non-empty array with the space-separated `axes` and one of `dtypes`."""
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
        """Requires that argument `name`'s axis `divisor` divides the queries' `axis`."""
        if self[axis] % self[divisor]:
            raise RefusalError(
                f"{name} has {self[divisor]} {divisor}, which must divide q's {self[axis]} {axis}"
            )

    def check_intervals(self, starts: Any, ends: Any) -> None:
        """Requires that `starts` and `ends` are each None or one int32 for each row."""
        for name, bounds in (("starts", starts), ("ends", ends)):
            if bounds is not None:
                self.check(name, bounds, "rows", jnp.int32)

    def check_page_table(self, page_table: Any, lengths: Any) -> None:
        """Requires a length for each row, and a page table whose spans divide the rows evenly."""
        self.check("page_table", page_table, "spans max_pages", jnp.int32)
        self.check("lengths", lengths, "rows", jnp.int32)
        self.check_multiple("page_table", "rows", "spans")


def check_count(name: str, value: Any, maximum: int, minimum: int = 1) -> None:
    """Requires an integer in `[minimum, maximum]`. A bool does not count as one."""
    is_integer = isinstance(value, int | np.integer) and not isinstance(value, bool)
    if not is_integer or not minimum <= value <= maximum:
        raise RefusalError(f"{name} must be an integer from {minimum} to {maximum}, not {value!r}")


def check_positive(name: str, value: Any) -> float:
    """Requires a finite number above 0 that is known before tracing, and returns it."""
    is_number = isinstance(value, int | float | np.floating) and not isinstance(value, bool)
    if not is_number or not 0 < value < math.inf:
        raise RefusalError(f"{name} must be a finite Python number above 0, not {value!r}")
    return float(value)
