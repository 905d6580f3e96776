"""One warning for a fault, however often it shows."""

import logging
import time

logger = logging.getLogger(__name__)

# A tier that is barely coping fails and works by turns. That is one fault, and not many.
CALM_SECONDS = 10.0
FIRST_PAUSE = 0.25
LONGEST_PAUSE = 15.0


class Backoff:
    def __init__(self, all_clear: str) -> None:
        self.pause = 0.0  # before the next try; it doubles with each failure
        self._all_clear = all_clear
        self._retry_at = 0.0
        self._working_since: float | None = None

    @property
    def is_pausing(self) -> bool:
        return time.monotonic() < self._retry_at

    def fail(self, warning: str) -> None:
        if not self.pause:
            logger.warning("%s", warning)
        if not self.is_pausing:
            self.pause = min(self.pause * 2 or FIRST_PAUSE, LONGEST_PAUSE)
            self._retry_at = time.monotonic() + self.pause
        self._working_since = None

    def succeed(self) -> None:
        if not self.pause:
            return
        now = time.monotonic()
        if self._working_since is None:
            self._working_since = now
        if now - self._working_since >= CALM_SECONDS:
            self.pause = self._retry_at = 0.0
            logger.info("%s", self._all_clear)
