"""Shows the library's events: live bars on a terminal, a plain line per finished step in a log."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from publisher.cli.render import echo, printable
from publisher.events import Advanced, Event, Finished, Notice, Started, Step, listening
from publisher.units import format_size

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID


def _size(step: Step) -> str:
    """A small total is a count of denoising steps, or too few bytes to mention."""
    return format_size(step.total) if step.total and step.total > 1000 else ""


class _Lines:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._started: dict[Step, float] = {}

    def __call__(self, event: Event) -> None:
        with self._lock:
            self.show(event)

    def show(self, event: Event) -> None:
        match event:
            case Started(step):
                self._started[step] = time.monotonic()
            case Finished(step, succeeded) if step in self._started:
                seconds = time.monotonic() - self._started.pop(step)
                size = f"{_size(step)}, " if _size(step) else ""
                self.write(f"{step.label} ({size}{seconds:.1f} s)" if succeeded else f"{step.label}: stopped")
            case Notice(text):
                self.write(f"note: {text}")

    def write(self, line: str) -> None:
        echo(line, err=True)

    def close(self) -> None:
        pass


class _Bars(_Lines):
    """The display is live only while a step runs, so that it never fights a result or a question."""

    def __init__(self) -> None:
        super().__init__()
        self._progress: Progress | None = None
        self._tasks: dict[Step, TaskID] = {}

    def show(self, event: Event) -> None:
        match event:
            case Started(step):
                self._progress = self._progress or _start_display()
                self._tasks[step] = self._progress.add_task(
                    printable(step.label), total=step.total, size=_size(step)
                )
            case Advanced(step, amount) if self._progress and step in self._tasks:
                self._progress.advance(self._tasks[step], amount)
            case Finished(step) if self._progress and step in self._tasks:
                self._progress.remove_task(self._tasks.pop(step))
                if not self._tasks:
                    self.close()
        super().show(event)

    def write(self, line: str) -> None:
        if self._progress:
            self._progress.console.out(printable(line), highlight=False)
        else:
            super().write(line)

    def close(self) -> None:
        if self._progress:
            self._progress.stop()
            self._progress = None


def _start_display() -> "Progress":
    from rich import progress
    from rich.console import Console

    display = progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=24),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[size]}"),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=5,
        redirect_stdout=sys.stdout.isatty(),
    )
    display.start()
    return display


@contextmanager
def showing_events() -> Iterator[None]:
    display = _Bars() if sys.stderr.isatty() else _Lines()
    try:
        with listening(display):
            yield
    finally:
        display.close()
