"""The schemas that people bring are accepted, and their numbers are kept."""

import json
import pathlib
import random
from typing import Literal

import jsonschema
import pydantic
import pytest

from dsa_jax import RefusalError
from dsa_jax.protocol.tools import ToolUse
from tests.sampling.support import Grammars

ID = 1234567890123456789


def holding(part):
    """The same schema in several places of another one, each with how it wraps a value."""
    return [
        (part, "%s"),
        ({"properties": {"enum": part}}, '{"enum": %s}'),
        ({"items": {"anyOf": [{"type": "null"}, part]}}, "[%s]"),
        ({"$ref": "#/$defs/a", "$defs": {"a": part}}, "%s"),
        ({"$ref": "#/components/0/format", "components": [{"format": part}]}, "%s"),
    ]


def tool_grammar(grammars, choice, *functions):
    tools = ToolUse.of([{"function": function} for function in functions], choice, parallel=False)
    return tools.output_form(grammars.tokenizer, None).grammar


@pytest.mark.parametrize(
    "part",
    [
        {"enum": [ID]},
        {"const": {"a": [-ID]}},
        {"const": 2**53 + 1},
        {"const": -(2**63)},
        {"type": "integer", "const": 1e22},
        {"const": 0.0009346710691529681},
        {"type": "integer", "minimum": 10**30, "maximum": 10**31},
    ],
    ids=str,
)
def test_a_number_that_would_be_rounded_is_refused(grammars, part):
    for schema, _ in holding(part):
        strict = {"name": "f", "strict": True, "parameters": {"properties": {"a": part}}}
        lark = f"start: %json {json.dumps(schema)}"
        for form in [{"json": schema}, {"grammar": lark}]:
            with pytest.raises(RefusalError, match=r"would be rounded|numbers end at"):
                grammars.start(**form)
    with pytest.raises(RefusalError, match=r"would be rounded|numbers end at"):
        grammars.start(grammar=tool_grammar(grammars, "auto", strict))


@pytest.mark.parametrize(
    ("part", "good", "bad"),
    [
        ({"enum": [2**53, 10**18, 0.1]}, [2**53, 10**18, 0.1], [2**53 + 1]),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, [ID, -ID], [2**63]),
        ({"type": "integer", "minimum": ID, "maximum": ID + 999}, [ID + 500], [ID - 1, ID + 1000]),
        ({"type": "number", "minimum": 0, "maximum": ID + 200}, [ID - 99], [ID + 201]),
        ({"type": "integer", "exclusiveMaximum": 10**17}, [10**17 - 99], [10**17]),
        ({"type": "number", "minimum": -1.7e308, "maximum": 1.7e308}, [-2.5, ID], ['"a"']),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, [0.001, 0.5], [0, 0.0]),
        ({"type": "number", "exclusiveMinimum": -0.0, "maximum": 1}, [0.5], [0]),
        ({"type": "number", "exclusiveMinimum": 10**12, "maximum": 1e12 + 0.5}, [], [10**12]),
        ({"type": "number", "minimum": -1.5, "exclusiveMaximum": -1}, [-1.25], [-1]),
        ({"type": "object", "propertyNames": {"type": "string"}}, ['{"a": 1}'], ["[]"]),
        ({"type": "array", "uniqueItems": False, "minContains": 1}, ["[1, 1]"], ["{}"]),
        ({"type": "string", "format": "path", "maxLength": 1}, ['"a"'], ['"ab"']),
        ({"type": "string", "format": "date"}, ['"2024-02-28"'], ['"a"']),
        ({"const": {"format": "path"}}, ['{"format": "path"}'], ["{}"]),
    ],
    ids=str,
)
def test_a_schema_keeps_its_meaning_wherever_it_stands(grammars, part, good, bad):
    for schema, wrapped in holding(part):
        for value in good + bad:
            assert grammars.accepts(wrapped % value, json=schema) == (value in good), schema


def test_a_constraint_on_names_is_still_refused(grammars):
    with pytest.raises(RefusalError, match="propertyNames"):
        grammars.start(json={"propertyNames": {"type": "string", "maxLength": 2}})


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"]
    photo: bytes = pydantic.Field(max_length=4)


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"]
    chip: pydantic.UUID4
    home: pathlib.Path


class Owner(pydantic.BaseModel, extra="forbid"):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    age: int = pydantic.Field(ge=0, le=120)


def test_pydantic_models_are_accepted(grammars):
    schema, rng = Owner.model_json_schema(), random.Random(0)
    owners = [json.loads(grammars.sample(grammars.start(json=schema), rng)) for _ in range(8)]
    for owner in owners:
        jsonschema.validate(owner, schema)
    assert {owner["pet"]["kind"] for owner in owners} == {"cat", "dog"}


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_loose_tool_is_enforced_as_far_as_it_can_be(tmp_path, choice):
    grammars = Grammars(tmp_path, chat_template="<tool_call>")

    def tool(name, part, strict=False):
        return {"name": name, "strict": strict, "parameters": {"properties": {"a": part}}}

    grammar = tool_grammar(
        grammars,
        choice,
        tool("strict", {"type": "integer"}, strict=True),
        tool("unique", {"type": "array", "uniqueItems": True}),
        tool("ahead", {"type": "string", "pattern": "(?=a)"}),
        tool("junk", {"minimum": "é" * 99}),  # llguidance panics as it shortens this.
        tool("id", {"const": ID}),
    )
    for name, value, is_accepted in [
        ("strict", "1", True),
        ("strict", "[]", False),
        ("unique", "[1, 1]", True),
        ("unique", "1", False),
        ("ahead", '"b"', True),
        ("id", ID, True),
    ]:
        call = f'<tool_call>\n{{"name": "{name}", "arguments": {{"a": {value}}}}}\n</tool_call>'
        assert grammars.accepts(call, grammar=grammar) == is_accepted, call
