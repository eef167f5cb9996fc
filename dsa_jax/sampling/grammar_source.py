"""Writes any form of output as a grammar of llguidance, with a budget of work for its masks.

Budgets count llguidance's own units, so they do not depend on the clock. They grow with a form's
width, which a long list of alternatives needs. They do not grow with the output, as the work of
an ambiguous grammar does.
"""

import dataclasses
import functools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from llguidance import LLMatcher, grammar_from

from dsa_jax.errors import RefusalError
from dsa_jax.sampling import json_schema
from dsa_jax.text.tool_schemas import LOOSE

MAX_RULE_SYMBOLS = 100_000
MAX_RULE_ALTERNATIVES = 8192

# Without a bound, a model that likes white space would never close its JSON.
_JSON_WHITESPACE = r"[ \n\t]{1,8}"
# Where only one text can follow, llguidance would write all of it and tokenize it for each mask.
# That has no bound, and goes wrong if the tokenizer normalizes or finds an added token in it.
_NO_FORCING = {"lark_grammar": '%llguidance {"no_forcing": true}\nstart: ""'}
_LARK_TOKEN = re.compile(
    r"""
      (?P<comment> (?:\#|//)[^\n]* )
    | (?P<string> "(?:\\.|[^"\\])*+"i? )
    | (?P<regex> /(?:\\.|[^/\\])++/ )
    | (?P<json> %(?:json|regex|llguidance)[ \t\r\n]* )
    | (?P<parameter> :: )
    | (?P<head> ^[ \t]*[!?]?(?P<name>[\w-]++)(?:\.\d+|\[[^\]\n]*\])*+[ \t]*:(?!:) )
    | (?P<word> [\w-]+ | <[^<>\s]+> )
    | (?P<operator> [|?*+(\[{~] )
    """,
    re.VERBOSE | re.MULTILINE,
)
_BRANCH = re.compile(r"[?*{(]")


@dataclasses.dataclass
class _Size:
    """What a grammar's budget follows from.

    Attributes:
        choices: The places at which its parser can go several ways.
        literal_characters: The length of its fixed texts.
        regex_branches: The groups and optional parts of its regular expressions.
    """

    choices: int = 0
    literal_characters: int = 0
    regex_branches: int = 0

    def budget(self) -> dict[str, Any]:
        """The keywords of `LLParserLimits`."""
        row = min(300 + 5 * self.choices, 10_000)
        # With more fuel, one step through a long run of optional parts could take gigabytes.
        extra_fuel = 16 * self.literal_characters if self.regex_branches <= 4096 else 0
        return {
            "max_items_in_row": row,
            "step_max_items": max(50_000, 128 * row),
            "step_lexer_fuel": min(200_000 + extra_fuel, 4_000_000),
            "initial_lexer_fuel": 20_000_000,  # The trial's limits bound this work.
            "precompute_large_lexemes": False,  # They would not bound this.
            "verbose_errors": False,
        }


