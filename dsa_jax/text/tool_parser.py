"""Finds tool calls in a reply, in both of Qwen's formats.

<tool_call>                                 <tool_call>
{"name": "f", "arguments": {"k": "v"}}      <function=f>
</tool_call>                                <parameter=k>
                                            v
                                            </parameter>
                                            </function>
                                            </tool_call>
"""

import dataclasses
import json
from collections.abc import Mapping

from dsa_jax.text.piece_reader import PieceReader, Read
from dsa_jax.text.tool_schemas import Schema, parameter_types, typed_json

CALL_START, CALL_END = "<tool_call>", "</tool_call>"
FUNCTION_START, FUNCTION_END = "<function=", "</function>"
PARAMETER_START, PARAMETER_END = "<parameter=", "</parameter>"


@dataclasses.dataclass
class CallPiece:
    """More of a call's `arguments`, which add up to JSON text. Only the first has the name."""

    index: int
    name: str | None
    arguments: str = ""


class ToolParser:
    """Parses one reply into its calls and its content, which is the text before them.

    A call that has no readable name stays in the content. One that the reply's end cuts short
    keeps the arguments that it had by then.

    Args:
        schemas: The JSON schema of each tool's parameters, by the tool's name.
        parallel: False drops every call but the first.
    """

    def __init__(self, schemas: Mapping[str, Schema], parallel: bool = True) -> None:
        self.num_calls = 0
        self._schemas, self._parallel = schemas, parallel
        self._reader = PieceReader()
        self._content: list[str] = []
        self._space = ""  # After the content so far. It is dropped if a call follows.
        self._pieces: list[CallPiece] = []
        self._parser = self._parse()

    def feed(self, piece: str, is_last: bool) -> tuple[str, list[CallPiece]]:
        """What the next piece of the reply adds to the content, and to the calls."""
        self._reader.feed(piece, is_last)
        next(self._parser, None)
        added = "".join(self._content), self._pieces
        self._content, self._pieces = [], []
        return added

    def _parse(self) -> Read[None]:
        reader = self._reader
        while self._parallel or not self.num_calls:
            sink = None if self.num_calls else self._add_content
            if not (yield from reader.until(CALL_START, sink=sink)):
                break
            while (yield from self._call()):
                pass
        if not self.num_calls:
            self._content.append(self._space)
        yield from reader.rest(lambda _: None)

    def _call(self) -> Read[bool]:
        """Reads what follows `<tool_call>`. True if another starts before this one is closed."""
        reader, earlier_calls = self._reader, self.num_calls
        reader.transcript = transcript = [CALL_START]
        yield from reader.skip_space()
        if (yield from reader.accept("{")):
            yield from self._json_call()
        elif (yield from reader.accept(FUNCTION_START)):
            yield from self._xml_call()
        reader.transcript = None
        if self.num_calls > earlier_calls:
            return False
        self._add_content("".join(transcript))
        marker = yield from reader.until(CALL_START, CALL_END, sink=self._add_content)
        if marker == CALL_END:
            self._add_content(marker)
        return marker == CALL_START

    def _json_call(self) -> Read[None]:
        reader, name = self._reader, None
        arguments: str | None = None  # Any that are still to be sent. None until they are met.
        while True:
            key = _json_string((yield from self._json_text()))
            if not (yield from reader.accept(":")):
                break
            yield from reader.skip_space()
            if key == "name" and name is None:
                if not (name := _json_string((yield from self._json_text()))):
                    return
                self._start_call(name)
            elif key != "arguments" or arguments is not None:
                yield from self._json_text()
            elif name and (yield from reader.peek()) == "{":
                arguments = ""
                yield from reader.json_value(self._add_arguments)
                yield from reader.skip_space()
            else:  # They come before the name, or the model has wrapped them in a string.
                text = yield from self._json_text()
                arguments = None if text in ("", "null", '""') else _json_string(text) or text
            if not (yield from reader.accept(",")):
                break
        if name and arguments is not None:
            self._add_arguments(arguments)
        elif name and (yield from reader.peek()):
            self._add_arguments("{}")

    def _json_text(self) -> Read[str]:
        """The next JSON value as it is spelt, without the white space around it."""
        parts: list[str] = []
        yield from self._reader.skip_space()
        yield from self._reader.json_value(parts.append)
        yield from self._reader.skip_space()
        return "".join(parts)

    def _xml_call(self) -> Read[None]:
        if not (name := (yield from self._xml_name())):
            return
        self._start_call(name)
        self._add_arguments("{")
        schema, separator = self._schemas.get(name, {}), ""
        markers = PARAMETER_START, FUNCTION_END, CALL_END
        while (marker := (yield from self._reader.until(*markers))) == PARAMETER_START:
            if key := (yield from self._xml_name()):
                self._add_arguments(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
                yield from self._xml_value(parameter_types(schema, key))
                separator = ", "
        if marker:
            self._add_arguments("}")

    def _xml_name(self) -> Read[str]:
        """The name that ends a tag such as `<function=f>`, or "" if the tag is not closed."""
        parts: list[str] = []
        marker = yield from self._reader.until(">", "\n", sink=parts.append)
        name = "".join(parts).strip()
        return name if marker == ">" and "<" not in name else ""

    def _xml_value(self, types: set[str]) -> Read[None]:
        reader = self._reader
        yield from reader.accept("\n")
        if types <= {"string"}:  # Then it can be passed on as it comes, which suits a long file.
            self._add_arguments('"')
            ends = "\n" + PARAMETER_END, PARAMETER_END
            if (yield from reader.until(*ends, sink=self._add_string_characters)):
                self._add_arguments('"')
            return
        parts: list[str] = []
        if "string" not in types and (yield from reader.peek()) in ("{", "["):
            yield from reader.json_value(parts.append)  # Its strings may hold the closing tag.
        if (yield from reader.until(PARAMETER_END, sink=parts.append)):
            self._add_arguments(typed_json("".join(parts).removesuffix("\n"), types))

    def _add_content(self, text: str) -> None:
        if visible := text.rstrip():
            self._content.append(self._space + visible)
            self._space = ""
        self._space += text[len(visible) :]

    def _start_call(self, name: str) -> None:
        self._pieces.append(CallPiece(self.num_calls, name))
        self.num_calls += 1

    def _add_arguments(self, text: str) -> None:
        if not text:
            return
        if not self._pieces:
            self._pieces.append(CallPiece(self.num_calls - 1, None))
        self._pieces[-1].arguments += text

    def _add_string_characters(self, text: str) -> None:
        self._add_arguments(json.dumps(text, ensure_ascii=False)[1:-1])


def _json_string(text: str) -> str | None:
    """The string that `text` spells, or None if it spells none that is valid Unicode."""
    if not text.startswith('"'):
        return None
    try:
        return json.loads(text).encode().decode()
    except ValueError:
        return None
