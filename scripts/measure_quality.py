"""Calibrates a plan on the default text, and measures it on texts that calibration did not see.

Exits with status 1 if its KL to dense is above --limit on one of them.
"""

import argparse
import inspect
import pydoc_data.topics
import sys

from dsa_jax.config import EngineConfig
from dsa_jax.engine.builder import build_engine
from dsa_jax.tools.calibration.run import calibrate
from dsa_jax.tools.calibration.text import FACTS, plant_facts
from dsa_jax.tools.calibration.trials import Trials

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--tokens", type=int, default=4096)
parser.add_argument("--top-k", type=int, default=512)
parser.add_argument("--candidate-blocks", type=int, default=192)
parser.add_argument("--method", default="standard")
parser.add_argument("--dtype", default="float32")
parser.add_argument("--limit", type=float, default=0.04)
args = parser.parse_args()

engine = build_engine(
    EngineConfig(model=args.model, dtype=args.dtype, max_model_len=args.tokens + 1, max_num_seqs=1)
)
budgets = {"top_k": args.top_k, "candidate_blocks": args.candidate_blocks, "method": args.method}
calibration = calibrate(engine, budgets, text=None, tokens=None)
print(calibration)
plan, tokenizer, worst = calibration.plan, engine.processor.require_tokenizer("this script"), 0.0
texts = {"prose": pydoc_data.topics.topics["specialnames"], "code": inspect.getsource(argparse)}
for name, text in texts.items():
    passage = plant_facts(tokenizer, text, args.tokens, seed=1)
    trials = Trials(engine.runner, engine.progress, passage)
    found, dense = trials.quality(plan), trials.quality(None)
    worst = max(worst, found.kl)
    print(
        f"{name}: KL {found.kl:.4f}, {found.retrieved} of {FACTS} facts ({dense.retrieved} dense)"
    )
sys.exit(worst > args.limit)
