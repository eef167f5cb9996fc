"""Biases and masks, and the fields of `SamplingParams` that shape the text."""

import pickle

import numpy as np
import pytest

from dsa_jax import RefusalError, SamplingParams, StructuredOutputsParams
from tests.support import assert_idle, expected, greedy, output_logprobs, small_llm

CASES = expected("nano")
PROMPT, IDS, TEXT = (CASES[0][key] for key in ("prompt", "greedy_ids", "greedy_text"))
END_OF_TEXT, END_OF_TURN, VOCAB = 511, 513, 515


@pytest.fixture(scope="module")
def llm():
    llm = small_llm()
    yield llm
    assert_idle(llm)


def complete(llm, params, prompt=PROMPT):
    [output] = llm.generate(prompt, params)[0].outputs
    return output


def test_min_tokens_masks_eos_for_exactly_that_many_tokens(llm):
    eager = {"ignore_eos": False, "logit_bias": {END_OF_TURN: 100}}
    assert complete(llm, greedy(**eager)).token_ids == [END_OF_TURN]
    output = complete(llm, greedy(min_tokens=5, **eager))
    assert (output.token_ids, output.finish_reason) == ([*IDS[:5], END_OF_TURN], "stop")


def test_min_tokens_masks_stop_tokens(llm):
    output = complete(llm, greedy(8, min_tokens=8, stop_token_ids=[IDS[4]]))
    assert output.token_ids[:4] == IDS[:4] and IDS[4] not in output.token_ids
    assert output.finish_reason == "length"


def test_min_tokens_ignores_an_early_stop_string_and_meets_a_later_one(llm):
    """vLLM's issue 21987."""
    assert len(complete(llm, greedy(stop="from")).token_ids) == 5
    assert complete(llm, greedy(20, min_tokens=20, stop="from")).token_ids == IDS[:20]
    output = complete(llm, greedy(min_tokens=5, stop=["from", "import"]))
    assert (output.text, output.stop_reason) == (TEXT[: TEXT.index("import")], "import")


def test_a_bias_comes_before_the_penalties_and_logprobs_stay_raw(llm):
    plain = complete(llm, greedy(1, logprobs=2))
    first, second = sorted(plain.logprobs[0], key=lambda i: plain.logprobs[0][i].rank)
    gap = plain.logprobs[0][first].logprob - plain.logprobs[0][second].logprob
    assert complete(llm, greedy(1, logit_bias={second: gap - 0.01})).token_ids == [first]
    biased = complete(llm, greedy(1, logit_bias={second: gap + 0.01}, logprobs=2))
    assert (biased.token_ids, biased.logprobs) == ([second], plain.logprobs)
    # The penalty divides the bias too, so the token wins only until it has been seen.
    penalised = greedy(2, logit_bias={END_OF_TEXT: 100}, repetition_penalty=1000)
    assert complete(llm, penalised).token_ids.count(END_OF_TEXT) == 1


def test_a_bias_is_clamped_and_its_ids_can_be_text():
    bias = SamplingParams(logit_bias={"7": 1e9, 8: -np.inf, np.int64(9): 0.5}).logit_bias
    assert bias == {7: 100, 8: -100, 9: 0.5}


@pytest.mark.parametrize("cut", [{}, {"top_k": 3}, {"top_p": 0.999}])
def test_only_allowed_ids_are_drawn(llm, cut):
    allowed = [31, 32, VOCAB - 1]  # Across a word of the mask, and its last bit.
    params = SamplingParams(
        allowed_token_ids=allowed, temperature=100, seed=0, max_tokens=40, **cut
    )
    assert set(complete(llm, params).token_ids) == set(allowed)


@pytest.mark.parametrize("word", ["from", "import", "__future__"])
def test_a_bad_word_loses_only_its_last_token(llm, word):
    tokenizer = llm._engine.processor.tokenizer
    whole = next(n for n in range(len(IDS)) if word in tokenizer.decode(IDS[:n]))
    found = complete(llm, greedy(whole, bad_words=[word])).token_ids
    assert found[:-1] == IDS[: whole - 1] and found[-1] != IDS[whole - 1]


