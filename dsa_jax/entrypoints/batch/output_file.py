"""A locked file of lines, in which no whole line is lost to a kill or a full disk."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from dsa_jax.common.files import atomic_write, remove_partial_writes
from dsa_jax.errors import RefusalError

_SYNC_SECONDS = 1.0
_FLAGS = os.O_RDWR | os.O_CREAT | os.O_APPEND


class OutputFile:
    """Opens or creates a file, and holds its lock until `close`. Failed writes raise `OSError`.

    The lock stops only other runs. So each write first checks that no other program has replaced
    the file or changed its length.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._synced_at = time.monotonic()
        try:
            self._descriptor = os.open(path, _FLAGS, 0o666)
        except OSError as error:
            raise RefusalError(f"cannot write {path}: {error.strerror}") from None
        try:
            self._lock()
        except BaseException:
            os.close(self._descriptor)
            raise
        self._size = os.fstat(self._descriptor).st_size

    def _lock(self) -> None:
        busy = RefusalError(f"another run is writing {self.path}: wait for it to end")
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_current = self._is_at_its_path()
        except BlockingIOError:
            raise busy from None
        except OSError as error:
            raise RefusalError(
                f"cannot lock {self.path} ({error.strerror}): use a file system with locks"
            ) from None
        # Another run's `replace` came between opening and locking, so this lock guards nothing.
        if not is_current:
            raise busy

    def _is_at_its_path(self) -> bool:
        return self.path.exists() and os.path.samestat(os.fstat(self._descriptor), self.path.stat())

    def check_unchanged(self) -> None:
        """Refuses to go on with a file that was edited, moved or deleted, as rows could be lost."""
        if not self._is_at_its_path() or os.fstat(self._descriptor).st_size != self._size:
            raise RefusalError(
                f"another program changed {self.path} during the run: run the same command again"
            )

    def lines(self) -> Iterator[bytes]:
        """Each line with its newline, which the last one may lack."""
        with open(self._descriptor, "rb", closefd=False) as file:
            file.seek(0)
            yield from file

    def truncate(self, size: int) -> None:
        self.check_unchanged()
        os.ftruncate(self._descriptor, size)
        self._size = size

    def append(self, data: bytes) -> None:
        """Adds all of `data`, or none if there is no room for it."""
        self.check_unchanged()
        try:
            unwritten = memoryview(data)
            while unwritten:
                unwritten = unwritten[os.write(self._descriptor, unwritten) :]
        except OSError:
            with contextlib.suppress(OSError):  # The next run also drops a partial line.
                os.ftruncate(self._descriptor, self._size)
            raise
        self._size += len(data)
        if time.monotonic() > self._synced_at + _SYNC_SECONDS:
            os.fsync(self._descriptor)
            self._synced_at = time.monotonic()

    def replace(self, lines: Iterable[bytes]) -> None:
        """Swaps the content for `lines` in one step. At every moment the path's file is locked."""
        remove_partial_writes(self.path)
        with contextlib.ExitStack() as on_failure:
            with atomic_write(self.path) as new:
                descriptor = os.open(new, _FLAGS, 0o600)
                on_failure.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                with open(descriptor, "ab", closefd=False) as file:
                    file.writelines(lines)
                self.check_unchanged()
            on_failure.pop_all()
        os.close(self._descriptor)
        self._descriptor, self._size = descriptor, os.fstat(descriptor).st_size

    def close(self) -> None:
        try:
            os.fsync(self._descriptor)
        finally:
            os.close(self._descriptor)
