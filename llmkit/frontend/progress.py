"""Shows progress on stderr: a live bar on a terminal, and plain lines anywhere else."""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from llmkit.config.engine import DumpConfig
from llmkit.engine.stats import StartupProgress
from llmkit.util.paths import dump_folder

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 5.0

Show = Callable[[str, int, int], None]  # the label, how much is done, and the total or 0


@contextmanager
def show_start() -> Iterator[Callable[[StartupProgress], None]]:
    """Yields a callback that shows the engine's startup progress."""
    with show_steps() as show:
        yield lambda progress: show(progress.phase.capitalize(), progress.done, progress.total)


@contextmanager
def show_count(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a callback that shows how many of `total` items are done."""
    with show_steps() as show:
        show(label, 0, total)
        yield lambda done: show(label, done, total)


def show_dump_folder(config: DumpConfig) -> None:
    """Prints where dumps go. The engine logs this at INFO, which a script hides by default."""
    if not config.max_dumps or logger.isEnabledFor(logging.INFO) or sys.stderr is None:
        return
    if os.access(folder := dump_folder(config.dump_dir), os.W_OK):  # if not, the engine has warned
        print(f"Dumps of incidents go to {folder}", file=sys.stderr, flush=True)


@contextmanager
def show_steps() -> Iterator[Show]:
    """Yields a callback that shows the progress of a sequence of labelled phases."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield _Lines().show
        return
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )

    def show(label: str, done: int, total: int) -> None:
        if not bar.tasks or bar.tasks[0].description != label:
            for task in bar.task_ids:
                bar.remove_task(task)
            bar.add_task(label, total=total or None)
        bar.update(bar.task_ids[0], completed=done, total=total or None)

    with bar:
        yield show


class _Lines:
    """Prints a line for each new label, and another at intervals as its percentage grows.

    No line is printed twice, even if labels alternate, as they do when replicas start together.
    """

    def __init__(self) -> None:
        self._shown: dict[str, set[str]] = {}  # the lines of each label
        self._next_at = 0.0

    def show(self, label: str, done: int, total: int) -> None:
        now = time.monotonic()
        counted, shown = bool(done and total), self._shown.setdefault(label, set())
        line = f"{label}: {done / total:.0%}" if counted else f"{label}..."
        if shown and (not counted or line in shown or now < self._next_at):
            return
        shown.add(line)
        self._next_at = now + _SECONDS_BETWEEN_LINES
        if logger.isEnabledFor(logging.INFO):
            logger.info("%s", line)
        elif sys.stderr is not None:  # a script that has not set up logging still sees progress
            print(line, file=sys.stderr, flush=True)
