"""Decides what each step computes. A state machine with no clock, I/O or tensors."""

import itertools
from collections import deque
from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec

from llmkit.engine.kv.block_pool import BlockPool
from llmkit.engine.kv.manager import KVCacheManager
from llmkit.engine.limits import Limits, StepSize
from llmkit.engine.request import EngineOutput, Request
from llmkit.engine.scheduler.commit import ResultReader
from llmkit.engine.scheduler.placement import Placement, Span, build_step
from llmkit.engine.scheduler.queue import RequestQueue
from llmkit.engine.speculation.proposer import Proposer
from llmkit.engine.stats import Counters, HitRate, SchedulerStats
from llmkit.engine.step import Step, StepResult

# The budget of the first step after a reset. It doubles with each step, so that the first
# requests to be rebuilt are decoding again while the others still wait.
_FIRST_REBUILD_BUDGET = 128
_MOST_FETCHES = 16
_arrivals = itertools.count()  # one for all schedulers, so that a request keeps its place anywhere


class InflightStep(NamedTuple):
    """A step that was scheduled and is not yet committed."""

    step: Step
    spans: list[Span]

    @property
    def size(self) -> StepSize:
        return StepSize(int(self.step.lengths.sum()), len(self.spans))


class CommitResult(NamedTuple):
    outputs: list[EngineOutput]
    # These were preempted, and will be computed again without the prefix cache.
    non_finite: list[Request]
    diverged: list[Request]  # a recomputed position had another checksum


