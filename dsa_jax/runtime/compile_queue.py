"""Compiles programs on threads: those that a step waits for, and others ahead of their use.

Lowering a program is Python's work, and holds the interpreter's lock for about a second. XLA then
compiles it without that lock. So programs are lowered one at a time, and ahead of their use only
while the thread that launches steps has time to spare.
"""

import collections
import concurrent.futures
import contextlib
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

_AHEAD_AT_ONCE = max((os.cpu_count() or 1) // 4, 1)
_PAUSE_SECONDS = 0.3  # Spare time counts from here on, since a lowering cannot be cut short.
_POLL_SECONDS = 0.05


class CompileQueue[Key: Hashable]:
    """`lower` takes a key, and returns the function that finishes compiling its program."""

    def __init__(self, lower: Callable[[Key], Callable[[], Any]], threads: int | None) -> None:
        self._lower: Callable[[Key], Callable[[], Any]] | None = lower
        self._compilers, self._lowerer = ThreadPoolExecutor(threads), ThreadPoolExecutor(1)
        self._lowering = threading.Lock()
        self._futures: dict[Key, Future[Any]] = {}
        self._ahead: collections.deque[Key] = collections.deque()
        self._spare_since: float | None = None

    def add_ahead(self, keys: Iterable[Key]) -> None:
        """These go before the keys that were added earlier."""
        self._ahead.extendleft(reversed(list(keys)))
        self._wake()

    def close(self) -> None:
        """Nothing more is lowered. Programs that XLA has begun run to their end."""
        self._lower = None

    def set_spare_time(self, has_spare_time: bool) -> None:
        if not has_spare_time:
            self._spare_since = None
        elif self._spare_since is None:
            self._spare_since = time.monotonic()
            self._wake()

    def compile(self, keys: list[Key]) -> Iterator[tuple[Key, Any]]:
        """Yields each key with its program, as they become ready."""
        self.set_spare_time(False)
        futures = {self.start(key): key for key in keys}
        self.set_spare_time(True)
        try:
            for future in concurrent.futures.as_completed(futures):
                if future.exception():  # A later call tries again.
                    del self._futures[futures[future]]
                yield futures[future], future.result()
        finally:
            self.set_spare_time(False)

    def start(self, key: Key) -> Future[Any]:
        """Lowers the program on this thread, unless that has been done."""
        if key not in self._futures:
            with self._lowering:
                if key not in self._futures and (lower := self._lower):
                    self._futures[key] = self._compilers.submit(lower(key))
        return self._futures[key]

    def _wake(self) -> None:
        if self._ahead and self._spare_since is not None:
            with contextlib.suppress(RuntimeError):  # Python is shutting down.
                self._lowerer.submit(self._work_ahead)

    def _work_ahead(self) -> None:
        """An error ends it quietly. The step that needs the program meets that error again."""
        while self._ahead and (since := self._spare_since) is not None and self._lower:
            running = [future for future in list(self._futures.values()) if not future.done()]
            if len(running) > _AHEAD_AT_ONCE or time.monotonic() < since + _PAUSE_SECONDS:
                time.sleep(_POLL_SECONDS)
            else:
                self.start(self._ahead.popleft())
