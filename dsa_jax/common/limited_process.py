"""Runs a function on untrusted input in a child process, with limits on its time and memory.

A thread cannot be stopped, and takes the whole process with it if it crashes. A child costs only
the call that it was answering. The parent holds a `LimitedProcess`, and the child runs `serve`.
"""

import atexit
import concurrent.futures
import contextlib
import contextvars
import json
import os
import pickle
import resource
import selectors
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import psutil

_POLL_SECONDS = 0.1
_ABANDONED = contextvars.ContextVar[threading.Event | None]("abandoned", default=None)


class Limits(NamedTuple):
    """What one call may use. CPU time and not the clock's, so a busy machine refuses no more."""

    cpu_seconds: float
    memory_mib: int


class LimitError(Exception):
    """A call went past a limit. The message says which, as in "it ran for more than..."."""


class AbandonedError(Exception):
    """Nobody waits for the call's result any more. See `abandon_on_exit`."""


@contextlib.contextmanager
def abandon_on_exit() -> Iterator[None]:
    """When the block is left, calls that began inside it stop, with `AbandonedError`.

    Put it around a wait for another thread, which must run in a copy of this context.
    """
    event = threading.Event()
    token = _ABANDONED.set(event)
    try:
        yield
    finally:
        event.set()
        _ABANDONED.reset(token)


def check_abandoned() -> None:
    if (event := _ABANDONED.get()) is not None and event.is_set():
        raise AbandonedError


@contextlib.contextmanager
def holding(lock: threading.Lock) -> Iterator[None]:
    """Like `with lock`, but the wait can be abandoned."""
    while not lock.acquire(timeout=_POLL_SECONDS):
        check_abandoned()
    try:
        check_abandoned()
        yield
    finally:
        lock.release()


class LimitedProcess:
    """A child that runs `module`, from the first call on. Threads take turns in it.

    The child also ends by itself when this process does, as its input closes.
    """

    _process: subprocess.Popen[bytes] | None

    def __init__(self, module: str) -> None:
        self._module = module
        self._reset()
        atexit.register(self.stop)
        # After a fork, the child and the lock belong to the parent.
        os.register_at_fork(after_in_child=self._reset)

    def call(self, limits: Limits, *arguments: Any) -> Any:
        """What the child's function returns for these arguments."""
        request = pickle.dumps((limits, arguments))
        with holding(self._lock):
            try:
                if self._process is None or self._process.poll() is not None:
                    self._start()
                line = self._exchange(request, limits)
                if not line.endswith(b"\n"):
                    raise self._cause_of_death(limits)
            except BaseException:
                self.stop()  # Or the next call would get this one's reply.
                raise
        reply = json.loads(line)  # Not a pickle, which could run the input's code here.
        if "result" not in reply:
            raise _out_of_memory(limits)
        return reply["result"]

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(BrokenPipeError), process:  # Closes its pipes, and waits.
                process.kill()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._process = None

    def _start(self) -> None:
        self.stop()
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
            "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1",
            "OPENBLAS_NUM_THREADS": "1",  # NumPy's idle threads would spend the CPU time.
            "MALLOC_ARENA_MAX": "1",  # An arena's reserve would count as memory.
            "RUST_BACKTRACE": "0",
        }
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", self._module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            start_new_session=True,  # Ctrl-C at a terminal is for this process to handle.
        )
        # This wait is never abandoned, since the next caller needs the child too.
        self._pipes()[1].readline()

    def _pipes(self) -> tuple[IO[bytes], IO[bytes]]:
        assert self._process and self._process.stdin and self._process.stdout
        return self._process.stdin, self._process.stdout

    def _exchange(self, request: bytes, limits: Limits) -> bytes:
        """The reply's line, which is cut short if the child has died."""
        requests, replies = self._pipes()
        with contextlib.suppress(BrokenPipeError):
            requests.write(request)
            requests.flush()
        with selectors.DefaultSelector() as selector:
            selector.register(replies, selectors.EVENT_READ)
            used, idle_seconds = None, 0.0
            while not selector.select(_POLL_SECONDS):
                check_abandoned()
                # Rust can deadlock if memory runs out in a panic, and then no timer ends it.
                before, used = used, self._cpu_times()
                idle_seconds = idle_seconds + _POLL_SECONDS if used == before else 0
                if idle_seconds > 2 * limits.cpu_seconds:
                    raise LimitError("it stopped making progress")
        return replies.readline()

    def _cpu_times(self) -> object:
        assert self._process
        return psutil.Process(self._process.pid).cpu_times()

    def _cause_of_death(self, limits: Limits) -> Exception:
        assert self._process
        match -self._process.wait():
            case signal.SIGPROF:
                return LimitError(f"it ran for more than {limits.cpu_seconds:g} seconds")
            case signal.SIGABRT:  # How Rust reports that an allocation failed.
                return _out_of_memory(limits)
            case signal.SIGSEGV | signal.SIGBUS:  # The stack overflowed.
                return LimitError("it nests too deeply")
        return RuntimeError(f"{self._module} ended with status {self._process.returncode}")


def _out_of_memory(limits: Limits) -> LimitError:
    return LimitError(f"it needs more than {limits.memory_mib} MiB of memory")


def serve(function: Callable[..., Any], stack_mib: int = 8) -> None:
    """The child's main loop. `function` must return what JSON can hold."""
    # The timer's signal must end this process, whatever the thread that started it had set.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # End quietly if the parent has gone.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with_stack(stack_mib, lambda: _answer_calls(function))


def _answer_calls(function: Callable[..., Any]) -> None:
    print("ready", flush=True)
    while True:
        try:
            limits, arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            with _silenced(), _limited(limits):
                reply = {"result": function(*arguments)}
        except MemoryError:
            reply = {}
        print(json.dumps(reply), flush=True)


@contextlib.contextmanager
def _limited(limits: Limits) -> Iterator[None]:
    """Within it, more memory cannot be allocated, and more CPU time ends the process."""
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    cap = psutil.Process().memory_info().vms + limits.memory_mib * 2**20
    if sys.platform == "linux" and (soft == resource.RLIM_INFINITY or cap < soft):
        resource.setrlimit(resource.RLIMIT_AS, (cap, hard))
    signal.setitimer(signal.ITIMER_PROF, limits.cpu_seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Keeps a library's last words, which can quote the input, out of the parent's log."""
    with open(os.dup(2), "wb") as log, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(log.fileno(), 2)


_stack_size_lock = threading.Lock()


def with_stack[T](mib: int, function: Callable[[], T]) -> T:
    """Calls `function` on a stack of this size, whatever the calling thread has."""
    result = concurrent.futures.Future[T]()

    def run() -> None:
        try:
            result.set_result(function())
        except BaseException as error:
            result.set_exception(error)

    with _stack_size_lock:  # The size is a setting of the whole process.
        usual = threading.stack_size(mib << 20)
        try:
            # Not an executor's thread, which cannot start once the main thread has ended.
            threading.Thread(target=run, name="dsa-jax deep stack").start()
        finally:
            threading.stack_size(usual)
    return result.result()