def test_rules_that_leave_no_token_midway_fail_only_their_request(llm):
    a, b = llm._engine.processor.tokenizer.encode("qz")
    stuck = greedy(9, allowed_token_ids=[a, b], bad_words=["qq", "qz"], logit_bias={a: 100})
    with pytest.warns(UserWarning, match="no token can be drawn"):
        failed, other = (x.outputs[0] for x in llm.generate([PROMPT] * 2, [stuck, greedy()]))
    assert (failed.token_ids, failed.finish_reason, other.token_ids) == ([a], "error", IDS)


def test_the_text_can_keep_its_stop(llm):
    keeping = {"include_stop_str_in_output": True}
    assert complete(llm, greedy(stop="__fut", **keeping)).text == '"""\n\nfrom __fut'
    assert complete(llm, greedy(stop_token_ids=[IDS[4]], **keeping)).text == '"""\n\nfrom'
    assert "".join(llm.stream(PROMPT, greedy(stop="__fut", **keeping))) == '"""\n\nfrom __fut'


def test_the_text_can_show_control_tokens_or_be_left_out(llm):
    case = next(case for case in CASES if END_OF_TEXT in case["greedy_ids"])
    shown = complete(llm, greedy(skip_special_tokens=False), case["prompt"]).text
    assert "<|endoftext|>" in shown
    assert shown.replace("<|endoftext|>", "") == complete(llm, greedy(), case["prompt"]).text
    bare = complete(llm, greedy(detokenize=False))
    assert (bare.text, bare.token_ids) == ("", IDS)


def test_results_have_an_id_and_the_sum_of_their_logprobs(llm):
    first, second = llm.generate([[5, 6], [5, 6]], greedy(4, logprobs=0))
    assert first == second and first.request_id != second.request_id and first.finished
    [output] = first.outputs
    assert output.cumulative_logprob == pytest.approx(sum(output_logprobs(output)))
    assert complete(llm, greedy(4)).cumulative_logprob is None


def test_params_can_be_assigned_and_each_request_takes_a_copy(llm):
    params = greedy(logit_bias={5: -1})
    assert hash(params) == hash(greedy(logit_bias={5: -1}))
    assert pickle.loads(pickle.dumps(params)) == params
    params.max_tokens, params.stop = 6, "zzz"
    assert params == greedy(6, logit_bias={5: -1}, stop=["zzz"])
    stream = llm.stream(PROMPT, params)
    params.max_tokens, params.logit_bias[5] = 1, 100
    assert "".join(stream) == '"""\n\nfrom _'
    with pytest.raises(RefusalError, match="temperature must be"):
        params.temperature = -1
    with pytest.raises(RefusalError, match="did you mean 'max_tokens'"):
        params.max_token = 1
    params.min_tokens = 2
    with pytest.raises(RefusalError, match="min_tokens=2 is more than max_tokens=1"):
        llm.generate(PROMPT, params)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"logit_bias": {VOCAB: 1}}, "logit_bias must be an integer from 0 to 514"),  # vLLM's 16529
        ({"logit_bias": {1: np.nan}}, "logit_bias.1 must be a number"),
        ({"logit_bias": dict.fromkeys(range(1025), 1)}, "logit_bias has 1,025 entries"),
        ({"logit_bias": [1]}, "must be a dict"),
        ({"allowed_token_ids": []}, "is empty"),
        ({"allowed_token_ids": [VOCAB]}, "allowed_token_ids must be an integer from 0 to 514"),
        ({"allowed_token_ids": [IDS[4]], "bad_words": ["from"]}, "bans every"),  # vLLM's 57986
        ({"allowed_token_ids": [END_OF_TURN], "min_tokens": 1}, "min_tokens masks every"),
        ({"bad_words": [""]}, "not empty"),
        ({"bad_words": ["\ud800"]}, "not valid Unicode"),
        ({"bad_words": ["a" * 1025]}, "length of each of bad_words"),
        ({"min_tokens": 17}, "more than max_tokens=16"),
        ({"stop": "a", "detokenize": False}, "need detokenize=True"),
        (
            {
                "allowed_token_ids": [IDS[4]],
                "structured_outputs": StructuredOutputsParams(regex="1"),
            },
            "no token can be drawn",
        ),
    ],
)
def test_bad_rules(llm, fields, cause):
    with pytest.raises(RefusalError, match=cause):
        llm.generate(PROMPT, SamplingParams(**fields))
