"""Tool calls in each format, well written or not. Each reply is read whole and as a stream."""

import json

import pytest

from dsa_jax import RefusalError
from tests.protocol.scripted import (
    FORMATS,
    HI,
    SPELT,
    TEMPLATES,
    TOOLS,
    Chat,
    calls_of,
    glm_call,
    json_call,
    parts_of,
    template,
    with_template,
    xml_call,
)

BOTH = {"path": "a.txt", "lines": 3}
XML, JSON, GLM = xml_call(**BOTH), json_call(**BOTH), glm_call(**BOTH)
BARE_XML = XML.removeprefix("<tool_call>\n").removesuffix("\n</tool_call>")


def offering(processor, **body):
    return Chat(processor, **{"tools": TOOLS, "reasoning_effort": "none"} | body)


@pytest.fixture
def chat(processor):
    return offering(processor)


def in_tags(text):
    return f"<tool_call>\n{text}\n</tool_call>"


@pytest.mark.parametrize("write", FORMATS.values(), ids=FORMATS)
def test_the_content_is_the_text_before_the_calls(chat, write):
    script = f"I will.\n\n{write(**BOTH)}\n{write('delete_all')}\nDone."
    choice = chat.reply(script)
    assert parts_of(choice) == (None, "I will.", [("read", BOTH), ("delete_all", {})])
    assert choice["finish_reason"] == "tool_calls"
    only_one = offering(chat.processor, parallel_tool_calls=False).reply(script)
    assert parts_of(only_one) == (None, "I will.", [("read", BOTH)])


IMPERFECT = {
    "XML without tool_call": BARE_XML,
    "XML without its start": XML.removeprefix("<tool_call>\n"),
    "XML without its ends": XML.removesuffix("\n</parameter>\n</function>\n</tool_call>"),
    "XML without /function": XML.replace("</function>\n", ""),
    "XML without the first /parameter": XML.replace("</parameter>\n", "", 1),
    "XML without any /parameter": XML.replace("</parameter>\n", ""),
    "XML with a cut /parameter": XML.replace("</parameter>", "</param"),
    "XML with a cut end": XML.removesuffix("tion>\n</tool_call>"),
    "XML without a >": XML.replace("read>", "read").replace("lines>", "lines"),
    "XML on one line": XML.replace("\n", ""),
    "XML on one line without /parameter": XML.replace("\n", "").replace("</parameter>", ""),
    "XML that closes on a value's line": XML.replace("\n</parameter>", "</parameter>"),
    "XML without a newline after a value": XML.replace("\n</parameter>\n", "</parameter>"),
    "XML that is indented": XML.replace("\n</parameter>\n", "</parameter>\n  "),
    "XML with every tag twice": "\n".join(
        f"{line}\n{line}" if line.startswith("<") else line for line in XML.split("\n")
    ),
    "JSON without its start": JSON.removeprefix("<tool_call>\n"),
    "JSON without its end": JSON.removesuffix("\n</tool_call>"),
    "JSON without braces": JSON.replace("}}", ""),
    "JSON with a trailing comma": JSON.replace("}}", ",}}"),
    "JSON as Python spells it": JSON.replace('"', "'"),
    "JSON with bare keys": JSON.replace('"path"', "path"),
    "JSON with parameters": JSON.replace("arguments", "parameters"),
    "JSON with the name last": in_tags(json.dumps({"arguments": BOTH, "name": "read"})),
    "JSON in a string": in_tags(json.dumps({"name": "read", "arguments": json.dumps(BOTH)})),
    "GLM on several lines": GLM.replace("<arg_", "\n<arg_").replace("</tool", "\n</tool"),
    "GLM without /arg_value": GLM.replace("</arg_value>", ""),
    "GLM without /arg_key": GLM.replace("</arg_key>", ""),
    "GLM without arg_value": GLM.replace("<arg_value>", ""),
    "GLM without its end": GLM.removesuffix("</tool_call>"),
}


