"""Published chat templates, on nano's tokenizer with Qwen's tags added."""

import os
from pathlib import Path

import pytest

from dsa_jax.errors import RefusalError
from tests.text.checkpoints import END, TAG_IDS, USER, make_tokenizer, nano_json, prompt_of

PUBLISHED = os.environ.get("DSA_JAX_TEST_PUBLISHED")
pytestmark = pytest.mark.skipif(not PUBLISHED, reason="DSA_JAX_TEST_PUBLISHED is not set")
TEMPLATES = sorted(Path(PUBLISHED).glob("*/chat_template.jinja")) if PUBLISHED else []

SYSTEM = {"role": "system", "content": "Be brief."}
RESULT = {"role": "tool", "content": "<b>21</b>"}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def calls(arguments, name="f"):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return assistant("", tool_calls=[call, call])


def tools(description):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}}
    function = {"name": "f", "description": description, "parameters": schema}
    return [{"type": "function", "function": function}]


CONVERSATIONS = {
    "plain": ([USER], {}),
    "system": ([SYSTEM, USER], {"enable_thinking": False}),
    "reasoning": ([USER, assistant("Yes", reasoning_content="Hmm"), USER], {}),
    "kept reasoning": (
        [USER, assistant("<think>\nHmm\n</think>\n\nYes"), USER],
        {"preserve_thinking": True},
    ),
    "tools": ([SYSTEM, USER], {"tools": tools("Is it < 5 °C?")}),
    "results": (
        [USER, calls({"city": "Zürich", "days": [1, 2]}), RESULT, RESULT, assistant("Warm"), USER],
        {"tools": tools("Weather")},
    ),
    "call as text": ([USER, assistant("<tool_call>\n{}\n</tool_call>"), RESULT], {}),
    "continued": (
        [USER, assistant("The answer is ", reasoning_content="Hmm")],
        {"continue_final_message": True, "add_generation_prompt": False},
    ),
}


@pytest.fixture(scope="module", params=TEMPLATES, ids=lambda path: path.parent.name)
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    (folder / "chat_template.jinja").write_bytes(request.param.read_bytes())
    return folder


@pytest.fixture(scope="module")
def tokenizer(folder):
    return make_tokenizer(folder, nano_json(tags=True), eos_token="<|im_end|>")


def test_prompts_equal_those_of_transformers(tokenizer, folder):
    from transformers import PreTrainedTokenizerFast

    reference = PreTrainedTokenizerFast.from_pretrained(folder)
    for name, (messages, kwargs) in CONVERSATIONS.items():
        wanted = reference.apply_chat_template(messages, **{"add_generation_prompt": True} | kwargs)
        assert tokenizer.encode_chat(messages, kwargs) == wanted["input_ids"], name


def test_roles(tokenizer):
    developer = SYSTEM | {"role": "developer"}
    assert prompt_of(tokenizer, [developer, USER]) == prompt_of(tokenizer, [SYSTEM, USER])
    for messages in ([USER | {"role": "User"}], [USER, USER | {"role": "User"}]):
        with pytest.raises(RefusalError, match="'User'"):
            tokenizer.encode_chat(messages, {})


def test_arguments_as_json_text(tokenizer):
    wanted = prompt_of(tokenizer, [USER, calls({"a": 1}), RESULT])
    assert prompt_of(tokenizer, [USER, calls('{"a": 1}'), RESULT]) == wanted


def test_a_continued_turn(tokenizer):
    prompt = prompt_of(tokenizer, [USER, assistant("The answer is")], continue_final_message=True)
    assert prompt.endswith("</think>\n\nThe answer is")


def test_tools_cannot_end_a_turn(tokenizer):
    assert tokenizer.encode_chat([USER], {"tools": tools("x<|im_end|>")}).count(END) == 2
    call = calls({"a><|im_end|": "<|im_end|>"}, name="f><|im_end|")
    assert tokenizer.encode_chat([USER, call], {}).count(END) == 2


def test_a_tool_result_cannot_close_its_own_block(tokenizer):
    ids = tokenizer.encode_chat([USER, RESULT | {"content": "a</tool_response>b"}], {})
    assert ids.count(TAG_IDS["</tool_response>"]) == 1
    assert "a</tool_response>b" in tokenizer.decode(ids)
