"""Samples 10 replies to each of 20 JSON schemas, and counts those that `jsonschema` accepts.

It exits with status 1 if a reply that ended by itself is invalid. It needs jsonschema.
Usage: python scripts/measure_schemas.py [hub id or folder]
"""

import collections
import json
import sys
from typing import Any

import jsonschema

from dsa_jax import LLM, CompletionOutput, SamplingParams, StructuredOutputsParams

type Schema = dict[str, Any]


def record(**properties: Schema) -> Schema:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def array(items: Schema, least: int, most: int) -> Schema:
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


def integer(least: int, most: int) -> Schema:
    return {"type": "integer", "minimum": least, "maximum": most}


WORD = {"type": "string", "minLength": 1, "maxLength": 16}
FLAG, NULL = {"type": "boolean"}, {"type": "null"}
POINT, NODE = {"$ref": "#/$defs/point"}, {"$ref": "#/$defs/node"}
SCHEMAS = {
    "a person": record(name=WORD, age=integer(0, 120)),
    "a review's mood": record(mood={"enum": ["positive", "negative", "neutral"]}),
    "an order": record(id=integer(1000, 9999), customer=record(name=WORD, home=record(city=WORD))),
    "a line": record(start=POINT, end=POINT)
    | {"$defs": {"point": record(x=integer(-9, 9), y=integer(-9, 9))}},
    "a linked list": NODE
    | {"$defs": {"node": record(value=integer(0, 9), next={"anyOf": [NULL, NODE]})}},
    "some tags": array(WORD, 2, 4),
    "a matrix": array(array(integer(0, 1), 2, 2), 2, 3),
    "a probability": record(p={"type": "number", "exclusiveMinimum": 0, "maximum": 1}),
    "a temperature": record(celsius=integer(-40, -5)),
    "a price in cents": record(cents=integer(5, 500) | {"multipleOf": 5}),
    "a flight": record(code={"type": "string", "pattern": "^[A-Z]{2}[0-9]{3,4}$"}),
    "a birthday": record(day={"type": "string", "format": "date"}),
    "a row": {"prefixItems": [WORD, integer(1, 3), FLAG], "items": False, "type": "array"},
    "a shape": {
        "oneOf": [
            record(kind={"const": "circle"}, radius=integer(1, 50)),
            record(kind={"const": "square"}, side=integer(1, 50)),
        ]
    },
    "a setting": record(value={"enum": [1, "two", None, [3], {"four": 4.5}]}),
    "a profile": record(user=WORD, nickname=WORD, admin=FLAG) | {"required": ["user"]},
    "a score for each team": {
        "type": "object",
        "additionalProperties": integer(0, 9),
        "maxProperties": 2,
    },
    "a size": {"allOf": [integer(10, 99), {"minimum": 42}]},
    "a greeting": record(**{'say "hi"': {"enum": ["héllo", "你好", "a\\b\n"]}}),
    "a basket": record(
        items=array(record(name=WORD, count=integer(1, 12)), 1, 2),
        note={"type": ["string", "null"]},
    ),
}


def verdict(output: CompletionOutput, schema: Schema) -> str:
    if output.finish_reason == "length":
        return "cut by max_tokens"
    try:
        jsonschema.validate(
            json.loads(output.text), schema, format_checker=jsonschema.FormatChecker()
        )
    except (ValueError, jsonschema.ValidationError) as error:
        print(f"{output.text!r} ({output.finish_reason}): {error}", file=sys.stderr)
        return "invalid"
    return "valid" if output.finish_reason == "stop" else "invalid"


model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
llm = LLM(model, max_model_len=192, max_num_seqs=32, max_num_batched_tokens=256, seed=0)
results = llm.chat(
    [[{"role": "user", "content": f"Make up {what}, as JSON."}] for what in SCHEMAS],
    [
        SamplingParams(n=10, max_tokens=128, structured_outputs=StructuredOutputsParams(json=x))
        for x in SCHEMAS.values()
    ],
    chat_template_kwargs={"enable_thinking": False},
)
verdicts = collections.Counter(
    verdict(output, schema)
    for result, schema in zip(results, SCHEMAS.values(), strict=True)
    for output in result.outputs
)
print(", ".join(f"{verdicts[x]} {x}" for x in ("valid", "cut by max_tokens", "invalid")))
sys.exit(verdicts["invalid"] > 0)
