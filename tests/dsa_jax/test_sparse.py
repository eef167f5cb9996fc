import argparse
import dataclasses
import inspect
import json
import re
import string

import jax
import numpy as np
import pytest

from dsa_jax import LLM, SparseConfig, cli
from dsa_jax.engine.batches import build_batch
from dsa_jax.engine.scheduler import Step, Work
from dsa_jax.engine.sizing import footprint
from dsa_jax.models.tokenizer import Tokenizer
from tests.dsa_jax import numpy_model
from tests.support import (
    NANO,
    ROOT,
    checkpoint,
    expected,
    greedy,
    prompt_logprobs,
    small_llm,
    token_ids,
)

EVERY_ROLE = SparseConfig(
    top_k=160, candidate_blocks=24, roles=["dense", "source", "consumer", "reuse"]
)
PLANS = [EVERY_ROLE, dataclasses.replace(EVERY_ROLE, compress_ratio=2, candidate_blocks=13)]
each_ratio = pytest.mark.parametrize("plan", PLANS, ids=["ratio 1", "ratio 2"])
PER_ROW = {"gathered_attention", "row_scores", "top_k"}
KERNELS = {
    "prefill": PER_ROW | {"shared_attention", "tile_normaliser", "tile_mass"},
    "decode": PER_ROW,
}


def long_prompt(tokens):
    return [token for case in expected("nano")[::-1] for token in case["prompt_ids"]][:tokens]


@each_ratio
def test_prefill_and_decode_match_a_numpy_model(plan):
    [result] = small_llm(sparse=plan).generate(
        long_prompt(301), greedy(30, prompt_logprobs=0, logprobs=0)
    )
    [output] = result.outputs
    decoded = [row[i].logprob for i, row in zip(output.token_ids, output.logprobs, strict=True)]
    found, ids = [*prompt_logprobs(result), *decoded], result.prompt_token_ids + output.token_ids
    np.testing.assert_allclose(found, numpy_model.next_token_logprobs(NANO, ids, plan), atol=2e-4)
    dense = numpy_model.next_token_logprobs(NANO, ids, SparseConfig(roles=["dense"] * 4))
    assert np.abs(found - dense).max() > 0.02


@each_ratio
def test_a_result_depends_on_its_request_alone(plan):
    prompts = [long_prompt(201), long_prompt(300)[211:], long_prompt(250), long_prompt(9)]
    alone = small_llm(sparse=plan, enable_prefix_caching=False)
    wanted = [token_ids(alone.generate(prompt, greedy(60)))[0] for prompt in prompts]
    llm = small_llm(sparse=plan)
    results = llm.generate(prompts, greedy(60))
    assert token_ids(results) == wanted
    assert llm._engine.scheduler.preemptions > 0 and results[2].num_cached_tokens > 0


def steps_of(llm):
    [sequence] = llm._sequences([1] * 400, greedy(2))
    for kind, work in (("prefill", (256, 128)), ("decode", (400, 1))):
        step = Step(kind == "decode", [Work(sequence, *work, False)])
        batch, _ = build_batch(step, llm._limits, EVERY_ROLE.top_k)
        yield kind, llm._engine.runner.trace_forward(batch)


def kernel_names(text):
    return set(re.findall(r"dsa_(\w+?_(?:attention|normaliser|mass|scores|k))", text))


def test_steps_lower_to_the_mosaic_kernels(assume_h100):
    llm = LLM(checkpoint("mini"), sparse=mini_plan(160, 24), num_pages=8)
    for kind, traced in steps_of(llm):
        assert kernel_names(traced.lower(lowering_platforms=("cuda",)).as_text()) == KERNELS[kind]


