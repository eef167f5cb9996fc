"""What a run remembers about lines, in forms that keep its memory small for any input."""

import hashlib
import pickle
import sqlite3
from typing import Any

from dsa_jax.errors import RefusalError

# A line's custom_id, or its number if it has none.
type LineKey = str | int


class LineSet:
    """A set of line numbers that takes one bit for each line."""

    def __init__(self, bits: bytes) -> None:
        self.bits = bytearray(bits)

    def __contains__(self, number: object) -> bool:
        return isinstance(number, int) and bool(self.bits[number // 8] & (1 << number % 8))

    def __len__(self) -> int:
        return int.from_bytes(self.bits).bit_count()

    def add(self, number: int) -> None:
        self.bits[number // 8] |= 1 << number % 8

    def remove(self, number: int) -> None:
        self.bits[number // 8] &= ~(1 << number % 8)

    def complement(self) -> "LineSet":
        return LineSet(bytes(byte ^ 0xFF for byte in self.bits))


class LineIndex[T]:
    """A temporary table from a line's key to an entry. It is on disk."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")  # SQLite's name for a file that it deletes itself.
        self._execute("PRAGMA cache_size = -256")  # KiB.
        self._execute("CREATE TABLE lines (key BLOB PRIMARY KEY, entry BLOB) WITHOUT ROWID")

    def add(self, key: LineKey, entry: T) -> None:
        self._execute("INSERT INTO lines VALUES (?, ?)", _hashed(key), pickle.dumps(entry))

    def get(self, key: LineKey) -> T | None:
        found = self._execute("SELECT entry FROM lines WHERE key = ?", _hashed(key))
        return None if found is None else pickle.loads(found[0])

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
