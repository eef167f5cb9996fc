"""Checkpoints and small engines for the tests."""

import argparse
import collections
import contextlib
import dataclasses
import inspect
import json
import os
import shutil
import string
import subprocess
import sys
import unittest.mock
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from dsa_jax import LLM, SamplingParams, SparseConfig
from dsa_jax.common.progress import Progress
from dsa_jax.config import EngineConfig
from dsa_jax.engine import executor
from dsa_jax.engine.cache.manager import CacheManager
from dsa_jax.engine.cost import HARDWARE, CostModel
from dsa_jax.engine.scheduler import Scheduler
from dsa_jax.engine.sequence import Sequence
from dsa_jax.runtime.memory import fit_memory
from dsa_jax.runtime.programs import Programs
from dsa_jax.runtime.runner_config import resolve
from dsa_jax.runtime.weights import abstract_models
from dsa_jax.sharding.mesh import build_mesh

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"
NANO = DATA / "nano"
QWEN3_8B = ROOT / "scripts" / "qwen3-8b-shape"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CPU_COSTS, H100_COSTS = HARDWARE[0], HARDWARE[90]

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
INDEXER_SIZES = {"max_model_len": 704, "page_size": 32, "max_num_batched_tokens": 64}

# Every role, with budgets that leave a choice within 512 tokens.
_BUDGETS = {"top_k": 160, "tile_top_k": 176, "roles": ["dense", "source", "consumer", "reuse"]}
_BUDGETS["method"] = "standard"
PLANS = [
    SparseConfig(**_BUDGETS, candidate_blocks=24),
    SparseConfig(**_BUDGETS, candidate_blocks=13, compress_ratio=2),
]
# Tiles start at 160, which is top_k, and the other rows are dense to 213.
FAST_PLAN = dataclasses.replace(PLANS[0], dense_below=160, method="fast")


def checkpoint(name):
    """`mini` is too large for the repository, and DeepSeek's prompts are not ours."""
    if not name.startswith(("mini", "dsv4.chat")):
        return DATA / name
    if "DSA_JAX_TEST_CHECKPOINTS" not in os.environ:
        pytest.skip(f"set DSA_JAX_TEST_CHECKPOINTS to a folder that holds {name}")
    return Path(os.environ["DSA_JAX_TEST_CHECKPOINTS"]) / name


def published(name):
    if "DSA_JAX_TEST_PUBLISHED" not in os.environ:
        pytest.skip("set DSA_JAX_TEST_PUBLISHED to a folder of published configs")
    return Path(os.environ["DSA_JAX_TEST_PUBLISHED"]) / name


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


def preemptions(llm):
    return sum(scheduler.preemptions for scheduler in llm._engine.scheduler.replicas)


def run_out_of_pages(llm):
    """Holds every free page for a few steps, as a long request would, or until one is preempted."""
    pools, before = [x.cache.pool for x in llm._engine.scheduler.replicas], preemptions(llm)
    held = collections.Counter()
    for _ in range(8):
        for pool in pools:
            held[pool] += pool.num_free
            pool.reserve(pool.num_free)
        if preemptions(llm) == before:
            llm._engine.step()
    for pool, count in held.items():
        pool.unreserve(count)


def assert_idle(llm_or_engine):
    engine = getattr(llm_or_engine, "_engine", llm_or_engine)
    assert not engine.has_unfinished_requests and not engine.intake.queue
    for replica in engine.intake.replicas + engine.scheduler.replicas:
        assert replica.cache.pool.num_free == replica.limits.num_pages
        assert replica.cache.free_seats == replica.limits.max_num_seqs
        assert not replica.running and replica.cache.host.used <= replica.limits.host_pages


def costs_of(hardware):
    """Engines that are built inside this context schedule as on that hardware, on any machine."""
    return unittest.mock.patch.dict(HARDWARE, {0: hardware}, clear=True)


def single_stepping(llm):
    """Takes this engine's bursts away."""
    llm._engine.scheduler.cost.burst_steps = lambda seconds: 1
    return llm


def assert_reproduces(llm, cases, tokens=48):
    results = llm.generate([case["prompt"] for case in cases], greedy(tokens, logprobs=0))
    for result, case in zip(results, cases, strict=True):
        assert result.prompt_token_ids == case["prompt_ids"]
        assert result.outputs[0].token_ids == case["greedy_ids"][:tokens]
        found = output_logprobs(result.outputs[0])
        np.testing.assert_allclose(found, case["greedy_logprobs"][:tokens], atol=1e-4, rtol=0)
    assert_idle(llm)
    return results


