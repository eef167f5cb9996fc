"""What an engine does for a server: it interleaves prefill, and it compiles ahead."""

import itertools
import random

import jax
import pytest

from dsa_jax import SamplingParams, SparseConfig
from dsa_jax.config import EngineConfig
from dsa_jax.engine.buckets import choose_bucket, every_bucket
from dsa_jax.engine.data_parallel import DataParallelScheduler
from dsa_jax.engine.sequence import Sequence
from dsa_jax.runtime.runner_config import resolve
from tests.support import (
    DATA,
    NANO,
    PLANS,
    SMALL,
    assert_same,
    expected,
    greedy,
    long_prompt,
    small_llm,
    token_ids,
    watching_launches,
)

LATE_PLAN = SparseConfig(
    top_k=32, tile_top_k=48, candidate_blocks=24, dense_below=48, method="standard"
)
FAST_PLAN = SparseConfig(top_k=32, tile_top_k=48, dense_below=80, method="fast")
MESHES = [{}, {"cp": 2}, {"dp": 2}]


@pytest.mark.parametrize(
    "sparse", [False, PLANS[0], LATE_PLAN, FAST_PLAN], ids=["dense", "early", "late", "fast"]
)
@pytest.mark.parametrize("draft", [None, DATA / "nano-domino"], ids=["plain", "draft"])
def test_every_bucket_is_what_random_requests_come_to_need(sparse, draft):
    rng = random.Random(0)
    for mesh in MESHES:
        sizes = SMALL | {"num_pages": 80, "max_num_seqs": 5, "max_num_batched_tokens": 288}
        sizes["enable_prefix_caching"] = False
        settings = EngineConfig(model=NANO, **sizes, sparse=sparse, draft=draft, mesh=mesh)
        [config], needed = resolve(settings), set()
        for _ in range(60):
            scheduler, longest = DataParallelScheduler(config.limits), rng.choice([30, 150, 500])
            lengths = [rng.randint(1, longest) for _ in range(rng.randint(1, 10))]
            sequences = {Sequence([1] * n, greedy(), n + rng.randint(1, 12)) for n in lengths}
            scheduler.queue.extend(sorted(sequences, key=lambda s: (s.max_len % 7, s.length)))
            while step := scheduler.schedule(interleave=rng.random() < 0.5):
                needed.add(choose_bucket(step, config))
                for work in filter(lambda work: work.emits, step.work):
                    work.sequence.in_flight -= 1
                    work.sequence.append(1)
                scheduler.remove({sequence for sequence in sequences if sequence.finished})
        listed = set(every_bucket(config))
        assert needed <= listed
        assert needed == listed or (sparse and len(needed) > len(listed) / 2)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [None, {"tp": 1}], ids=["one mesh", "with a prefill mesh"])
def test_no_request_compiles_after_compile_all(devices, caplog, mesh):
    devices(2)
    llm, case = small_llm(max_num_seqs=1, prefill_mesh=mesh), expected("nano")[0]
    llm._engine.compile_all()
    programs = [set(runner.programs.compiled) for runner in llm._engine.runners]
    kinds = [{}, {"top_p": 0.5}], [{}, {"min_tokens": 1}], [{}, {"presence_penalty": 1}]
    params = [greedy(), greedy(2, prompt_logprobs=1)]
    params += [SamplingParams(**a, **b, **c, max_tokens=2) for a, b, c in itertools.product(*kinds)]
    with jax.log_compiles():
        results = llm.generate([case["prompt"]] * len(params), params)
    assert token_ids(results)[0] == case["greedy_ids"]
    assert [set(runner.programs.compiled) for runner in llm._engine.runners] == programs
    assert "Compiling" not in caplog.text


def test_decoding_beside_the_chunks_of_a_prefill_changes_no_result():
    """On the model that keeps the most in a seat: a recurrent state, and a draft's rounds."""
    options = {"draft": DATA / "hybrid-domino", "enable_prefix_caching": False, "max_num_seqs": 2}
    llm = small_llm(DATA / "hybrid", **options)
    prompts, steps = [[5] * 9, long_prompt(300, "hybrid")], []
    wanted = [llm.generate([prompt], greedy(12, logprobs=0))[0] for prompt in prompts]
    with watching_launches(lambda _, step: steps.append(step)):
        assert_same(llm.generate(prompts, greedy(12, logprobs=0)), wanted)
    assert [len(step.segments) for step in steps[:4]] == [1, 2, 2, 2]
