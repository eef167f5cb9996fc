"""Whatever text the grammar of a request's tools allows is parsed into calls that fit them."""

import json
import random

import jsonschema
import llguidance.numpy
import numpy as np
import pytest

from dsa_jax import RefusalError, StructuredOutputsParams
from dsa_jax.outputs import CompletionOutput
from dsa_jax.protocol.reply_parser import ReplyParser, ReplyRules
from dsa_jax.protocol.tools import ToolUse
from dsa_jax.sampling.grammar import GrammarCompiler
from tests.text.checkpoints import END, TAG_IDS, make_tokenizer, nano_json

VOCAB_SIZE = max(TAG_IDS.values()) + 1
POINT = {"type": "object", "properties": {"x": {"type": "integer"}}, "additionalProperties": False}
PROPERTIES = {
    "text": {"type": "string"},
    "maybe": {"anyOf": [{"enum": ["7", "a\nb"]}, {"type": "null"}]},
    "flag": {"type": "boolean"},
    "point": {"$ref": "#/$defs/Point"},
}
SCHEMAS = {
    "f": {"properties": PROPERTIES, "required": ["text", "point"], "$defs": {"Point": POINT}},
    "short": {"properties": {"s": {"type": "string", "maxLength": 2}}, "required": ["s"]},
    "none": {},
}
SCHEMAS["f"]["additionalProperties"] = SCHEMAS["short"]["additionalProperties"] = False
JSON_CALL = '<tool_call>\n{"name": "none", "arguments": {}}\n</tool_call>'


def tool_use(choice, parallel=True, strict=None):
    functions = [{"name": name, "parameters": x, "strict": strict} for name, x in SCHEMAS.items()]
    return ToolUse.of([{"function": function} for function in functions], choice, parallel)


@pytest.fixture(params=[False, True], ids=["spelt tags", "added tags"])
def has_tags(request):
    return request.param


def start_matcher(tokenizer, form):
    return next(GrammarCompiler(tokenizer, VOCAB_SIZE, [END]).compile(form, [], reasons=False))


def random_output(matcher, tokenizer, rng):
    """A random match. It leans towards closing what is open, so that it ends soon."""
    closers = tokenizer.encode('\n</parameter>"}')
    mask, ids = llguidance.numpy.allocate_token_bitmask(1, VOCAB_SIZE), []
    while not matcher.is_stopped():
        llguidance.numpy.fill_next_token_bitmask(matcher, mask, 0)
        allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()
        closing = closers[:-2] if rng.random() < 0.8 else closers[-2:]
        if rng.random() < 0.3 and matcher.validate_tokens(closing) == len(closing):
            new = closing
        else:
            new = [rng.choice(allowed)]
        assert matcher.consume_tokens(new), matcher.get_error()
        ids += new
    return CompletionOutput(0, tokenizer.decode(ids), ids, None, "stop", None)


@pytest.mark.parametrize("template", ["<tool_call>", "<tool_call><function="], ids=["JSON", "XML"])
def test_a_required_call_fits_its_schema(tmp_path, has_tags, template):
    tokenizer = make_tokenizer(tmp_path, nano_json(has_tags), chat_template=template)
    rng, names, counts = random.Random(0), set(), set()
    for parallel in (False, True):
        tools = tool_use("required", parallel)
        matcher = start_matcher(tokenizer, tools.output_form(tokenizer, None))
        for _ in range(15):
            output = random_output(matcher.deep_copy(), tokenizer, rng)
            rules = ReplyRules(None, tools.schemas, parallel, tools.grammar_kind(has_form=False))
            text, (*calls, _) = output.text, ReplyParser(rules, tokenizer).feed(output)
            assert parallel or text.count("</tool_call>") == 1
            for call in calls:
                jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name])
                # XML cannot bound a string's length, so that tool is always called in JSON.
                is_xml = "function" in template and call.name != "short"
                assert (f"<function={call.name}>" in text) == is_xml
                names.add(call.name)
            counts.add(min(len(calls), 2))
    assert (names, counts) == (SCHEMAS.keys(), {1, 2})


@pytest.mark.parametrize(
    ("answer", "allowed", "forbidden"),
    [
        (None, ["Hi <b>", JSON_CALL, f"Hi\n{JSON_CALL}"], [JSON_CALL.replace("none", "other")]),
        ({"json": POINT}, ['{"x": 1}', JSON_CALL], ["Hi", '{"y": 1}']),
        ({"json_object": True}, ['{"y": 1}', JSON_CALL], ["[]"]),
    ],
    ids=["text", "a schema", "any object"],
)
def test_an_optional_strict_call_leaves_room_for_an_answer(
    tmp_path, has_tags, answer, allowed, forbidden
):
    tokenizer = make_tokenizer(tmp_path, nano_json(has_tags), chat_template="<tool_call>")
    answer = answer and StructuredOutputsParams(**answer)
    matcher = start_matcher(tokenizer, tool_use("auto", strict=True).output_form(tokenizer, answer))
    for text in allowed + forbidden:
        own = matcher.deep_copy()
        matches = own.consume_tokens(tokenizer.encode(text)) and own.is_accepting()
        assert matches == (text in allowed), text


def test_only_a_json_answer_can_stand_beside_optional_calls(tmp_path):
    tokenizer, regex = make_tokenizer(tmp_path), StructuredOutputsParams(regex="a")
    assert tool_use("auto").output_form(tokenizer, None) is None
    assert tool_use("none").output_form(tokenizer, regex) is regex
    with pytest.raises(RefusalError, match="must be a JSON schema"):
        tool_use("auto").output_form(tokenizer, regex)
