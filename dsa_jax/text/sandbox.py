"""Renders chat templates, which are untrusted, in a child process that has limits.

Jinja's sandbox keeps a template from files and from Python, but not from looping for hours or
asking for gigabytes in one expression. A thread cannot be stopped in either case; a process can.
One child, started on first use, serves all templates and threads in turn.
"""

import atexit
import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

MAX_CPU_SECONDS = 5.0
MAX_MEMORY_MIB = 512
# A prompt's characters may be this many, and this many more for each byte that the template gets.
MAX_PROMPT_BASE = 1_000_000
MAX_PROMPT_GROWTH = 16


class TemplateError(Exception):
    """A template raised an error or went past a limit."""


class _Worker:
    """The child process. It also ends by itself when this process does, as its input closes."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Starts without a child. After a fork, the child and the lock belong to the parent."""
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, request: dict[str, Any]) -> dict[str, str]:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self.stop()
                self._process = _start_worker()
            process = self._process
            assert process.stdin and process.stdout
            try:
                with contextlib.suppress(BrokenPipeError):  # Its exit status is reported below.
                    pickle.dump(request, process.stdin)
                    process.stdin.flush()
                reply = process.stdout.readline()
            except BaseException:
                self.stop()  # After Ctrl-C, the next request would get this one's reply.
                raise
            if reply.endswith(b"\n"):
                return json.loads(reply)  # Not a pickle, which could run a template's code here.
            status = process.wait()
            self.stop()
        if status == -signal.SIGPROF:
            return {"error": f"it ran for more than {MAX_CPU_SECONDS:g} seconds"}
        raise RuntimeError(f"the process that renders chat templates ended with status {status}")

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(BrokenPipeError), process:  # Closes its pipes, and waits.
                process.kill()


def _start_worker() -> subprocess.Popen[bytes]:
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
        "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1",
        "OPENBLAS_NUM_THREADS": "1",  # NumPy's idle threads would spend the CPU time.
    }
    return subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("sandbox_worker.py")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment,
        start_new_session=True,  # Ctrl-C at a terminal is for this process to handle.
    )


_worker = _Worker()
atexit.register(_worker.stop)
os.register_at_fork(after_in_child=_worker.reset)


def render(source: str, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
    """What transformers renders from the template `source`. All data must be of built-in types."""
    data = pickle.dumps((source, messages, variables))
    reply = _worker.ask(
        {
            "data": data,
            "cpu_seconds": MAX_CPU_SECONDS,
            "memory_mib": MAX_MEMORY_MIB,
            "max_characters": MAX_PROMPT_BASE + MAX_PROMPT_GROWTH * len(data),
        }
    )
    if "error" in reply:
        raise TemplateError(reply["error"])
    return reply["prompt"]
