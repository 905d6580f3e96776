"""Learns from the steps' durations how likely a guess must be to be worth its row."""

import math

from llmkit.engine.step import Step

_RATE = 0.1  # at which a new duration displaces the old ones
_CLEAR_CHANGE = 8  # rows; the effect of fewer is partly lost in noise
# A guess costs more than the average row: it needs logits, and steps with guesses do not overlap.
# And a batch lasts as long as its slowest request, so not every right guess saves a step's share.
_MARGIN = 1.5


class StepCostModel:
    """A step takes `fixed + rows * per_row` seconds."""

    def __init__(self) -> None:
        self.fixed = self.per_row = 0.0
        self._last: tuple[int, float] | None = None

    def note(self, step: Step, seconds: float) -> None:
        rows = int(step.lengths.sum())
        # Neighbouring steps have much the same contexts, so their difference is the rows'.
        if self._last and (change := rows - self._last[0]):
            most = max((rows, seconds), self._last)
            slope = min(max((seconds - self._last[1]) / change, 0), most[1] / most[0])
            weight = _RATE * min(abs(change) / _CLEAR_CHANGE, 1) if self.per_row else 1
            self.per_row += weight * (slope - self.per_row)
        self._last = rows, seconds
        if rows == len(step.slots) + int(step.draft_counts.sum()):  # no prompt is in it
            fixed = max(seconds - rows * self.per_row, 0)
            self.fixed += (_RATE if self.fixed else 1) * (fixed - self.fixed)

    def token_seconds(self, requests: int) -> float:
        """What a token takes without guesses, and so what a right guess saves."""
        return self.per_row + self.fixed / requests

    def least_chance(self, requests: int) -> float:
        """Over 1 where steps are bound by arithmetic, and no guess can pay."""
        return _MARGIN * self.per_row / self.token_seconds(requests) if self.per_row else math.inf
