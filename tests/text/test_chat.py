import concurrent.futures
import dataclasses
import datetime
import json

import numpy as np
import pytest

from dsa_jax.errors import RefusalError
from dsa_jax.text.tokenizer import Tokenizer
from tests.support import NANO
from tests.text.checkpoints import CHATML, USER, make_tokenizer, prompt_of

TOKENIZER = Tokenizer(NANO)
KNOWN_ROLES_ONLY = (
    "{% for m in messages if m.role in ('system', 'user', 'assistant') %}"
    "{{ m.role }}:{{ m.content }};{% endfor %}"
)
ARGUMENTS = (
    "{% for call in messages[-1].tool_calls %}"
    "{% for name, value in call.function.arguments | items %}{{ name }}={{ value }};"
    "{% endfor %}{% endfor %}"
)


def calling(arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return [USER, {"role": "assistant", "content": None, "tool_calls": [call]}]


def test_a_template_gives_the_same_prompt_wherever_it_is_stored(tmp_path):
    wanted = TOKENIZER.encode_chat([USER], {})
    for template in (CHATML, [{"name": "default", "template": CHATML}], {"default": CHATML}):
        tokenizer = make_tokenizer(tmp_path, chat_template=template)
        assert tokenizer.encode_chat([USER], {}) == wanted
        assert tokenizer.chat_template_digest == TOKENIZER.chat_template_digest
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": CHATML}))
    assert make_tokenizer(tmp_path).encode_chat([USER], {}) == wanted
    (tmp_path / "chat_template.jinja").write_text("file")
    assert prompt_of(make_tokenizer(tmp_path, chat_template=CHATML), [USER]) == "file"


def test_a_given_template_replaces_the_checkpoints(tmp_path):
    path, source = tmp_path / "own.jinja", "é{{ messages[0].content }}"
    path.write_text(source, encoding="utf-8-sig")
    for given in (source, path, str(path)):
        tokenizer = Tokenizer(NANO, given)
        assert prompt_of(tokenizer, [USER]) == "éHi"
        assert tokenizer.chat_template_digest != TOKENIZER.chat_template_digest
    assert tokenizer.for_users.chat_template == source
    with pytest.raises(RefusalError, match=r"chat_template: cannot read typo\.jinja"):
        Tokenizer(NANO, "typo.jinja")


def test_tools_select_the_template_named_for_them(tmp_path):
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("tools")
    (tmp_path / "chat_template.jinja").write_text("plain")
    tokenizer = make_tokenizer(tmp_path)
    assert prompt_of(tokenizer, [USER]) == "plain"
    assert prompt_of(tokenizer, [USER], tools=[{"name": "f"}]) == "tools"


def test_the_digest_follows_the_template_alone(tmp_path):
    def digest(**settings):
        return make_tokenizer(tmp_path, **settings).chat_template_digest

    assert len({digest(), digest(chat_template="a"), digest(chat_template="b")}) == 3
    assert digest() == digest(eos_token="<|im_end|>")


def test_an_unreadable_template_spoils_only_chat(tmp_path):
    without = make_tokenizer(tmp_path).chat_template_digest
    (tmp_path / "chat_template.jinja").write_bytes(b"caf\xe9")
    tokenizer = Tokenizer(tmp_path)
    assert (tokenizer.encode("a"), tokenizer.chat_template_digest) == ([64], without)
    with pytest.raises(RefusalError, match=r"chat_template\.jinja is not UTF-8"):
        tokenizer.encode_chat([USER], {})


def test_templates_get_variables_and_helpers(tmp_path):
    template = (
        "{{ thinking }} {{ {'a': 'é<'} | tojson }}{{ eos_token }}{{ strftime_now('%%') }}"
        "{% for i in [1, 2] %}{% generation %}{{ i }}{% endgeneration %}{% break %}{% endfor %}"
    )
    tokenizer = make_tokenizer(
        tmp_path, chat_template=template, eos_token={"content": "<|im_end|>"}
    )
    assert prompt_of(tokenizer, [USER], thinking=False) == 'False {"a": "é<"}<|im_end|>%1'


def test_variables_that_are_not_json(tmp_path):
    point = dataclasses.make_dataclass("Point", ["x"])(np.int64(3))
    tokenizer = make_tokenizer(tmp_path, chat_template="{{ a is false }} {{ b.x + 1 }} {{ c }}")
    prompt = prompt_of(tokenizer, [USER], a=np.False_, b=point, c=datetime.date(2025, 1, 2))
    assert prompt == "True 4 2025-01-02"


def test_content_as_a_list_of_parts():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert "user\na\nb<|im_end|>" in prompt_of(TOKENIZER, [{"role": "user", "content": parts}])


def test_reasoning_has_two_names(tmp_path):
    tokenizer = make_tokenizer(tmp_path, chat_template="{{ messages[0].reasoning_content }}")
    assert prompt_of(tokenizer, [USER | {"reasoning": "Hmm"}]) == "Hmm"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ cycler.__init__.__globals__.os.getcwd() }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate .*'user'"),
        ("{% if %}", "chat template"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        (None, "has none"),
        ([{"name": "rag", "template": "x"}], "has none"),
        ([1], "must be text"),
    ],
)
def test_templates_are_sandboxed_and_their_failures_explained(tmp_path, template, cause):
    tokenizer = make_tokenizer(tmp_path, chat_template=template)
    with pytest.raises(RefusalError, match=cause):
        tokenizer.encode_chat([USER], {})