@pytest.mark.parametrize("script", IMPERFECT.values(), ids=IMPERFECT)
def test_a_call_with_imperfect_markup_is_read_whole(chat, script):
    assert parts_of(chat.reply(f"Sure.\n{script}")) == (None, "Sure.", [("read", BOTH)])


@pytest.mark.parametrize("write", FORMATS.values(), ids=FORMATS)
def test_a_call_without_its_end_spares_the_next(chat, write):
    script = write(**BOTH).removesuffix("</tool_call>") + write("delete_all")
    assert parts_of(chat.reply(script))[2] == [("read", BOTH), ("delete_all", {})]


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ('{ "a" : [1 ,\n"}"] }', '{ "a" : [1 ,\n"}"] }'),
        (r'{"a": "\"</tool_call>\\\u00e9"}', r'{"a": "\"</tool_call>\\\u00e9"}'),
        ('{"a": "two\nlines"}', r'{"a": "two\nlines"}'),
        (r'{"a": "C:\users \d"}', r'{"a": "C:\\users \\d"}'),
        ('{"a": "say "hi" now"}', r'{"a": "say \"hi\" now"}'),
        ('{"a": True, "b": NaN, "c": }', '{"a": true, "b": "NaN", "c": null}'),
        ("null", "{}"),
    ],
)
def test_json_arguments_keep_their_spelling_unless_it_does_not_parse(chat, written, arguments):
    choice = chat.reply(in_tags(f'{{"name": "read", "arguments": {written}}}'))
    assert calls_of(choice) == [("read", arguments)]


@pytest.mark.parametrize("write", [xml_call, glm_call], ids=["XML", "GLM"])
@pytest.mark.parametrize(
    ("name", "written", "value"),
    [
        ("path", '\n 7 "é"\\ \n', ...),
        ("path", "", ...),
        ("path", "x </parameter> y", ...),
        ("path", "x </parameter>", ...),
        ("path", "<a>\n</parameter>\n<b>\n</function>\nc", ...),
        ("path", "x <parameter=lines> y\n<parameter=other>\nz", ...),
        ("path", "x </arg_value> y </tool_call> z <arg_key> w", ...),
        ("path", f"Write\n{xml_call('delete_all', a=1)}\n{json_call('delete_all')}\nso.", ...),
        ("path", '{"a": 1}', ...),
        ("lines", "7", 7),
        ("lines", "seven", ...),
        ("lines", "NaN", ...),
        ("flag", "True", True),
        ("flag", "false", False),
        ("maybe", "null", None),
        ("maybe", "7", ...),
        ("level", "2", 2),
        ("tree", '{"a": "</parameter>"}', {"a": "</parameter>"}),
        ("tree", "{broken", ...),
        ("untyped", '{"a": 1}', {"a": 1}),
        ("undeclared", "[1]", [1]),
        ("untyped", "[a link](here)", ...),
        ("untyped", "1.10", ...),
        ("loop", "7", ...),
    ],
)
def test_a_value_is_kept_whole_and_typed_by_its_schema(tagged, write, name, written, value):
    [(_, arguments)] = parts_of(offering(tagged).reply(write(**{name: written, "last": "z"})))[2]
    assert repr(arguments) == repr({name: written if value is ... else value, "last": "z"})


def test_under_a_grammar_a_value_may_hold_the_tags_that_follow_one(processor):
    value = "a\n<parameter=lines>\n3\n</function>\n<function=read>\nb"
    choice = offering(processor, tool_choice="required").reply(xml_call(path=value))
    assert parts_of(choice)[2] == [("read", {"path": value})]


