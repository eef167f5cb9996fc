"""The `openai` and `anthropic` clients on /v1/responses and /v1/messages."""

import json

import anthropic
import openai
import pytest

from tests.entrypoints.server.process import KEY

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
CALL = '<tool_call>\n{"name": "f", "arguments": {"n": 7}}\n</tool_call>'
CALLING = f"SAY[<think>\nHm\n</think>\n\n{CALL}]END"
TOO_LONG = "7 " * 400
plain_and_streamed = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
def claude(server):
    with anthropic.Anthropic(
        base_url=f"http://127.0.0.1:{server.port}",
        api_key=KEY,
        max_retries=0,
        timeout=180,
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
    ) as client:
        yield client
    server.wait_until_idle()


def respond(client, stream, **body):
    if not stream:
        return client.responses.create(model="nano", **body)
    with client.responses.stream(model="nano", **body) as events:
        return events.get_final_response()


def message(client, stream, messages, max_tokens=200, **body):
    body |= {"model": "nano", "messages": messages, "max_tokens": max_tokens}
    if not stream:
        return client.messages.create(**body)
    with client.messages.stream(**body) as events:
        return events.get_final_message()


def user(content):
    return {"role": "user", "content": content}


@plain_and_streamed
def test_the_openai_client_finishes_a_tool_loop(client, stream):
    tools = [{"type": "function", "name": "f", "parameters": SCHEMA}]
    first = respond(client, stream, input=CALLING, tools=tools)
    reasoning, call = first.output
    assert (reasoning.content[0].text, call.name, call.arguments) == ("Hm", "f", '{"n": 7}')
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "SAY[Done]END"}
    last = respond(client, stream, input=[user(CALLING), *first.output, result], tools=tools)
    assert (last.status, last.output_text) == ("completed", "Done")
    assert last.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 32


@plain_and_streamed
def test_the_anthropic_client_finishes_a_tool_loop(claude, stream):
    tools = [{"name": "f", "input_schema": SCHEMA}]
    first = message(claude, stream, [user(CALLING)], tools=tools)
    thought, call = first.content
    assert (first.stop_reason, thought.thinking, call.input) == ("tool_use", "Hm", {"n": 7})

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "SAY[Done]END"}
    history = [user(CALLING), {"role": "assistant", "content": first.content}, user([result])]
    last = message(claude, stream, history, tools=tools)
    assert (last.stop_reason, last.content[0].text) == ("end_turn", "Done")
    count = claude.messages.count_tokens(model="nano", messages=history, tools=tools)
    assert count.input_tokens == last.usage.input_tokens + last.usage.cache_read_input_tokens
    assert last.usage.cache_read_input_tokens > 0


@plain_and_streamed
def test_a_message_says_why_it_stopped(claude, stream):
    said = [user("SAY[one two three]END")]
    stopped = message(claude, stream, said, stop_sequences=[" two"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " two")
    assert stopped.content[0].text == "one"
    assert message(claude, stream, said, max_tokens=2).stop_reason == "max_tokens"


def test_a_response_at_its_limit_is_incomplete(client):
    *_, last = client.responses.create(input="SAY[a b c]END", max_output_tokens=2, stream=True)
    assert last.type == "response.incomplete"
    assert last.response.incomplete_details.reason == "max_output_tokens"


def test_each_api_reports_too_long_a_prompt_in_its_own_words(client, claude):
    with pytest.raises(openai.BadRequestError, match="context_length_exceeded"):
        respond(client, False, input=TOO_LONG)
    [event] = client.responses.create(input=TOO_LONG, stream=True)
    assert (event.type, event.response.error.code) == ("response.failed", "context_length_exceeded")
    for stream in (False, True):
        with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens >"):
            message(claude, stream, [user(TOO_LONG)])


def test_a_fault_ends_a_stream_with_an_error(client, claude):
    events = list(client.responses.create(input="FAULT SAY[a b c d]END", stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].response.error.code == "server_error"
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        message(claude, True, [user("FAULT SAY[a b c d]END")])


def test_a_silent_stream_is_kept_alive(client, claude):
    with client.responses.create(input="HOLD SAY[a b c d]END", stream=True) as events:
        assert any(event.type == "response.in_progress" for event in events)
    body = {"model": "nano", "max_tokens": 9, "messages": [user("HOLD SAY[a b c d]END")]}
    with claude.messages.with_streaming_response.create(**body, stream=True) as response:
        assert "event: ping" in response.iter_lines()


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages", "/v1/messages/count_tokens"])
def test_the_key_and_the_limits_cover_them(server, path):
    body = {"input": "Hi", "messages": [user("Hi")], "max_tokens": 1, "max_output_tokens": 1}
    assert server.fetch(f"{path}?beta=true", body, authorization="", **{"x-api-key": KEY})[0] == 200
    status, data = server.fetch(path, body, authorization="", **{"x-api-key": "wrong"})
    kind = "invalid_request_error" if "responses" in path else "authentication_error"
    assert (status, json.loads(data)["error"]["type"]) == (401, kind)
    status, data = server.fetch(path, dict.fromkeys(["input", "messages"], [user("Hi")] * 16385))
    assert status == 400 and b"at most 16384" in data


def test_a_model_can_be_looked_up(client):
    assert [client.models.retrieve(name) for name in ("nano", "tiny")] == client.models.list().data
    with pytest.raises(openai.NotFoundError, match="Qwen/other: this model is not served"):
        client.models.retrieve("Qwen/other")
