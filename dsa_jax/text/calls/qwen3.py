"""Qwen3's tool calls, which are JSON. Arguments are passed on as they are written.

<tool_call>
{"name": "f", "arguments": {"k": "v"}}
</tool_call>
"""

import contextlib
import re
from collections.abc import Callable

from dsa_jax.text.calls.format import CallFormat, CallWriter, Untagged
from dsa_jax.text.json_text import copy_key, copy_value, mended_object, parse_strictly
from dsa_jax.text.piece_reader import PieceReader, Read, Sink

_ARGUMENT_KEYS = "arguments", "parameters"  # Models slip into the word of the tool's schema.


def _read(reader: PieceReader, call: CallWriter) -> Read[None]:
    name: str | None = None
    unsent: str | None = None  # Arguments. None until they are met.
    reader.take(1)
    while True:
        key = _string((yield from _json(reader, copy_key)))
        if not (yield from reader.accept(":")):
            break
        yield from reader.space()
        if key == "name" and name is None:
            if not (name := _string((yield from _json(reader, copy_value)))):
                return
            call.start(name)
        elif key not in _ARGUMENT_KEYS or unsent is not None:
            yield from _json(reader, copy_value)
        elif name and (yield from reader.peek()) == "{":
            unsent = ""
            yield from copy_value(reader, call.add)
            yield from reader.space()
        else:  # They come before the name, or the model has wrapped them in a string.
            unsent = _unwrapped((yield from _json(reader, copy_value)))
        if not (yield from reader.accept(",")) and not (yield from reader.is_at('"')):
            break
    if name and unsent is not None:
        call.add(unsent)
    elif name and not (yield from reader.is_at_cut()):
        call.add("{}")
    yield from reader.accept("}")


def _json(reader: PieceReader, copy: Callable[[PieceReader, Sink], Read[None]]) -> Read[str]:
    """The next key or value, without the white space around it."""
    parts: list[str] = []
    yield from reader.space()
    yield from copy(reader, parts.append)
    yield from reader.space()
    return "".join(parts).strip()


def _unwrapped(arguments: str) -> str | None:
    if arguments in ("", "null", '""'):
        return None
    return mended_object(_string(arguments) or "") or arguments


def _string(json_text: str) -> str | None:
    """None unless the JSON is a whole string."""
    with contextlib.suppress(ValueError):
        if json_text.startswith('"'):
            return parse_strictly(json_text)
    return None


FORMAT = CallFormat(
    opening="{",
    in_template="arguments",
    read=_read,
    untagged=Untagged('{"name"', re.compile(r'\{"name": ?"([^"]*)"'), needs_end_tag=True),
)
