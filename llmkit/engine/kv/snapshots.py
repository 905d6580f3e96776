"""Tracks snapshots of recurrent states, which a recurrent model needs for a prefix cache hit.

A state is overwritten in place and is large, so only a few are kept: one at the end of a prompt,
which a repeat or the next turn of a chat can use, and one where a prompt diverges from an earlier
one. Workers run steps in order, restore before a step and save after it, so a snapshot needs to be
pinned only while it is saved. Imports from a tier are not ordered with steps, so with tiers a
snapshot is also pinned while it is restored.
"""

from collections.abc import Sequence

import numpy as np

from llmkit.engine.kv.block_pool import BlockPool
from llmkit.engine.scheduler.placement import Placement, Span
from llmkit.engine.step import Ints


class StateSnapshots:
    """A pool of saved recurrent states, each keyed by the hash of the block that it follows."""

    def __init__(self, count: int, block_size: int, *, tiered: bool) -> None:
        self.pool, self._block_size = BlockPool(count), block_size
        self._tiered = tiered
        self._restores: list[int] = []
        self._restoring: dict[Placement, list[int]] = {}
        self._saving: dict[tuple[Placement, int], list[int]] = {}

    def trim_hits(self, placement: Placement, hits: list[int]) -> list[int]:
        """Cut `hits` after the last block with a snapshot, and choose where to save new ones."""
        hashes, count = placement.block_hashes(len(hits), self._block_size), len(hits)
        while count and not self.pool.find_prefix([hashes[count - 1]]):
            count -= 1
        ends = {len(hits), placement.logits_from // self._block_size}
        placement.snapshot_positions = sorted(end * self._block_size for end in ends if end > count)
        return hits[:count]

    def resume(self, placement: Placement) -> None:
        """Arrange for a request with a prefix cache hit to start from the matching snapshot."""
        if found := self._find(placement, placement.scheduled):
            placement.resumed_at = placement.scheduled
            self._restores += [placement.slot, *found]
            self.pool.touch(found)
            if self._tiered:
                self.pool.allocate(0, found)
                self._restoring[placement] = found

    def plan_copies(self, spans: Sequence[Span]) -> dict[str, Ints]:
        """Return the `restores` and `saves` arrays for the step that has these spans."""
        saves: list[int] = []
        for span in spans:
            placement, end = span.placement, span.start + span.length
            if end in placement.snapshot_positions and (index := self.pool.allocate(1)):
                self._saving[placement, end] = index
                saves += [placement.slot, *index]
        restores, self._restores = self._restores, []
        return {"restores": np.array(restores, np.int32), "saves": np.array(saves, np.int32)}

    def commit(self, span: Span, *, valid: bool) -> bytes | None:
        """Unpin a finished span's snapshots. Returns the hash of the one it published, if any."""
        placement, end, saved = span.placement, span.start + span.length, None
        self.pool.release(self._restoring.pop(placement, ()))
        if index := self._saving.pop((placement, end), None):
            if valid:
                self.pool.publish(index[0], saved := self._hash(placement, end))
            self.pool.release(index)
        return saved

    def invalidate(self, placement: Placement) -> None:
        """Remove the snapshots that the request restored or saved, because they may be wrong."""
        for position in (placement.resumed_at, *placement.snapshot_positions):
            self.pool.allocate(0, found := self._find(placement, position))
            self.pool.invalidate(found)
            self.pool.release(found)

    def _find(self, placement: Placement, position: int) -> list[int]:
        return self.pool.find_prefix([self._hash(placement, position)]) if position else []

    def _hash(self, placement: Placement, position: int) -> bytes:
        count = position // self._block_size
        return placement.block_hashes(count, self._block_size)[count - 1]
