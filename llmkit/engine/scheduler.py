"""Decides what each step computes. A state machine with no clock, I/O or tensors."""

import itertools
from collections import deque
from collections.abc import Collection
from typing import NamedTuple

import msgspec

from llmkit.engine.cache import BlockPool
from llmkit.engine.commit import ResultReader
from llmkit.engine.line import Line
from llmkit.engine.placement import Placement, Span, build_step
from llmkit.engine.request import Output, Request
from llmkit.engine.snapshots import Snapshots
from llmkit.engine.stats import Counters, HitRate, SchedulerStats
from llmkit.engine.step import Step, StepResult

# The budget of the first step after a reset. It doubles with each step, so that the first
# requests to be rebuilt are decoding again while the others still wait.
_FIRST_REBUILD_BUDGET = 128


class Limits(msgspec.Struct, frozen=True, kw_only=True):
    """The sizes that the scheduler and the workers agree on."""

    num_blocks: int
    block_size: int
    max_model_len: int
    max_seqs: int
    max_tokens: int  # in one step
    max_span: int  # of one request in one step
    chunked_prefill: bool = True
    prefix_caching: bool = True
    snapshots: int | None = None  # of recurrent states; None for a model that has no such state
    stages: int = 1

    @property
    def states(self) -> int:
        """One for each slot, one for padding, and the snapshots."""
        return self.max_seqs + 1 + (self.snapshots or 0)


class StepSize(NamedTuple):
    tokens: int
    seqs: int


class Flight(NamedTuple):
    """A step that was scheduled and is not yet committed."""

    step: Step
    spans: list[Span]

    @property
    def size(self) -> StepSize:
        return StepSize(int(self.step.lengths.sum()), len(self.spans))


class Committed(NamedTuple):
    outputs: list[Output]
    # These were preempted, and will be computed again without the prefix cache.
    non_finite: list[Request]
    diverged: list[Request]  # a recomputed position had another checksum


