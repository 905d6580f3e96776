"""Exponential backoff for a failing tier, which logs one warning however often it fails."""

import logging
import time

logger = logging.getLogger(__name__)

# An overloaded tier alternates between failing and working. To report that as one fault, a fault
# counts as over only after the tier has worked for this long.
RECOVERY_SECONDS = 10.0
FIRST_PAUSE = 0.25
LONGEST_PAUSE = 15.0


class Backoff:
    """Tracks one kind of fault: when to retry, and whether its warning has been logged."""

    def __init__(self, recovery_message: str) -> None:
        self.pause = 0.0  # seconds before the next retry; doubles each time a retry fails
        self._recovery_message = recovery_message
        self._retry_at = 0.0
        self._working_since: float | None = None

    @property
    def is_pausing(self) -> bool:
        return time.monotonic() < self._retry_at

    def fail(self, warning: str) -> None:
        """Record a failure, and log `warning` if the failure starts a new fault."""
        if not self.pause:
            logger.warning("%s", warning)
        if not self.is_pausing:
            self.pause = min(self.pause * 2 or FIRST_PAUSE, LONGEST_PAUSE)
            self._retry_at = time.monotonic() + self.pause
        self._working_since = None

    def succeed(self) -> None:
        """Record a success, and end the fault once there has been no failure for long enough."""
        if not self.pause:
            return
        now = time.monotonic()
        if self._working_since is None:
            self._working_since = now
        if now - self._working_since >= RECOVERY_SECONDS:
            self.pause = self._retry_at = 0.0
            logger.info("%s", self._recovery_message)
