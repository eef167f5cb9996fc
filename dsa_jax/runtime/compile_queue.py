"""Compiles programs on threads: those that a step waits for, and others ahead of their use.

A program is first lowered, which holds the interpreter's lock for seconds. So only a caller that
waits for one lowers it here, and the rest are lowered in child processes.
"""

import collections
import concurrent.futures
import contextlib
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from dsa_jax.common.warn import warn

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
_AHEAD_AT_ONCE = max(_CORES // 2, 1)
_CHILDREN = min(max(_CORES // 4, 1), 4)  # Each takes 0.7 GB, and feeds about three compilers.

# Lowers a program, and returns the function that finishes compiling it.
type Lower[Key] = Callable[[Key], Callable[[], Any]]


class CompileQueue[Key: Hashable]:
    """`lower` works in this process. Inside `child()`, the function that it gives works in one."""

    def __init__(
        self, lower: Lower[Key], child: Callable[[], contextlib.AbstractContextManager[Lower[Key]]]
    ) -> None:
        self._lower: Lower[Key] | None = lower
        self._child: Callable[[], contextlib.AbstractContextManager[Lower[Key]]] | None = child
        self._compilers, self._changed = ThreadPoolExecutor(), threading.Condition()
        self._futures: dict[Key, Future[Any]] = {}
        self._ahead: collections.deque[Key] = collections.deque()
        self._threads: list[threading.Thread] = []

    def add_ahead(self, keys: Iterable[Key]) -> None:
        """These go before earlier keys."""
        with self._changed:
            self._ahead.extendleft(reversed([key for key in keys if key not in self._futures]))
            while self._child and len(self._threads) < min(_CHILDREN, len(self._ahead)):
                # A daemon, so that no exit waits for a lowering. It only waits and reads pipes.
                self._threads.append(threading.Thread(target=self._work_ahead, daemon=True))
                self._threads[-1].start()

    def close(self) -> None:
        """Nothing more is lowered. Programs that XLA has begun run to their end."""
        self._lower = self._child = None
        self._notify()

    def compile(self, keys: list[Key]) -> Iterator[tuple[Key, Any]]:
        """Yields each key with its program, as they become ready."""
        futures = {self.start(key): key for key in keys}
        for future in concurrent.futures.as_completed(futures):
            if future.exception():  # A later call tries again.
                del self._futures[futures[future]]
            yield futures[future], future.result()

    def start(self, key: Key) -> Future[Any]:
        """Lowers the program on this thread, unless that has begun elsewhere."""
        assert self._lower is not None
        future = Future[Any]()
        try:
            if self._futures.setdefault(key, future) is future:
                self._finish(future, self._lower(key))
        except BaseException:  # Such as Ctrl-C. Nothing may wait for this future.
            if self._futures.get(key) is future:
                del self._futures[key]
            raise
        return self._futures[key]

    def _finish(self, future: Future[Any], finish: Callable[[], Any]) -> None:
        def run() -> None:
            try:
                future.set_result(finish())
            except BaseException as error:
                future.set_exception(error)
            self._notify()

        self._compilers.submit(run)

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _work_ahead(self) -> None:
        job = None
        try:
            with (self._child or contextlib.nullcontext)() as lower:
                while lower and (job := self._next_job()):
                    self._finish_ahead(job[1], lower(job[0]))
        except Exception as error:
            is_news, self._child = self._child is not None, None
            if job and (own := self._lower):  # A step may be waiting for it.
                self._finish_ahead(job[1], lambda: own(job[0])())
            if is_news:  # Last, since a filter can make a warning raise.
                warn(f"programs now compile only when a step needs them: {error!r}")

    def _finish_ahead(self, future: Future[Any], finish: Callable[[], Any]) -> None:
        with contextlib.suppress(RuntimeError):  # Python is shutting down.
            self._finish(future, finish)

    def _next_job(self) -> tuple[Key, Future[Any]] | None:
        """Waits for a free compiler. With no job left, the calling thread must end."""
        with self._changed:
            while self._child and self._ahead:
                if sum(not x.done() for x in list(self._futures.values())) > _AHEAD_AT_ONCE:
                    self._changed.wait()
                    continue
                key, future = self._ahead.popleft(), Future[Any]()
                if self._futures.setdefault(key, future) is future:
                    return key, future
            self._threads.remove(threading.current_thread())
            return None
