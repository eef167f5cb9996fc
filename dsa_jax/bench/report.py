"""Results as tables."""

from collections.abc import Iterable
from typing import Any

from rich import box
from rich.table import Table

from dsa_jax.bench.timing import Result, Timing


def _cost(timing: Timing) -> str:
    memory = f", {timing.temporary_bytes / 2**20:,.1f} MiB" if timing.temporary_bytes else ""
    return f"{timing.microseconds:,.1f} us{memory}"


def _comparison(name: str, baseline: Timing | None, ours: Timing) -> str:
    if baseline is None:
        return f"{name}: not measured (needs PyTorch with CUDA)"
    return f"{name}: {_cost(baseline)} ({baseline.microseconds / ours.microseconds:.2f}x ours)"


def kernel_table(device: str, results: Iterable[Result]) -> Table:
    table = Table("Work", "dsa-jax", "Baselines", title=device, box=box.SIMPLE_HEAD)
    for result in results:
        rate = (
            f", {result.flops / result.ours.microseconds / 1e6:,.0f} TFLOP/s"
            if result.flops
            else ""
        )
        baselines = (_comparison(*item, result.ours) for item in result.baselines.items())
        table.add_row(result.work, _cost(result.ours) + rate, "\n".join(baselines))
    return table


def row_table(title: str, rows: list[dict[str, Any]]) -> Table:
    names = list(dict.fromkeys(name for row in rows for name in row))
    table = Table(*(name.replace("_", " ") for name in names), title=title, box=box.SIMPLE_HEAD)
    for row in rows:
        values = (row.get(name, "") for name in names)
        table.add_row(*(f"{x:,.3f}" if isinstance(x, float) else str(x) for x in values))
    return table
