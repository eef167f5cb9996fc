"""How every kernel here is launched, and the loads that they share.

Sizes that change with the batch are plain arguments and not `constexpr`, so that an engine's
buckets share their compiled kernels.
"""

import dataclasses
from typing import Any

import jax
import jax_triton
import triton
import triton.language as tl
from jax import lax

from dsa_jax.pallas_kernels.common.dispatch import Card

MMA_ROWS = 16  # The least that a matrix instruction takes.
FLOOR = tl.constexpr(-1e30)  # A finite first maximum, so that nothing to sum gives no NaN.
MINUS_INF = tl.constexpr(float("-inf"))
LOG2_E = tl.constexpr(1.4426950408889634)


@dataclasses.dataclass(frozen=True)
class Grid:
    card: Card
    programs: int
    warps: int = 4
    stages: int = 1


def launch(kernel: Any, grid: Grid, out_type: Any, **arguments: Any) -> Any:
    """The kernel's parameters that `arguments` leaves out are the results, in order."""
    # XLA would pass a slice of an array in place, and jax-triton takes every address as aligned.
    arrays = {name: x for name, x in arguments.items() if _is_value(x)}
    results = jax.named_call(jax_triton.triton_call, name=kernel.__name__)(
        kernel=kernel,
        name=kernel.__name__,
        grid=grid.programs,
        num_warps=grid.warps,
        num_stages=grid.stages,
        compute_capability=grid.card.capability,
        backend_options=_options(grid.card),
        out_type=out_type,
        **arguments | lax.optimization_barrier(arrays),
    )
    return lax.optimization_barrier(results)


def _options(card: Card) -> dict[str, Any]:
    # JAX assembles the PTX, with a ptxas that may be older than Triton's. CUDA 12.9 reads 8.8,
    # which knows every card so far but sm_110.
    known = card.capability < 110 or card.capability in (120, 121)
    return {"enable_fp_fusion": True} | ({"ptx_version": 88} if known else {})


def _is_value(x: Any) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.Ref)


def power_of_two(size: int, least: int = 1, most: int = 1 << 30) -> int:
    """The first from `size` up, within bounds. A Triton tensor has no other sizes."""
    return min(max(1 << (size - 1).bit_length(), least), most)


@triton.jit
def clip(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def addresses(base: tl.tensor, vector: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """`[N, D]` pointers to these vectors. A cache can have more elements than int32 counts."""
    return base + vector.to(tl.int64)[:, None] * D + tl.arange(0, D)[None, :]


@triton.jit
def find_slots(
    table_row: tl.tensor, position: tl.tensor, pages: tl.tensor, PAGE: tl.constexpr
) -> tl.tensor:
    """For positions that the table covers."""
    return clip(tl.load(table_row + position // PAGE), 0, pages - 1) * PAGE + position % PAGE
