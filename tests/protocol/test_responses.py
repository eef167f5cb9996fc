"""Responses, and their logprobs."""

import json
import math

import pytest

from dsa_jax.outputs import Logprob
from dsa_jax.protocol.chat import ChatReply, ChatRequest
from dsa_jax.protocol.completions import CompletionReply, CompletionRequest
from dsa_jax.protocol.logprobs import CompletionLogprobs
from dsa_jax.protocol.requests import RequestDefaults
from tests.support import expected

CASES, HI = expected("nano"), [{"role": "user", "content": "Hi"}]


def respond(engine, **body):
    """The response as a client reads it, and the engine's results."""
    request = (ChatRequest if "messages" in body else CompletionRequest).from_body(body)
    defaults = RequestDefaults({"temperature": 0, "ignore_eos": True})
    requests = request.to_engine_requests(engine.processor, defaults)
    for own in requests:
        engine.add_request(own)
    while engine.has_unfinished_requests:
        engine.step()
    results = [own.output() for own in requests]
    kind = ChatReply if "messages" in body else CompletionReply
    reply = kind(request, engine.processor, defaults, request_id="1", model="nano")
    return json.loads(reply.response(results).model_dump_json()), results


def test_a_completion_is_openais_and_holds_the_engines_results(engine):
    schema, case = pytest.importorskip("openai.types").Completion, CASES[0]
    body, _ = respond(engine, prompt=case["prompt"], max_tokens=48, logprobs=2)
    [choice] = schema.model_validate(body, strict=True).choices
    assert (choice.text, choice.finish_reason) == (case["greedy_text"], "length")
    assert body["usage"] == {"prompt_tokens": 35, "completion_tokens": 48, "total_tokens": 83}
    assert choice.logprobs.token_logprobs == pytest.approx(case["greedy_logprobs"], abs=1e-4)
    for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert choice.text.startswith(token, offset)


def test_choices_are_numbered_across_prompts(engine):
    body, results = respond(engine, prompt=[CASES[0]["prompt_ids"], [5]], n=2, logprobs=0)
    texts = [output.text for result in results for output in result.outputs]
    assert [(x["index"], x["text"]) for x in body["choices"]] == list(enumerate(texts))
    assert body["usage"] == {"prompt_tokens": 36, "completion_tokens": 64, "total_tokens": 100}


def test_a_chat_is_openais_and_holds_the_engines_results(engine):
    schema = pytest.importorskip("openai.types.chat").ChatCompletion
    sampling = {"max_completion_tokens": 5, "n": 2, "seed": 3, "temperature": 1}
    body, [result] = respond(engine, messages=HI, **sampling, logprobs=True, top_logprobs=3)
    chat = schema.model_validate(body, strict=True)
    assert result.prompt_token_ids == engine.processor.encode_chat(HI, None)
    assert [x.message.content for x in chat.choices] == [x.text for x in result.outputs]
    assert [len(x.top_logprobs) for x in chat.choices[1].logprobs.content] == [3] * 5
    assert chat.usage.prompt_tokens == len(result.prompt_token_ids)
    assert chat.usage.completion_tokens == 10


def test_the_bytes_of_a_chats_tokens_join_into_its_text(engine):
    body, _ = respond(engine, messages=HI, temperature=100, seed=0, max_tokens=12, logprobs=True)
    [choice] = body["choices"]
    tokens = choice["logprobs"]["content"]
    assert any(token["token"] == "\ufffd" for token in tokens)
    joined = bytes(byte for token in tokens for byte in token["bytes"])
    assert joined.decode(errors="replace") == choice["message"]["content"]


def test_parts_of_characters_have_keys_of_their_own(engine):
    body, _ = respond(engine, prompt="# 数据数据数据数据数据", logprobs=5)
    logprobs = body["choices"][0]["logprobs"]
    assert [len(top) for top in logprobs["top_logprobs"]] == [5] * 16
    assert any("bytes:\\xe6" in top for top in logprobs["top_logprobs"])
    pairs = zip(logprobs["tokens"], logprobs["top_logprobs"], strict=True)
    assert [top[token] for token, top in pairs] == logprobs["token_logprobs"]


@pytest.mark.parametrize("has_tokenizer", [True, False])
def test_tokens_without_text_have_keys_of_their_own(engine, has_tokenizer):
    row = {9000: Logprob(-1.0, 1, ""), 9001: Logprob(-math.inf, 2, "")}
    tokenizer = engine.processor.tokenizer if has_tokenizer else None
    logprobs = CompletionLogprobs.of([9000], [row], [0], 2, tokenizer)
    assert logprobs.top_logprobs == [{"token_id:9000": -1.0, "token_id:9001": -9999.0}]


def test_offsets_are_places_in_the_text(engine):
    body, _ = respond(engine, prompt=CASES[5]["prompt"], logprobs=1, max_tokens=4)
    assert body["choices"][0]["logprobs"]["text_offset"] == [0, 0, 2, 3]


def test_offsets_stay_within_a_text_that_a_stop_string_cut(engine):
    text = CASES[0]["greedy_text"]
    body, _ = respond(engine, prompt=CASES[0]["prompt"], logprobs=0, max_tokens=48, stop=text[5:25])
    [choice] = body["choices"]
    assert (choice["text"], choice["finish_reason"]) == (text[:5], "stop")
    assert choice["logprobs"]["text_offset"][-2:] == [5, 5]
