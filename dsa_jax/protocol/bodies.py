"""A request's body as plain JSON, before its fields are checked."""

from collections.abc import Mapping
from typing import Any

from dsa_jax.common.files import parse_json
from dsa_jax.errors import RefusalError
from dsa_jax.text.json_text import nests_deeper_than

MAX_DEPTH = 32

# Labels, and hints that a server may pass over. Any value is accepted.
IGNORED_FIELDS = (
    "model",
    "user",
    "metadata",
    "store",
    "service_tier",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "prediction",
    "verbosity",
    "safety_identifier",
    "stream_options",
)
# Features that are not implemented, with the values that do not ask for them.
UNSUPPORTED_FIELDS: dict[str, list[Any]] = {
    "suffix": [""],
    "best_of": [1],
    "modalities": [["text"], []],
    "audio": [],
    "moderation": [],
    "web_search_options": [],
}
# Values that mean the same as leaving the field out.
_NEUTRAL_VALUES: dict[str, list[Any]] = UNSUPPORTED_FIELDS | {
    "stream": [False],
    "echo": [False],
    "seed": [-1],
    "tools": [[]],
    "tool_choice": ["auto"],
    "functions": [[]],
    "function_call": ["auto"],
}
# Values that ask for nothing, and yet override a configured default.
_OFF_VALUES = {"min_tokens": 0, "logit_bias": {}, "response_format": {"type": "text"}}


def parse_body(text: str, origin: str) -> dict[str, Any]:
    """The JSON object that is the whole of `text`. `origin` names it in errors."""
    value = parse_json(text, origin)
    if not isinstance(value, dict):
        raise RefusalError(f"{origin} must be a JSON object, not {type(value).__name__}")
    # Counting brackets is far quicker than walking a prompt of millions of token ids.
    if text.count("[") + text.count("{") > MAX_DEPTH and nests_deeper_than(value, MAX_DEPTH):
        raise RefusalError(f"{origin} nests deeper than {MAX_DEPTH} levels")
    return value


def normalize_body(body: Mapping[str, Any]) -> dict[str, Any]:
    """The body without the fields that ask for nothing.

    Batch outputs store a digest of the result, so what is dropped here must stay dropped.
    """
    return {name: x for name, x in given_fields(body).items() if x != _OFF_VALUES.get(name)}


def given_fields(body: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that can change the answer, with 12 in place of 12.0.

    A data frame writes null for a gap in a column, and then floats for that column's integers.
    """
    fields = {}
    for name, value in body.items():
        is_default = value is None or value in _NEUTRAL_VALUES.get(name, [])
        if is_default or name in IGNORED_FIELDS or _asks_nothing_in(body, name, value):
            continue
        is_whole = isinstance(value, float) and value.is_integer()
        fields[name] = int(value) if is_whole else value
    return fields


def _asks_nothing_in(body: Mapping[str, Any], name: str, value: Any) -> bool:
    """Whether a field has no effect, given the body's other fields."""
    if name == "parallel_tool_calls" or (name, value) == ("tool_choice", "none"):
        return not body.get("tools")
    if (name, value) == ("function_call", "none"):
        return not body.get("functions")
    return name == "best_of" and value == body.get("n")
