"""The sizes that steps are padded to for CUDA graphs, and how much that wastes."""

import bisect
import logging
from collections import Counter
from collections.abc import Sequence

log = logging.getLogger(__name__)

_INTERVAL = 10.0


def padded_sizes(wanted: Sequence[int], most_rows: int) -> tuple[int, ...]:
    """Return the wanted graph sizes in order, each capped at `most_rows`."""
    return tuple(sorted({min(rows, most_rows) for rows in wanted}))


def pad(rows: int, sizes: Sequence[int]) -> int:
    """Round `rows` up to the next of `sizes`. A step larger than all of them is not padded."""
    index = bisect.bisect_left(sizes, rows)
    return sizes[index] if index < len(sizes) else rows


class PaddingLog:
    """Logs the padding for `--cudagraph-metrics`, every ten seconds of work and at the end."""

    def __init__(self, sizes: Sequence[int], now: float) -> None:
        self._sizes, self._logged_at = sizes, now
        self._steps: Counter[int] = Counter()
        self._rows: Counter[int] = Counter()
        self._unpadded = 0
        if not sizes:
            log.info("--cudagraph-metrics has nothing to report: no step is padded to a graph.")

    def count(self, rows: int, now: float) -> None:
        if not self._sizes:
            return
        if rows > self._sizes[-1]:
            self._unpadded += 1
        else:
            self._steps[size := pad(rows, self._sizes)] += 1
            self._rows[size] += rows
        if now - self._logged_at >= _INTERVAL:
            self._logged_at = now
            self.flush()

    def flush(self) -> None:
        parts = [
            f"{steps} of {size} rows ({1 - self._rows[size] / (steps * size):.0%} padding)"
            for size, steps in sorted(self._steps.items())
        ]
        if self._unpadded:
            parts.append(f"{self._unpadded} too large for a graph")
        if parts:
            log.info("CUDA graph steps: %s", ", ".join(parts))
        self._steps, self._rows, self._unpadded = Counter(), Counter(), 0
