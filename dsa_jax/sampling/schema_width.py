"""Estimates how many items the parser holds at one position of a JSON schema's match.

The options of an `anyOf` are all followed until the text tells them apart, so their items add up.
"""

import collections
from collections.abc import Iterator
from typing import Any

from dsa_jax.errors import RefusalError
from dsa_jax.text.tool_schemas import Schema, resolve

MAX_ITEMS = 8000

_ITEMS_TO_OPEN = 3  # An object or an array.
_ITEMS_FOR_OPTIONAL_MEMBER = 4
# More than an array holds, since one token can open several arrays, and each of them fills a row.
_ITEMS_FOR_ARRAY = 64


def width_of(root: Any) -> int:
    """The items at the widest position. Refuses a schema that has too many."""
    widest, seen, pending = 0, set(), [[root]]
    while pending:
        options = _options(pending.pop(), root)
        if (key := frozenset(map(id, options))) in seen:
            continue
        seen.add(key)
        containers = list(filter(_is_container, options))
        widest = max(widest, len(options), _ITEMS_TO_OPEN * len(containers))
        for rivals in _by_opening(containers):
            widest = max(widest, sum(map(_items_inside, rivals)))
            pending += _members(rivals)
        if widest > MAX_ITEMS:
            raise RefusalError(
                f"its options overlap in {widest:,} parser items at one position, and the most is "
                f"{MAX_ITEMS:,}: begin each object of an anyOf with a required const"
            )
    return widest


def _options(schemas: list[Any], root: Any) -> list[Schema]:
    """These schemas, and all that they refer to or combine for the same value."""
    found, pending = {}, list(schemas)
    while pending:
        schema = pending.pop()
        if isinstance(schema, dict) and id(schema) not in found:
            found[id(schema)] = schema
            pending.append(resolve(schema.get("$ref"), root))
            for keyword in ("anyOf", "oneOf", "allOf"):
                pending += _held(schema, keyword, list)
    return list(found.values())


def _is_container(schema: Schema) -> bool:
    """Whether a schema itself allows an object or an array, and does not leave that to others."""
    if not schema.keys().isdisjoint(("properties", "items", "prefixItems")):
        return True
    types = _held(schema, "type", list) or [schema.get("type", "object")]
    is_left = not schema.keys().isdisjoint(("const", "enum", "$ref", "anyOf", "oneOf", "allOf"))
    return ("object" in types or "array" in types) and not is_left


def _by_opening(containers: list[Schema]) -> list[list[Schema]]:
    """Splits objects that their first property tells apart, by its name or its `const`."""
    by_name = collections.defaultdict(list)
    for schema in containers:
        name = next(iter(_held(schema, "properties", dict)), None)
        by_name[name if name in _held(schema, "required", list) else None].append(schema)
    groups, anywhere = [], by_name.pop(None, [])
    for name, named in by_name.items():
        by_tag = collections.defaultdict(list)
        for schema in named:
            by_tag[_only_text(schema["properties"][name])].append(schema)
        untagged = by_tag.pop(None, [])
        groups += [tagged + untagged for tagged in by_tag.values()] or [untagged]
    return [group + anywhere for group in groups] or [anywhere]


def _only_text(schema: Any) -> str | None:
    match schema:
        case {"const": str(text)} | {"enum": [str(text)]}:
            return text
    return None


def _items_inside(container: Schema) -> int:
    required = {x for x in _held(container, "required", list) if isinstance(x, str)}
    optional = len(_held(container, "properties", dict).keys() - required)
    optional += len(_held(container, "patternProperties", dict))
    optional += container.get("additionalProperties") is not False
    opening = _ITEMS_FOR_ARRAY if container.keys() & {"items", "prefixItems"} else _ITEMS_TO_OPEN
    return opening + _ITEMS_FOR_OPTIONAL_MEMBER * optional


def _members(rivals: list[Schema]) -> Iterator[list[Any]]:
    """For each name or index, the schemas that its value may follow."""
    by_place, anywhere = collections.defaultdict(list), list[Any]()
    for schema in rivals:
        places = [*_held(schema, "properties", dict).items()]
        for place, member in [*places, *enumerate(_held(schema, "prefixItems", list))]:
            by_place[place].append(member)
        others = [schema.get("items"), schema.get("additionalProperties")]
        others += _held(schema, "patternProperties", dict).values()
        anywhere += [x for x in others if isinstance(x, dict)]
    yield anywhere
    yield from (members + anywhere for members in by_place.values())


def _held(schema: Schema, keyword: str, kind: type) -> Any:
    """A keyword's value, or an empty one if it is of another kind, which llguidance reports."""
    value = schema.get(keyword)
    return value if isinstance(value, kind) else kind()
