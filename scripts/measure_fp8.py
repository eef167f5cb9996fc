"""Measures how far FP8 weights and an FP8 cache move a model from bfloat16, as a KL divergence.

It runs the reference arithmetic in XLA, and then the kernels if the device has any. Exits with
status 1 if the kernels' divergence is above --limit times the reference's.
"""

import argparse
import inspect
import pydoc_data.topics
import sys
from typing import Any

import jax
import numpy as np

from dsa_jax.config import EngineConfig
from dsa_jax.engine.builder import build_engine
from dsa_jax.models.layers.fp8_matrix import MAX_WEIGHT_ONLY_ROWS
from dsa_jax.pallas_kernels.common.dispatch import choose_backend, has_fp8
from dsa_jax.runtime.runner import Runner
from dsa_jax.tools.predictions import Hidden, compare_runs, last_hidden

TEXTS = pydoc_data.topics.topics["specialnames"], inspect.getsource(argparse)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=1024, help="of prose, and as many of code")
    parser.add_argument("--implementation", choices=["mosaic", "triton"], help="of the kernels")
    parser.add_argument("--limit", type=float, default=1.2)
    args = parser.parse_args()

    def run(rows: int, **options: Any) -> tuple[Runner, Hidden]:
        pages = args.tokens // 64 + 2
        sizes = {"max_model_len": args.tokens + 1, "max_num_seqs": 1, "num_pages": pages}
        settings = EngineConfig(model=args.model, max_num_batched_tokens=rows, **sizes, **options)
        engine = build_engine(settings)
        encode = engine.processor.require_tokenizer("this script").encode
        texts = [encode(text)[: args.tokens] for text in TEXTS]
        hidden = [last_hidden(engine.runner, ids, len(ids)) for ids in texts]
        return engine.runner, np.concatenate(hidden)

    runner, wide = run(1024)

    def divergence(rows: int, options: dict[str, str], implementation: str) -> float:
        _, hidden = run(rows, implementation=implementation, **options)
        return float(compare_runs(runner, wide, hidden).kl.mean())

    print(f"{args.model} on {jax.devices()[0].device_kind}: mean KL to bfloat16")
    backend, worst = choose_backend(args.implementation), 0.0
    # The rows in a step decide the arithmetic.
    weights, cache = {"quantization": "fp8"}, {"kv_cache_dtype": "fp8"}
    cases = {"weight-only": (MAX_WEIGHT_ONLY_ROWS, weights)}
    if has_fp8():
        cases |= {
            "W8A8": (1024, weights),
            "cache": (1024, cache),
            "W8A8, cache": (1024, weights | cache),
        }
    for arithmetic, case in cases.items():
        reference = divergence(*case, "xla")
        print(f"{arithmetic:<12} reference {reference:.4f}", flush=True)
        if backend is not None:
            found = divergence(*case, backend.name)
            worst = max(worst, found / reference)
            print(f"{arithmetic:<12} {backend.name:<9} {found:.4f} ({found / reference:.2f}x)")
    return int(worst > args.limit)


if __name__ == "__main__":
    sys.exit(main())
