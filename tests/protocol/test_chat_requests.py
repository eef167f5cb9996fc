"""The chat bodies that OpenAI's clients send."""

import json
import typing

import pytest

from dsa_jax import RefusalError
from tests.protocol.scripted import (
    HI,
    TEMPLATES,
    TOOLS,
    Chat,
    parts_of,
    with_template,
    xml_call,
)

FUNCTIONS, NAMED = [tool["function"] for tool in TOOLS], {"name": "read"}
CUSTOM = {"type": "custom", "custom": {"name": "shell", "description": "Runs a command."}}
CALL = xml_call(path="a.txt")
# A value for each field of the `openai` package's chat body.
ANSWERED = {
    "frequency_penalty": 0.5,
    "function_call": "none",
    "functions": FUNCTIONS,
    "logit_bias": {"5": -100},
    "logprobs": False,
    "max_completion_tokens": 9,
    "max_tokens": 9,
    "messages": HI,
    "metadata": {"a": "b"},
    "modalities": ["text"],
    "model": "any",
    "n": 1,
    "parallel_tool_calls": False,
    "prediction": {"type": "content", "content": "Yes"},
    "presence_penalty": -2,
    "prompt_cache_key": "k",
    "prompt_cache_options": {"mode": "explicit", "ttl": "30m"},
    "prompt_cache_retention": "24h",
    "reasoning_effort": "max",
    "response_format": {"type": "json_schema", "json_schema": {"name": "n"}},
    "safety_identifier": "s",
    "seed": -5,
    "service_tier": "flex",
    "stop": [],
    "store": True,
    "stream": True,
    "stream_options": {"include_obfuscation": False},
    "temperature": 2,
    "tool_choice": "none",
    "tools": [*TOOLS, CUSTOM],
    "top_logprobs": 0,
    "top_p": 0,
    "user": "u",
    "verbosity": "low",
}
LACKING = {
    "audio": {"format": "wav", "voice": "alloy"},
    "moderation": {"model": "m"},
    "web_search_options": {},
}


def message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def test_every_field_that_openai_types_is_answered_unless_it_needs_what_we_lack(tagged):
    typed = pytest.importorskip("openai.types.chat.completion_create_params")
    assert typing.get_type_hints(typed.CompletionCreateParamsStreaming).keys() <= {
        *ANSWERED,
        *LACKING,
    }
    for name, value in ANSWERED.items():
        choice = Chat(tagged, **{name: value}).reply("Hm.\n</think>\n\n{}")
        assert parts_of(choice) == ("Hm.", "{}", []), name
    for name, value in LACKING.items():
        with pytest.raises(RefusalError, match=f"{name} is not supported"):
            Chat(tagged, **{name: value})


def test_a_top_p_of_zero_keeps_only_the_likeliest_token(tagged):
    assert Chat(tagged, top_p=0).request.params.top_k == 1


@pytest.mark.parametrize("name", TEMPLATES)
def test_reasoning_effort_turns_thinking_on_or_off(tagged, name):
    processor = with_template(tagged, TEMPLATES[name])
    for effort, thinks in (("none", False), ("low", True)):
        variables = {"enable_thinking": thinks}
        wanted = Chat(processor, chat_template_kwargs=variables).prompt
        assert Chat(processor, reasoning_effort=effort).prompt == wanted
        assert (
            Chat(processor, reasoning_effort="high", chat_template_kwargs=variables).prompt
            == wanted
        )


