"""The output file, which is also the run's only record of what is done.

Each row's `id` names the format's version, the input, the model with its settings, and the line.
A row counts once its newline is written.
"""

import contextlib
import fcntl
import json
import os
import re
import time
from pathlib import Path
from typing import Any

from dsa_jax.entrypoints.batch.lines import Input
from dsa_jax.errors import RefusalError

_VERSION = 1
_START = b'{"id": "dsa-jax-'
_ID = re.compile(r"dsa-jax-(\d+)-([0-9a-f]{12})-([0-9a-f]{12})-(\d+)")
_SYNC_SECONDS = 1.0


class Done(bytearray):
    """A bit for each line of the input."""

    def has(self, line: int) -> bool:
        return bool(self[line >> 3] >> (line & 7) & 1)

    def add(self, line: int) -> None:
        self[line >> 3] |= 1 << (line & 7)


class Journal:
    def __init__(self, path: Path, source: Input) -> None:
        """Locks the file and reads it. Nothing in it changes before `claim`."""
        self.path, self._input = path, source.digest[:12]
        self.done, self.rows, self.failed = Done(source.last_line // 8 + 1), 0, 0
        self._model: str | None = None
        self._size, self._synced = 0, time.monotonic()
        if path.exists() and (not path.is_file() or path.samefile(source.path)):
            raise RefusalError(f"{path} is the input, or not a plain file: give another output")
        try:
            self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        except OSError as error:
            raise RefusalError(f"cannot write {path}: {error.strerror}") from None
        try:
            self._lock()
            self._read(source.last_line)
        except BaseException:
            os.close(self._file)
            raise

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RefusalError(f"another run is writing {self.path}: wait for it to end") from None
        except OSError as error:
            raise RefusalError(
                f"cannot lock {self.path} ({error.strerror}): use a file system with locks"
            ) from None

    def _read(self, last_line: int) -> None:
        with open(self._file, "rb", closefd=False) as file:
            for number, text in enumerate(file, 1):
                foreign = RefusalError(
                    f"line {number} of {self.path} was not written by dsa-jax batch: "
                    "give another output, or remove that"
                )
                # A kill leaves the start of a row, and a power cut can leave zeros after it.
                if not text.endswith(b"\n"):
                    if _START.startswith(text.rstrip(b"\0")[: len(_START)]) and (
                        number > 1 or text[0]
                    ):
                        return
                    raise foreign
                try:
                    row = json.loads(text)
                    named, failed = _ID.fullmatch(row["id"]), row["error"] is not None
                except (ValueError, KeyError, TypeError, RecursionError):
                    raise foreign from None
                if named is None:
                    raise foreign
                self._check(int(named[1]), named[2], named[3])
                if (line := int(named[4])) > last_line or self.done.has(line):
                    raise foreign
                self._count(line, failed, len(text))

    def _check(self, version: int, source: str, model: str) -> None:
        if version > _VERSION:
            raise RefusalError(f"{self.path} has version {version}, which needs a newer dsa-jax")
        if source != self._input:
            raise RefusalError(
                f"{self.path} holds the results of another input: give another output"
            )
        if self._model not in (None, model):
            raise RefusalError(
                f"{self.path} holds the results of another model, dtype, sparse plan or default "
                "sampling: restore those, or give another output"
            )
        self._model = model

    def _count(self, line: int, failed: bool, size: int) -> None:
        self.done.add(line)
        self.rows, self.failed, self._size = self.rows + 1, self.failed + failed, self._size + size

    def claim(self, model: str) -> None:
        """Raises unless the rows so far are this model's, and drops one that was cut short."""
        self._check(_VERSION, self._input, model[:12])
        os.ftruncate(self._file, self._size)

    def row_id(self, line: int) -> str:
        return f"dsa-jax-{_VERSION}-{self._input}-{self._model}-{line}"

    def write(self, line: int, row: dict[str, Any]) -> None:
        data = (json.dumps(row, allow_nan=False) + "\n").encode()
        try:
            rest = memoryview(data)
            while rest:
                rest = rest[os.write(self._file, rest) :]
            self._count(line, row["error"] is not None, len(data))
            if time.monotonic() > self._synced + _SYNC_SECONDS:
                os.fsync(self._file)
                self._synced = time.monotonic()
        except OSError as error:
            with contextlib.suppress(OSError):
                os.ftruncate(self._file, self._size)
            raise self._unwritable(error) from None

    def _unwritable(self, error: OSError) -> RefusalError:
        return RefusalError(
            f"cannot write {self.path}: {error.strerror}. Its {self.rows:,} results are kept: "
            "make room, and run the same command again"
        )

    def close(self) -> None:
        try:
            os.fsync(self._file)
        except OSError as error:
            raise self._unwritable(error) from None
        finally:
            os.close(self._file)
