"""Postpones Python's full garbage collections during a burst of connections."""

import gc

_BURST = 512  # connections; the burst is over at half as many
_MAX_POSTPONED = 200  # collections of the middle generation; a full one is due after ten


class GCTuner:
    """Raises the threshold for a full collection while many connections are open.

    A full collection scans every connection, which takes 20 to 40 ms for 2,000, and health probes
    wait meanwhile. It is postponed only for a limited time, in case the connections stay.
    """

    def __init__(self) -> None:
        self._usual: tuple[int, int, int] | None = None  # the thresholds, during a burst

    def adapt(self, connections: int) -> None:
        if self._usual is None and connections >= _BURST:
            young, middle, _ = self._usual = gc.get_threshold()
            gc.set_threshold(young, middle, gc.get_count()[2] + _MAX_POSTPONED)
        elif self._usual is not None and connections <= _BURST // 2:
            gc.set_threshold(*self._usual)
            self._usual = None
