"""GLM's tool calls. transformers parses the arguments, so they come whole when the call ends.

<tool_call>f<arg_key>k</arg_key><arg_value>v</arg_value></tool_call>
"""

import re
from typing import Any

from dsa_jax.text.calls.format import CallFormat, CallWriter
from dsa_jax.text.json_text import quoted
from dsa_jax.text.piece_reader import PieceReader, Read
from dsa_jax.text.tags import CALL_END, CALL_START, MARK, unmarked
from dsa_jax.text.tool_schemas import parameter_types, typed_json

_KEY_START, _VALUE_END = "<arg_key>", "</arg_value>"
_NAME = re.compile(f"[^<{MARK}\n]*")
_KEY_COMES = re.compile(rf"\s*{_KEY_START}")
_VALUE_IS_OVER = re.compile(rf"{_VALUE_END}\s*({CALL_END}|{CALL_START})")
_CALL_IS_OVER = re.compile(rf"{CALL_END}\s*({CALL_END}|{CALL_START}|\Z)")

# A value runs up to the next key, so that it may hold tags, and its own may be missing or doubled.
_ARGUMENT = (
    r"<arg_key>(?P<key>[^<]*+)(?:</arg_key>\s*+|<arg_value>)++"
    r"(?P<value>.*?)(?:</arg_value>\s*+){0,2}"
    r"(?=(?:<arg_key>){1,2}[^<]*+(?:</arg_key>|<arg_value>)|\Z)"
)
_RESPONSE_TEMPLATE: dict[str, Any] = {
    "start_anchor": CALL_START,
    "defaults": {"arguments": {}},
    "fields": {"arguments": {"content": "xml-inline", "content_args": {"tag_pattern": _ARGUMENT}}},
}


def _read(reader: PieceReader, call: CallWriter) -> Read[None]:
    from transformers.utils.chat_parsing import parse_response

    name = (yield from reader.run(_NAME)).strip()
    is_named = name in call.schemas and not (yield from reader.is_at_cut())
    # Any words can follow the tag in a text about it, so a strange name needs arguments.
    if not is_named and not (name and (yield from reader.match(_KEY_COMES))):
        return
    call.start(name)
    parsed = parse_response((yield from _arguments(reader)), _RESPONSE_TEMPLATE, prefix="")
    schema = call.schemas.get(name, {})
    items = ", ".join(
        f"{quoted(key.strip())}: {typed_json(text, parameter_types(schema, key.strip()))}"
        for key, text in parsed["arguments"].items()
    )
    # A cut value must not look whole.
    call.add(
        "{" + items.removesuffix('"') if (yield from reader.is_at_cut()) else "{" + items + "}"
    )


def _arguments(reader: PieceReader) -> Read[str]:
    """The text up to the call's end. Inside a value, the tags of calls are text."""
    parts, is_in_value, is_in_quoted_call = list[str](), False, False
    markers = _KEY_START, _VALUE_END, CALL_START, CALL_END
    while marker := (yield from reader.up_to(*markers, sink=parts.append)):
        if marker in (_KEY_START, _VALUE_END):
            is_in_value = not (yield from reader.match(_VALUE_IS_OVER))
        elif is_in_quoted_call:
            is_in_quoted_call = marker != CALL_END
        elif not is_in_value or (yield from reader.match(_CALL_IS_OVER)):
            break
        else:
            is_in_quoted_call = marker == CALL_START
        parts.append(reader.take(len(marker)))
    return unmarked("".join(parts))


FORMAT = CallFormat(opening="", in_template=_KEY_START, read=_read)
