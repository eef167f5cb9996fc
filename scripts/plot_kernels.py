"""Draws the output of `dsa-jax bench --json`. Needs matplotlib.

Usage: python scripts/plot_kernels.py bench.json kernel-times.png
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

report = json.loads(Path(sys.argv[1]).read_text())
results, default = report["results"][::-1], report.get("implementation", "Mosaic")
figure, axes = plt.subplots(figsize=(11, 0.27 * len(results) + 1.4), layout="constrained")
series: dict[str, list[tuple[float, int]]] = {default: []}
for row, result in enumerate(results):
    for name, timing in {default: result["ours"], **result["baselines"]}.items():
        if timing is not None:
            series.setdefault(name, []).append((timing["microseconds"], row))
for (name, points), marker in zip(series.items(), "odx+|^s*", strict=False):
    axes.scatter([x for x, _ in points], [y for _, y in points], label=name, marker=marker)
axes.set_yticks(range(len(results)), [result["work"] for result in results], fontsize=8)
axes.set(xscale="log", xlabel="microseconds", title=report["device"])
axes.grid(alpha=0.25)
figure.legend(loc="outside lower center", ncols=len(series))
figure.savefig(sys.argv[2], dpi=100)
