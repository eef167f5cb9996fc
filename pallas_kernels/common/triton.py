"""Launches Triton kernels, and holds the device functions that they share.

Sizes that change with the batch are run-time arguments and not `constexpr`, so that an engine's
shape buckets share their compiled kernels.
"""

import dataclasses
from typing import Any

import jax
import jax_triton
import triton
import triton.language as tl
from jax import lax

from dsa_jax.pallas_kernels.common import arrays
from dsa_jax.pallas_kernels.common.dispatch import Card

MMA_ROWS = 16  # The smallest dimension that `tl.dot` takes.
MIN_LOGIT = tl.constexpr(arrays.MIN_LOGIT)
MINUS_INF = tl.constexpr(float("-inf"))
LOG2_E = tl.constexpr(arrays.LOG2_E)
_MIN_ABSMAX = tl.constexpr(arrays.MIN_ABSMAX)


@dataclasses.dataclass(frozen=True)
class Grid:
    """A one-dimensional launch, with Triton's `num_warps` and `num_stages`."""

    card: Card
    programs: int
    warps: int = 4
    stages: int = 1


def launch(kernel: Any, grid: Grid, out_type: Any, **arguments: Any) -> Any:
    """Calls a kernel. Its parameters that `arguments` leaves out are the outputs, in order."""
    # XLA would pass a slice of an array in place, and jax-triton takes every address as aligned.
    operands = {name: x for name, x in arguments.items() if _is_array(x)}
    results = jax.named_call(jax_triton.triton_call, name=kernel.__name__)(
        kernel=kernel,
        name=kernel.__name__,
        grid=grid.programs,
        num_warps=grid.warps,
        num_stages=grid.stages,
        compute_capability=grid.card.capability,
        backend_options=_compiler_options(grid.card),
        out_type=out_type,
        **arguments | lax.optimization_barrier(operands),
    )
    return lax.optimization_barrier(results)


def _compiler_options(card: Card) -> dict[str, Any]:
    # JAX assembles the PTX, with a ptxas that may be older than Triton's. CUDA 12.9 reads 8.8,
    # which knows every card so far but sm_110.
    ptx_88_has_target = card.capability < 110 or card.capability in (120, 121)
    return {"enable_fp_fusion": True} | ({"ptx_version": 88} if ptx_88_has_target else {})


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.Ref)


def next_power_of_2(size: int, minimum: int = 1, maximum: int = 1 << 30) -> int:
    """The smallest power of two from `size` up, clamped. Triton tensors have no other sizes."""
    return min(max(1 << (size - 1).bit_length(), minimum), maximum)


@triton.jit
def clip(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def fp8_scale(absmax: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`arrays.fp8_scale`, and its inverse, which negating the exponent gives exactly."""
    bits = tl.maximum(absmax, _MIN_ABSMAX).to(tl.int32, bitcast=True)
    bits = (((bits + 0x1FFFFF) >> 23) - 8) << 23
    return bits.to(tl.float32, bitcast=True), (0x7F000000 - bits).to(tl.float32, bitcast=True)


@triton.jit
def vector_pointers(base: tl.tensor, vector: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """`[N, D]` pointers to N vectors. Offsets are 64-bit, since a cache can outgrow int32."""
    return base + vector.to(tl.int64)[:, None] * D + tl.arange(0, D)[None, :]


@triton.jit
def lookup_slots(
    table_row: tl.tensor, position: tl.tensor, pages: tl.tensor, PAGE: tl.constexpr
) -> tl.tensor:
    """The physical slot of each position, which must lie within the page table's row."""
    return clip(tl.load(table_row + position // PAGE), 0, pages - 1) * PAGE + position % PAGE
