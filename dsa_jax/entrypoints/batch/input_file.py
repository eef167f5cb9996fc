"""Streams the lines of a JSONL file, however an editor or a shell saved it."""

import codecs
import functools
import hashlib
import itertools
from collections.abc import Container, Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from dsa_jax.common.files import encoding_of
from dsa_jax.entrypoints.batch import lines
from dsa_jax.entrypoints.batch.line_index import LineIndex
from dsa_jax.entrypoints.batch.lines import Line
from dsa_jax.errors import RefusalError

# With this error handler, bytes that are not text spoil only their own line.
_MARK_UNDECODABLE = "dsa_jax.mark"
codecs.register_error(
    _MARK_UNDECODABLE, lambda error: (lines.UNDECODABLE, getattr(error, "end", 0))
)

_OPENING_LINES = 100  # One of them must be a JSON object.


class IndexEntry(NamedTuple):
    """A line's number, and its two digests."""

    number: int
    digest: str
    sorted_digest: str


class InputFile:
    """A run's input. It is read twice: here to check and index it, and then to answer it.

    Attributes:
        num_requests: Lines that are not blank.
        last_number: The number of the last such line.
        digest: A hash of those lines and their numbers. Outputs of version 1 store it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.num_requests = self.last_number = 0
        self._stamp = self._read_stamp()
        if not path.is_file():
            raise RefusalError(
                f"{path} is not a plain file, and a run must be able to read it again"
            )
        self._check_is_json_lines()
        self.index = LineIndex[IndexEntry]()
        try:
            self.digest = self._scan()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.index.close()

    def lines_except(self, done: Container[int]) -> Iterator[Line]:
        """The lines whose numbers are not in `done`. Refuses to go on if the file changes."""
        for number, text in self._texts():
            if number not in done:
                self._check_unchanged()
                yield self._parse(number, text)
        self._check_unchanged()  # A file that was cut short just seems to end.

    def _check_is_json_lines(self) -> None:
        """A file in another format gets one message, and not an error row for each line."""
        texts = (text for _, text in itertools.islice(self._texts(), _OPENING_LINES))
        if (first := next(texts, None)) is None:
            return
        # Within an archive, or a JSON value that spans many lines, a line can be an object.
        opens_container = "\0" in first or first.endswith(("[", "{"))
        if opens_container or not any(map(_is_object, itertools.chain([first], texts))):
            raise RefusalError(
                f"{self.path} is not JSON Lines: write plain text with one JSON object on each "
                'line, such as {"prompt": "Hi"}'
            )

    def _scan(self) -> str:
        """Counts and indexes the lines, and returns the file's digest."""
        digest = hashlib.sha256()
        for number, text in self._texts():
            digest.update(f"{number} {text}\n".encode(errors="surrogatepass"))
            line = self._parse(number, text)
            entry = IndexEntry(number, line.digest(), line.sorted_digest())
            self.index.add(line.custom_id or number, entry)
            self.num_requests += 1
            self.last_number = number
        return digest.hexdigest()

    def _parse(self, number: int, text: str) -> Line:
        """An id belongs to the first line that has it, and any later one is an error."""
        line = lines.parse_line(number, text)
        owner = None if line.custom_id is None else self.index.get(line.custom_id)
        if owner is None or owner.number == number:
            return line
        error = f"custom_id {line.custom_id!r} is already on line {owner.number}"
        return Line(number, text, error=error, repeats=owner.number)

    def _texts(self) -> Iterator[tuple[int, str]]:
        try:
            with self.path.open("rb") as raw:
                start = raw.read(4)
            with self.path.open(encoding=encoding_of(start), errors=_MARK_UNDECODABLE) as file:
                yield from _numbered_lines(file)
        except OSError as error:
            raise self._unreadable(error) from None

    def _read_stamp(self) -> tuple[int, int]:
        try:
            status = self.path.stat()
        except OSError as error:
            raise self._unreadable(error) from None
        return status.st_size, status.st_mtime_ns

    def _check_unchanged(self) -> None:
        if self._read_stamp() != self._stamp:
            raise RefusalError(f"{self.path} changed during the run: run the same command again")

    def _unreadable(self, error: OSError) -> RefusalError:
        return RefusalError(f"cannot read {self.path}: {error.strerror}")


def _numbered_lines(file: TextIO) -> Iterator[tuple[int, str]]:
    """Each line that is not blank. One that is too long is cut just past the limit."""
    pieces = iter(functools.partial(file.readline, lines.MAX_CHARACTERS + 1), "")
    for number, piece in enumerate(pieces, 1):
        if len(piece) > lines.MAX_CHARACTERS and not piece.endswith("\n"):
            for rest in pieces:  # Skips to the line's end without holding it.
                if rest.endswith("\n"):
                    break
            yield number, piece
        # Files that were joined can have a byte-order mark at the start of each.
        elif text := piece.lstrip("\ufeff").strip():
            yield number, text


def _is_object(text: str) -> bool:
    try:
        lines.parse_object(text)
    except RefusalError:
        return False
    return True
