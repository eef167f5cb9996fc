"""Progress bars on stderr."""

import contextlib
from collections.abc import Callable, Iterator

import rich.console
import rich.progress


class Progress:
    """Bars that vanish when done, and never appear unless stderr is a terminal."""

    def __init__(self, enabled: bool) -> None:
        console = rich.console.Console(stderr=True)
        self.visible = enabled and console.is_terminal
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
    def task(self, description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
        """Yields a function that takes the amount done so far. Tasks can nest."""
        task = self._bars.add_task(description, total=total)
        self._bars.start()
        try:
            yield lambda done: self._bars.update(task, completed=done)
        finally:
            self._bars.remove_task(task)
            if not self._bars.task_ids and self.visible:
                self._bars.stop()
