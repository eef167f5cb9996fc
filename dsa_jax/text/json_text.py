"""Copies JSON that a model wrote, and mends it on the way, so that the copy always parses.

Valid JSON is copied as it is spelt. What has been copied is never taken back, so it can be
streamed. Where a limit has cut the text, the copy stays open too.
"""

import contextlib
import json
import re
from typing import Any

from dsa_jax.text.piece_reader import PieceReader, Read, Sink, read_whole
from dsa_jax.text.tags import CALL_END, CALL_START, MARK, unmarked

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}

_CLOSERS = {"{": "}", "[": "]"}
_QUOTES = '"', "'"
_ENDS = "", "<", MARK  # Outside strings, so that an unclosed bracket spares the next tag.
_BEFORE_ITEM, _AFTER_KEY = re.compile(r"[ \t\r\n,]*"), re.compile(r"[ \t\r\n:]*")
_BARE_KEY = re.compile(rf'[^:,{{}}\[\]"<{MARK}\n]*')
_BARE_VALUE = re.compile(rf'[^,{{}}\[\]"<{MARK}\n]*')
_IN_STRING = re.compile(r"""[^"'\\\x00-\x1f]*""")
_SPACES = re.compile(r" *")
_UNICODE_ESCAPE = re.compile(r"u[0-9a-fA-F]{4}")


def copy_value(reader: PieceReader, sink: Sink) -> Read[None]:
    """Passes the next value to `sink`. One that is missing is null."""
    closers: list[str] = []  # A stack and not recursion, since nothing bounds the depth.
    while not (yield from reader.is_at_cut()):
        character = yield from reader.peek()
        if is_first_item := character in _CLOSERS:
            closers.append(_CLOSERS[character])
            sink(reader.take(1))
        elif character in _QUOTES:
            yield from _copy_string(reader, sink)
        else:
            word = yield from reader.run(_BARE_VALUE)
            sink(word if (yield from reader.is_at_cut()) else _bare_value(word))
        yield from _copy_up_to_item(reader, sink, closers, is_first_item)
        if not closers:
            return
        if closers[-1] == "}":
            yield from copy_key(reader, sink)
            gap = yield from reader.run(_AFTER_KEY)
            sink(gap if gap.count(":") == 1 or (yield from reader.is_at_cut()) else ": ")


def copy_key(reader: PieceReader, sink: Sink) -> Read[None]:
    if (yield from reader.peek()) in _QUOTES:
        yield from _copy_string(reader, sink)
    else:
        sink(quoted((yield from reader.run(_BARE_KEY)).strip()))


def mended_object(text: str) -> str | None:
    """The JSON of the object that `text` starts with, closed if it was cut. None without one."""
    parts: list[str] = []
    if text.lstrip().startswith("{"):
        read_whole(text.lstrip(), lambda reader: copy_value(reader, parts.append))
    return "".join(parts) or None


def parse_object(text: str) -> dict[str, Any] | None:
    """The object that `text` spells, mended if need be. None if it spells none."""
    with contextlib.suppress(ValueError):
        value = parse_strictly(text)
        return value if isinstance(value, dict) else None
    with contextlib.suppress(ValueError):
        return parse_strictly(mended_object(text) or "")
    return None


def parse_strictly(text: str) -> Any:
    """Like `json.loads`, but all that is not JSON in valid Unicode raises `ValueError`."""
    try:
        value = json.loads(unmarked(text), parse_constant=_refuse_constant)
        json.dumps(value, ensure_ascii=False).encode()  # An escape can spell a lone surrogate.
    except RecursionError:
        raise ValueError("it nests too deeply") from None
    return value


def nests_deeper_than(value: dict[str, Any], depth: int) -> bool:
    level: list[Any] = [value]
    for _ in range(depth):
        children = (parent.values() if isinstance(parent, dict) else parent for parent in level)
        level = [x for siblings in children for x in siblings if isinstance(x, dict | list)]
        if not level:
            return False
    return True


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _copy_up_to_item(
    reader: PieceReader, sink: Sink, closers: list[str], is_first_item: bool
) -> Read[None]:
    """Copies closing brackets and a comma, until another item starts or `closers` is empty."""
    while closers:
        gap = yield from reader.run(_BEFORE_ITEM)
        character, space = (yield from reader.peek()), gap.replace(",", "")
        if character in _ENDS:
            sink(gap if (yield from reader.is_at_cut()) else "".join(reversed(closers)))
            closers.clear()
        elif character in _CLOSERS.values():
            reader.take(1)
            sink(space + closers.pop())
            is_first_item = False
        else:
            sink(space if is_first_item else gap if gap.count(",") == 1 else "," + space)
            return


def _copy_string(reader: PieceReader, sink: Sink) -> Read[None]:
    quote = reader.take(1)
    sink('"')
    while True:
        yield from reader.copy_run(_IN_STRING, sink)
        if not (yield from reader.peek()) or (yield from _is_at_call_tag(reader, "\n")):
            sink("" if (yield from reader.is_at_cut()) else '"')
            return
        character = reader.take(1)
        if character == "\\":
            sink((yield from _escape(reader)))
        elif character != quote:
            sink(quoted(character)[1:-1])
        else:
            spaces = yield from reader.run(_SPACES)
            # Any other quote is one that the model has failed to escape.
            if (yield from reader.peek()) in ",:}]\t\r\n" or (yield from _is_at_call_tag(reader)):
                sink('"' + spaces)
                return
            sink(quoted(quote)[1:-1] + spaces)


def _is_at_call_tag(reader: PieceReader, before: str = "") -> Read[bool]:
    if (yield from reader.is_at(before + CALL_END)):
        return True
    return (yield from reader.is_at(before + CALL_START))


def _escape(reader: PieceReader) -> Read[str]:
    """The JSON for a backslash that was just read, and for what it escapes."""
    character = yield from reader.peek()
    if character == "u" and _UNICODE_ESCAPE.match((yield from reader.peek(5))):
        return "\\" + reader.take(5)
    if character == "'":
        return reader.take(1)
    if character and character in '"\\/bfnrt':
        return "\\" + reader.take(1)
    return "" if (yield from reader.is_at_cut()) else "\\\\"


def _bare_value(word: str) -> str:
    """The JSON for a value without quotes: a number, a constant, or else text."""
    try:
        parse_strictly(word)
    except ValueError:
        return PYTHON_WORDS.get(word.strip() or "None") or quoted(word.strip())
    return word


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")
