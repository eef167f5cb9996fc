"""Draws the output of `dsa-jax bench --suite contexts --json`. Needs matplotlib.

Usage: python scripts/plot_contexts.py bench.json docs/context-times.png
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

report = json.loads(Path(sys.argv[1]).read_text())
rows = [row for name in ("contexts", "transformers") for row in report["suites"].get(name, ())]
figure, (prefill, decode) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
for name in dict.fromkeys(row["attention"] for row in rows):
    own = [row for row in rows if row["attention"] == name and row["requests"] == 1]
    lengths = [row["prompt_tokens"] / 1024 for row in own]
    prefill.plot(lengths, [row["first_token_seconds"] for row in own], marker=".", label=name)
    decode.plot(lengths, [1e3 / row["decode_tokens_per_second"] for row in own], marker=".")
for axes, label in ((prefill, "seconds to the first token"), (decode, "ms for each later token")):
    axes.set(xlabel="prompt tokens / 1,024", ylabel=label, xlim=0, ylim=0)
    axes.grid(alpha=0.25)
prefill.legend()
figure.suptitle(report["device"])
figure.savefig(sys.argv[2], dpi=100)
