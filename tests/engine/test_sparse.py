import dataclasses
import json

import jax
import numpy as np
import pytest

from dsa_jax import LLM, SparseConfig
from dsa_jax.entrypoints import cli
from dsa_jax.models.sparse_config import plan_of_version
from dsa_jax.pallas_kernels.common.dispatch import choose_backend
from dsa_jax.runtime.buckets import Bucket
from dsa_jax.runtime.footprint import footprint
from dsa_jax.runtime.programs import gpu_options
from dsa_jax.text.tokenizer import Tokenizer
from tests.engine import numpy_model
from tests.hlo import KERNELS, kernel_names, launched
from tests.support import (
    DATA,
    FAST_PLAN,
    NANO,
    PLANS,
    ROOT,
    assert_same,
    checkpoint,
    greedy,
    long_prompt,
    output_logprobs,
    planted_prompts,
    preemptions,
    prompt_logprobs,
    small_llm,
    traced_step,
)

# Rows are dense to 240, in tiles to their tail, and then select for themselves.
LATE = dataclasses.replace(PLANS[0], dense_below=240)
LONGER = {"max_model_len": 704, "num_pages": 48}


@pytest.mark.parametrize(
    "plan",
    [
        *PLANS,
        LATE,
        FAST_PLAN,
        pytest.param(plan_of_version(4, dataclasses.asdict(FAST_PLAN)), marks=pytest.mark.slow),
        dataclasses.replace(PLANS[0], query_tile=1, tile_top_k=None),
    ],
    ids=["ratio 1", "ratio 2", "dense below 240", "fast", "fast in version 4", "no tiles"],
)
def test_prefill_and_decode_match_a_numpy_model(plan):
    # A group of tiles has a choice of candidates only from position 384 on.
    length, sizes = (651, LONGER) if plan.group_rows > 16 else (451, {"num_pages": 32})
    [result] = small_llm(sparse=plan, **sizes).generate(
        long_prompt(length), greedy(30, prompt_logprobs=0, logprobs=0)
    )
    [output] = result.outputs
    found, ids = (
        [*prompt_logprobs(result), *output_logprobs(output)],
        result.prompt_token_ids + output.token_ids,
    )
    np.testing.assert_allclose(
        found, numpy_model.next_token_logprobs(NANO, ids, length, plan), atol=2e-4
    )
    dense = numpy_model.next_token_logprobs(NANO, ids, length, SparseConfig(roles=["dense"] * 4))
    assert np.abs(found - dense)[:320].max() > 0.005 < np.abs(found - dense)[320:].max()


@pytest.mark.parametrize(
    ("prompt", "tokens", "n", "rows"),
    [(240, 1, 1, 0), (241, 1, 1, 1), (230, 11, 1, 0), (230, 12, 1, 1), (451, 3, 2, 211 + 2 * 2)],
)
def test_sparse_rows_counts_the_rows_that_the_plan_can_change(prompt, tokens, n, rows):
    llm, params = small_llm(sparse=LATE, num_pages=32), greedy(tokens, n=n)
    [first], [cached] = (llm.generate(long_prompt(prompt), params) for _ in range(2))
    assert cached.num_cached_tokens > 0
    assert first.metrics.sparse_rows == cached.metrics.sparse_rows == rows


@pytest.mark.filterwarnings("ignore:attention stays dense")
@pytest.mark.parametrize(
    ("model", "sparse", "rows"),
    [
        (NANO, PLANS[0], 140),
        (NANO, False, 0),
        (NANO, SparseConfig(top_k=160, roles=["dense"] * 4), 0),
        (DATA / "hybrid", SparseConfig(top_k=160), 0),  # Its one attention layer stays dense.
    ],
)
def test_sparse_rows_needs_a_token_and_a_sparse_layer(model, sparse, rows):
    processor = small_llm(model, sparse=sparse)._engine.processor
    request = processor.make_request([1] * 300, greedy(4))
    assert request.output().metrics.sparse_rows == 0
    request.sequences[0].append(1)
    assert request.output().metrics.sparse_rows == rows


@pytest.mark.slow
def test_a_cached_prefix_ends_where_the_tails_of_two_prompts_differ():
    """The first three start alike, but their tails start at 272, 320 and 240."""
    plan = LATE
    prompts = [
        long_prompt(401),
        long_prompt(450),
        long_prompt(310),
        long_prompt(230)[5:],
        long_prompt(230)[9:],
    ]
    params = greedy(60, logprobs=0)
    alone = small_llm(sparse=plan, num_pages=32, enable_prefix_caching=False)
    wanted = [alone.generate(prompt, params)[0] for prompt in prompts]
    llm = small_llm(sparse=plan, num_pages=32)
    results = llm.generate(prompts, params)
    assert_same(results, wanted)
    assert preemptions(llm) > 0
    assert [r.metrics.sparse_rows for r in results] == [
        len(prompt) + 59 - plan.dense_length for prompt in prompts
    ]
    assert [r.num_cached_tokens for r in results[1:3]] == [272, 240]


@pytest.mark.slow
def test_ranks_that_repeat_the_kv_heads_select_what_one_device_does(devices):
    options = {"sparse": PLANS[1], "num_pages": 32}
    prompts, params = [long_prompt(451), long_prompt(200)[3:]], greedy(12, logprobs=0)
    wanted = small_llm(**options).generate(prompts, params)
    devices(4)
    assert_same(small_llm(**options, mesh={"tp": 4}).generate(prompts, params), wanted)