def rounds_of(llm, cases):
    """Each request's rounds, as the expected files hold them, and the results."""
    engine, outputs, rounds = llm._engine, {}, collections.defaultdict(list)
    step, read = engine.runner.step, engine._read

    def spy_on_step(*arguments):
        output = step(*arguments)
        outputs[id(output.tokens)] = output
        return output

    def spy_on_read(launched):
        for placement, emitted in launched.passes if launched.bucket.round_rows > 1 else ():
            if id(emitted.tokens) not in outputs:  # An earlier call left this step unread.
                continue
            output, size = outputs[id(emitted.tokens)], launched.bucket.round_rows
            lengths, proposals = np.asarray(output.rows)[:, 1], np.asarray(output.proposals)
            for i, s in placement.decoding.items():
                found = proposals[i * size + 1 : (i + 1) * size].tolist()
                anchor = {"anchor_position": lengths[i * size] - 1, "proposals": found}
                rounds[tuple(s.token_ids[: s.prompt_len])].append(anchor)
        read(launched)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine.runner, "step", spy_on_step)
        patch.setattr(engine, "_read", spy_on_read)
        results = llm.generate([case["prompt"] for case in cases], greedy())
    assert token_ids(results) == [case["greedy_ids"] for case in cases]
    assert_idle(llm)
    # A sequence's last rounds are launched before the host knows that it has ended.
    return results, [
        [
            a | {"accepted": n}
            for a, n in zip(rounds[tuple(r.prompt_token_ids)], r.metrics.accepted, strict=False)
        ]
        for r in results
    ]


@contextlib.contextmanager
def watching_launches(watch):
    """Calls `watch(runner, step)` before each step is launched."""
    launch = executor.launch

    def spy(runner, step):
        watch(runner, step)
        return launch(runner, step)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(executor, "launch", spy)
        yield


def assert_same(results, wanted):
    """Logprobs too, since a wrong selection seldom changes a token."""
    assert token_ids(results) == token_ids(wanted)
    for pair in zip(results, wanted, strict=True):
        for outputs in zip(*(result.outputs for result in pair), strict=True):
            np.testing.assert_allclose(*map(output_logprobs, outputs), atol=1e-4, rtol=0)


def output_logprobs(output):
    return [row[i].logprob for i, row in zip(output.token_ids, output.logprobs, strict=True)]


def long_prompt(tokens, name="nano"):
    cases = expected(name)[::-1]
    ids = [token for key in ("prompt_ids", "greedy_ids") for case in cases for token in case[key]]
    assert len(ids) >= tokens
    return ids[:tokens]


def planted_prompts(tokenizer, tokens, seed=0):
    """Python source of this length with 8 codes spread through it, and a question for each."""
    rng = np.random.default_rng(seed)
    names = ["".join(rng.choice(list(string.ascii_uppercase), 4)) for _ in range(8)]
    codes = [str(code) for code in rng.integers(100000, 1000000, 8)]
    facts = [f"\nKEY_{name} = {code}\n" for name, code in zip(names, codes, strict=True)]
    room = tokens - len(tokenizer.encode("".join(facts) + facts[0])) + 6
    lines = tokenizer.decode(tokenizer.encode(inspect.getsource(argparse))[:room]).splitlines(True)
    for i, fact in reversed(list(enumerate(facts))):
        lines.insert((2 * i + 1) * len(lines) // 20, fact)
    return [f"{''.join(lines)}\nKEY_{name} = " for name in names], codes


def changed_config(source, folder, **changes):
    """A copy of a checkpoint, with other values in its config."""
    shutil.copytree(source, folder, copy_function=shutil.copyfile, dirs_exist_ok=True)
    folder.chmod(0o700)
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def changed_weights(source, folder, change):
    """A copy of a checkpoint, after `change` has edited the dict of its tensors."""
    tensors = safetensors.numpy.load_file(source / "model.safetensors")
    change(tensors)
    safetensors.numpy.save_file(tensors, changed_config(source, folder) / "model.safetensors")
    return folder


def abstract_programs(model, memory=None, **keywords):
    """An engine's programs and config, with no weights and no cache, and sized for any `memory`."""
    [config] = resolve(EngineConfig(model=model, **keywords))
    if memory:
        [config] = fit_memory([config], [memory], keywords)
    mesh = build_mesh(config.mesh)
    return Programs(abstract_models(config, mesh), config, mesh, Progress(False)), config


def bucket_of(config, kind, cached, extend=1, requests=1, rest=0):
    """Of a "prefill" or "decode" step of equal requests, whose prompts have `rest` more tokens."""
    limits = config.limits
    pages = requests * limits.pages_for(cached + extend + rest + limits.round_rows)
    scheduler = Scheduler(limits, CostModel(config))
    for replica in scheduler.replicas:
        replica.cache = CacheManager(dataclasses.replace(limits, num_pages=pages, num_snapshots=0))
    for i in range(requests):
        sequence = Sequence([i] * (cached + extend + rest), greedy(), limits.max_model_len + 1)
        replica = scheduler.replicas[i % limits.mesh.dp]
        assert replica.cache.allocate(sequence, sequence.length)
        sequence.replica, sequence.cached_len = i % limits.mesh.dp, cached
        sequence.decoding = kind == "decode"
        replica.cache.tokens.extend(sequence, sequence.length)
        replica.running.append(sequence)
    return scheduler.schedule().bucket


def traced_step(model, kind, cached, extend=1, requests=1, rest=0, **keywords):
    programs, config = abstract_programs(model, **keywords)
    return programs.trace(bucket_of(config, kind, cached, extend, requests, rest))


def environment_with(path=ROOT):
    """The environment for a subprocess that imports from `path` first."""
    paths = os.pathsep.join(filter(None, [str(path), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": paths}


def run_python(*arguments, cwd=ROOT, path=ROOT, env=None, **options):
    environment = environment_with(path) | (env or {})
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd, env=environment, capture_output=True, encoding="utf-8", **options,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    return done.stdout
