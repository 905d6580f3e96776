"""Accounts for saved copies of recurrent states, without which such a model has no prefix hits.

A state is overwritten in place and is large, so only a few are kept: one at the end of a prompt,
which a repeat or the next turn of a chat can use, and one where a prompt parts from an earlier one.
Workers run steps in order, restore before a step and save after it, so only a save needs a pin.
A tier's imports keep no such order, and with tiers a restore is pinned too.
"""

from collections.abc import Sequence

import numpy as np

from llmkit.engine.kv.block_pool import BlockPool
from llmkit.engine.scheduler.placement import Placement, Span
from llmkit.engine.step import Ints


class StateSnapshots:
    def __init__(self, count: int, block_size: int, *, tiered: bool) -> None:
        self.pool, self._size = BlockPool(count), block_size
        self._tiered = tiered
        self._restores: list[int] = []
        self._restoring: dict[Placement, list[int]] = {}
        self._saving: dict[tuple[Placement, int], list[int]] = {}

    def usable(self, placement: Placement, hits: list[int]) -> list[int]:
        """The cached blocks up to the last one whose state is kept."""
        hashes, count = placement.block_hashes(len(hits), self._size), len(hits)
        while count and not self.pool.find_prefix([hashes[count - 1]]):
            count -= 1
        stops = {len(hits), placement.first_owed // self._size}
        placement.stops = sorted(blocks * self._size for blocks in stops if blocks > count)
        return hits[:count]

    def resume(self, placement: Placement) -> None:
        """Let a placement that begins after a hit begin with that state."""
        if found := self._find(placement, placement.scheduled):
            placement.resumed_at = placement.scheduled
            self._restores += [placement.slot, *found]
            self.pool.touch(found)
            if self._tiered:
                self.pool.allocate(0, found)
                self._restoring[placement] = found

    def copies(self, spans: Sequence[Span]) -> dict[str, Ints]:
        """The arrays of a step that restore and save."""
        saves: list[int] = []
        for span in spans:
            placement, end = span.placement, span.start + span.length
            if end in placement.stops and (index := self.pool.allocate(1)):
                self._saving[placement, end] = index
                saves += [placement.slot, *index]
        restores, self._restores = self._restores, []
        return {"restores": np.array(restores, np.int32), "saves": np.array(saves, np.int32)}

    def settle(self, span: Span, *, sound: bool) -> bytes | None:
        """Returns the hash of the state that the span has saved, if it has."""
        placement, end, saved = span.placement, span.start + span.length, None
        self.pool.release(self._restoring.pop(placement, ()))
        if index := self._saving.pop((placement, end), None):
            if sound:
                self.pool.publish(index[0], saved := self._hash(placement, end))
            self.pool.release(index)
        return saved

    def withdraw(self, placement: Placement) -> None:
        """The states that it began with or left behind are in doubt."""
        for position in (placement.resumed_at, *placement.stops):
            self.pool.allocate(0, found := self._find(placement, position))
            self.pool.withdraw(found)
            self.pool.release(found)

    def _find(self, placement: Placement, position: int) -> list[int]:
        return self.pool.find_prefix([self._hash(placement, position)]) if position else []

    def _hash(self, placement: Placement, position: int) -> bytes:
        count = position // self._size
        return placement.block_hashes(count, self._size)[count - 1]
