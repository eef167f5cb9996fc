"""Lets a parser read a text from start to end, although the text arrives in pieces.

A parser is a generator, and calls each read with `yield from`. A read yields until enough text has
arrived to decide it, so no result depends on where the text was cut.
"""

import re
from collections.abc import Callable, Generator

type Read[T] = Generator[None, None, T]
type Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")
_JSON_WORD = re.compile(r"[\w.+-]*")  # A number, true, false or null.
_IN_JSON_STRING = re.compile(r'[^"\\]*')
_BETWEEN_JSON_STRINGS = re.compile(r'[^"{}\[\]<]*')


class PieceReader:
    """The text that has arrived and is not read yet.

    Attributes:
        transcript: If this is a list, all that is read is also added to it.
    """

    def __init__(self) -> None:
        self.transcript: list[str] | None = None
        self._text, self._position, self._is_complete = "", 0, False

    def feed(self, piece: str, is_last: bool) -> None:
        self._text, self._position = self._text[self._position :] + piece, 0
        self._is_complete = is_last

    def peek(self) -> Read[str]:
        """The next character, which stays unread. It is "" at the end of the text."""
        while self._position == len(self._text) and not self._is_complete:
            yield
        return self._text[self._position : self._position + 1]

    def accept(self, literal: str) -> Read[bool]:
        """Reads `literal` if it comes next."""
        while True:
            ahead = self._text[self._position : self._position + len(literal)]
            if ahead == literal:
                self._take(len(literal))
                return True
            if self._is_complete or not literal.startswith(ahead):
                return False
            yield

    def until(self, *markers: str, sink: Sink | None = None) -> Read[str | None]:
        """Passes text to `sink` up to the first marker, then reads that marker and returns it.

        It returns None if the text ends first. A marker may hold another only at its own end.
        """
        pattern = re.compile("|".join(map(re.escape, markers)))
        while True:
            match = pattern.search(self._text, self._position)
            end = match.start() if match else self._start_of_partial(markers)
            if (text := self._take(end - self._position)) and sink:
                sink(text)
            if match:
                return self._take(len(match[0]))
            if self._is_complete:
                return None
            yield

    def rest(self, sink: Sink) -> Read[None]:
        """Passes all the remaining text to `sink`."""
        while (yield from self.peek()):
            sink(self._take(len(self._text) - self._position))

    def skip_space(self) -> Read[None]:
        yield from self._run_of(_SPACE, lambda _: None)

    def json_value(self, sink: Sink) -> Read[None]:
        """Passes one JSON value to `sink` as it is spelt, without checking it.

        A "<" outside strings ends it early, so that an unclosed bracket spares the next tag.
        """
        if (yield from self.peek()) not in ('"', "{", "["):
            yield from self._run_of(_JSON_WORD, sink)
            return
        depth = 0
        while (character := (yield from self.peek())) not in ("", "<"):
            sink(self._take(1))
            if character == '"':
                yield from self._rest_of_json_string(sink)
            else:
                depth += 1 if character in "{[" else -1
            if depth == 0:
                return
            yield from self._run_of(_BETWEEN_JSON_STRINGS, sink)

    def _rest_of_json_string(self, sink: Sink) -> Read[None]:
        while True:
            yield from self._run_of(_IN_JSON_STRING, sink)
            sink(character := self._take(1))
            if character != "\\":
                return
            yield from self.peek()
            sink(self._take(1))

    def _run_of(self, characters: re.Pattern[str], sink: Sink) -> Read[None]:
        """Reads for as long as the pattern, a repeated class of characters, matches."""
        while (yield from self.peek()):
            match = characters.match(self._text, self._position)
            if not match or not match[0]:
                return
            sink(self._take(len(match[0])))

    def _start_of_partial(self, markers: tuple[str, ...]) -> int:
        """Where the text's end could be the start of a marker. Its length if it cannot."""
        length = len(self._text)
        if not self._is_complete:
            for start in range(max(self._position, length - max(map(len, markers))), length):
                if any(marker.startswith(self._text[start:]) for marker in markers):
                    return start
        return length

    def _take(self, count: int) -> str:
        text = self._text[self._position : self._position + count]
        self._position += len(text)
        if self.transcript is not None:
            self.transcript.append(text)
        return text
