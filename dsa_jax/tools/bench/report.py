"""Formats the kernels' times as a table for the terminal."""

from collections.abc import Iterable

from rich import box
from rich.table import Table

from dsa_jax.pallas_kernels.common.dispatch import LABELS
from dsa_jax.tools.bench.timing import Result, Timing


def _cost(timing: Timing) -> str:
    memory = f", {timing.temporary_bytes / 2**20:,.1f} MiB" if timing.temporary_bytes else ""
    return f"{timing.microseconds:,.1f} us{memory}"


def _comparison(name: str, baseline: Timing | None, ours: Timing) -> str:
    if baseline is None:
        return f"{name}: not measured (needs PyTorch with CUDA)"
    return f"{name}: {_cost(baseline)} ({baseline.microseconds / ours.microseconds:.2f}x)"


def _cell(timing: Timing | None, flops: int | None) -> str:
    if timing is None:
        return "cannot run here"
    rate = f"\n{flops / timing.microseconds / 1e6:,.0f} TFLOP/s" if flops else ""
    return _cost(timing) + rate


def kernel_table(device: str, default: str, results: Iterable[Result]) -> Table:
    """A column for each implementation. `default` names the one that `Result.ours` timed."""
    names = LABELS.values()
    table = Table(
        "Work", *names, f"Baselines, against {default}", title=device, box=box.SIMPLE_HEAD
    )
    for result in results:
        timings = result.baselines | {default: result.ours}
        cells = (_cell(timings[x], result.flops) if x in timings else "" for x in names)
        others = (_comparison(n, x, result.ours) for n, x in timings.items() if n not in names)
        table.add_row(result.work, *cells, "\n".join(others))
    return table
