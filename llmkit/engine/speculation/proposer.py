"""What the scheduler asks of a method of speculation."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from llmkit.engine.scheduler.placement import Placement
from llmkit.engine.speculation.costs import StepCostModel


class Proposer(ABC):
    def __init__(self, most: int) -> None:
        self.most, self.costs = most, StepCostModel()

    def guess(self, placement: Placement, requests: int) -> Sequence[int]:
        """The tokens worth trying after the committed ones, in a step of so many requests."""
        request = placement.request
        room = min(self.most, placement.end - len(request.tokens))
        # A mask or a ban holds for one position, and a request in doubt runs as plainly as it can.
        if request.constraint or request.avoid_cache or room < 1:
            return ()
        if request.output_len < max(request.params.min_tokens, 1):
            return ()
        return self._guess(placement, room, requests)

    @abstractmethod
    def is_worthwhile(self, requests: int) -> bool:
        """Whether any guess could pay in a step of so many requests."""

    @abstractmethod
    def _guess(self, placement: Placement, room: int, requests: int) -> Sequence[int]: ...

    def note_outcome(self, placement: Placement, drafts: int, accepted: int) -> None:  # noqa: B027
        """A step has tried its guesses."""
