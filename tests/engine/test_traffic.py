"""Whatever else a step holds, a request gets the tokens that it has alone."""

import random

import numpy as np
import pytest

from dsa_jax import SamplingParams
from dsa_jax.engine import round_sizes, shared_prefixes
from dsa_jax.engine.scheduler import Work
from dsa_jax.engine.sequence import Sequence
from dsa_jax.engine.shared_prefixes import find_groups, lay_out
from dsa_jax.runtime import bursts
from dsa_jax.runtime.compilation import BurstBucket
from tests.support import (
    DATA,
    NANO,
    PLANS,
    assert_idle,
    assert_same,
    expected,
    greedy,
    long_prompt,
    preemptions,
    small_llm,
    token_ids,
    watching_launches,
)

HYBRID = DATA / "hybrid"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture
def eager(monkeypatch):
    """Tiny batches share their prefixes and shorten their rounds, as large ones do."""
    monkeypatch.setattr(bursts, "PLATFORMS", ("cpu", "gpu"))
    monkeypatch.setattr(shared_prefixes, "KEYS_PER_CHUNK_TO_PAY", 4)
    monkeypatch.setattr(round_sizes, "LARGE_BATCH", 2)
    monkeypatch.setattr(round_sizes, "_ROWS_PER_UNIT", 16)
    monkeypatch.setattr(round_sizes, "_PROBE_GAPS", (2,))


def run_as_they_arrive(llm, prompts, params, rng):
    engine, steps = llm._engine, []
    requests = list(map(engine.processor.make_request, prompts, params))
    with watching_launches(lambda _, step: steps.append(step)):
        for request in requests:
            engine.add_request(request)
            for _ in range(rng.randrange(5)):
                engine.step()
        while engine.has_unfinished_requests:
            engine.step()
    return [request.output() for request in requests], steps


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (NANO, {}),
        slow(HYBRID, {"draft": DATA / "hybrid-domino"}),
        slow(HYBRID, {"max_num_batched_tokens": 64}),
        slow(NANO, {"mesh": {"cp": 2, "tp": 2}}),
        slow(NANO, {"mesh": {"dp": 2}, "max_num_batched_tokens": 96, "num_pages": 21}),
        slow(NANO, {"sparse": PLANS[0], "max_num_batched_tokens": 256}),
        slow(
            NANO, {"sparse": PLANS[1], "max_num_batched_tokens": 256, "draft": DATA / "nano-dflash"}
        ),
    ],
    ids=["dense", "hybrid draft", "hybrid", "cp tp", "dp", "sparse", "sparse draft"],
)
def test_each_request_has_the_tokens_that_it_has_alone(devices, eager, model, options):
    devices(4 if "mesh" in options else 1)
    llm, steps = small_llm(model, **options), []
    text = long_prompt(340, model.name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bursts, "PLATFORMS", ())
        alone = small_llm(model, **{k: options[k] for k in options.keys() & {"sparse"}})
    for seed in range(3):
        rng = random.Random(seed)
        stems = [text[start:][: rng.choice([5, 70, 150, 290])] for start in (0, 20, 40)]
        prompts = [rng.choice(stems) + text[: rng.randrange(12)] for _ in range(8)]
        sampled = SamplingParams(n=3, seed=seed, max_tokens=20, logprobs=0, presence_penalty=1)
        params = [rng.choice([greedy(rng.randint(1, 30), logprobs=0), sampled]) for _ in prompts]
        results, own_steps = run_as_they_arrive(llm, prompts, params, rng)
        steps += own_steps
        assert_idle(llm)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(shared_prefixes, "KEYS_PER_CHUNK_TO_PAY", 2**30)
            pairs = zip(prompts, params, strict=True)
            assert_same(results, [alone.generate([prompt], own)[0] for prompt, own in pairs])

    assert any(step.prefill and step.decode for step in steps)
    assert preemptions(llm) or "sparse" in options or "mesh" in options
    if "sparse" in options:
        assert any(step.prefill and step.decode[0].start > 160 for step in steps if step.decode)
    else:
        assert any(step.groups for step in steps)
    if "draft" in options:
        assert {step.round_rows for step in steps if step.decode} >= {1, 4}
    else:
        assert any(step.repeats == 8 for step in steps)


@pytest.mark.parametrize("meshes", [{}, slow({"mesh": {}, "prefill_mesh": {}})], ids=["one", "two"])
def test_a_burst_ends_each_request_where_single_steps_do(devices, monkeypatch, meshes):
    devices(2 if meshes else 1)
    prompt, single = long_prompt(20), small_llm()
    [whole] = token_ids(single.generate([prompt], greedy(30)))
    params = [greedy(30, logprobs=0, stop_token_ids=[token]) for token in whole[3:21:6]]
    params.append(greedy(30, logprobs=0, stop=single.get_tokenizer().decode(whole[11:13])))
    params.append(greedy(30, logprobs=0, min_tokens=12, stop_token_ids=whole[2:]))
    monkeypatch.setattr(bursts, "PLATFORMS", ("cpu", "gpu"))
    llm, steps = small_llm(**meshes), []
    for own in params:
        with watching_launches(lambda _, step: steps.append(step)):
            found = llm.generate([prompt], own)
        assert_same(found, single.generate([prompt], own))
        assert found[0].outputs[0].finish_reason == "stop"
        assert_idle(llm)
    assert any(step.repeats == 8 for step in steps)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nano-moe-fp8", "hybrid-moe"])
