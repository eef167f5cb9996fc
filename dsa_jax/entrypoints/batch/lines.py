"""Reads a JSONL file as people save one, a line at a time."""

import codecs
import hashlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dsa_jax.common.files import encoding_of, parse_json
from dsa_jax.errors import RefusalError

MAX_CHARACTERS, MAX_DEPTH = 1 << 24, 32

# Text never decodes to a lone surrogate, so one marks bad bytes, and spoils only their line.
_UNDECODABLE = "\udcff"
codecs.register_error("dsa_jax.mark", lambda error: (_UNDECODABLE, getattr(error, "end", 0)))


class Input:
    def __init__(self, path: Path) -> None:
        """Reads it once, to count it and to know it again however it is saved."""
        self.path = path
        if path.exists() and not path.is_file():
            raise RefusalError(
                f"{path} is not a plain file, and a run must be able to read it again"
            )
        self.requests = self.last_line = 0
        digest = hashlib.sha256()
        for self.last_line, text in self:  # noqa: B020
            digest.update(f"{self.last_line} {text}\n".encode(errors="surrogatepass"))
            self.requests += 1
        self.digest, self._stamp = digest.hexdigest(), self._read_stamp()

    def _read_stamp(self) -> tuple[int, int] | None:
        status = self.path.stat() if self.path.exists() else None
        return (status.st_size, status.st_mtime_ns) if status else None

    def check_unchanged(self) -> None:
        if self._read_stamp() != self._stamp:
            raise RefusalError(f"{self.path} changed during the run: restore it, and run again")

    def __iter__(self) -> Iterator[tuple[int, str]]:
        """Each line that is not blank, with its number. One that is too long is cut short."""
        try:
            with self.path.open("rb") as raw:
                encoding = encoding_of(raw.read(4))
            with self.path.open(encoding=encoding, errors="dsa_jax.mark") as file:
                lines = iter(lambda: file.readline(MAX_CHARACTERS + 1), "")
                for number, line in enumerate(lines, 1):
                    if len(line) > MAX_CHARACTERS and not line.endswith("\n"):
                        next((rest for rest in lines if rest.endswith("\n")), None)
                        yield number, line
                    # Joined files have a byte-order mark at the start of each.
                    elif text := line.lstrip("\ufeff").strip():
                        yield number, text
        except OSError as error:
            raise RefusalError(f"cannot read {self.path}: {error.strerror}") from None


def parse_line(text: str) -> dict[str, Any]:
    if len(text) > MAX_CHARACTERS:
        raise RefusalError(f"it is longer than {MAX_CHARACTERS:,} characters")
    if _UNDECODABLE in text:
        raise RefusalError("it has bytes that are not text: save the file as UTF-8")
    too_deep = RefusalError(f"it nests deeper than {MAX_DEPTH} levels")
    line = parse_json(text, "it")
    if not isinstance(line, dict):
        raise RefusalError(f"it must be a JSON object, not {type(line).__name__}")
    level: list[Any] = [line]
    for _ in range(MAX_DEPTH):
        inside = (
            x for outer in level for x in (outer.values() if isinstance(outer, dict) else outer)
        )
        level = [x for x in inside if isinstance(x, dict | list)]
    if level:
        raise too_deep
    return line


class SeenIds:
    """On disk, so that memory does not grow with the input."""

    def __init__(self) -> None:
        self._table = sqlite3.connect("")
        self._table.execute("PRAGMA cache_size = -256")  # KiB.
        self._table.execute("CREATE TABLE ids (digest BLOB PRIMARY KEY, line INT) WITHOUT ROWID")

    def first_line(self, custom_id: str, line: int) -> int:
        """Where the id was first seen, which is `line` if it is new."""
        digest = hashlib.sha256(custom_id.encode(errors="surrogatepass")).digest()[:16]
        try:
            self._table.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (digest, line))
            return self._table.execute(
                "SELECT line FROM ids WHERE digest = ?", (digest,)
            ).fetchone()[0]
        except sqlite3.OperationalError as error:
            raise OSError(
                f"cannot keep the ids in a temporary file ({error}): set TMPDIR"
            ) from None

    def close(self) -> None:
        self._table.close()
