"""Any schema is refused with a reason, or all that its masks allow fits it.

`DSA_JAX_TEST_SCHEMAS` sets how many are tried, for a longer search.
"""

import collections
import decimal
import json
import os
import random
from decimal import Decimal

import jsonschema
import pytest

from dsa_jax import RefusalError
from dsa_jax.protocol.tools import ToolUse
from tests.sampling.support import Grammars

COUNT = int(os.environ.get("DSA_JAX_TEST_SCHEMAS", 150))
NUMBERS = [0, 1, -1, 7, 100, -40, 0.5, -2.25, 0.1, 0.07, 1e-7, 0.1 + 0.2, 0.0009346710691529681]
NUMBERS += [2**53 + 1, 2**63 - 1, -(2**63), 2**64, 1234567890123456789, 1e18, 1e22, 1.7e308]
TEXTS = ["a", "b", "", "type", "format", 'say "hi"', "é", "e\u0301", "\x7f\n", "<tool_call>", "a/b"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
BOUNDS = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
JUNK_KEYWORDS = [*BOUNDS, "type", "enum", "const", "items", "properties", "required", "$ref"]
JUNK_KEYWORDS += ["anyOf", "oneOf", "allOf", "$defs", "format", "pattern", "propertyNames", "if"]
JUNK_KEYWORDS += ["x-guidance", "dependencies", "discriminator", "multipleOf", "maxLength", "$id"]


def value(rng, depth=2):
    if depth and rng.random() < 0.15:
        return [value(rng, depth - 1) for _ in range(rng.randrange(3))]
    if depth and rng.random() < 0.15:
        return {rng.choice(TEXTS): value(rng, depth - 1) for _ in range(rng.randrange(3))}
    return rng.choice(rng.choice([NUMBERS, TEXTS, TEXTS, [None, True, False]]))


def record(rng, depth):
    names = rng.sample(TEXTS, rng.randrange(4))
    return {
        "type": "object",
        "properties": {name: schema(rng, depth) for name in names},
        "required": [name for name in names if rng.random() < 0.6],
        "additionalProperties": rng.random() < 0.2 and schema(rng, depth),
    }


def schema(rng, depth):
    def some(**keywords):
        return {name: x for name, x in keywords.items() if rng.random() < 0.35}

    def several():
        return [schema(rng, depth - 1) for _ in range(rng.randint(1, 3))]

    match rng.randrange(10 if depth else 5):
        case 0 | 1:
            bounds = {name: rng.choice(NUMBERS) for name in rng.sample(BOUNDS, rng.randrange(3))}
            step = some(multipleOf=rng.choice([2, 5, 0.5, 0.01])) if rng.random() < 0.4 else {}
            made = {"type": rng.choice(["integer", "number"]), **bounds, **step}
        case 2:
            made = {"type": "string"} | some(
                minLength=rng.randrange(3),
                maxLength=rng.randrange(2, 12),
                pattern=rng.choice(["^[a-c]{2}[0-9]?$", "ab", "^(x|y)*$"]),
                format=rng.choice(["date", "path", "uuid4", "binary"]),
            )
        case 3:
            made = rng.choice([{"const": value(rng)}, {"enum": [value(rng), value(rng)]}])
        case 4:
            made = rng.choice([{"type": rng.sample(TYPES, 2)}, {"$ref": "#/$defs/it"}, {}])
        case 5 | 6:
            made = record(rng, depth - 1) | some(propertyNames={"type": "string"})
        case 7:
            made = {"type": "array", "items": schema(rng, depth - 1), "maxItems": 3}
            made |= some(minItems=1, prefixItems=several(), uniqueItems=rng.random() < 0.2)
        case _:
            made = {rng.choice(["anyOf", "anyOf", "oneOf", "allOf"]): several()}
    return made | ({rng.choice(JUNK_KEYWORDS): value(rng)} if rng.random() < 0.03 else {})


def check(text, root):
    """Numbers are compared as they are written, and not as floats."""
    exact = json.loads(json.dumps(root), parse_float=Decimal)
    if Validator(Validator.META_SCHEMA).is_valid(exact):
        with decimal.localcontext(prec=2000, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN):
            Validator(exact).validate(json.loads(text, parse_float=number))


def number(text):
    """A number whose exponent is too large to work with is made smaller."""
    digits, _, exponent = text.lower().partition("e")
    return Decimal(digits).scaleb(max(-500, min(int(exponent or 0), 500)))


def is_integer(_, x):
    return type(x) is int or (isinstance(x, Decimal) and x == x.to_integral_value())


Validator = jsonschema.validators.extend(
    jsonschema.Draft202012Validator,
    type_checker=jsonschema.Draft202012Validator.TYPE_CHECKER.redefine("integer", is_integer),
)


def test_every_match_of_a_random_schema_fits_it(grammars):
    outcomes = collections.Counter()
    for seed in range(COUNT):
        rng = random.Random(seed)
        root = schema(rng, 3) | {"$defs": {"it": record(rng, 1)}}
        try:
            start = grammars.start(json=root)
        except RefusalError:
            outcomes["refused"] += 1
            continue
        if (text := grammars.sample(start, rng)) is not None:
            check(text, root)
            outcomes["valid"] += 1
    assert outcomes["valid"] > COUNT / 2 and outcomes["refused"], outcomes


@pytest.mark.parametrize("template", ["<tool_call>", "<tool_call><function="], ids=["JSON", "XML"])
def test_a_random_tool_is_refused_only_if_it_is_strict(tmp_path, template):
    grammars, calls = Grammars(tmp_path, chat_template=template), 0
    for seed in range(COUNT // 5):
        rng = random.Random(seed)
        root = record(rng, 2) | {"$defs": {"it": record(rng, 1)}}
        function = {"name": "f", "parameters": root, "strict": seed % 2 == 0}
        tools = ToolUse.of([{"function": function}], "required", parallel=False)
        try:
            start = grammars.start(grammar=tools.output_form(grammars.tokenizer, None).grammar)
        except RefusalError:
            assert function["strict"], root
            continue
        calls += grammars.sample(start, rng, max_tokens=100) is not None
    assert calls
