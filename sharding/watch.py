"""Ends all joined processes when one of them dies or fails, with a line that says which.

Left to JAX, the others would hang in a collective, or blame it for the error. So each process keeps
a connection to process 0, which names the first failure to all. A death closes a connection at
once, however busy the other threads are.

It does not import JAX, since the command line reports all of its errors through it.
"""

import atexit
import contextlib
import ctypes
import json
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from types import TracebackType
from typing import Any, NamedTuple, NoReturn

_POLL_SECONDS = 0.25
_SETTLE_SECONDS = 0.5  # For a death to be noticed, after the errors that it causes in collectives.
_PARTING_SECONDS = 3  # The longest that an ending process waits for anything.
# A host that is gone closes nothing. These notice it after 20 s, before JAX's heartbeats do.
_KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 20_000}
_DIED, _LEFT_EARLY = "died, or lost its connection", "exited while the others still had work"
_CANNOT_GO_ON = 2  # The exit status of a refusal.


class _Failure(NamedTuple):
    process: int
    what: str
    status: int = _CANNOT_GO_ON  # Every process exits with it.


_watch: "Watch | None" = None


def report_failure(reason: str, status: int, show: Callable[[], object]) -> None:
    """Calls `show`, which prints an error that this process cannot go on from.

    With several processes it does not return. All exit with `status`, and the others print
    `reason`. If another process failed first, this one names that process instead.
    """
    if _watch is not None and _watch.is_joined():
        _watch.fail(reason, status, show)
    show()


def count_joint_call() -> None:
    """Marks a call that every process makes, so that one which exits before it is noticed."""
    if _watch is not None:
        _watch.joint_calls += 1


class Watch:
    """One process's connections: to all others in process 0, and to process 0 in the others.

    A line on a connection is JSON: a `_Failure`, or at a regular exit the number of joint calls.
    """

    def __init__(self, process: int, key: str, is_joined: Callable[[], bool]) -> None:
        """`key` tells the processes of this job from other callers."""
        self.is_joined, self.joint_calls = is_joined, 0
        self._process, self._key = process, key
        self._links: dict[int, socket.socket] = {}  # The open ones, by the other end's process.
        self._calls_at_exit: dict[int, int] = {}
        self._failures: list[_Failure] = []
        self._show_own_error: Callable[[], object] | None = None

    def lead(self, listener: socket.socket, others: int) -> None:
        """Starts watching in process 0."""
        _in_background(self._accept, listener, others)
        self._start()

    def follow(self, link: socket.socket) -> None:
        """Starts watching in another process, over a connection to process 0's listener."""
        link.sendall(f"{self._key} {self._process}\n".encode())
        self._add_link(0, link)
        self._start()

    def fail(self, reason: str, status: int, show: Callable[[], object]) -> NoReturn:
        self._show_own_error = show
        self._report(_Failure(self._process, f"failed ({' '.join(reason.split())})", status))
        while True:  # Until the watching thread ends the process.
            with contextlib.suppress(KeyboardInterrupt):
                time.sleep(_PARTING_SECONDS)
                self._failures.append(_Failure(self._process, "failed", status))

    def _start(self) -> None:
        global _watch
        _watch, show_exception = self, sys.excepthook

        def on_exception(kind: type, error: BaseException, trace: TracebackType | None) -> None:
            if sys.flags.inspect or hasattr(sys, "ps1"):  # At a prompt, the process goes on.
                show_exception(kind, error, trace)
            else:
                report_failure(repr(error), 1, lambda: show_exception(kind, error, trace))

        sys.excepthook = on_exception
        # It runs before JAX's own handler, which waits for all processes.
        atexit.register(lambda: self._send(self.joint_calls))
        # When process 0 dies, XLA aborts the others within milliseconds, even with
        # `jax_enable_recoverability`, and a handler in Python would run too late. C's `sleep` as
        # the handler holds the abort for 6 s, which is the signal's number.
        libc = ctypes.CDLL(None)
        libc.signal(signal.SIGABRT, libc.sleep)
        _in_background(self._end_at_first_failure)

    # The connections

    def _accept(self, listener: socket.socket, others: int) -> None:
        with listener:
            while others:
                link, _ = listener.accept()
                if (process := self._read_greeting(link)) is None:
                    link.close()
                else:
                    self._add_link(process, link)
                    others -= 1

    def _read_greeting(self, link: socket.socket) -> int | None:
        link.settimeout(_PARTING_SECONDS)
        with contextlib.suppress(OSError, ValueError), link.makefile("rb", buffering=0) as file:
            key, process = file.readline(256).decode().split()
            if key == self._key:
                return int(process)
        return None

    def _add_link(self, process: int, link: socket.socket) -> None:
        link.settimeout(None)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        self._links[process] = link
        _in_background(self._listen, process, link)

    def _listen(self, process: int, link: socket.socket) -> None:
        message = None
        with contextlib.suppress(OSError, ValueError), link, link.makefile("rb") as lines:
            for message in map(json.loads, lines):
                if isinstance(message, int):
                    self._calls_at_exit[process] = message
                else:
                    self._failures.append(_Failure(*message))
        if message is None:
            self._failures.append(_Failure(process, _DIED))
        del self._links[process]

    def _send(self, message: _Failure | int) -> None:
        for link in list(self._links.values()):
            with contextlib.suppress(OSError):  # `_listen` sees that too.
                link.sendall(json.dumps(message).encode() + b"\n")

    def _report(self, failure: _Failure) -> None:
        """Hands a failure to process 0, which decides which one came first."""
        if self._process == 0:
            self._failures.append(failure)
        else:
            self._send(failure)

    # The end

    def _end_at_first_failure(self) -> None:
        while not self._failures:
            time.sleep(_POLL_SECONDS)
            for process, calls in list(self._calls_at_exit.items()):
                if calls < self.joint_calls:
                    self._report(_Failure(process, _LEFT_EARLY))
        time.sleep(_SETTLE_SECONDS)
        if not self.is_joined():  # The program has shut JAX's service down, and goes on alone.
            return
        failure = min(self._failures, key=lambda x: x.what not in (_DIED, _LEFT_EARLY))
        if self._process == 0:
            self._send(failure)
        _in_background(self._print_last_words, failure).join(_PARTING_SECONDS)
        # Process 0 goes last, or XLA would add its own report to each of the others' logs.
        deadline = time.monotonic() + _PARTING_SECONDS
        while self._process == 0 and self._links and time.monotonic() < deadline:
            time.sleep(0.01)
        os._exit(failure.status)  # A regular exit would wait for the devices and JAX's barrier.

    def _print_last_words(self, failure: _Failure) -> None:
        """A full pipe can block it."""
        if failure.process == self._process and self._show_own_error:
            self._show_own_error()
        else:
            print(f"dsa-jax: error: process {failure.process} {failure.what}", file=sys.stderr)
        for stream in (sys.stderr, sys.stdout):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()


def _in_background(function: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, name="dsa-jax watch", daemon=True)
    thread.start()
    return thread