class Scheduler:
    """There are no phases: in each step, requests catch up on their uncomputed tokens."""

    def __init__(self, limits: Limits, hash_root: bytes, *, compare_checksums: bool) -> None:
        self.limits = limits
        self.counters = Counters()
        self.flights: deque[Flight] = deque()
        self.pool = BlockPool(limits.num_blocks)
        self.snapshots = self._new_snapshots()
        self._hash_root = hash_root
        self._compare_checksums = compare_checksums
        self._running, self._waiting = Line(), Line()
        self._free_slots = list(range(limits.max_seqs - 1, -1, -1))
        self._draining = 0  # void placements that steps in flight still pin
        self.step_size = StepSize(limits.max_tokens, limits.max_seqs)  # the supervisor may lower it
        self._budget = limits.max_tokens
        self._only: Collection[str] | None = None
        self._arrivals = itertools.count()
        self._hit_rate = HitRate()
        self._next_step_id = 0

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

    def add(self, request: Request) -> None:
        if request.arrival < 0:
            request.arrival = next(self._arrivals)
        self._waiting.add(Placement(request, self._hash_root))

    def abort(self, request_id: str) -> None:
        if request_id in self._running:
            self._evict(self._running[request_id])
        elif request_id in self._waiting:
            self._waiting.pop(request_id)

    def reset_prefix_cache(self) -> None:
        """Nothing that was computed until now is used again, so running requests start over."""
        self.counters.preemptions += len(self._running)
        self._preempt_all()
        self.pool.withdraw_all()
        if self.snapshots:
            self.snapshots.pool.withdraw_all()

    def reset(self) -> None:
        """The workers and all that they held are gone: preempt every request."""
        self._preempt_all()
        self.flights.clear()
        self.pool, self.snapshots = BlockPool(self.limits.num_blocks), self._new_snapshots()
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
        spans: list[Span] = []
        budget = self._advance_running(spans, min(self._budget, self.step_size.tokens))
        self._admit_waiting(spans, budget)
        if not spans:
            return None
        copies = self.snapshots.copies(spans) if self.snapshots else {}
        step = build_step(self._next_step_id, spans, **copies)
        self._next_step_id += 1
        self._budget = min(2 * self._budget, self.limits.max_tokens)
        self.flights.append(Flight(step, spans))
        return step

    def commit(self, result: StepResult) -> Committed:
        """Apply the result of the oldest step in flight."""
        step, spans = self.flights.popleft()
        assert step.id == result.step_id, "results come in the order of their steps"
        committed = Committed([], [], [])
        reader, row, snapshots = ResultReader(result), 0, self.snapshots
        outputs, block_size, plain = committed.outputs, self.limits.block_size, 0
        for span, finite in zip(spans, result.finite.tolist(), strict=True):
            placement = span.placement
            placement.in_flight -= 1
            if snapshots:  # if it then diverges, its states are withdrawn
                snapshots.settle(span, sound=bool(finite) and not placement.void)
            if placement.void:
                self._drain(placement)
            elif not finite:
                committed.non_finite.append(self._distrust(placement))
            elif output := reader.apply_plain(span, row):
                outputs.append(output)
                plain += 1
                if (span.start + 1) % block_size == 0:
                    self._publish(placement, span.start + 1)
            elif not reader.agrees(span, row) and self._is_checked(placement):
                committed.diverged.append(self._distrust(placement))
            else:
                self._commit_span(span, reader.apply(span, row), outputs)
            row += span.logit_count
        self.counters.generated_tokens += plain
        return committed

    def _advance_running(self, spans: list[Span], budget: int) -> int:
        """Schedule running requests, and return the budget that is left for new ones."""
        block_size, max_span = self.limits.block_size, self.limits.max_span
        stages = self.limits.stages
        share = -(-len(self._running) // stages)  # so that each stage has a step to work on
        for placement in list(self._running.values()):
            if not budget or placement.void:
                return 0
            position = placement.scheduled
            behind = len(placement.request.tokens) - position
            if behind > 1:  # admission gave it the blocks for these
                spans.append(span := placement.take_span(min(behind, budget, max_span)))
                budget -= span.length
            elif behind == 1 or position < placement.end:  # its token may still be in flight
                if stages > 1 and (not behind or len(spans) >= share):
                    continue  # the first stage learns a token only from the host
                if position == len(placement.blocks) * block_size and not self._grow(placement):
                    return 0
                spans.append(placement.take_committed() if stages > 1 else placement.take_last())
                budget -= 1
        return budget

    def _grow(self, placement: Placement) -> bool:
        """Add a block, preempting the last in line for it if need be."""
        while (block := self.pool.allocate(1)) is None:
            if self._draining:
                return False  # blocks come back when the steps that pin them commit
            self._preempt(self._running.values()[-1])
            self.counters.preemptions += 1
            if placement.void:
                return False
        placement.blocks.extend(block)
        return True

    def _admit_waiting(self, spans: list[Span], budget: int) -> None:
        limits = self.limits
        while budget and self._free_slots and len(self._running) < self.step_size.seqs:
            placement = next(filter(self._may_run, self._waiting.values()), None)
            if placement is None:
                return
            request = placement.request
            hits = self._find_hits(placement)
            if hits is None:
                return
            cached = len(hits) * limits.block_size
            uncomputed = len(request.tokens) - cached
            if spans and uncomputed > budget and not limits.chunked_prefill:
                return
            needed = -(-len(request.tokens) // limits.block_size) - len(hits)
            blocks = self.pool.allocate(needed, hits)
            if blocks is None:
                return
            self._place(placement, blocks, len(hits))
            spans.append(placement.take_span(min(uncomputed, budget, limits.max_span)))
            budget -= spans[-1].length

    def _may_run(self, placement: Placement) -> bool:
        request = placement.request
        if self._only is not None and request.id not in self._only:
            return False
        return not any(other in self._running for other in request.apart_from)

    def _shares_blocks(self, placement: Placement) -> bool:
        return self.limits.prefix_caching and not placement.request.avoid_cache

    def _find_hits(self, placement: Placement) -> list[int] | None:
        """The cached blocks of a prefix, or None if more of them are about to be published."""
        size = self.limits.block_size
        if not self._shares_blocks(placement):
            return []
        reusable = placement.first_owed // size
        hashes = placement.block_hashes(reusable, size)
        hits = self.pool.find_prefix(hashes[:reusable])
        missed = len(hits)
        if missed < reusable:
            for other in self._running.values():
                filling = other.published <= missed < other.scheduled // size
                filling &= self._shares_blocks(other)
                known = missed < len(other.request.tokens) // size
                if (
                    filling
                    and known
                    and other.block_hashes(missed + 1, size)[missed] == hashes[missed]
                ):
                    return None
        return self.snapshots.usable(placement, hits) if self.snapshots else hits

    def _new_snapshots(self) -> Snapshots | None:
        count = self.limits.snapshots
        return None if count is None else Snapshots(count, self.limits.block_size)

    def _place(self, placement: Placement, blocks: list[int], hit_count: int) -> None:
        request = placement.request
        self._running.add(self._waiting.pop(request.id))
        placement.slot = self._free_slots.pop()
        placement.blocks.extend(blocks)
        placement.published = hit_count
        placement.scheduled = hit_count * self.limits.block_size
        if self.snapshots:
            self.snapshots.resume(placement)
        if request.cached_tokens is None:
            request.cached_tokens = placement.scheduled
            self.counters.prompt_tokens += request.prompt_len
            if self.limits.prefix_caching:
                self.counters.prefix_cache_queries += request.prompt_len
                self.counters.prefix_cache_hits += placement.scheduled
                self._hit_rate.record(request.prompt_len, placement.scheduled)

    def _commit_span(self, span: Span, output: Output | None, outputs: list[Output]) -> None:
        placement, end = span.placement, span.start + span.length
        prompt_len = placement.request.prompt_len
        if span.start < prompt_len:
            self.counters.computed_prompt_tokens += min(end, prompt_len) - span.start
        self._publish(placement, end)
        if output:
            outputs.append(output)
            self.counters.generated_tokens += output.token_id is not None
            if output.finish_reason or output.error:
                self._evict(placement)

    def _publish(self, placement: Placement, end: int) -> None:
        size = self.limits.block_size
        if end // size > placement.published and self._shares_blocks(placement):
            hashes = placement.block_hashes(end // size, size)
            for index in range(placement.published, end // size):
                self.pool.publish(placement.blocks[index], hashes[index])
            placement.published = end // size

    def _is_checked(self, placement: Placement) -> bool:
        # Once a request was computed afresh, nothing is left to try, and its tokens stand.
        return self._compare_checksums and not placement.request.avoid_cache

    def _distrust(self, placement: Placement) -> Request:
        placement.request.avoid_cache = True
        self.pool.withdraw(placement.blocks)
        if self.snapshots:
            self.snapshots.withdraw(placement)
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
            self.pool.release(placement.blocks)
