"""Finds an input line by its id. The table is on disk, so memory does not grow with the input."""

import hashlib
import sqlite3
from typing import Any, NamedTuple

from dsa_jax.errors import RefusalError

# A line's custom_id, or its number if it has none.
type LineKey = str | int


class IndexEntry(NamedTuple):
    number: int
    digest: str


class LineIndex:
    """A temporary table from each line's key to its number and digest."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")  # SQLite's name for a file that it deletes itself.
        self._execute("PRAGMA cache_size = -256")  # KiB.
        self._execute(
            "CREATE TABLE lines (key BLOB PRIMARY KEY, number INT, digest TEXT) WITHOUT ROWID"
        )

    def add(self, key: LineKey, entry: IndexEntry) -> None:
        self._execute("INSERT INTO lines VALUES (?, ?, ?)", _hashed(key), *entry)

    def get(self, key: LineKey) -> IndexEntry | None:
        found = self._execute("SELECT number, digest FROM lines WHERE key = ?", _hashed(key))
        return None if found is None else IndexEntry(*found)

    def close(self) -> None:
        self._database.close()

    def _execute(self, statement: str, *values: Any) -> tuple[Any, ...] | None:
        try:
            return self._database.execute(statement, values).fetchone()
        except sqlite3.OperationalError as error:
            raise RefusalError(
                f"cannot index the input in a temporary file ({error}): set TMPDIR to a folder "
                "with room"
            ) from None


def _hashed(key: LineKey) -> bytes:
    """An id can be as long as its line. `ascii` also keeps the id "7" apart from line 7."""
    return hashlib.sha256(ascii(key).encode()).digest()[:16]
