"""Lowers the size of steps after failures that no request explains, and raises it again."""

import math

from llmkit.engine.limits import StepSize

_FIRST_HOLD, _MAX_HOLD = 30.0, 3600.0
SMALL_STEP = (
    64  # tokens; so small a step is hardly too large, so a smaller failed one counts as this
)


class Throttle:
    """The current limit on the size of steps."""

    def __init__(self, full: StepSize) -> None:
        self.full = self._size = full
        self._hold = _FIRST_HOLD
        self._raise_at = math.inf
        self._raised_at = -math.inf

    def halve(self, failed: StepSize, now: float) -> StepSize:
        """Limit steps to half of the size that failed, and return the new limit."""
        tokens = min(self._size.tokens, max(failed.tokens, SMALL_STEP)) // 2
        seqs = min(self._size.seqs, failed.seqs) // 2 if failed.seqs > 1 else self._size.seqs
        self._size = StepSize(max(tokens, 1), max(seqs, 1))
        # If raising the size brought the failure back, wait longer before the next try.
        if now - self._raised_at < _MAX_HOLD:
            self._hold = min(2 * self._hold, _MAX_HOLD)
        self._raise_at, self._raised_at = now + self._hold, -math.inf
        return self._size

    def size(self, now: float) -> StepSize:
        """Return the limit at time `now`. It doubles after each hold, up to the full size."""
        while now >= self._raise_at:
            tokens, seqs = self._size
            self._size = StepSize(min(2 * tokens, self.full.tokens), min(2 * seqs, self.full.seqs))
            self._raised_at = self._raise_at
            self._raise_at += math.inf if self._size == self.full else self._hold
        return self._size