def test_a_template_gets_the_nearest_effort_that_it_accepts(tagged):
    assert (
        Chat(with_template(tagged, "{{ reasoning_effort }}"), reasoning_effort="high").prompt
        == "high"
    )
    processor = with_template(
        tagged,
        "{% if reasoning_effort not in ('low', 'medium', 'xhigh') %}{{ raise_exception('no') }}"
        "{% endif %}{{ reasoning_effort }}",
    )
    efforts = "minimal", "low", "medium", "high", "max"
    prompts = [Chat(processor, reasoning_effort=effort).prompt for effort in efforts]
    assert prompts == ["low", "low", "medium", "xhigh", "xhigh"]


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_narrows_the_calls_and_not_the_prompt(tagged, mode):
    allowed = {"mode": mode, "tools": [{"type": "function", "function": NAMED}]}
    processor = with_template(tagged, "{{ tools | tojson }}" + TEMPLATES["XML"])
    chat = Chat(
        processor, tools=TOOLS, tool_choice={"type": "allowed_tools", "allowed_tools": allowed}
    )
    grammar = chat.request.params.structured_outputs.grammar
    assert "read" in grammar and "delete_all" not in grammar and "delete_all" in chat.prompt
    choice = chat.reply(f"</think>\n\n{CALL}")
    assert (parts_of(choice)[2], choice["finish_reason"]) == (
        [("read", {"path": "a.txt"})],
        "tool_calls",
    )


@pytest.mark.parametrize(("choice", "reason"), [("auto", "function_call"), (NAMED, "stop")])
def test_the_older_functions_get_a_function_call_and_take_it_back(tagged, choice, reason):
    reply = Chat(tagged, functions=FUNCTIONS, function_call=choice).reply(f"</think>{CALL}\n{CALL}")
    assert (reply["finish_reason"], reply["message"]["content"]) == (reason, None)
    assert reply["message"]["function_call"] == {"name": "read", "arguments": '{"path": "a.txt"}'}
    processor = with_template(tagged, "{# 'tool' #}" + TEMPLATES["XML"])
    history = [*HI, reply["message"], message("function", None, name="read")]
    assert f"{CALL}<|im_end|>\n<|im_start|>tool\n" in Chat(processor, history).prompt


def test_a_custom_tool_gets_its_input_as_text_and_takes_it_back(tagged):
    schema = pytest.importorskip("openai.types.chat").ChatCompletionMessage
    call = xml_call("shell", input='echo "a"\nls')
    reply = Chat(tagged, tools=[*TOOLS, CUSTOM]).reply(f"</think>{call}\n{CALL}")["message"]
    custom, function = schema.model_validate(reply, strict=True).tool_calls
    assert (custom.custom.name, custom.custom.input) == ("shell", 'echo "a"\nls')
    assert json.loads(function.function.arguments) == {"path": "a.txt"}
    assert call in Chat(tagged, [*HI, reply]).prompt


@pytest.mark.parametrize("name", TEMPLATES)
def test_system_and_developer_messages_may_stand_anywhere(tagged, name):
    processor = with_template(tagged, TEMPLATES[name])
    start = [message("system", "Rule 1"), message("developer", "Rule 2"), *HI]
    later = [
        *start,
        message("assistant", "Hello"),
        message("system", "Rule 3"),
        message("user", "Go"),
    ]
    first, second = (
        Chat(processor, messages, reasoning_effort="low") for messages in (start, later)
    )
    places = [second.prompt.index(text) for text in ("Rule 1", "Rule 2", "Hello", "Rule 3", "Go<")]
    assert places == sorted(places)
    assert second.prompt.startswith(first.prompt.partition("assistant")[0])
    if "raise_exception" in TEMPLATES[name]:
        assert "system\nRule 1\n\nRule 2<|im_end|>" in first.prompt
    assert parts_of(second.reply("<think>\na\n</think>\n\nb")) == ("a", "b", [])


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize(
    ("turn", "text"),
    [
        (message("assistant", None), ""),
        ({"role": "assistant", "tool_calls": []}, ""),
        (message("assistant", []), ""),
        (message("assistant", None, refusal="No."), "No."),
        (message("assistant", [{"type": "refusal", "refusal": "No."}]), "No."),
    ],
)
def test_an_assistant_may_have_said_nothing_or_refused(tagged, name, turn, text):
    processor = with_template(tagged, TEMPLATES[name])
    wanted = Chat(processor, [*HI, message("assistant", text), *HI]).prompt
    assert Chat(processor, [*HI, turn, *HI]).prompt == wanted
