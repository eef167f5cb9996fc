"""Request bodies, and the engine requests that they make."""

import dataclasses
import itertools

import pytest

from dsa_jax import SamplingParams
from dsa_jax.errors import RefusalError
from dsa_jax.protocol.requests import (
    ChatCompletionRequest,
    CompletionRequest,
    RequestDefaults,
    SamplingFields,
)

HI = [{"role": "user", "content": "Hi"}]
SHORT = RequestDefaults({"max_tokens": 1})


def engine_requests(engine, body, defaults=SHORT):
    kind = ChatCompletionRequest if "messages" in body else CompletionRequest
    return kind.from_body(body).to_engine_requests(engine.processor, defaults)


def test_a_body_has_every_sampling_parameter():
    names = {field.name for field in dataclasses.fields(SamplingParams)}
    rules = {"min_tokens", "logit_bias", "allowed_token_ids", "bad_words", "structured_outputs"}
    text = {"include_stop_str_in_output", "skip_special_tokens", "detokenize"}
    offline_only = {"logprobs", "prompt_logprobs"} | rules | text
    assert names - offline_only == SamplingFields.model_fields.keys()


def test_a_body_overrides_the_defaults_unless_it_says_null():
    defaults = RequestDefaults({"temperature": 0, "top_k": 5})
    own = {"temperature": 0.5, "top_k": None, "n": 2.0}
    wanted = {"temperature": 0.5, "top_k": 5, "n": 2}
    completion = CompletionRequest.from_body({"prompt": "a", **own})
    assert completion.to_sampling_params(defaults) == SamplingParams(**wanted, max_tokens=16)
    chat = ChatCompletionRequest.from_body({"messages": HI, **own})
    assert chat.to_sampling_params(defaults) == SamplingParams(**wanted, max_tokens=None)
    both = {"messages": HI, "max_tokens": 9, "max_completion_tokens": 3}
    assert ChatCompletionRequest.from_body(both).to_sampling_params(defaults).max_tokens == 3


@pytest.mark.parametrize(
    "field",
    [
        {"tool_choice": "none"},
        {"tool_choice": "auto"},
        {"parallel_tool_calls": False},
        {"service_tier": "flex"},
        {"prompt_cache_key": "k"},
        {"safety_identifier": "s"},
        {"store": True},
        {"min_tokens": 0},
        {"seed": -1},
        {"user": 17, "model": "any", "metadata": {"a": "b"}},
    ],
    ids=str,
)
def test_a_field_that_asks_for_nothing_changes_nothing(field):
    for kind, body in (
        (ChatCompletionRequest, {"messages": HI}),
        (CompletionRequest, {"prompt": "a"}),
    ):
        assert kind.from_body(body | field) == kind.from_body(body)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"messages": HI, "tools": [{}]}, "tools is not supported"),
        ({"messages": HI, "tool_choice": "required"}, "tool_choice is not supported"),
        ({"messages": HI, "min_tokens": 1}, "min_tokens is not supported"),
        ({"messages": HI, "stream": True}, "stream is not supported"),
        ({"messages": HI, "top_logprobs": 2}, "needs logprobs"),
        ({"messages": HI, "logprobs": 2}, "logprobs must be a valid boolean"),
        ({"messages": HI, "chat_template_kwargs": []}, "chat_template_kwargs must be"),
        ({"messages": HI, "prompt": "a"}, "unknown field 'prompt'"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "text parts"),
        ({"messages": HI, "continue_final_message": True, "add_generation_prompt": True}, "one"),
        ({"prompt": "a", "n": 10**9}, "n must be"),
        ({"prompt": ["a", "b"], "n": 65}, "1 to 128"),
        ({"prompt": None}, "prompt is missing"),
    ],
)
def test_a_bad_body_is_refused_with_its_cause(engine, body, cause):
    with pytest.raises(RefusalError, match=cause):
        engine_requests(engine, body)


def test_the_last_turn_can_be_continued_or_left_closed(engine):
    def prompt(defaults=SHORT, **fields):
        messages = [*HI, {"role": "assistant", "content": "The answer is"}]
        [request] = engine_requests(engine, {"messages": messages, **fields}, defaults)
        tokenizer = engine.processor.tokenizer
        text = tokenizer.decode(request.prompt_token_ids, skip_special_tokens=False)
        return text.partition("The answer is")[1:]

    open_turn = ("The answer is", "")
    assert prompt()[1].startswith("<|im_end|>\n<|im_start|>assistant")
    assert prompt(add_generation_prompt=False)[1] == "<|im_end|>\n"
    assert prompt(continue_final_message=True) == open_turn
    assert prompt(continue_final_message=True, add_generation_prompt=False) == open_turn
    assert prompt(chat_template_kwargs={"continue_final_message": True}) == open_turn
    continuing = RequestDefaults(SHORT.sampling, {"continue_final_message": True})
    assert prompt(continuing) == open_turn
    assert prompt(continuing, continue_final_message=False) == prompt()


def test_any_value_in_any_field_runs_or_is_refused(engine):
    values = [None, True, -1, 0, 2, 1e308, float("inf"), "", "a", "\ud800"]
    values += [[], [[]], [None], [1], ["a"], [{}], {}, {"a": 1}, {"\ud800": 1}]
    names = {*ChatCompletionRequest.model_fields, *CompletionRequest.model_fields, "stream"}
    bases = [{"prompt": "a"}, {"messages": HI, "logprobs": True}]
    accepted = refused = 0
    for base, name, value in itertools.product(bases, sorted(names), values):
        try:
            accepted += bool(engine_requests(engine, base | {name: value}))
        except RefusalError:
            refused += 1
    assert accepted > 100 and refused > 500
