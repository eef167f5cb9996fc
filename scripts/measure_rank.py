"""Times one rank's own work in a prefill, on one GPU, with JAX's mocked topology.

Collectives move no data there, so this leaves out all communication and the tokens mean nothing.
Usage: python scripts/measure_rank.py cp=2
"""

import math
import os
import sys
import time
from pathlib import Path

import jax
import numpy as np

from dsa_jax import LLM, SamplingParams
from dsa_jax.config import parse_mesh

TOKENS = 32768

mesh = parse_mesh(sys.argv[1], "the mesh")
if (size := math.prod(mesh.values())) > 1:
    jax.config.update("jax_mock_gpu_topology", f"1x{size}x1")
    # XLA would wait for the mocked processes' share of the autotuning.
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_shard_autotuning=false"
llm = LLM(
    Path(__file__).with_name("qwen3-8b-shape"),
    random_weights=True,
    mesh=mesh,
    max_model_len=TOKENS + 1,
    num_pages=513,
    max_num_seqs=1,
)
seconds = []
for prompt in np.random.default_rng(0).integers(150000, size=(4, TOKENS)):
    start = time.perf_counter()
    llm.generate(prompt, SamplingParams(temperature=0, max_tokens=1))
    seconds.append(time.perf_counter() - start)
print(f"{jax.devices()[0].device_kind}, {sys.argv[1]}: {np.median(seconds[1:]):.3f} s")
