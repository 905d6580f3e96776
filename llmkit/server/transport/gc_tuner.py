"""Keeps Python's full garbage collections out of a burst."""

import gc

_CROWD = 512  # connections; it is over at half as many
_MOST_PUT_OFF = 200  # collections of the middle generation; a full one is due after ten


class GCTuner:
    """A full collection walks every connection: 20 to 40 ms for 2,000, in which probes wait.

    It is put off while there is a crowd, but not for ever, in case the crowd stays.
    """

    def __init__(self) -> None:
        self._usual: tuple[int, int, int] | None = None  # the thresholds, during a crowd

    def adapt(self, connections: int) -> None:
        if self._usual is None and connections >= _CROWD:
            young, middle, _ = self._usual = gc.get_threshold()
            gc.set_threshold(young, middle, gc.get_count()[2] + _MOST_PUT_OFF)
        elif self._usual is not None and connections <= _CROWD // 2:
            gc.set_threshold(*self._usual)
            self._usual = None
