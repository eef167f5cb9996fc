"""Times kernels on a GPU."""

import dataclasses
import statistics
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.mosaic.gpu import profiler
from jaxtyping import Array, Float

RUNS = 7


@dataclasses.dataclass(frozen=True)
class Timing:
    microseconds: float
    temporary_bytes: int | None = None


@dataclasses.dataclass(frozen=True)
class Result:
    """The times of one piece of work, which is a row of the kernel table."""

    work: str
    ours: Timing  # The card's default implementation.
    # By name, the other implementations among them. A value is None if it cannot run here.
    baselines: dict[str, Timing | None]
    flops: int | None = None


def time_jax(function: Callable[..., Any], *arguments: Any) -> Timing:
    """The median over runs of the summed kernel times, from CUPTI."""
    program = jax.jit(function).lower(*arguments).compile()
    # Detaching CUPTI after each measurement is slow, and nothing else here needs it.
    _, times = profiler.Cupti(finalize=False).measure(program, iterations=RUNS)(*arguments)
    memory = program.memory_analysis()
    return Timing(1e3 * statistics.median(times), memory.temp_size_in_bytes if memory else None)


def time_torch_top_k(scores: Float[Array, "R N"], k: int) -> Timing | None:
    """`torch.topk`, replayed from a CUDA graph so that Python's launches are not counted."""
    try:
        import torch
    except ImportError:
        return None
    if not torch.cuda.is_available():
        return None
    tensor, graph, calls = torch.from_dlpack(scores.block_until_ready()), torch.cuda.CUDAGraph(), 5
    torch.topk(tensor, k, sorted=False)
    with torch.cuda.graph(graph):
        for _ in range(calls):
            torch.topk(tensor, k, sorted=False)
    times = []
    for _ in range(RUNS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / calls)
    return Timing(1e3 * statistics.median(times))
