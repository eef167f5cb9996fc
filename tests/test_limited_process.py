"""Whatever ends a call in a child process, the next call gets its own answer.

This module is also the child's program.
"""

import contextvars
import ctypes
import os
import selectors
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from dsa_jax.common.limited_process import (
    AbandonedError,
    LimitedProcess,
    LimitError,
    Limits,
    abandon_on_exit,
    serve,
)

LIMITS = Limits(cpu_seconds=0.25, memory_mib=16)


def act(what, path=None):
    if path:
        path.write_text(str(os.getpid()))
    match what:
        case "loop":
            while True:
                pass
        case "allocate":
            bytearray(64 << 20)
        case "deadlock":
            threading.Event().wait()
        case "abort":
            os.abort()
        case "fault":
            ctypes.string_at(0)
        case "exit":
            os._exit(3)
    return what


@pytest.fixture(scope="module")
def child():
    child = LimitedProcess(__name__)
    yield child
    child.stop()


@pytest.mark.parametrize(
    ("what", "error", "cause"),
    [
        ("loop", LimitError, "more than 0.25 seconds"),
        ("allocate", LimitError, "more than 16 MiB"),
        ("deadlock", LimitError, "stopped making progress"),
        ("abort", LimitError, "more than 16 MiB"),
        ("fault", LimitError, "nests too deeply"),
        ("exit", RuntimeError, "ended with status 3"),  # A bug, and not the input's fault.
    ],
)
def test_a_limit_or_a_crash_costs_only_its_own_call(child, what, error, cause):
    with pytest.raises(error, match=cause):
        child.call(LIMITS, what)
    assert child.call(LIMITS, "next") == "next"


def test_an_interrupt_leaves_no_reply_for_the_next_call(child, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(selectors.DefaultSelector, "select", interrupt)
        with pytest.raises(KeyboardInterrupt):
            child.call(LIMITS, "first")
    assert child.call(LIMITS, "second") == "second"


def test_abandoned_calls_stop_whether_they_run_or_wait(child, tmp_path):
    os.mkfifo(started := tmp_path / "started")
    with ThreadPoolExecutor(2) as pool:

        def submit(*arguments):
            return pool.submit(contextvars.copy_context().run, child.call, *arguments)

        with abandon_on_exit():
            running = submit(Limits(3600, 16), "loop", started)
            pid = int(started.read_text())
            with abandon_on_exit():
                waiting = submit(LIMITS, "never")
            assert isinstance(waiting.exception(), AbandonedError) and not running.done()
        assert isinstance(running.exception(), AbandonedError)
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)
    assert child.call(LIMITS, "next") == "next"


if __name__ == "__main__":
    serve(act)
