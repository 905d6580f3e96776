"""Decides how many tokens a draft model or head proposes. The workers fill in the tokens."""

import itertools
import operator
from weakref import WeakKeyDictionary

from llmkit.engine.scheduler.placement import Placement
from llmkit.engine.speculation.proposer import WorkerProposer

_INITIAL_ACCEPTANCE = 0.7
_RATE = 0.03  # the weight of one draft token's outcome in a moving average
# With each step the estimates drift up, so that drafting that was not worthwhile is retried.
_DRIFT_RATE, _DRIFT_TARGET = 0.0005, 0.9
_HORIZON = 256  # the most future tokens to count on, since most requests stop before their limit


class AdaptiveProposer(WorkerProposer):
    """Drafts as many tokens as the measured acceptance rates and step costs justify."""

    def __init__(self, max_drafts: int, relative_cost: float) -> None:
        """`relative_cost` is the cost of drafting a token, as a fraction of the target model's."""
        super().__init__(max_drafts)
        self._relative_cost = relative_cost
        # For each place in a draft, if the earlier tokens were accepted. A head's falls quickly.
        self._acceptance = [_INITIAL_ACCEPTANCE] * max_drafts

    def is_worthwhile(self, batch_size: int) -> bool:
        self._acceptance = [
            each + _DRIFT_RATE * max(_DRIFT_TARGET - each, 0) for each in self._acceptance
        ]
        return self._acceptance[0] > self._min_acceptance(batch_size)

    def note_outcome(self, placement: Placement, drafts: int, accepted: int) -> None:
        for index in range(min(accepted + 1, drafts)):
            self._acceptance[index] += _RATE * ((index < accepted) - self._acceptance[index])

    def _count_drafts(self, placement: Placement, room: int, batch_size: int) -> int:
        chances = itertools.accumulate(self._acceptance[:room], operator.mul)
        threshold = self._min_acceptance(batch_size)
        return sum(chance > threshold for chance in chances)

    def _min_acceptance(self, batch_size: int) -> float:
        return self.costs.min_acceptance(batch_size) + self._relative_cost


class DraftHeadProposer(AdaptiveProposer):
    """For an MTP or EAGLE3 head, which continues from the target's last hidden state."""

    def _count_drafts(self, placement: Placement, room: int, batch_size: int) -> int:
        has_run = placement.tokens_sent  # a worker has no hidden state of a request before that
        return super()._count_drafts(placement, room, batch_size) if has_run else 0


class DraftModelProposer(AdaptiveProposer):
    """For a draft model, which prefills a request only when it first drafts for it."""

    def __init__(self, max_drafts: int, relative_cost: float) -> None:
        super().__init__(max_drafts, relative_cost)
        self._caught_up: WeakKeyDictionary[Placement, int] = WeakKeyDictionary()

    def note_outcome(self, placement: Placement, drafts: int, accepted: int) -> None:
        self._caught_up[placement] = placement.scheduled
        super().note_outcome(placement, drafts, accepted)

    def _count_drafts(self, placement: Placement, room: int, batch_size: int) -> int:
        length = len(placement.request.tokens)
        unread = length - 1 - self._caught_up.get(placement, 0)
        margin = self._acceptance[0] - self._min_acceptance(batch_size)
        tokens = min(placement.end - length, _HORIZON)
        gain = tokens * margin / 2 * self.costs.token_seconds(batch_size)
        if gain < unread * self._relative_cost * self.costs.per_row:
            return 0
        return super()._count_drafts(placement, room, batch_size)
