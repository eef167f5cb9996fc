"""What the host does for a step: bursts, their order, and what it sends to the device."""

import weakref

import jax
import numpy as np
import pytest

from dsa_jax import SamplingParams
from dsa_jax.runtime.buckets import Bucket
from tests.support import (
    assert_idle,
    assert_same,
    greedy,
    long_prompt,
    single_stepping,
    small_llm,
    token_ids,
    watching_launches,
)


@pytest.mark.parametrize("prefill_mesh", [None, {}], ids=["one mesh", "with a prefill mesh"])
def test_a_burst_ends_each_request_where_single_steps_do(devices, prefill_mesh):
    devices(1 if prefill_mesh is None else 2)
    prompt, single = long_prompt(20), single_stepping(small_llm())
    [whole] = token_ids(single.generate([prompt], greedy(30)))
    params = [greedy(30, logprobs=0, stop_token_ids=[token]) for token in whole[3:21:6]]
    params.append(greedy(30, logprobs=0, stop=single.get_tokenizer().decode(whole[11:13])))
    params.append(greedy(30, logprobs=0, min_tokens=12, stop_token_ids=whole[2:]))
    llm, steps = small_llm(prefill_mesh=prefill_mesh), []
    for own in params:
        with watching_launches(lambda _, step: steps.append(step)):
            found = llm.generate([prompt], own)
        assert_same(found, single.generate([prompt], own))
        assert found[0].outputs[0].finish_reason == "stop"
        assert_idle(llm)
    assert any(work.steps == 8 for step in steps for work in step.decode)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_steps_logits_are_freed_before_the_next_needs_their_memory(monkeypatch, temperature):
    llm, logits = small_llm(), []
    step = llm._engine.runner.step

    def spy(*arguments):
        assert not any(earlier() is not None for earlier in logits)
        output = step(*arguments)
        logits.append(weakref.ref(output.logits))
        return output

    monkeypatch.setattr(llm._engine.runner, "step", spy)
    llm.generate([[5]], SamplingParams(temperature=temperature, max_tokens=12, ignore_eos=True))
    assert len(logits) == 12


def test_the_longest_outputs_start_first_and_results_keep_their_order():
    llm, steps, lengths = small_llm(), [], [2, 9, 4, 9]
    with watching_launches(lambda _, step: steps.append(step)):
        results = llm.generate([[5], [6], [7], [8]], list(map(greedy, lengths)))
    assert [work.sequence.token_ids[0] for x in steps for work in x.prefill] == [6, 8, 7, 5]
    assert list(map(len, token_ids(results))) == lengths


@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, {"top_p": 0.9, "presence_penalty": 1, "logprobs": 1}], ids=str
)
def test_a_steady_step_uploads_nothing_and_passes_few_arrays(settings):
    engine = single_stepping(small_llm())._engine
    params = SamplingParams(max_tokens=14, ignore_eos=True, **settings)  # All in one page.
    for token in (5, 6, 7):
        engine.add_request(engine.processor.make_request([token], params))
    for _ in range(2):
        engine.step()
    compiled, calls = engine.runner.programs.compiled, []

    def spy_on(program):
        return lambda *arguments: calls.append(jax.tree.leaves(arguments)) or program(*arguments)

    compiled |= {key: spy_on(program) for key, program in compiled.items()}
    with jax.transfer_guard_host_to_device("disallow_explicit"):
        for _ in range(10):
            engine.step()
    assert len(calls) == (10 if params.temperature == 0 else 20)
    assert not any(isinstance(x, np.ndarray) for arrays in calls for x in arrays)
    assert max(map(len, calls)) <= 16


def test_a_mesh_of_cpus_ends_each_step_before_it_gets_the_next():
    """Bursts would otherwise queue so many launches that XLA deadlocks."""
    with jax.default_device(jax.devices("cpu")[0]):
        llm, were_ready = small_llm(mesh={"tp": 4}), []
        llm.generate([[5]], greedy(2))
        compiled = llm._engine.runner.programs.compiled

        def spy_on(program):
            return lambda *args: were_ready.append(args[2].is_ready()) or program(*args)

        compiled |= {key: spy_on(x) for key, x in compiled.items() if isinstance(key, Bucket)}
        llm.generate([[5]], greedy(40))
    assert len(were_ready) == 40 and all(were_ready)