@pytest.mark.slow
def test_a_groups_candidates_depend_on_neither_cp_nor_a_prefix_that_ends_inside_it(devices):
    first = long_prompt(651)
    prompts, params = [first, first[:450] + first[:201]], greedy(4, logprobs=0)
    wanted = small_llm(sparse=FAST_PLAN, **LONGER, enable_prefix_caching=False).generate(
        prompts, params
    )
    devices(2)
    llm = small_llm(sparse=FAST_PLAN, **LONGER, mesh={"cp": 2})
    found = [llm.generate(prompt, params)[0] for prompt in prompts]
    assert_same(found, wanted)
    assert found[1].num_cached_tokens == 384


def mini_steps(name, num_pages, **options):
    """A prefill step and a decode step, each with the kernels that it must have."""
    sizes = {"max_model_len": 2048, "max_num_seqs": 4, "max_num_batched_tokens": 1024}
    options |= sizes | {"sparse": mini_plan(160, 24), "num_pages": num_pages}
    kernels = KERNELS[name]
    few_rows = {"few_rows_matmul"} if name == "mosaic" else set()  # In a prefill, the LM head's.
    mixed = kernels["tiles"] | kernels["tail"] | kernels["decode"] | few_rows
    yield mixed, traced_step(checkpoint("mini"), "prefill", 256, 1024, **options)
    yield kernels["decode"] | few_rows, traced_step(checkpoint("mini"), "decode", 400, **options)


def test_steps_lower_to_the_mosaic_kernels(assume_h100):
    for kernels, traced in mini_steps("mosaic", 40):
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        assert kernel_names(text) == kernels


@pytest.mark.gpu
def test_compiled_steps_hold_the_kernels_and_copy_no_cache():
    smallest_pool = 4096 * 64 * 2 * 128  # FP8 index keys.
    for kernels, traced in mini_steps(choose_backend(None).name, 4096):
        program = traced.lower().compile(gpu_options(Bucket(1)))
        assert launched(program) == kernels
        assert program.memory_analysis().temp_size_in_bytes < smallest_pool


def mini_plan(top_k, candidate_blocks, ratio=1, method="standard"):
    roles = ["dense", "dense", "source", "consumer", "source", "consumer", "consumer", "consumer"]
    return SparseConfig(
        top_k=top_k,
        candidate_blocks=candidate_blocks,
        compress_ratio=ratio,
        roles=roles,
        method=method,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokens", "blocks", "ratio", "method"),
    [
        (1000, 64, 1, "standard"),
        pytest.param(8000, 128, 2, "standard", marks=pytest.mark.gpu),
        pytest.param(8000, 128, 1, "fast", marks=pytest.mark.gpu),
    ],
)
def test_mini_retrieves_planted_codes(tokens, blocks, ratio, method, tmp_path, capsys):
    mini = checkpoint("mini")
    # A CPU takes seconds for each question, so it asks only for the first code and the last.
    asked = slice(None, None, 1 if tokens > 1000 else 7)
    prompts, codes = (x[asked] for x in planted_prompts(Tokenizer(mini), tokens))
    mini_plan(256, blocks, ratio, method).save(tmp_path / "plan.json")
    flags = [f"--model={mini}", f"--sparse-plan={tmp_path / 'plan.json'}", "--temperature=0"]
    sizes = ["--max-tokens=6", f"--max-model-len={max(tokens + 24, 1024)}", "--max-num-seqs=8"]
    assert cli.run(["generate", *flags, *sizes, "--json", *prompts]) == 0
    results = list(map(json.loads, capsys.readouterr().out.splitlines()))
    answers = [result["outputs"][0]["text"] for result in results]
    found = sum(answer.startswith(code) for answer, code in zip(answers, codes, strict=True))
    print(f"{found} of {len(codes)} codes from {tokens} tokens at ratio {ratio}")
    assert found >= 7 / 8 * len(codes)


@pytest.mark.gpu
def test_layers_of_the_qwen3_8b_shape_prefill_32k_tokens_and_decode():
    roles = ["dense"] * 2 + ["source", "consumer", "consumer", "reuse"]
    plan = SparseConfig(roles=roles, method="standard")
    llm = LLM(
        ROOT / "scripts" / "qwen3-8b-shape", random_weights=True, sparse=plan,
        max_model_len=32832, num_pages=520, hf_overrides={"num_hidden_layers": len(roles)},
    )  # fmt: skip
    prompt = jax.random.randint(jax.random.key(0), (32768,), 0, 151936)
    [output] = llm.generate(prompt, greedy(16, logprobs=0))[0].outputs
    logprobs = [row[i].logprob for i, row in zip(output.token_ids, output.logprobs, strict=True)]
    assert len(logprobs) == 16
    # The default number of pages leaves only this much free.
    runner = llm._engine.runner
    reserved = footprint(runner.config).workspace
    assert (
        max(p.memory_analysis().temp_size_in_bytes for p in runner.programs.compiled.values())
        < reserved
    )
    assert all(-np.log(151936) < logprob < 0 for logprob in logprobs)
