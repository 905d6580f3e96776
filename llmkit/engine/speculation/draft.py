"""Decides how many tokens a draft model proposes. The workers run it, and fill in the tokens."""

from weakref import WeakKeyDictionary

from llmkit.engine.scheduler.placement import Placement
from llmkit.engine.speculation.proposer import WorkerProposer

_INITIAL_ACCEPTANCE = 0.7
_RATE = 0.03  # the weight of one draft token's outcome in the moving average
# With each step the estimate drifts up, so that a draft model that was not worthwhile is retried.
_DRIFT_RATE, _DRIFT_TARGET = 0.0005, 0.9
_HORIZON = 256  # the most future tokens to count on, since most requests stop before their limit


class DraftModelProposer(WorkerProposer):
    """Drafts as many tokens as the measured acceptance rate and step costs justify."""

    def __init__(self, max_drafts: int, relative_cost: float) -> None:
        """`relative_cost` is the draft model's cost as a fraction of the target model's."""
        super().__init__(max_drafts)
        self._relative_cost, self._acceptance = relative_cost, _INITIAL_ACCEPTANCE
        self._caught_up: WeakKeyDictionary[Placement, int] = WeakKeyDictionary()

    def is_worthwhile(self, batch_size: int) -> bool:
        self._acceptance += _DRIFT_RATE * max(_DRIFT_TARGET - self._acceptance, 0)
        return self._acceptance > self._min_acceptance(batch_size)

    def note_outcome(self, placement: Placement, drafts: int, accepted: int) -> None:
        self._caught_up[placement] = placement.scheduled
        for index in range(min(accepted + 1, drafts)):
            self._acceptance += _RATE * ((index < accepted) - self._acceptance)

    def _count_drafts(self, placement: Placement, room: int, batch_size: int) -> int:
        threshold, length = self._min_acceptance(batch_size), len(placement.request.tokens)
        # The draft model prefills a request only when it first drafts for it. The expected gain
        # must cover that cost too.
        unread = length - 1 - self._caught_up.get(placement, 0)
        tokens = min(placement.end - length, _HORIZON)
        gain = tokens * (self._acceptance - threshold) / 2 * self.costs.token_seconds(batch_size)
        if gain < unread * self._relative_cost * self.costs.per_row:
            return 0
        return sum(self._acceptance**count > threshold for count in range(1, room + 1))

    def _min_acceptance(self, batch_size: int) -> float:
        return self.costs.min_acceptance(batch_size) + self._relative_cost