class Scheduler:
    """There are no phases: in each step, requests catch up on their uncomputed tokens."""

    def __init__(
        self,
        limits: Limits,
        hash_root: bytes,
        *,
        compare_checksums: bool,
        tiered: bool = False,
        proposer: Proposer | None = None,
    ) -> None:
        self.limits, self.proposer, self._tiered = limits, proposer, tiered
        self.counters = Counters()
        self.inflight_steps: deque[InflightStep] = deque()
        self.prefixes = self._new_prefixes()
        self._hash_root = hash_root
        self._compare_checksums = compare_checksums
        self._running, self._waiting = RequestQueue(), RequestQueue()
        self._free_slots = list(range(limits.max_seqs - 1, -1, -1))
        self._draining = 0  # void placements that steps in flight still pin
        self.step_size = StepSize(limits.max_tokens, limits.max_seqs)  # the supervisor may lower it
        self._budget = limits.max_tokens
        self._only: Collection[str] | None = None
        self._hit_rate = HitRate()
        self._next_step_id = 0

    @property
    def pool(self) -> BlockPool:
        return self.prefixes.pool

    @property
    def load(self) -> int:
        return len(self._running) + len(self._waiting)

    @property
    def requests(self) -> list[Request]:
        return [p.request for p in (*self._running.values(), *self._waiting.values())]

    @property
    def running(self) -> list[Request]:
        return [placement.request for placement in self._running.values()]

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._running or request_id in self._waiting

    def stats(self) -> SchedulerStats:
        return SchedulerStats(
            running=len(self._running),
            waiting=len(self._waiting),
            cache_usage=self.pool.held / self.pool.num_blocks,
            prefix_hit_rate=self._hit_rate.value,
            counters=msgspec.structs.replace(self.counters),
        )

    def count_cached(self, request: Request) -> int:
        """The tokens that it would not have to compute here."""
        return len(self.prefixes.find(Placement(request, self._hash_root))) * self.limits.block_size

    def add(self, request: Request) -> None:
        if request.arrival < 0:
            request.arrival = next(_arrivals)
        self._waiting.add(Placement(request, self._hash_root))

    def abort(self, request_id: str) -> None:
        if request_id in self._running:
            self._evict(self._running[request_id])
        elif request_id in self._waiting:
            self._waiting.pop(request_id).void = True

    def reset_prefix_cache(self) -> None:
        """Nothing that was computed until now is used again, so running requests start over."""
        self.counters.preemptions += len(self._running)
        self._preempt_all()
        self.prefixes.withdraw_all()

    def reset(self) -> None:
        """The workers and all that they held are gone: preempt every request."""
        self._preempt_all()
        self.inflight_steps.clear()
        self.prefixes = self._new_prefixes()
        for placement in self._waiting.values():
            placement.fetched = None
        self._free_slots = list(range(self.limits.max_seqs - 1, -1, -1))
        self._draining = 0
        self._budget = _FIRST_REBUILD_BUDGET

    def restrict(self, request_ids: Collection[str] | None) -> None:
        """From now on run only these requests, in steps of full size; or, with None, all again."""
        self._preempt_all()
        self._only = request_ids
        self._budget = _FIRST_REBUILD_BUDGET if request_ids is None else self.limits.max_tokens

    def schedule(self) -> Step | None:
        """Plan the next step, or return None if nothing can advance yet."""
        guessing = bool(
            self.proposer and self._running and self.proposer.is_worthwhile(self._share)
        )
        if (
            self.proposer
            and self.inflight_steps
            and self.limits.stages == 1
            and self._must_wait(guessing)
        ):
            return None
        spans: list[Span] = []
        budget = self._advance_running(spans, min(self._budget, self.step_size.tokens), guessing)
        self._admit_waiting(spans, budget)
        if not spans:
            return None
        snapshots = self.prefixes.snapshots
        copies = snapshots.copies(spans) if snapshots else {}
        step = build_step(self._next_step_id, spans, **copies)
        self._next_step_id += 1
        self._budget = min(2 * self._budget, self.limits.max_tokens)
        self.inflight_steps.append(InflightStep(step, spans))
        return step

    def commit(self, result: StepResult) -> CommitResult:
        """Apply the result of the oldest step in flight."""
        step, spans = self.inflight_steps.popleft()
        assert step.id == result.step_id, "results come in the order of their steps"
        committed = CommitResult([], [], [])
        reader, row, snapshots = ResultReader(step, result), 0, self.prefixes.snapshots
        outputs, block_size, plain = committed.outputs, self.limits.block_size, 0
        for span, finite in zip(spans, result.finite.tolist(), strict=True):
            placement = span.placement
            placement.in_flight -= 1
            if snapshots:  # if it then diverges, its states are withdrawn
                self.prefixes.settle_state(span, sound=bool(finite) and not placement.void)
            if placement.void:
                self._drain(placement)
            elif not finite:
                committed.non_finite.append(self._distrust(placement))
            elif span.drafts:
                self._commit_drafts(span, reader.apply_drafts(span, row), outputs)
            elif output := reader.apply_plain(span, row):
                outputs.append(output)
                plain += 1
                if (span.start + 1) % block_size == 0:
                    self.prefixes.publish(placement, span.start + 1)
            elif not reader.agrees(span, row) and self._is_checked(placement):
                committed.diverged.append(self._distrust(placement))
            else:
                self._commit_span(span, reader.apply(span, row), outputs)
            row += span.logit_count
        self.counters.generated_tokens += plain
        return committed

    @property
    def _share(self) -> int:
        """The requests that decode in one step, so that each stage has a step to work on."""
        return -(-len(self._running) // self.limits.stages)

    def _must_wait(self, guessing: bool) -> bool:
        """Guesses follow committed tokens, so steps overlap only while there are none to make."""
        assert self.proposer
        if self.inflight_steps[-1].step.draft_counts.any():
            return True
        share = self._share
        return guessing and any(self.proposer.guess(p, share) for p in self._running.values())

    def _advance_running(self, spans: list[Span], budget: int, guessing: bool) -> int:
        """Schedule running requests, and return the budget that is left for new ones."""
        block_size, max_span = self.limits.block_size, self.limits.max_span
        staged, share, spare = self.limits.stages > 1, self._share, budget - len(self._running)
        for placement in list(self._running.values()):
            if not budget or placement.void:
                return 0
            position = placement.scheduled
            behind = len(placement.request.tokens) - position
            if behind > 1:  # admission gave it the blocks for these
                spans.append(span := placement.take_span(min(behind, budget, max_span)))
                budget, spare = budget - span.length, spare - span.length
            elif behind == 1 or position < placement.end:  # its token may still be in flight
                if staged and (behind < 1 or not share):
                    continue  # the first stage learns a token only from the host
                if position == len(placement.blocks) * block_size and not self._grow(placement):
                    return 0
                if guessing and not placement.in_flight:
                    guesses = self._guess(placement, min(spare, max_span - 1))
                    spans.append(placement.take_committed(guesses))
                    budget, spare = budget - len(guesses), spare - len(guesses)
                else:
                    spans.append(placement.take_committed() if staged else placement.take_last())
                budget, share = budget - 1, share - 1
        return budget

    def _guess(self, placement: Placement, most: int) -> Sequence[int]:
        """Guesses take only rows and blocks that no request needs."""
        assert self.proposer
        guesses, size = (
            self.proposer.guess(placement, self._share)[: max(most, 0)],
            self.limits.block_size,
        )
        while (room := len(placement.blocks) * size - placement.scheduled - 1) < len(guesses):
            if self.pool.available <= len(self._running):
                return guesses[:room]
            placement.blocks.extend(self.pool.allocate(1) or ())
        return guesses

    def _grow(self, placement: Placement) -> bool:
        """Add a block, preempting the last in line for it if need be."""
        while (block := self.pool.allocate(1)) is None:
            transfers = self.prefixes.transfers
            if self._draining or (transfers and transfers.copies):
                return False  # blocks come back when the steps or copies that pin them end
            self._preempt(self._running.values()[-1])
            self.counters.preemptions += 1
            if placement.void:
                return False
        placement.blocks.extend(block)
        return True

    def _admit_waiting(self, spans: list[Span], budget: int) -> None:
        limits, prefixes, line, passed = self.limits, self.prefixes, self._waiting.values(), 0
        while budget and passed < len(line) and self._has_room():
            if not self._may_run(placement := line[passed]):
                passed += 1
                continue
            found, length = prefixes.find(placement), len(placement.request.tokens)
            if prefixes.is_coming(placement, len(found), self._running.values()):
                return
            hits = prefixes.usable(placement, found)
            needed = -(-length // limits.block_size) - len(hits)
            if prefixes.follow(placement, len(hits)):
                continue
            if not prefixes.fits(needed, hits):
                return
            if prefixes.fetch(placement, found, len(hits)):
                continue
            uncomputed = length - len(hits) * limits.block_size
            if spans and uncomputed > budget and not limits.chunked_prefill:
                return
            self._place(placement, self.pool.allocate(needed, hits) or [], len(hits))
            spans.append(placement.take_span(min(uncomputed, budget, limits.max_span)))
            budget -= spans[-1].length

    def _has_room(self) -> bool:
        """A slot is kept for each request that waits for the tiers."""
        fetching = self.prefixes.transfers.fetching if self.prefixes.transfers else 0
        slots = min(len(self._free_slots), self.step_size.seqs - len(self._running))
        return fetching < min(slots, _MOST_FETCHES)

    def _may_run(self, placement: Placement) -> bool:
        request, transfers = placement.request, self.prefixes.transfers
        if self._only is not None and request.id not in self._only:
            return False
        if transfers and transfers.is_awaited(placement):
            return False
        return not any(other in self._running for other in request.apart_from)

    def _new_prefixes(self) -> KVCacheManager:
        limits = self.limits
        sizes = limits.num_blocks, limits.block_size, limits.snapshots
        return KVCacheManager(*sizes, shared=limits.prefix_caching, tiered=self._tiered)

    def _place(self, placement: Placement, blocks: list[int], hit_count: int) -> None:
        request, size = placement.request, self.limits.block_size
        self._running.add(self._waiting.pop(request.id))
        placement.slot = self._free_slots.pop()
        placement.blocks.extend(blocks)
        placement.published, placement.scheduled = hit_count, hit_count * size
        if self.prefixes.snapshots:
            self.prefixes.snapshots.resume(placement)
        if request.cached_tokens is None:
            request.cached_tokens = placement.scheduled
            fetched = min(placement.fetched or 0, hit_count) * size if self._tiered else None
            self.counters.count_prompt(
                request.prompt_len,
                placement.scheduled,
                fetched,
                looked_up=self.limits.prefix_caching,
            )
            if self.limits.prefix_caching:
                self._hit_rate.record(request.prompt_len, placement.scheduled - (fetched or 0))

    def _commit_drafts(
        self, span: Span, new: list[EngineOutput], outputs: list[EngineOutput]
    ) -> None:
        """`new` has a token for each right guess, and one more."""
        assert self.proposer
        placement = span.placement
        placement.scheduled = span.start + len(new)
        self.proposer.note_outcome(placement, span.drafts, len(new) - 1)
        self.counters.count_drafts(span.drafts, len(new) - 1)
        self.counters.generated_tokens += len(new)
        self.prefixes.publish(placement, placement.scheduled)
        outputs += new
        if new[-1].finish_reason:
            self._evict(placement)

    def _commit_span(
        self, span: Span, output: EngineOutput | None, outputs: list[EngineOutput]
    ) -> None:
        placement, end = span.placement, span.start + span.length
        prompt_len = placement.request.prompt_len
        if span.start < prompt_len:
            self.counters.computed_prompt_tokens += min(end, prompt_len) - span.start
        self.prefixes.publish(placement, end)
        if output:
            outputs.append(output)
            self.counters.generated_tokens += output.token_id is not None
            if output.finish_reason or output.error:
                self._evict(placement)

    def _is_checked(self, placement: Placement) -> bool:
        # Once a request was computed afresh, nothing is left to try, and its tokens stand.
        return self._compare_checksums and not placement.request.avoid_cache

    def _distrust(self, placement: Placement) -> Request:
        placement.request.avoid_cache = True
        self.prefixes.withdraw(placement)
        self._preempt(placement)
        return placement.request

    def _preempt_all(self) -> None:
        for placement in list(self._running.values()):
            self._preempt(placement)

    def _preempt(self, placement: Placement) -> None:
        self._evict(placement)
        self.add(placement.request)

    def _evict(self, placement: Placement) -> None:
        self._running.pop(placement.request.id)
        placement.void = True
        self._draining += 1
        self._drain(placement)

    def _drain(self, placement: Placement) -> None:
        if not placement.in_flight:
            self._draining -= 1
            self._free_slots.append(placement.slot)
            self.prefixes.release(placement)