@pytest.mark.gpu
def test_compiled_steps_hold_the_mosaic_kernels_and_copy_no_cache():
    llm = LLM(checkpoint("mini"), sparse=mini_plan(160, 24), num_pages=4096)
    smallest_pool = min(cache.index_keys.nbytes for cache in llm._engine.runner.caches[2:])
    for kind, traced in steps_of(llm):
        program = traced.lower().compile()
        calls = [line for line in program.as_text().splitlines() if '"mosaic_gpu_v2"' in line]
        assert kernel_names("".join(calls)) == KERNELS[kind]
        assert program.memory_analysis().temp_size_in_bytes < smallest_pool


def mini_plan(top_k, candidate_blocks, ratio=1):
    roles = ["dense", "dense", "source", "consumer", "source", "consumer", "consumer", "consumer"]
    return SparseConfig(
        top_k=top_k, candidate_blocks=candidate_blocks, compress_ratio=ratio, roles=roles
    )


def planted_prompts(tokenizer, tokens):
    """Python source of this length with 8 codes spread through it, and a question for each."""
    rng = np.random.default_rng(0)
    names = ["".join(rng.choice(list(string.ascii_uppercase), 4)) for _ in range(8)]
    codes = [str(code) for code in rng.integers(100000, 1000000, 8)]
    facts = [f"\nKEY_{name} = {code}\n" for name, code in zip(names, codes, strict=True)]
    room = tokens - len(tokenizer.encode("".join(facts) + facts[0])) + 6
    lines = tokenizer.decode(tokenizer.encode(inspect.getsource(argparse))[:room]).splitlines(True)
    for i, fact in reversed(list(enumerate(facts))):
        lines.insert((2 * i + 1) * len(lines) // 20, fact)
    return [f"{''.join(lines)}\nKEY_{name} = " for name in names], codes


@pytest.mark.parametrize(
    ("tokens", "blocks", "ratio"),
    [(1000, 64, 1), *(pytest.param(8000, 128, ratio, marks=pytest.mark.gpu) for ratio in (1, 2))],
)
def test_mini_retrieves_planted_codes(tokens, blocks, ratio, tmp_path, capsys):
    mini = checkpoint("mini")
    prompts, codes = planted_prompts(Tokenizer(mini), tokens)
    mini_plan(256, blocks, ratio).save(tmp_path / "plan.json")
    flags = [f"--model={mini}", f"--sparse-plan={tmp_path / 'plan.json'}", "--temperature=0"]
    sizes = ["--max-tokens=6", f"--max-model-len={max(tokens + 24, 1024)}", "--max-num-seqs=8"]
    assert cli.run(["generate", *flags, *sizes, "--json", *prompts]) == 0
    results = list(map(json.loads, capsys.readouterr().out.splitlines()))
    answers = [result["outputs"][0]["text"] for result in results]
    found = sum(answer.startswith(code) for answer, code in zip(answers, codes, strict=True))
    print(f"{found} of 8 codes from {len(results[0]['prompt_token_ids'])} tokens at ratio {ratio}")
    assert found >= 7


@pytest.mark.gpu
def test_the_qwen3_8b_shape_prefills_32k_tokens_and_decodes():
    roles = ["dense"] * 2 + ["source", "consumer", "consumer", "reuse"] * 8 + ["consumer"] * 2
    llm = LLM(
        ROOT / "scripts" / "qwen3-8b-shape", random_weights=True, sparse=SparseConfig(roles=roles),
        max_model_len=32832, num_pages=520,
    )  # fmt: skip
    prompt = jax.random.randint(jax.random.key(0), (32768,), 0, 151936)
    [output] = llm.generate(prompt, greedy(16, logprobs=0))[0].outputs
    logprobs = [row[i].logprob for i, row in zip(output.token_ids, output.logprobs, strict=True)]
    assert len(logprobs) == 16
    # The default number of pages leaves only this much free.
    runner = llm._engine.runner
    reserved = footprint(runner.config, runner.sparse, jax.numpy.bfloat16, runner.limits).workspace
    assert max(p.memory_analysis().temp_size_in_bytes for p in runner.programs.values()) < reserved
    assert all(-np.log(151936) < logprob < 0 for logprob in logprobs)
