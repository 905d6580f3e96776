"""Shows the rows done and the time left: a live bar on a terminal, and plain lines elsewhere."""

import asyncio
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

_SECONDS_BETWEEN_LINES = 5.0
_SECONDS_BETWEEN_FRAMES = 0.25
_RECENT_SECONDS = 300.0  # the window for the rate, since files are often sorted by length


class ProgressMeter:
    """Counts finished rows, and estimates the time left from the recent rate."""

    def __init__(
        self, total: int, done: int, failed: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.total, self.done, self.failed, self._clock = total, done, failed, clock
        self._marks = deque([(clock(), done)])

    def count(self, failed: bool) -> None:
        self.done += 1
        self.failed += failed

    def describe(self) -> str:
        now, marks = self._clock(), self._marks
        marks.append((now, self.done))
        while now - marks[1][0] >= _RECENT_SECONDS and marks[1][1] < self.done:
            marks.popleft()
        since, before = marks[0]
        counts = f"{self.done:,} of {self.total:,} rows, {self.failed:,} failed"
        if self.done == before or now == since:
            return counts
        pace = (self.done - before) / (now - since)
        left = timedelta(seconds=round((self.total - self.done) / pace))
        return f"{counts}, {pace:,.{1 if pace >= 1 else 3}f} rows/s, {left} left"

    async def show(self) -> None:
        """Shows progress until it is cancelled."""
        if sys.stderr is None or not sys.stderr.isatty():
            while True:
                await asyncio.sleep(_SECONDS_BETWEEN_LINES)
                tell(self.describe())
        with _bar(self.total) as draw:
            while True:
                draw(self.done, self.describe())
                await asyncio.sleep(_SECONDS_BETWEEN_FRAMES)


def tell(line: str) -> None:
    """Prints a line to stderr, and ignores a failure to do so."""
    if sys.stderr is not None:
        with suppress(OSError):  # a run outlives the terminal or the pipe that watched it
            print(line, file=sys.stderr, flush=True)


@contextmanager
def _bar(total: int) -> Iterator[Callable[[int, str], None]]:
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.BarColumn(20),
        progress.TextColumn("{task.description}"),
        console=Console(stderr=True),
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda done, text: bar.update(task, completed=done, description=text, refresh=True)
