"""Reads from a tool's JSON schema which types its parameters can have.

Qwen3.5 and GLM write every value as bare text, so only the schema tells 7 from "7".
"""

import urllib.parse
from collections.abc import Mapping
from typing import Any

from dsa_jax.text.json_text import PYTHON_WORDS, parse_strictly, quoted

type Schema = Mapping[str, Any]

# A keyword of a schema inside a grammar: enforce as much of it as can be enforced.
LOOSE = "x-dsa-jax-loose"

_COMBINATORS = "anyOf", "oneOf", "allOf"
_TYPE_NAMES: dict[type, str] = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def parts_of(schema: Any, root: Schema) -> list[Schema]:
    """The schema, and all that it refers to or combines. Only references into `root` count."""
    found: dict[int, Schema] = {}
    pending = [schema]
    while pending:
        part = pending.pop()
        if not isinstance(part, Mapping) or id(part) in found:  # References can form a cycle.
            continue
        found[id(part)] = part
        pending.append(resolve(part.get("$ref"), root))
        for keyword in _COMBINATORS:
            pending += _as_list(part.get(keyword))
    return list(found.values())


def declares_parameter(root: Schema, name: str) -> bool:
    """Whether the schema has this parameter. One that lists none has them all."""
    tables = _property_tables(root)
    return not any(tables) or any(name in table for table in tables)


def parameter_types(root: Schema, name: str) -> set[str]:
    """The JSON types that a parameter may have, with "number" for integers. Empty if unknown."""
    declared = [table[name] for table in _property_tables(root) if name in table]
    types = set()
    for part in parts_of({"anyOf": declared or [root.get("additionalProperties")]}, root):
        values = [part["const"]] if "const" in part else _as_list(part.get("enum"))
        names = [x for x in _as_list(part.get("type")) if isinstance(x, str)]
        types |= {_TYPE_NAMES[type(value)] for value in values} or set(names)
        if not values and not names:
            types |= {"object"} if "properties" in part else set()
            types |= {"array"} if "items" in part else set()
    return {"number" if kind == "integer" else kind for kind in types}


def typed_json(text: str, types: set[str]) -> str:
    """A parameter's value as JSON: of one of `types` if it can be read so, and else a string.

    Without types, only an object or an array is taken for more than text.
    """
    spelling = PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        kind = _TYPE_NAMES[type(parse_strictly(spelling))]
    except ValueError:
        kind = "string"
    return spelling if kind in (types or {"object", "array"}) - {"string"} else quoted(text)


def _property_tables(root: Schema) -> list[Mapping[str, Any]]:
    tables = [part.get("properties") for part in parts_of(root, root)]
    return [table for table in tables if isinstance(table, Mapping)]


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def resolve(reference: Any, root: Schema) -> Any:
    """What a `$ref` points to inside `root`, or None."""
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    target: Any = root
    for step in urllib.parse.unquote(reference).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        if isinstance(target, list) and key.isdecimal() and len(key) < 10:
            target = target[int(key)] if int(key) < len(target) else None
        else:
            target = target.get(key) if isinstance(target, Mapping) else None
    return target
