"""Progress bars on stderr."""

import contextlib
import datetime
import sys
import time
from collections.abc import Callable, Iterator

import rich.console
import rich.progress

_LOG_SECONDS = 60


class Progress:
    """Bars that vanish when done, and never appear unless stderr is a terminal."""

    def __init__(self, enabled: bool) -> None:
        console = rich.console.Console(stderr=True)
        self.enabled, self.visible = enabled, enabled and console.is_terminal
        self._bars = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.TaskProgressColumn(),
            rich.progress.TimeElapsedColumn(),
            console=console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not self.visible,
        )

    @contextlib.contextmanager
    def task(self, description: str, total: int | None = None) -> Iterator[Callable[..., None]]:
        """Yields a function that takes the amount done so far. Tasks can nest."""
        task = self._bars.add_task(description, total=total)
        self._bars.start()
        try:
            yield lambda done, **changes: self._bars.update(task, completed=done, **changes)
        finally:
            self._bars.remove_task(task)
            if not self._bars.task_ids and self.visible:
                self._bars.stop()

    @contextlib.contextmanager
    def requests(self, total: int, earlier: int) -> Iterator[Callable[[int, float], None]]:
        """Yields a function that takes the requests done and the tokens a second.

        Where no bar can show, as in a job's log, it prints a line a minute.
        """
        start = logged = time.monotonic()
        with self.task("Requests", total) as advance:

            def report(done: int, rate: float) -> None:
                nonlocal logged
                now, text = (
                    time.monotonic(),
                    f"{done:,} of {total:,} requests, {rate:,.0f} tokens/s",
                )
                if done > earlier:
                    left = round((now - start) * (total - done) / (done - earlier))
                    text += f", {datetime.timedelta(seconds=left)} left"
                advance(done, description=text)
                if self.enabled and not self.visible and now > logged + _LOG_SECONDS:
                    print(text, file=sys.stderr, flush=True)
                    logged = now

            yield report
