"""Shares the workers' adapter slots among the adapters that requests ask for.

An adapter's turn lasts while any request holds its slot. When a request finds no slot, the oldest
turn begins to end: it admits only the requests that were already waiting when it began. If a whole
batch of later requests passes through the other turns meanwhile, those end too. So each turn can
fill a batch, and no adapter waits forever.
"""

import itertools
from collections.abc import Collection
from dataclasses import dataclass, field

from llmkit.engine.limits import Limits
from llmkit.engine.request import BACKGROUND
from llmkit.engine.scheduler.placement import Placement
from llmkit.engine.scheduler.queue import RequestQueue
from llmkit.engine.step import NO_ADAPTER


@dataclass(slots=True)
class _Turn:
    slot: int
    began: int  # in the order of the requests' arrivals
    holders: set[Placement] = field(default_factory=set)


class AdapterSlots:
    """Decides which requests may use an adapter now. Adapters are identified by their digests."""

    def __init__(self, limits: Limits, waiting: RequestQueue) -> None:
        self._count, self._batch = limits.lora.slots if limits.lora else 0, limits.max_seqs
        self._waiting = waiting
        self._blocked: dict[str, float] = {}  # adapters without a slot, and their best priority
        self._overtakers = 0  # later requests that have passed them since a turn last began
        self.restart(interrupted=())

    def restart(self, interrupted: Collection[str]) -> None:
        """Prepare for new workers. Interrupted requests keep a slot, so that they resume first."""
        self._turns: dict[str, _Turn] = {}  # oldest first
        self._idle = dict.fromkeys(range(self._count), "")  # with its last adapter; LRU first
        self._waiting.refused = 0
        for placement in self._waiting.values():
            if placement.adapter_slot != NO_ADAPTER or placement.request.id in interrupted:
                placement.adapter_slot = NO_ADAPTER
                self.hold(placement, next_arrival=0)

    def begin_admission(self) -> int:
        """Start a pass over the waiting requests, and return how many at the front it can skip."""
        if not self._waiting.refused:
            self._blocked.clear()
        return self._waiting.refused

    def may_admit(self, placement: Placement, index: int) -> bool:
        """Whether the request at this index of the queue may run. Ask in the queue's order."""
        adapter = placement.request.adapter
        if not adapter or placement.adapter_slot != NO_ADAPTER:
            return True
        if self._has_room(placement, adapter.record.digest):
            return True
        self._waiting.refused += index == self._waiting.refused
        return False

    def is_in_the_way(self, audit: Placement) -> bool:
        """Whether a background audit alone has a slot, while a client's request lacks one."""
        is_wanted = min(self._blocked.values(), default=BACKGROUND) < BACKGROUND
        return is_wanted and any(turn.holders == {audit} for turn in self._turns.values())

    def hold(self, placement: Placement, next_arrival: int) -> None:
        """Give a request that may be admitted its adapter's slot."""
        if not (adapter := placement.request.adapter) or placement.adapter_slot != NO_ADAPTER:
            return
        if (digest := adapter.record.digest) not in self._turns:
            loaded = (slot for slot, last in self._idle.items() if last == digest)
            del self._idle[slot := next(loaded, next(iter(self._idle)))]
            self._turns[digest], self._overtakers = _Turn(slot, next_arrival), 0
        turn = self._turns[digest]
        self._overtakers += bool(self._blocked) and placement.request.arrival > turn.began
        turn.holders.add(placement)
        placement.adapter_slot = turn.slot

    def release(self, *placements: Placement) -> None:
        for placement in placements:
            if (adapter := placement.request.adapter) and placement.adapter_slot != NO_ADAPTER:
                placement.adapter_slot, turn = NO_ADAPTER, self._turns[adapter.record.digest]
                turn.holders.remove(placement)
                if not turn.holders:
                    del self._turns[adapter.record.digest]
                    self._idle[turn.slot], self._waiting.refused = adapter.record.digest, 0

    def _has_room(self, placement: Placement, digest: str) -> bool:
        request = placement.request
        if not (turn := self._turns.get(digest)):
            if not self._idle and digest not in self._blocked:
                self._free_kept_slot(request.priority)
            if not self._idle:
                self._blocked.setdefault(digest, request.priority)
            return bool(self._idle)
        if not self._blocked:
            return True
        if request.priority > min(self._blocked.values()):
            return False
        # One turn ends for each blocked adapter, oldest first.
        ending = len(self._blocked) if self._overtakers < self._batch else self._count
        return request.arrival < turn.began or digest not in itertools.islice(self._turns, ending)

    def _free_kept_slot(self, priority: float) -> None:
        """Free a slot that less urgent requests have kept since a restart, and may never use."""
        for turn in self._turns.values():
            if all(each.slot < 0 and each.request.priority > priority for each in turn.holders):
                return self.release(*turn.holders)
