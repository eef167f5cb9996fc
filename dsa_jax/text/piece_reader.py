"""Lets a parser read a text from start to end, although the text arrives in pieces.

A parser is a generator, and calls each read with `yield from`. A read yields until enough text has
arrived to decide it, so no result depends on where the text was cut.
"""

import functools
import re
from collections.abc import Callable, Collection, Generator

from dsa_jax.text.tags import marked, unmarked

type Read[T] = Generator[None, None, T]
type Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")
_LOOKAHEAD = 128  # Characters: enough for a few tags and a name.


class PieceReader:
    """The text that has arrived and is not read yet.

    Args:
        token_tags: The tags that count only where a `TagMarker` has marked them. Parsers name
            them plainly all the same. The text that is read keeps its marks.

    Attributes:
        transcript: If this is a list, all that is read is also added to it.
        position: How many characters have been read.
    """

    def __init__(self, token_tags: Collection[str] = ()) -> None:
        self.transcript: list[str] | None = None
        self.position = 0
        self._token_tags = frozenset(token_tags)
        self._text, self._index = "", 0
        self._is_complete = self._is_cut = False

    def feed(self, piece: str, is_last: bool, is_cut: bool = False) -> None:
        """With `is_cut`, a limit has ended the text before its writer did."""
        self._text, self._index = self._text[self._index :] + piece, 0
        self._is_complete, self._is_cut = is_last, is_cut

    def take(self, count: int) -> str:
        """Reads characters that are known to have arrived."""
        text = self._text[self._index : self._index + count]
        self._index += len(text)
        self.position += len(text)
        if self.transcript is not None:
            self.transcript.append(text)
        return text

    def put_back(self, text: str) -> None:
        """Makes the text that was read last unread again."""
        self._text, self._index = text + self._text[self._index :], 0
        self.position -= len(text)

    def peek(self, count: int = 1) -> Read[str]:
        """The next characters, which stay unread. There are fewer at the end of the text."""
        while len(self._text) - self._index < count and not self._is_complete:
            yield
        return self._text[self._index : self._index + count]

    def is_at_cut(self) -> Read[bool]:
        """Whether all of a text that a limit has cut is read."""
        return not (yield from self.peek()) and self._is_cut

    def match(self, pattern: re.Pattern[str]) -> Read[re.Match[str] | None]:
        r"""Matches a short way ahead, and reads nothing. Only the text's own end matches `\Z`."""
        ahead = unmarked((yield from self.peek(_LOOKAHEAD)))
        return pattern.match(ahead if len(ahead) < _LOOKAHEAD else ahead + "\0")

    def is_at(self, literal: str) -> Read[bool]:
        """Whether `literal` comes next. It stays unread."""
        literal = _with_marks(literal, self._token_tags)
        while True:
            ahead = self._text[self._index : self._index + len(literal)]
            if ahead == literal or self._is_complete or not literal.startswith(ahead):
                return ahead == literal
            yield

    def accept(self, literal: str) -> Read[bool]:
        """Reads `literal` if it comes next."""
        return (yield from self.is_at(literal)) and bool(self.take(len(literal)))

    def up_to(self, *markers: str, sink: Sink | None = None) -> Read[str | None]:
        """Passes text to `sink` up to the first marker, and returns that marker unread.

        It returns None if the text ends first. A marker may hold another only at its own end.
        """
        markers = tuple(_with_marks(marker, self._token_tags) for marker in markers)
        pattern = re.compile("|".join(map(re.escape, markers)))
        while True:
            match = pattern.search(self._text, self._index)
            end = match.start() if match else self._start_of_partial(markers)
            if (text := self.take(end - self._index)) and sink:
                sink(text)
            if match or self._is_complete:
                return unmarked(match[0]) if match else None
            yield

    def rest(self, sink: Sink) -> Read[None]:
        """Passes all the remaining text to `sink`."""
        while (yield from self.peek()):
            sink(self.take(len(self._text) - self._index))

    def copy_run(self, characters: re.Pattern[str], sink: Sink) -> Read[None]:
        """Passes text to `sink` while the pattern, a repeated class of characters, matches."""
        while (yield from self.peek()):
            match = characters.match(self._text, self._index)
            if not match or not match[0]:
                return
            sink(self.take(len(match[0])))

    def run(self, characters: re.Pattern[str]) -> Read[str]:
        """Like `copy_run`, but it returns the text."""
        parts: list[str] = []
        yield from self.copy_run(characters, parts.append)
        return "".join(parts)

    def space(self) -> Read[str]:
        """Reads white space."""
        return self.run(_SPACE)

    def _start_of_partial(self, markers: tuple[str, ...]) -> int:
        """Where the text's end could be the start of a marker. Its length if it cannot."""
        length = len(self._text)
        if not self._is_complete:
            for start in range(max(self._index, length - max(map(len, markers))), length):
                if any(marker.startswith(self._text[start:]) for marker in markers):
                    return start
        return length


def read_whole[T](text: str, parser: Callable[[PieceReader], Read[T]]) -> T:
    """What a parser returns for a text that is all there."""
    reader = PieceReader()
    reader.feed(text, is_last=True)
    return finish(parser(reader))


def finish[T](read: Read[T]) -> T:
    """The result of a read whose reader has had its last piece."""
    try:
        next(read)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("the text is not complete")


@functools.lru_cache(256)
def _with_marks(literal: str, token_tags: frozenset[str]) -> str:
    for tag in token_tags:
        literal = literal.replace(tag, marked(tag))
    return literal
