"""Reasoning and tool calls, read from a reply's text."""

import json
import random

import pytest

from dsa_jax.text.reasoning_parser import ReasoningParser
from dsa_jax.text.tool_parser import ToolParser

PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "flag": {"type": "boolean"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "level": {"enum": [1, 2]},
    "tree": {"$ref": "#/$defs/Tree"},
    "loop": {"$ref": "#/properties/loop"},
}
SCHEMAS = {"f": {"properties": PROPERTIES, "$defs": {"Tree": {"properties": {}}}}}


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def xml(**parameters):
    body = "".join(f"<parameter={k}>\n{value}\n</parameter>\n" for k, value in parameters.items())
    return tagged(f"<function=f>\n{body}</function>")


def fed(parser, pieces):
    return [parser.feed(piece, i == len(pieces) - 1) for i, piece in enumerate(pieces)]


def split(pieces, opened=False):
    return tuple(map("".join, zip(*fed(ReasoningParser(opened), pieces), strict=True)))


def parse(pieces, parallel=True):
    """The content, and each call's name and arguments."""
    content, calls = "", []
    for text, call_pieces in fed(ToolParser(SCHEMAS, parallel), pieces):
        content += text
        for piece in call_pieces:
            if piece.name is not None:
                calls.append([piece.name, ""])
            assert piece.index == len(calls) - 1
            calls[-1][1] += piece.arguments
    return content, list(map(tuple, calls))


@pytest.mark.parametrize(
    ("text", "opened", "wanted"),
    [
        ("<think>\na\n\nb\n</think>\n\n\nc", False, ("a\n\nb", "\nc")),
        ("<think>\n\n</think>\n\nc", False, ("", "c")),
        ("a</think>b</think>c", True, ("a", "b</think>c")),
        ("<think>\ncut </thi", False, ("cut </thi", "")),
        ("a <think>b</think>c", False, ("", "a <think>b</think>c")),
        ("<thin", False, ("", "<thin")),
    ],
)
def test_reasoning_ends_at_the_first_closing_tag(text, opened, wanted):
    assert split([text], opened) == split(list(text), opened) == wanted


F, G = tagged('{"name": "f", "arguments": {"a": [1]}}'), tagged('{"name":"g","arguments":{}}')
CALLS = [
    (f"I will.\n{F}\n{G}\nDone.", "I will.", [("f", '{"a": [1]}'), ("g", "{}")]),
    (tagged('{"arguments": {"a": "}"}, "name": "f"}'), "", [("f", '{"a": "}"}')]),
    (tagged('{"name": "f"}'), "", [("f", "{}")]),
    (tagged(r'{"name": "f", "arguments": "{\"a\": 1}"}'), "", [("f", '{"a": 1}')]),
    (
        tagged(r'{"name": "f", "arguments": {"a": "\"</tool_call>\\"}}'),
        "",
        [("f", r'{"a": "\"</tool_call>\\"}')],
    ),
    (tagged('{"name": "f", "arguments": {"a": 1') + G, "", [("f", '{"a": 1\n'), ("g", "{}")]),
    ('<tool_call>\n{"name": "f", "arguments": {"a": "cu', "", [("f", '{"a": "cu')]),
    (f"a <tool_call> b {G}", "a <tool_call> b", [("g", "{}")]),
    (f"Sure.\n\n{xml(text='a', count=1)}", "Sure.", [("f", '{"text": "a", "count": 1}')]),
    (xml(), "", [("f", "{}")]),
    ("<tool_call>\n<function=f>\n<parameter=text>\ncu", "", [("f", '{"text": "cu')]),
]
NO_CALLS = [
    "text \n",
    "a < b <tool_cal",
    '<tool_call>\n{"name": "f',
    tagged('{"name": 7, "arguments": {}}'),
    tagged(r'{"name": "\ud800"}'),
    f"a\n{tagged('not JSON')} b ",
    tagged("<function=>\n</function>"),
    tagged("<function=f\n</function>"),
]


@pytest.mark.parametrize(("text", "content", "calls"), CALLS + [(x, x, []) for x in NO_CALLS])
def test_calls_are_found_and_those_without_a_name_stay_text(text, content, calls):
    assert parse([text]) == parse(list(text)) == (content, calls)


def test_without_parallel_calls_only_the_first_counts():
    assert parse([F + G], parallel=False) == ("", [("f", '{"a": [1]}')])


@pytest.mark.parametrize(
    ("name", "written", "value"),
    [
        ("text", '\n 7 "é"\\ </function>\n', '\n 7 "é"\\ </function>\n'),
        ("text", "", ""),
        ("count", "7", 7),
        ("count", "seven", "seven"),
        ("count", "NaN", "NaN"),
        ("flag", "True", True),
        ("flag", "false", False),
        ("maybe", "null", None),
        ("maybe", "7", "7"),
        ("level", "2", 2),
        ("tree", '{"a": "</parameter>"}', {"a": "</parameter>"}),
        ("tree", "{broken", "{broken"),
        ("loop", "7", "7"),
        ("undeclared", "7", "7"),
    ],
)
def test_an_xml_value_is_typed_by_its_schema(name, written, value):
    _, [(_, arguments)] = parse([xml(**{name: written})])
    assert repr(json.loads(arguments)) == repr({name: value})


def test_text_and_arguments_are_passed_on_as_they_come():
    parser = ToolParser(SCHEMAS)
    assert parser.feed("Hi <tool", False) == ("Hi", [])
    _, [piece] = parser.feed("_call>\n<function=f>\n<parameter=text>\nab\n</par", False)
    assert (piece.name, piece.arguments) == ("f", '{"text": "ab')


def test_any_text_gives_one_result_however_it_is_cut():
    rng, num_calls = random.Random(0), 0
    whole = [text for text, _, _ in CALLS] + NO_CALLS + [xml(tree='{"a": 1}', maybe="x")]
    scraps = ["<think>", "</think>", "</parameter>", "<tool_call>", *'\n "\\{}[]<>,:é']
    for _ in range(1500):
        text = "".join(rng.choices(whole + scraps, k=3))
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(scraps) + text[at + rng.randrange(3) :]
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 5, 40])))
        pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        content, calls = parse([text])
        assert parse(pieces) == (content, calls) and (calls or content == text)
        assert split(pieces, opened := rng.random() < 0.5) == split([text], opened)
        num_calls += len(calls)
    assert num_calls > 500
