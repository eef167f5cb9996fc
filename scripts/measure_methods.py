"""Compares the two methods of sparse attention with dense attention, on four texts with 32 codes.

Every layer after the second is a source, and each method has its default `tile_top_k`.
"""

import argparse
import inspect
import pydoc_data.topics
import statistics

from dsa_jax import SparseConfig
from dsa_jax.config import EngineConfig
from dsa_jax.engine.builder import build_engine
from dsa_jax.tools.calibration.text import FACTS, plant_facts
from dsa_jax.tools.calibration.trials import Trials

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--tokens", type=int, default=4096)
parser.add_argument("--top-k", type=int, default=512)
parser.add_argument("--dtype", default="float32")
args = parser.parse_args()

engine = build_engine(
    EngineConfig(model=args.model, dtype=args.dtype, max_model_len=args.tokens + 1, max_num_seqs=1)
)
tokenizer, manual = engine.processor.require_tokenizer("this script"), pydoc_data.topics.topics
texts = None, manual["specialnames"], inspect.getsource(argparse), manual["compound"]
trials = [
    Trials(engine.runner, engine.progress, plant_facts(tokenizer, text, args.tokens, seed))
    for seed, text in enumerate(texts)
]
plans = {
    "dense": None,
    "standard": SparseConfig(top_k=args.top_k, method="standard"),
    "fast": SparseConfig(top_k=args.top_k, method="fast"),
}
for name, plan in plans.items():
    kls, retrieved = zip(*(trial.quality(plan) for trial in trials), strict=True)
    each = ", ".join(f"{kl:.4f}" for kl in kls)
    codes = f"{sum(retrieved)} of {FACTS * len(texts)} codes"
    print(f"{name}: KL {statistics.mean(kls):.4f} ({each}), {codes}", flush=True)
