"""Decode policies: how pipeline stages and speculative decoding change a decode step.

A request decodes when it has at most one uncomputed token. The scheduler's loop is the same in
every configuration, and asks a policy which requests to visit and what span each decode gets.
"""

from collections.abc import Iterable

from llmkit.engine.kv.manager import KVCacheManager
from llmkit.engine.limits import Limits
from llmkit.engine.masks import without_pending_masks
from llmkit.engine.scheduler.placement import Placement, Span
from llmkit.engine.scheduler.queue import RequestQueue
from llmkit.engine.speculation.proposer import Proposer
from llmkit.engine.step import Step


class DecodePolicy:
    """The default: every running request decodes one token in every step.

    The workers append their own samples, so the host can schedule a token that it has not seen.
    A policy object plans one step.
    """

    def __init__(self, running: RequestQueue, limits: Limits) -> None:
        self._running, self._limits = running, limits

    @property
    def batch_size(self) -> int:
        """How many requests may decode in one step: an equal share for each pipeline stage."""
        return -(-len(self._running) // self._limits.stages)

    def select(self) -> Iterable[Placement]:
        """Return the running requests to visit, in order. The caller may preempt meanwhile."""
        return without_pending_masks(self._running.values())

    def take_span(self, placement: Placement, budget: int) -> Span:
        """Schedule the request's next decode, in a step that has `budget` tokens left."""
        position = placement.scheduled  # a faster `Placement.take_span(1)`, for nearly every span
        placement.scheduled, placement.in_flight = position + 1, placement.in_flight + 1
        return Span(placement, position, 1, 1, True)


class PipelinedDecode(DecodePolicy):
    """Divides the decodes between steps, so that every pipeline stage has a step to work on.

    The last stage samples, and the first stage learns the token only from the host. So a request
    decodes only once its previous token is committed.
    """

    def select(self) -> Iterable[Placement]:
        quota = self.batch_size
        for placement in super().select():
            uncomputed = len(placement.request.tokens) - placement.scheduled
            if uncomputed > 1 or placement.evicted:  # the scheduler stops at a preempted request
                yield placement
            elif uncomputed == 1 and quota:
                quota -= 1
                yield placement

    def take_span(self, placement: Placement, budget: int) -> Span:
        return placement.take_committed()


class SpeculativeDecode(DecodePolicy):
    """Adds a proposer's draft tokens to the decodes of another policy.

    Draft tokens use only the budget and the blocks that no running request needs.
    """

    def __init__(self, base: DecodePolicy, proposer: Proposer, kv_cache: KVCacheManager) -> None:
        super().__init__(base._running, base._limits)
        self._base, self._proposer, self._kv_cache = base, proposer, kv_cache
        self._reserved = len(self._running)  # one token for each request that has not decoded

    def select(self) -> Iterable[Placement]:
        return self._base.select()

    def take_span(self, placement: Placement, budget: int) -> Span:
        room = max(min(budget - self._reserved, self._limits.max_span - 1), 0)
        self._reserved -= 1
        if placement.in_flight:  # draft tokens can only follow a committed token
            return self._base.take_span(placement, budget)
        room = min(room, self._kv_cache.most_drafts(placement))
        drafts = self._proposer.propose(placement, self.batch_size)[:room]
        count = self._kv_cache.make_room(placement, 1 + len(drafts), len(self._running)) - 1
        return placement.take_committed(drafts[:count])


def choose_decode_policy(
    running: RequestQueue,
    limits: Limits,
    kv_cache: KVCacheManager,
    proposer: Proposer | None,
    last_inflight: Step | None,
) -> DecodePolicy | None:
    """Return the policy for the next step, or None if that step must wait for a result."""
    pipelined = limits.stages > 1
    policy = (PipelinedDecode if pipelined else DecodePolicy)(running, limits)
    if not proposer:
        return policy
    batch_size = policy.batch_size
    speculate = batch_size > 0 and proposer.is_worthwhile(batch_size)
    # Draft tokens follow committed tokens, so steps overlap only while there are no drafts.
    if last_inflight and not pipelined:
        if last_inflight.draft_counts.any():
            return None
        if speculate and any(proposer.propose(each, batch_size) for each in running.values()):
            return None
    return SpeculativeDecode(policy, proposer, kv_cache) if speculate else policy
