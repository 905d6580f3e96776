"""Shares the workers' adapter slots among the adapters that requests ask for.

An adapter's turn lasts while any request holds its slot. When a request finds no slot, the oldest
turn begins to end: it admits only the requests that were already waiting when it began. So each
turn fills a batch, and no adapter waits forever.
"""

import itertools
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from llmkit.engine.scheduler.placement import Placement
from llmkit.engine.step import NO_ADAPTER


@dataclass(slots=True)
class _Turn:
    slot: int
    began: int  # in the order of the requests' arrivals
    holders: int = 0


class AdapterSlots:
    """Decides which requests may use an adapter now. Adapters are identified by their digests."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._turns: dict[str, _Turn] = {}  # oldest first
        self._idle = dict.fromkeys(range(count), "")  # each slot's last adapter; least recent first
        self._blocked: dict[str, float] = {}  # the priority of each one's first request

    def begin_admission(self) -> None:
        """Start a pass over the waiting requests, which must call `may_admit` in their order."""
        self._blocked.clear()

    def may_admit(self, placement: Placement) -> bool:
        request = placement.request
        if not request.adapter or placement.adapter_slot != NO_ADAPTER:
            return True
        digest = request.adapter.record.digest
        if not (turn := self._turns.get(digest)):
            if not self._idle:
                self._blocked.setdefault(digest, request.priority)
            return bool(self._idle)
        if digest not in itertools.islice(self._turns, len(self._blocked)):
            return True
        return request.arrival < turn.began and request.priority <= min(self._blocked.values())

    def hold(self, placement: Placement, next_arrival: int) -> None:
        """Give a request that may be admitted its adapter's slot."""
        if not (adapter := placement.request.adapter) or placement.adapter_slot != NO_ADAPTER:
            return
        if (digest := adapter.record.digest) not in self._turns:
            loaded = (slot for slot, last in self._idle.items() if last == digest)
            del self._idle[slot := next(loaded, next(iter(self._idle)))]
            self._turns[digest] = _Turn(slot, next_arrival)
        self._turns[digest].holders += 1
        placement.adapter_slot = self._turns[digest].slot

    def release(self, placement: Placement) -> None:
        if not (adapter := placement.request.adapter) or placement.adapter_slot == NO_ADAPTER:
            return
        placement.adapter_slot, turn = NO_ADAPTER, self._turns[adapter.record.digest]
        turn.holders -= 1
        if not turn.holders:
            del self._turns[adapter.record.digest]
            self._idle[turn.slot] = adapter.record.digest

    def restart(self, waiting: Iterable[Placement], interrupted: Collection[str]) -> None:
        """Prepare for new workers. Interrupted requests keep a slot, so that they resume first."""
        self._turns, self._idle = {}, dict.fromkeys(range(self._count), "")
        for placement in waiting:
            if placement.adapter_slot != NO_ADAPTER or placement.request.id in interrupted:
                placement.adapter_slot = NO_ADAPTER
                self.hold(placement, next_arrival=0)
