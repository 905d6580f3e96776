"""Shows a run's progress on stderr."""

import sys
import time
from typing import Self

from rich import progress
from rich.console import Console

_SECONDS_BETWEEN_LINES = 5.0


class RunProgress:
    """A live bar on a terminal, and a line every few seconds elsewhere."""

    def __init__(self, *, shown: bool) -> None:
        self._shown, self._bar = shown, None
        if shown and sys.stderr.isatty():
            self._bar = progress.Progress(
                progress.TextColumn("{task.description}"),
                progress.BarColumn(),
                progress.TextColumn("{task.fields[counts]}"),
                progress.TimeElapsedColumn(),
                console=Console(stderr=True),
                transient=True,
                auto_refresh=False,  # its thread would compete with the one that sends
                redirect_stdout=False,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def begin(self, label: str, count: int | None, seconds: float | None) -> None:
        self._label, self._count, self._seconds = label, count, seconds
        self._next_line_at = 0.0
        if self._bar:
            for task in self._bar.task_ids:
                self._bar.remove_task(task)
            self._bar.add_task(label, total=1.0, counts="")
            self._bar.start()

    def update(self, done: int, open_now: int, failed: int, elapsed: float) -> None:
        of_all = f"/{self._count}" if self._count else ""
        counts = f"{done}{of_all} done, {open_now} open, {failed} failed"
        if self._bar:
            share = done / self._count if self._count else elapsed / (self._seconds or 1)
            self._bar.update(self._bar.task_ids[0], completed=share, counts=counts, refresh=True)
        elif self._shown and time.monotonic() >= self._next_line_at:
            self._next_line_at = time.monotonic() + _SECONDS_BETWEEN_LINES
            print(f"{self._label}: {counts}", file=sys.stderr, flush=True)
