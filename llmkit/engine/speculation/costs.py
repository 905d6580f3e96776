"""Learns from step durations how likely a draft token must be to be worth computing."""

import math

from llmkit.engine.step import Step

_RATE = 0.1  # the weight of a new measurement in the moving averages
_CLEAR_CHANGE = 8  # a change of fewer rows than this is partly lost in noise, and weighs less
# A draft token costs more than the average row: it needs logits, and steps with drafts do not
# overlap. Also, a batch lasts as long as its slowest request, so not every accepted one saves time.
_MARGIN = 1.5


class StepCostModel:
    """Models a step's duration as `fixed + rows * per_row` seconds, with one row for each token."""

    def __init__(self) -> None:
        self.fixed = self.per_row = 0.0
        self._last: tuple[int, float] | None = None

    def note(self, step: Step, seconds: float) -> None:
        """Update the model with a step's measured duration."""
        if len(step.crop_keys):  # the vision encoder's time is not the rows'
            return
        rows = int(step.lengths.sum())
        # Consecutive steps have nearly the same contexts, so the rows explain their difference.
        if self._last and (change := rows - self._last[0]):
            larger = max((rows, seconds), self._last)
            slope = min(max((seconds - self._last[1]) / change, 0), larger[1] / larger[0])
            weight = _RATE * min(abs(change) / _CLEAR_CHANGE, 1) if self.per_row else 1
            self.per_row += weight * (slope - self.per_row)
        self._last = rows, seconds
        if rows == len(step.slots) + int(step.draft_counts.sum()):  # the step only decodes
            fixed = max(seconds - rows * self.per_row, 0)
            self.fixed += (_RATE if self.fixed else 1) * (fixed - self.fixed)

    def token_seconds(self, batch_size: int) -> float:
        """Return the time per token without speculation, which is what an accepted draft saves."""
        return self.per_row + self.fixed / batch_size

    def min_acceptance(self, batch_size: int) -> float:
        """Return the acceptance probability at which a draft token starts to save time.

        It is above 1 when steps are compute-bound, so that no draft token is worthwhile.
        """
        return _MARGIN * self.per_row / self.token_seconds(batch_size) if self.per_row else math.inf
