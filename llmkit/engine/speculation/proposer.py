"""The interface between the scheduler and a method of speculative decoding.

The scheduler treats all methods alike. It asks for draft tokens and appends them to a request's
span. The step's result lists the draft tokens that were actually run, and commit accepts those
that equal the model's own samples. So the tokens may be chosen on the host (subclass `Proposer`)
or in the worker (subclass `WorkerProposer`).
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from llmkit.engine.masks import SlowConstraint
from llmkit.engine.scheduler.placement import Placement
from llmkit.engine.speculation.costs import StepCostModel

_PLACEHOLDER = 0  # a valid token id in any vocabulary


class Proposer(ABC):
    """Proposes draft tokens. `batch_size` is always the number of requests decoding in a step."""

    def __init__(self, max_drafts: int) -> None:
        self.max_drafts, self.costs = max_drafts, StepCostModel()

    @abstractmethod
    def is_worthwhile(self, batch_size: int) -> bool:
        """Whether any draft token could save time. Asked once for each attempt to plan a step."""

    def propose(self, placement: Placement, batch_size: int) -> Sequence[int]:
        """Return the draft tokens to try after the request's committed tokens.

        The scheduler may ask more than once, and may run only the first few, or none.
        """
        request = placement.request
        room = min(self.max_drafts, placement.end - len(request.tokens))
        # A request that is being retried after bad logits does not speculate. Nor does one whose
        # masks are too slow for a commit to compute, or one that is short of `min_tokens`.
        if type(request.constraint) is SlowConstraint or request.avoid_cache or room < 1:
            return ()
        if request.output_len < max(request.params.min_tokens, 1):
            return ()
        return self._draft(placement, room, batch_size)

    def note_outcome(self, placement: Placement, drafts: int, accepted: int) -> None:  # noqa: B027
        """Learn that a step ran `drafts` draft tokens, and that the first `accepted` were right."""

    @abstractmethod
    def _draft(self, placement: Placement, room: int, batch_size: int) -> Sequence[int]:
        """Return at most `room` draft tokens for a request that is allowed to speculate."""


class WorkerProposer(Proposer):
    """A proposer whose tokens are computed in the worker, such as those of a draft model.

    The host decides only how many there are. It sends placeholders, which the worker overwrites.
    """

    @abstractmethod
    def _count_drafts(self, placement: Placement, room: int, batch_size: int) -> int:
        """Return how many tokens the worker should draft for the request, at most `room`."""

    def _draft(self, placement: Placement, room: int, batch_size: int) -> Sequence[int]:
        return [_PLACEHOLDER] * self._count_drafts(placement, room, batch_size)
