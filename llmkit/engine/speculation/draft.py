"""Decides how far a draft model guesses. The workers run it, and fill in the tokens."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from llmkit.engine.scheduler.placement import Placement
from llmkit.engine.speculation.proposer import Proposer

_FIRST_CHANCE, _HOPE = 0.7, 0.9
_RATE = 0.03
_RECOVERY = 0.0005  # each time that it is asked; so a draft model that did not pay is tried again
_HORIZON = 256  # tokens; most requests stop long before their limit


class DraftModelProposer(Proposer):
    def __init__(self, most: int, share: float) -> None:
        """`share` is the draft model's cost, as a part of the target's."""
        super().__init__(most)
        self._share, self._chance = share, _FIRST_CHANCE
        self._caught_up: WeakKeyDictionary[Placement, int] = WeakKeyDictionary()

    def is_worthwhile(self, requests: int) -> bool:
        self._chance += _RECOVERY * max(_HOPE - self._chance, 0)
        return self._chance > self._least_chance(requests)

    def note_outcome(self, placement: Placement, drafts: int, accepted: int) -> None:
        self._caught_up[placement] = placement.scheduled
        for index in range(min(accepted + 1, drafts)):
            self._chance += _RATE * ((index < accepted) - self._chance)

    def _guess(self, placement: Placement, room: int, requests: int) -> Sequence[int]:
        least, length = self._least_chance(requests), len(placement.request.tokens)
        # The draft model reads a request only once it guesses for it, and that must pay too.
        unread = length - 1 - self._caught_up.get(placement, 0)
        tokens = min(placement.end - length, _HORIZON)
        gain = tokens * (self._chance - least) / 2 * self.costs.token_seconds(requests)
        if gain < unread * self._share * self.costs.per_row:
            return ()
        return [0] * sum(self._chance**count > least for count in range(1, room + 1))

    def _least_chance(self, requests: int) -> float:
        return self.costs.least_chance(requests) + self._share
