"""The program that `sandbox` starts. It reads pickled requests, and answers each in a JSON line."""

import contextlib
import json
import pickle
import resource
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any

import psutil

MAX_ERROR_CHARACTERS = 1000


def main() -> None:
    # transformers imports torch wherever it is installed, which takes seconds and is not needed.
    sys.modules["torch"] = None  # type: ignore[assignment]
    from transformers.utils.chat_template_utils import render_jinja_template

    # The timer's signal must end this process, whatever the thread that started it had set.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # End quietly if the parent has gone.
    while True:
        try:
            request = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        print(json.dumps(_answer(render_jinja_template, **request)), flush=True)


def _answer(
    render: Callable[..., Any],
    data: bytes,
    cpu_seconds: float,
    memory_mib: int,
    max_characters: int,
) -> dict[str, str]:
    source, messages, variables = pickle.loads(data)
    with _limits(cpu_seconds, memory_mib):
        try:
            [prompt], _ = render(conversations=[messages], chat_template=source, **variables)
        except MemoryError:
            return {"error": f"it needs more than {memory_mib} MiB of memory"}
        except Exception as error:  # A template can provoke any.
            return {"error": str(error)[:MAX_ERROR_CHARACTERS] or type(error).__name__}
    if len(prompt) > max_characters:
        return {"error": f"it wrote {len(prompt)} characters, and the limit is {max_characters}"}
    return {"prompt": prompt}


@contextlib.contextmanager
def _limits(cpu_seconds: float, memory_mib: int) -> Iterator[None]:
    """Within it, more memory raises `MemoryError`, and more CPU time ends the process."""
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    cap = psutil.Process().memory_info().vms + memory_mib * 2**20
    if sys.platform == "linux" and (soft == resource.RLIM_INFINITY or cap < soft):
        resource.setrlimit(resource.RLIMIT_AS, (cap, hard))
    # CPU time and not the clock's, so that a busy machine refuses nothing more.
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


if __name__ == "__main__":
    main()