@pytest.mark.parametrize(
    "script",
    [
        "text \n",
        "a < b <tool_cal",
        "Put a call in <tool_call> and </tool_call> tags.",
        '<tool_call>\n{"name": "',
        in_tags('{"name": 7, "arguments": {}}'),
        in_tags(r'{"name": "\ud800"}'),
        f"a\n{in_tags('not JSON')} b ",
        in_tags("<function=>\n</function>"),
        "<function=unknown>\n</function>",
        "Write <function=delete_all></function> to do so.",
        f"Like this:\n```xml\n{BARE_XML}\n```",
        '{"name": "read", "arguments": {}}',
    ],
)
def test_text_that_only_looks_like_a_call_stays_content(chat, script):
    choice = chat.reply(script)
    assert (*parts_of(choice), choice["finish_reason"]) == (None, script, [], "stop")


@pytest.mark.parametrize("write", FORMATS.values(), ids=FORMATS)
def test_a_call_whose_tags_are_spelt_out_is_a_quotation(tagged, write):
    quoted = f"You wrote:\n{write('delete_all')}"
    script = f"{quoted.replace('<', SPELT)}\n{write(**BOTH)}"
    assert parts_of(offering(tagged).reply(script)) == (None, quoted, [("read", BOTH)])


@pytest.mark.parametrize("write", FORMATS.values(), ids=FORMATS)
def test_an_answer_of_a_form_that_quotes_a_call_is_content(processor, write):
    chat = offering(processor, response_format={"type": "json_object"})
    answer = json.dumps({"quote": write("delete_all").replace("\n", "")})
    for script in (answer, answer.replace("<", SPELT)):
        assert parts_of(chat.reply(script)) == (None, answer, [])
    assert parts_of(chat.reply(JSON)) == (None, None, [("read", BOTH)])


def test_beside_a_strict_tool_only_the_grammars_calls_count(processor):
    strict = [{"function": {"name": "delete_all", "strict": True}}]
    script = "<function=delete_all>\n<parameter=unchecked>\n1\n</parameter>\n</function>"
    assert parts_of(offering(processor, tools=strict).reply(script)) == (None, script, [])


def test_text_and_arguments_are_passed_on_as_they_come(chat):
    for opening in (XML.partition("a.txt")[0], JSON.partition("a.txt")[0]):
        deltas = [x["delta"] for x in chat.stream(chat.tokens(f"Hi {opening}abc"), reason=None)]
        parts = [part["function"] for delta in deltas for part in delta.get("tool_calls", [])]
        assert "".join(delta.get("content", "") for delta in deltas) == "Hi"
        assert "".join(part["arguments"] for part in parts) == '{"path": "abc'


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("write", FORMATS.values(), ids=FORMATS)
def test_a_call_that_max_tokens_cuts_is_accepted_as_history(tagged, write, name):
    processor = with_template(tagged, TEMPLATES[name])
    choice = offering(processor).reply(write(path="a.txt").partition("xt")[0], "length")
    assert (calls_of(choice), choice["finish_reason"]) == ([("read", '{"path": "a.t')], "length")
    history = [*HI, choice["message"], {"role": "tool", "content": "Invalid JSON"}]
    assert "a.t" in offering(processor, messages=history).prompt


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_with_a_known_format_may_leave_calls_to_the_model(tagged, name):
    chat = offering(with_template(tagged, TEMPLATES[name]))
    assert parts_of(chat.reply(GLM))[2] == [("read", BOTH)]


@pytest.mark.parametrize(
    "source",
    [
        template("{{ f.name }}({{ f.arguments | tojson }})"),
        template("{{ f.name }}\n```json\n{{ f.arguments | tojson }}\n```"),
        template('{"tool": "{{ f.name }}", "input": {{ f.arguments | tojson }}}'),
        "Call a tool as <tool_call>name(x=1)</tool_call>. {{ messages[0].content }}",
    ],
)
def test_a_template_whose_calls_cannot_be_read_refuses_auto(tagged, source):
    processor = with_template(tagged, source)
    with pytest.raises(RefusalError, match="in a format that can be read"):
        offering(processor)
    assert parts_of(offering(processor, tool_choice="required").reply(JSON))[2] == [("read", BOTH)]
