"""A server compiles every program before its first request."""

import itertools

import jax
import pytest

from dsa_jax import SamplingParams
from tests.support import (
    expected,
    greedy,
    small_llm,
    token_ids,
)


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
