"""Perplexity of sparse attention beside dense, on the second half of a long text.

Exits with status 1 if a plan is more than --limit above dense.
"""

import argparse
import math
import pydoc_data.topics
import sys
from pathlib import Path

from dsa_jax import LLM, SamplingParams, SparseConfig
from dsa_jax.common.files import read_text
from dsa_jax.models.loading.hub import locate
from dsa_jax.models.registry import load_config
from dsa_jax.models.sparse_config import Role
from dsa_jax.text.tokenizer import Tokenizer


def perplexity(model: str, ids: list[int], dtype: str, sparse: SparseConfig | bool) -> float:
    llm = LLM(model, sparse=sparse, dtype=dtype, max_model_len=len(ids) + 1, max_num_seqs=1)
    [result] = llm.generate([ids], SamplingParams(max_tokens=1, prompt_logprobs=0))
    scored = list(zip(ids, result.prompt_logprobs or (), strict=True))[len(ids) // 2 :]
    return math.exp(-sum(row[token].logprob for token, row in scored if row) / len(scored))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="by default, part of Python's language reference")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--top-k", type=int, default=512)
    parser.add_argument("--candidate-blocks", type=int, default=192)
    parser.add_argument("--compress-ratio", type=int, default=1)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--limit", type=float, default=0.04)
    args = parser.parse_args()

    folder = locate(args.model).folder
    text = read_text(args.text) if args.text else pydoc_data.topics.topics["specialnames"]
    ids = Tokenizer(folder).encode(text)[: args.tokens]
    if len(ids) < args.tokens:
        parser.error(f"the text has only {len(ids)} tokens")
    every_fifth: list[Role] = [
        "dense" if i < 2 else "source" if i % 5 == 2 else "consumer"
        for i in range(len(load_config(folder).layers))
    ]
    dense, worst = perplexity(args.model, ids, args.dtype, False), 0.0
    print(f"{'dense':<40} {dense:.3f}", flush=True)
    for name, roles in (
        ("every layer a source", None),
        ("every fifth, and consumers", every_fifth),
    ):
        plan = SparseConfig(
            top_k=args.top_k,
            candidate_blocks=args.candidate_blocks,
            compress_ratio=args.compress_ratio,
            query_tile=1,
            roles=roles,
            method="standard",
        )
        value = perplexity(args.model, ids, args.dtype, plan)
        worst = max(worst, value / dense - 1)
        print(f"{name:<40} {value:.3f} ({value / dense - 1:+.2%})", flush=True)
    return int(worst > args.limit)


if __name__ == "__main__":
    sys.exit(main())