def test_a_large_model_with_experts_has_bursts_only_for_one_request(monkeypatch, name):
    monkeypatch.setattr(bursts, "PLATFORMS", ("cpu", "gpu"))
    monkeypatch.setattr(bursts, "_BYTES_PER_BURST", 1)
    llm, cases, steps = small_llm(DATA / name), expected(name)[:2], []
    with watching_launches(lambda _, step: steps.append(step)):
        for together in (cases, cases[:1]):
            found = llm.generate([case["prompt"] for case in together], greedy(20))
            assert token_ids(found) == [case["greedy_ids"][:20] for case in together]
    assert {len(step.decode) for step in steps if step.repeats > 1} == {1}
    assert any(isinstance(key, BurstBucket) for key in llm._engine.runner.programs.compiled)


@pytest.mark.parametrize(
    ("model", "sampling"),
    [(NANO, {"temperature": 0}), (NANO, {"top_p": 0.9}), slow(HYBRID, {"top_k": 5})],
    ids=["greedy", "searching", "hybrid"],
)
def test_a_burst_in_one_program_gives_the_tokens_of_single_steps(monkeypatch, model, sampling):
    prompt = long_prompt(20, model.name)
    params = SamplingParams(max_tokens=21, ignore_eos=True, seed=1, **sampling)
    wanted = token_ids(small_llm(model).generate([prompt], params))
    monkeypatch.setattr(bursts, "PLATFORMS", ("cpu", "gpu"))
    llm = small_llm(model)
    assert token_ids(llm.generate([prompt], params)) == wanted
    assert any(isinstance(key, BurstBucket) for key in llm._engine.runner.programs.compiled)
    assert_idle(llm)


def test_the_longest_outputs_start_first_and_results_keep_their_order():
    llm, steps, lengths = small_llm(), [], [2, 9, 4, 9]
    with watching_launches(lambda _, step: steps.append(step)):
        results = llm.generate([[5], [6], [7], [8]], list(map(greedy, lengths)))
    assert [work.sequence.token_ids[0] for x in steps for work in x.prefill] == [6, 8, 7, 5]
    assert list(map(len, token_ids(results))) == lengths


def decoding(*page_lists, replica=0):
    """Work for sequences that have filled these pages of 16, and write to one of their own."""
    work = []
    for i, pages in enumerate(page_lists):
        sequence = Sequence([1], greedy(), 10**6)
        sequence.pages, sequence.replica = [*pages, -1 - i], replica
        work.append(Work(sequence, 16 * len(pages), 16 * len(pages) + 1, True))
    return work


def test_the_groups_are_those_that_save_the_most(monkeypatch):
    def groups(*page_lists):
        return [(sorted(x.members), x.length) for x in find_groups(decoding(*page_lists), 16)]

    system, first, second = [0], list(range(1, 9)), list(range(9, 17))
    assert groups(*[system + first] * 4) == []
    assert groups(*[list(range(2048))] * 2) == [([0, 1], 32768)]
    monkeypatch.setattr(shared_prefixes, "KEYS_PER_CHUNK_TO_PAY", 1)
    by_document = groups(system + first, system + second, system + first, system + second, [20])
    assert by_document == [([0, 2], 144), ([1, 3], 144)]
    assert groups([*first, 20], [*first, 21], [*first, 20], first) == [([0, 1, 2, 3], 128)]
    # Each replica numbers its own pages.
    assert find_groups(decoding(first) + decoding(first, replica=1), 16) == []


@pytest.mark.parametrize("seed", range(20))
def test_a_rows_chunks_cover_its_prefix_once_in_pages_that_it_has(monkeypatch, seed):
    monkeypatch.setattr(shared_prefixes, "KEYS_PER_CHUNK_TO_PAY", 0)
    rng = random.Random(seed)
    stems = [list(range(100 * i, 100 * i + 9)) for i in range(rng.choice([1, 5, 60]))]
    work = decoding(*(rng.choice(stems)[: rng.randrange(10)] for _ in range(rng.randint(2, 150))))
    groups = find_groups(work, 16)
    shared = lay_out(groups, np.arange(len(work)), len(work))
    assert (shared.own_starts > 0).any() == bool(groups)
    for row, piece in enumerate(work):
        covered = []
        for place in shared.places[row][shared.places[row] >= 0]:
            chunk = place // 16
            assert shared.rows.flat[place] == row
            pages, leader = -(-shared.ends[chunk] // 16), work[shared.rows[chunk, 0]].sequence
            assert leader.pages[:pages] == piece.sequence.pages[:pages]
            covered += range(shared.starts[chunk], shared.ends[chunk])
        assert covered == list(range(shared.own_starts[row]))
        assert len(covered) <= piece.start