def translate(form: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The grammar for these fields of `StructuredOutputsParams`, and its budget."""
    size = _Size()
    if form["regex"] is not None:
        [grammar] = json.loads(grammar_from("regex", form["regex"]))["grammars"]
        size.regex_branches = len(_BRANCH.findall(form["regex"]))
        size.literal_characters = len(form["regex"])
    elif form["choice"] is not None:
        # One terminal, since the parser would keep an item for each alternative of a rule.
        texts = " | ".join(map(json.dumps, form["choice"]))
        grammar = {"lark_grammar": f"start: CHOICE\nCHOICE: {texts}"}
        size.literal_characters = sum(map(len, form["choice"]))
    elif form["grammar"] is not None:
        grammar = {"lark_grammar": _adapt_lark(grammar_from("grammar", form["grammar"]), size)}
    else:
        schema = json.loads(form["json"] or '{"type": "object"}')
        if not isinstance(schema, dict) or not isinstance(schema.get("x-guidance", {}), dict):
            raise RefusalError("a JSON schema must be an object, and so must its x-guidance")
        schema.setdefault("x-guidance", {})["whitespace_pattern"] = _JSON_WHITESPACE
        grammar = {"json_schema": _adapt_schema(schema, size)}
    return grammar, size.budget()


def serialize(grammar: dict[str, Any], prefix_rules: str | None = None) -> str:
    """The text for `LLMatcher`. With `prefix_rules`, their rule `prefix` comes first."""
    grammars = [grammar | {"name": "answer"}, _NO_FORCING]
    if prefix_rules is not None:
        grammars.insert(0, {"lark_grammar": f"start: prefix @answer\n{prefix_rules}"})
    return json.dumps({"grammars": grammars})


def _adapt_schema(schema: Any, size: _Size) -> Any:
    if isinstance(schema, dict) and schema.pop(LOOSE, False):
        schema = _enforceable_part(schema)
    json_schema.adapt(schema)
    for part in json_schema.subschemas(schema):
        texts = [x for x in json_schema.constants(part) if isinstance(x, str)]
        options = part["enum"] if isinstance(part.get("enum"), list) else []
        size.choices += 1 + sum(isinstance(x, dict | list) for x in options)
        size.literal_characters += sum(map(len, texts))
        if isinstance(names := part.get("properties"), dict):
            size.choices += sum(x is True for x in names.values())
            size.literal_characters += sum(map(len, names))
        patterns = part.get("patternProperties")
        patterns = [part.get("pattern"), *(patterns if isinstance(patterns, dict) else ())]
        size.regex_branches += sum(len(_BRANCH.findall(x)) for x in patterns if isinstance(x, str))
    return schema


def _enforceable_part(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema without the keywords that llguidance lacks, or else only its type."""
    json_schema.loosen(schema)
    try:
        json_schema.adapt(schema)
        if not LLMatcher.validate_grammar(serialize({"json_schema": schema})):
            return schema
    except RefusalError:
        pass
    kept = {"x-guidance": schema.get("x-guidance", {})}
    return kept | ({"type": schema["type"]} if schema.get("type") in ("object", "array") else {})


def _adapt_lark(lark: str, size: _Size) -> str:
    """Measures a grammar, and adapts the JSON schemas in it."""
    pieces, copied = [], 0
    terminal_parts: dict[str, list[str | int]] = {}  # Other terminals, and counts of branches.
    terminal, symbols, alternatives = None, 0, 0
    for kind, value, start, end in _lark_tokens(lark):
        if kind == "parameter":  # One row of the parser could get 2**64 items.
            raise RefusalError("rules with parameters (::) are not supported")
        if kind == "head":
            terminal = terminal_parts.setdefault(value, []) if value.isupper() else None
        elif kind == "%json":
            pieces += [lark[copied:start], json.dumps(_adapt_schema(value, size))]
            copied = end
        elif kind in ("string", "regex"):
            size.literal_characters += len(value)
        branches = len(_BRANCH.findall(value)) if kind in ("regex", "operator") else 0
        if terminal is not None:
            terminal.append(value if kind == "word" else branches + (value == "["))
            continue
        size.regex_branches += branches if kind == "regex" else 0
        size.choices += kind in ("head", "operator")
        symbols, alternatives = symbols + 1, alternatives + (value == "|")
    if symbols > MAX_RULE_SYMBOLS or alternatives > MAX_RULE_ALTERNATIVES:
        raise RefusalError(
            f"its rules have {symbols:,} symbols and {alternatives:,} alternatives, and the most "
            f"are {MAX_RULE_SYMBOLS:,} and {MAX_RULE_ALTERNATIVES:,}: write long lists as terminals"
        )
    size.regex_branches += _most_branches(terminal_parts)
    return "".join(pieces) + lark[copied:]


def _lark_tokens(lark: str) -> Iterator[tuple[str, Any, int, int]]:
    """The kind, the value and the span of each token that counts towards a grammar's size."""
    decoder, position = json.JSONDecoder(), 0
    while match := _LARK_TOKEN.search(lark, position):
        kind, position = str(match.lastgroup), match.end()
        if kind == "json":
            value, position = decoder.raw_decode(lark, position)
            yield match[0].strip(), value, match.end(), position
        elif kind != "comment":
            yield kind, match["name"] or match[0], *match.span()


def _most_branches(terminal_parts: dict[str, list[str | int]]) -> int:
    """The branches of the largest terminal, with those of the terminals that it is made of."""
    unseen = dict(terminal_parts)  # A terminal that contains itself is llguidance's to refuse.

    @functools.cache
    def count(name: str) -> int:
        return sum(x if isinstance(x, int) else count(x) for x in unseen.pop(name, ()))

    return max(map(count, terminal_parts), default=0)
