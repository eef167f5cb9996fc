"""Calibrates a plan on the default text, and measures it on texts that calibration did not see.

Exits with status 1 if its KL to dense is above --limit on one of them.
"""

import argparse
import inspect
import pydoc_data.topics
import sys

from dsa_jax import LLM, SparseConfig
from dsa_jax.common.progress import Progress
from dsa_jax.tools.calibration.text import FACTS, plant_facts
from dsa_jax.tools.calibration.trials import Trials

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--tokens", type=int, default=4096)
parser.add_argument("--top-k", type=int, default=512)
parser.add_argument("--candidate-blocks", type=int, default=192)
parser.add_argument("--dtype", default="float32")
parser.add_argument("--limit", type=float, default=0.04)
args = parser.parse_args()

llm = LLM(args.model, dtype=args.dtype, max_model_len=args.tokens + 1, max_num_seqs=1)
plan = llm.calibrate(SparseConfig(top_k=args.top_k, candidate_blocks=args.candidate_blocks))
runner, worst = llm._engine.runner, 0.0
texts = {"prose": pydoc_data.topics.topics["specialnames"], "code": inspect.getsource(argparse)}
for name, text in texts.items():
    passage = plant_facts(llm._requests.need_tokenizer("this"), text, args.tokens, seed=1)
    trials = Trials(runner, Progress(True), passage)
    found, dense = trials.quality(plan), trials.quality(None)
    worst = max(worst, found.kl)
    print(
        f"{name}: KL {found.kl:.4f}, {found.retrieved} of {FACTS} facts ({dense.retrieved} dense)"
    )
sys.exit(worst > args.limit)
