"""Counts the finished rows of a batch, and estimates the time left."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from datetime import timedelta

from llmkit.util.progress import ProgressBar

_SECONDS_BETWEEN_UPDATES = 0.25
_RECENT_SECONDS = 300.0  # the window for the rate, since files are often sorted by length


class RowCounter:
    """Counts finished rows, and estimates the time left from the recent rate."""

    def __init__(
        self, total: int, done: int, failed: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.total, self.done, self.failed, self._clock = total, done, failed, clock
        self._samples = deque([(clock(), done)])  # (time, rows done)

    def count(self, failed: bool) -> None:
        self.done += 1
        self.failed += failed

    def describe(self) -> str:
        now, samples = self._clock(), self._samples
        samples.append((now, self.done))
        while now - samples[1][0] >= _RECENT_SECONDS and samples[1][1] < self.done:
            samples.popleft()
        since, before = samples[0]
        counts = f"{self.done:,} of {self.total:,} rows, {self.failed:,} failed"
        if self.done == before or now == since:
            return counts
        pace = (self.done - before) / (now - since)
        left = timedelta(seconds=round((self.total - self.done) / pace))
        return f"{counts}, {pace:,.{1 if pace >= 1 else 3}f} rows/s, {left} left"

    async def show(self) -> None:
        """Shows progress until it is cancelled."""
        with ProgressBar(auto_refresh=False) as bar:
            while True:
                bar.show("", self.done, self.total, self.describe())
                await asyncio.sleep(_SECONDS_BETWEEN_UPDATES)
