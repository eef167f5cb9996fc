"""The tool calls of Qwen3.5 and later, in tags. Text values are passed on as they are written.

<tool_call>
<function=f>
<parameter=k>
v
</parameter>
</function>
</tool_call>

Nothing in a value is escaped, and models leave tags out. So a tag ends a value only if its place
and what follows it fit the format.
"""

import re
from collections.abc import Callable

from dsa_jax.text.calls.format import CallFormat, CallWriter, Untagged
from dsa_jax.text.json_text import quoted
from dsa_jax.text.piece_reader import PieceReader, Read, Sink
from dsa_jax.text.tags import CALL_END, CALL_START, MARK
from dsa_jax.text.tool_schemas import declares_parameter, parameter_types, typed_json

FUNCTION_START, FUNCTION_END = "<function=", "</function>"
PARAMETER_START, PARAMETER_END = "<parameter=", "</parameter>"

_CALL_TAGS = FUNCTION_START, FUNCTION_END, CALL_START, CALL_END
_TAGS = PARAMETER_START, PARAMETER_END, *_CALL_TAGS
_BRACKETS = "\n<", "<", "\n" + MARK, MARK
_NAME = re.compile(f"[^<{MARK}>\n]*")

_CUT_TAG = "|".join(dict.fromkeys(tag[:end] for tag in _TAGS for end in range(1, len(tag))))
_CLOSER = "|".join(PARAMETER_END[:end] for end in range(len("</p"), len(PARAMETER_END) + 1))
_CALL_IS_OVER = rf"\s*({FUNCTION_END}|{CALL_END})\s*({'|'.join(_CALL_TAGS)}|({_CUT_TAG})?\Z)"
_ENDS_AT_EDGE = re.compile(rf"\n?({_CLOSER})\s*({'|'.join(_TAGS)}|({_CUT_TAG})\n|({_CUT_TAG})?\Z)")
_ENDS_INSIDE_LINE = re.compile(rf"{PARAMETER_END}( *\n\s*{PARAMETER_START}|{_CALL_IS_OVER}|\s*\Z)")
_ENDS_WITH_CALL = re.compile(_CALL_IS_OVER)
_QUOTED_XML_CALL = re.compile(rf"\n?{FUNCTION_START}[^<>\n]+>\n")
_QUOTED_JSON_CALL = re.compile(rf"\n?{CALL_START}\s*\{{")
_NEXT_PARAMETER = re.compile(rf"(\n|{PARAMETER_END})?{PARAMETER_START}(?P<key>[^<>\n]+)>")


def _read(reader: PieceReader, call: CallWriter) -> Read[None]:
    if not (name := (yield from _name_in(FUNCTION_START, reader))):
        return
    call.start(name)
    call.add("{")
    yield from _skip_repeats(f"{FUNCTION_START}{name}>", reader)
    schema, keys = call.schemas.get(name, {}), set[str]()

    def is_due(key: str) -> bool:
        return key not in keys and declares_parameter(schema, key)

    while (yield from reader.up_to(PARAMETER_START, *_CALL_TAGS)) == PARAMETER_START:
        if key := (yield from _name_in(PARAMETER_START, reader)):
            call.add(f"{', ' if keys else ''}{quoted(key)}: ")
            keys.add(key)
            yield from _read_value(reader, call, key, parameter_types(schema, key), is_due)
    if not (yield from reader.is_at_cut()):
        call.add("}")
    yield from reader.accept(FUNCTION_END)


def _name_in(tag_start: str, reader: PieceReader) -> Read[str]:
    """Reads a tag such as `<function=f>`, and returns its name. Without one, it returns ""."""
    reader.take(len(tag_start))
    name = (yield from reader.run(_NAME)).strip()
    return name if (yield from reader.accept(">")) or (yield from reader.is_at("\n")) else ""


def _skip_repeats(tag: str, reader: PieceReader) -> Read[None]:
    while (yield from reader.accept(tag)) or (yield from reader.accept("\n" + tag)):
        pass


def _read_value(
    reader: PieceReader, call: CallWriter, key: str, types: set[str], is_due: Callable[[str], bool]
) -> Read[None]:
    def copy(sink: Sink) -> Read[object]:
        if call.is_well_formed:
            return reader.up_to("\n" + PARAMETER_END, sink=sink)
        return _copy_value(reader, sink, has_own_lines, is_due)

    if not call.is_well_formed:
        yield from _skip_repeats(f"{PARAMETER_START}{key}>", reader)
    has_own_lines = yield from reader.accept("\n")
    may_be_json = types != {"string"} if types else (yield from reader.peek()) in "{["
    if may_be_json:
        parts: list[str] = []
        yield from copy(parts.append)
        text = "".join(parts)
        call.add(quoted(text)[:-1] if (yield from reader.is_at_cut()) else typed_json(text, types))
    else:  # Text is passed on as it comes, which suits a long file.
        call.add('"')
        yield from copy(lambda text: call.add(quoted(text)[1:-1]))
        call.add("" if (yield from reader.is_at_cut()) else '"')


def _copy_value(
    reader: PieceReader, sink: Sink, has_own_lines: bool, is_due: Callable[[str], bool]
) -> Read[None]:
    """Passes a value to `sink`. `is_due` says whether a parameter can still come in this call."""
    start = reader.position
    while marker := (yield from reader.up_to(*_BRACKETS, sink=sink)):
        starts_line = marker.startswith("\n") or (has_own_lines and reader.position == start)
        if (yield from _ends_value(reader, starts_line or not has_own_lines, is_due)):
            return
        if starts_line and (yield from reader.match(_QUOTED_XML_CALL)):
            yield from _copy_quoted_call(reader, sink, FUNCTION_END)
        elif starts_line and (yield from reader.match(_QUOTED_JSON_CALL)):
            yield from _copy_quoted_call(reader, sink, CALL_END)
        else:
            sink(reader.take(len(marker)))


def _ends_value(reader: PieceReader, is_at_edge: bool, is_due: Callable[[str], bool]) -> Read[bool]:
    """Whether the next tag ends a value: its own, or a later one if that is left out.

    A tag is at the edge if it stands where the format has one: at the start of a line, or anywhere
    in a call that is written on one line.
    """
    for pattern in (_ENDS_AT_EDGE, _ENDS_WITH_CALL) if is_at_edge else (_ENDS_INSIDE_LINE,):
        if (yield from reader.match(pattern)):
            return True
    following = yield from reader.match(_NEXT_PARAMETER)
    if following is None or not (is_at_edge or following[0].startswith(PARAMETER_END)):
        return False
    return is_due(following["key"].strip())


def _copy_quoted_call(reader: PieceReader, sink: Sink, end_tag: str) -> Read[None]:
    """Passes on a call inside a value, as in a file about tool calls."""
    if (yield from reader.up_to(end_tag, sink=sink)):
        sink(reader.take(len(end_tag)))
        if (yield from reader.is_at("\n" + CALL_END)):
            sink(reader.take(len("\n" + CALL_END)))


FORMAT = CallFormat(
    opening=FUNCTION_START,
    in_template=FUNCTION_START,
    read=_read,
    untagged=Untagged(FUNCTION_START, re.compile(rf"{FUNCTION_START}([^<>\n]*)>")),
)
