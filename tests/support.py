"""Checkpoints and small engines for the tests."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from dsa_jax import LLM, SamplingParams

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"
NANO = DATA / "nano"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Engines with these sizes share their compiled steps, and prefill in chunks.
SMALL = {
    "dtype": "float32",
    "max_model_len": 512,
    "page_size": 16,
    "num_pages": 24,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 128,
    "progress": False,
}
SMALL_FLAGS = [
    f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items() if name != "progress"
]


def checkpoint(name):
    if (DATA / name).exists():
        return DATA / name
    if "DSA_JAX_TEST_CHECKPOINTS" not in os.environ:
        pytest.skip(f"set DSA_JAX_TEST_CHECKPOINTS to a folder that holds {name}")
    return Path(os.environ["DSA_JAX_TEST_CHECKPOINTS"]) / name


def expected(name):
    return json.loads(checkpoint(f"{name}.expected.json").read_text())


def small_llm(model=NANO, **options):
    return LLM(model, **SMALL | options)


def greedy(max_tokens=48, **options):
    return SamplingParams(**{"temperature": 0, "ignore_eos": True} | options, max_tokens=max_tokens)


def token_ids(results):
    return [output.token_ids for result in results for output in result.outputs]


def prompt_logprobs(result):
    assert result.prompt_logprobs[0] is None
    rows = zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True)
    return np.array([row[token].logprob for token, row in rows])


def assert_idle(llm):
    scheduler = llm._engine.scheduler
    assert scheduler.pool.free == scheduler.limits.num_pages
    assert not scheduler.running and not scheduler.waiting


def run_python(*arguments, cwd=ROOT, path=ROOT, **options):
    environment = os.environ | {"PYTHONPATH": str(path)}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd, env=environment, capture_output=True, encoding="utf-8", **options,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    return done.stdout
