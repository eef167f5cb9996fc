"""Compiles programs on threads: those that a step waits for, and others ahead of their use.

Lowering a program is Python's work, and holds the interpreter's lock for about a second. XLA then
compiles it without that lock. So programs are lowered one at a time, and those that no request is
known to need only while the thread that launches steps has time to spare.
"""

import collections
import concurrent.futures
import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

_AHEAD_AT_ONCE = max((os.cpu_count() or 1) // 2, 1)
_PAUSE_SECONDS = 0.3  # Spare time counts from here on, since a lowering cannot be cut short.
_POLL_SECONDS = 0.05


@contextlib.contextmanager
def _yielding_often() -> Iterator[None]:
    """A step takes the interpreter's lock a dozen times, and would wait 5 ms for it each time."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(5e-4)
    try:
        yield
    finally:
        sys.setswitchinterval(before)


class CompileQueue[Key: Hashable]:
    """`lower` takes a key, and returns the function that finishes compiling its program."""

    def __init__(self, lower: Callable[[Key], Callable[[], Any]]) -> None:
        self._lower: Callable[[Key], Callable[[], Any]] | None = lower
        self._compilers, self._lowerer = ThreadPoolExecutor(), ThreadPoolExecutor(1)
        self._lowering = threading.Lock()
        self._futures: dict[Key, Future[Any]] = {}
        self._soon: collections.deque[Key] = collections.deque()
        self._later: collections.deque[Key] = collections.deque()
        self._spare_since: float | None = None
        self._is_awaited = False  # A caller is lowering what it waits for, which goes first.

    def add_ahead(self, keys: Iterable[Key], soon: bool) -> None:
        """These go before earlier keys. Unless they are needed `soon`, they wait for spare time."""
        new = [key for key in keys if key not in self._futures]
        (self._soon if soon else self._later).extendleft(reversed(new))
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
        try:
            self._is_awaited = True
            futures = {self.start(key): key for key in keys}
            self._is_awaited = False
            self.set_spare_time(True)
            for future in concurrent.futures.as_completed(futures):
                if future.exception():  # A later call tries again.
                    del self._futures[futures[future]]
                yield futures[future], future.result()
        finally:
            self._is_awaited = False
            self.set_spare_time(False)

    def start(self, key: Key) -> Future[Any]:
        """Lowers the program on this thread, unless that has been done."""
        if key not in self._futures:
            with self._lowering:
                if key not in self._futures and (lower := self._lower):
                    self._futures[key] = self._compilers.submit(lower(key))
        return self._futures[key]

    def _wake(self) -> None:
        if self._next_queue() is not None:
            with contextlib.suppress(RuntimeError):  # Python is shutting down.
                self._lowerer.submit(self._work_ahead)

    def _work_ahead(self) -> None:
        """An error ends it quietly. The step that needs the program meets that error again."""
        while (keys := self._next_queue()) is not None and self._lower:
            running = [future for future in list(self._futures.values()) if not future.done()]
            is_early = time.monotonic() < (self._spare_since or math.inf) + _PAUSE_SECONDS
            is_busy = self._is_awaited or len(running) > _AHEAD_AT_ONCE
            if is_busy or (is_early and keys is self._later):
                time.sleep(_POLL_SECONDS)
            else:
                with _yielding_often():
                    self.start(keys.popleft())

    def _next_queue(self) -> collections.deque[Key] | None:
        if self._soon:
            return self._soon
        return self._later if self._later and self._spare_since is not None else None
