"""Shows progress on stderr: a live bar on a terminal, and plain lines anywhere else."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    import rich.progress

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 5.0

ShowProgress = Callable[[str, int, int], None]  # the label, how much is done, and the total or 0


class ProgressBar:
    """Shows the progress of one labelled phase at a time.

    Without a terminal, it prints a line when a phase begins, and then at most one every few
    seconds. With `auto_refresh`, a thread redraws the bar between calls to `show`.
    """

    def __init__(self, *, enabled: bool = True, auto_refresh: bool = True) -> None:
        self._enabled, self._auto_refresh = enabled, auto_refresh
        is_terminal = sys.stderr is not None and sys.stderr.isatty()
        self._bar = _make_bar(auto_refresh) if enabled and is_terminal else None
        self._printed_labels: set[str] = set()
        self._printed_percentages: set[str] = set()
        self._next_line_at = time.monotonic() + _SECONDS_BETWEEN_LINES

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def show(self, label: str, done: float, total: float, status: str = "") -> None:
        """Report progress. `total` is 0 if it is unknown, and `status` replaces the percentage."""
        percentage = f"{done / total:.0%}" if done and total else ""
        if self._bar:
            self._draw(self._bar, label, done, total, status or percentage)
        elif self._enabled:
            self._print_if_due(label, percentage, status)

    def _draw(
        self, bar: "rich.progress.Progress", label: str, done: float, total: float, status: str
    ) -> None:
        if not bar.tasks or bar.tasks[0].description != label:
            for task in bar.task_ids:
                bar.remove_task(task)
            bar.add_task(label, total=total or None, status=status)
            bar.start()
        bar.update(bar.task_ids[0], completed=done, total=total or None, status=status)
        if not self._auto_refresh:
            bar.refresh()

    def _print_if_due(self, label: str, percentage: str, status: str) -> None:
        now = time.monotonic()
        # Labels alternate when replicas start together, so remember all that were printed.
        is_new_phase = bool(label) and label not in self._printed_labels
        if not is_new_phase and now < self._next_line_at:
            return
        if status:
            line = f"{label}: {status}" if label else status
        elif percentage and (line := f"{label}: {percentage}") not in self._printed_percentages:
            self._printed_percentages.add(line)
        elif is_new_phase:
            line = f"{label}..."
        else:
            return
        self._printed_labels.add(label)
        self._next_line_at = now + _SECONDS_BETWEEN_LINES
        if logger.isEnabledFor(logging.INFO):
            logger.info("%s", line)
        else:  # a script that has not set up logging still sees progress
            print_status(line)


@contextmanager
def show_count(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a callback that shows how many of `total` items are done."""
    with ProgressBar() as bar:
        bar.show(label, 0, total)
        yield lambda done: bar.show(label, done, total)


def print_status(line: str) -> None:
    """Print a line to stderr, and ignore a failure to do so."""
    if sys.stderr is not None:
        with suppress(OSError):  # a long run may outlive its terminal or pipe
            print(line, file=sys.stderr, flush=True)


def _make_bar(auto_refresh: bool) -> "rich.progress.Progress":
    from rich import progress  # slow to import, and only a terminal needs it
    from rich.console import Console

    return progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TextColumn("{task.fields[status]}", markup=False),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        auto_refresh=auto_refresh,
        redirect_stdout=False,
    )