@pytest.mark.parametrize(
    "messages",
    [
        "Hi",
        [],
        ["Hi"],
        [{"content": "Hi"}],
        [{"role": "user"}],
        [{"role": "user", "content": [{"type": "image"}]}],
        [{"role": "assistant", "tool_calls": "f"}],
        [USER | {"extra": json.loads("[" * 200 + "]" * 200)}],
    ],
)
def test_bad_messages(messages):
    with pytest.raises(RefusalError, match="message"):
        TOKENIZER.encode_chat(messages, {})


@pytest.mark.parametrize(
    ("kwargs", "cause"),
    [
        ([], "must be a dict"),
        ({1: 2}, "must be a dict"),
        ({"chat_template": "x"}, "cannot set 'chat_template'"),
        ({"tools": ["f"]}, "tools must be a list of dicts"),
        ({"documents": "text"}, "documents must be a list of dicts"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "set only one"),
    ],
)
def test_bad_template_kwargs(kwargs, cause):
    with pytest.raises(RefusalError, match=cause):
        TOKENIZER.encode_chat([USER], kwargs)


def test_developer_is_system_unless_the_template_knows_it(tmp_path):
    messages = [{"role": "developer", "content": "Be brief"}, USER]
    tokenizer = make_tokenizer(tmp_path, chat_template=KNOWN_ROLES_ONLY)
    assert prompt_of(tokenizer, messages) == "system:Be brief;user:Hi;"
    template = KNOWN_ROLES_ONLY.replace("'system'", "'developer'")
    tokenizer = make_tokenizer(tmp_path, chat_template=template)
    assert prompt_of(tokenizer, messages) == "developer:Be brief;user:Hi;"


@pytest.mark.parametrize("role", ["User", "tool", ""])
def test_a_role_is_refused_only_if_the_template_drops_it(tmp_path, role):
    messages = [USER, {"role": role, "content": "Hi"}]
    assert f"<|im_start|>{role}\nHi" in prompt_of(TOKENIZER, messages)
    with pytest.raises(RefusalError, match=f"message 1, which has the role '{role}'"):
        make_tokenizer(tmp_path, chat_template=KNOWN_ROLES_ONLY).encode_chat(messages, {})


def test_a_dropped_message_with_tool_calls_is_refused(tmp_path):
    messages = [USER, calling({})[1] | {"role": "Assistant"}]
    with pytest.raises(RefusalError, match="'Assistant'"):
        make_tokenizer(tmp_path, chat_template=KNOWN_ROLES_ONLY).encode_chat(messages, {})


def test_a_template_may_insist_on_a_form_of_content(tmp_path):
    template = "{{ messages[1].content.split(':')[1].strip() }}"
    messages = [USER, {"role": "assistant", "content": "Answer: 4"}]
    assert prompt_of(make_tokenizer(tmp_path, chat_template=template), messages) == "4"


def test_a_message_that_is_dropped_for_its_place_is_refused(tmp_path):
    tokenizer = make_tokenizer(tmp_path, chat_template="{{ messages[0].content }}")
    system = {"role": "system", "content": "Be brief"}
    with pytest.raises(RefusalError, match="message 2, which has the role 'system'"):
        tokenizer.encode_chat([system, USER, system], {})


@pytest.mark.parametrize(
    ("arguments", "prompt"), [({"a": 1}, "a=1;"), ('{"a":1}', "a=1;"), ("", ""), (None, "")]
)
def test_tool_call_arguments_as_json_text(tmp_path, arguments, prompt):
    tokenizer, messages = make_tokenizer(tmp_path, chat_template=ARGUMENTS), calling(arguments)
    assert prompt_of(tokenizer, messages) == prompt
    assert messages == calling(arguments)


@pytest.mark.parametrize(
    ("arguments", "prompt"),
    [
        ('{"a": 1, "b": "cu', "a=1;b=cu;"),
        ('{"a":', "a=None;"),
        ('{"a": 1, "a": 2}', "a=2;"),
        ("[1]", "arguments=[1];"),
        (r'{"a": "\ud800"}', r'arguments={"a": "\ud800"};'),
        ('{"a": ' + "[" * 200, 'arguments={"a": ' + "[" * 200 + ";"),
    ],
    ids=lambda text: text[:20],
)
def test_any_text_is_accepted_as_a_past_calls_arguments(tmp_path, arguments, prompt):
    assert (
        prompt_of(make_tokenizer(tmp_path, chat_template=ARGUMENTS), calling(arguments)) == prompt
    )


@pytest.mark.parametrize("arguments", [[1], 5])
def test_arguments_that_are_neither_text_nor_an_object_are_refused(tmp_path, arguments):
    with pytest.raises(RefusalError, match="'arguments' in the tool_calls of message 1"):
        make_tokenizer(tmp_path, chat_template=ARGUMENTS).encode_chat(calling(arguments), {})


def test_the_last_turn_can_stay_open():
    messages = [USER, {"role": "assistant", "content": "The answer is"}]
    opened = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nThe answer is"
    assert prompt_of(TOKENIZER, messages, continue_final_message=True) == opened
    assert prompt_of(TOKENIZER, messages, add_generation_prompt=False) == opened + "<|im_end|>\n"


def test_threads_each_get_their_own_prompt():
    def prompt(number):
        return prompt_of(TOKENIZER, [{"role": "user", "content": f"#{number}#"}])

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(f"#{i}#" in text for i, text in enumerate(pool.map(prompt, range(100))))
