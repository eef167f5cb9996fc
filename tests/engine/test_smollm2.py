"""Published weights, from the hub, beside what transformers gives for them."""

import json
import pydoc_data.topics

import numpy as np
import pytest

from dsa_jax import LLM, SamplingParams, SparseConfig
from dsa_jax.pallas_kernels.common.dispatch import choose_backend
from tests import hlo
from tests.support import DATA, SMOLLM2, greedy, prompt_logprobs, small_llm, token_ids

pytestmark = pytest.mark.hub
CASES = json.loads((DATA / "smollm2.expected.json").read_text())["cases"]
CLEAR_MARGIN = 0.5  # Between the two best logits, in float32.


@pytest.mark.slow
def test_float32_gives_transformers_chat():
    results = small_llm(SMOLLM2).chat(
        [case["messages"] for case in CASES], SamplingParams(temperature=0, max_tokens=32)
    )
    assert [result.prompt_token_ids for result in results] == [case["prompt_ids"] for case in CASES]
    assert token_ids(results) == [case["greedy_ids"] for case in CASES]
    assert [result.outputs[0].text for result in results] == [case["text"] for case in CASES]


def kernels_of(llm):
    return set().union(*map(hlo.launched, llm._engine.runner.programs.compiled.values()))


@pytest.mark.gpu
def test_the_kernels_pick_transformers_token_wherever_the_margin_is_clear():
    """Each prefix of transformers' text is a prompt, so that one close call hides no later step."""
    prompts, wanted = [], []
    for case in CASES:
        for i in range(len(case["greedy_ids"]) - 1):
            prompts.append(case["prompt_ids"] + case["greedy_ids"][:i])
            wanted.append(case["greedy_ids"][i : i + 2])  # From a prefill, and from a decode step.
    exact = small_llm(SMOLLM2).generate(prompts, greedy(2, logprobs=2))
    assert token_ids(exact) == wanted
    llm = small_llm(SMOLLM2, dtype="bfloat16", implementation=choose_backend(None).name)
    agreed = []
    for result, found in zip(exact, token_ids(llm.generate(prompts, greedy(2))), strict=True):
        [output] = result.outputs
        for row, token, own in zip(output.logprobs, output.token_ids, found, strict=True):
            if np.ptp([entry.logprob for entry in row.values()]) > CLEAR_MARGIN:
                agreed.append(own == token)
            if own != token:
                break
    print(f"{sum(agreed)} of {len(agreed)} clear choices, among {2 * len(prompts)}")
    assert len(agreed) > 100 and all(agreed)
    assert "prepare_heads" in kernels_of(llm)


@pytest.mark.gpu
@pytest.mark.parametrize("query_tile", [1, 16])
def test_sparse_attention_on_the_kernels_keeps_the_perplexity(query_tile):
    """On the second half of 4,096 tokens of Python's language reference, with 512 keys a row."""

    def perplexity(sparse):
        sizes = {"max_model_len": 4097, "max_num_seqs": 1, "max_num_batched_tokens": 2048}
        llm = LLM(SMOLLM2, sparse=sparse, implementation=choose_backend(None).name, **sizes)
        ids = llm._engine.processor.tokenizer.encode(pydoc_data.topics.topics["specialnames"])
        [result] = llm.generate(ids[:4096], greedy(1, prompt_logprobs=0))
        return np.exp(-prompt_logprobs(result)[2047:].mean()), kernels_of(llm)

    dense, _ = perplexity(False)
    sparse, kernels = perplexity(
        SparseConfig(top_k=512, candidate_blocks=192, query_tile=query_tile, method="standard")
    )
    print(f"perplexity {sparse:.3f} with query_tile={query_tile}, and {dense:.3f} dense")
    assert {"top_k", "prepare_heads"} < kernels and sparse != dense
    assert sparse == pytest.approx(dense, rel=0.02)
