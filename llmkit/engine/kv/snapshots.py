"""The cache group of recurrent layers: snapshots of their states, for prefix cache hits.

A state is overwritten in place and is large, so only a few are kept: one at the end of a prompt,
which a repeat or the next turn of a chat can use, and one where a prompt diverges from an earlier
one. Workers run steps in order, restore before a step and save after it, so a snapshot needs to be
pinned only while it is saved. Imports from a tier are not ordered with steps, so with tiers a
snapshot is also pinned while it is restored.
"""

from collections.abc import Sequence

import numpy as np

from llmkit.engine.kv.block_pool import BlockPool
from llmkit.engine.kv.groups import CacheGroup
from llmkit.engine.scheduler.placement import Placement, Span
from llmkit.engine.step import Ints


class RecurrentGroup(CacheGroup):
    """A pool of saved recurrent states, each keyed by the hash of the block that it follows."""

    part = "state"

    def __init__(self, count: int, block_size: int, *, tiered: bool) -> None:
        super().__init__(BlockPool(count), block_size)
        self._tiered = tiered
        self._restores: list[int] = []
        self._restoring: dict[Placement, list[int]] = {}
        self._saving: dict[tuple[Placement, int], list[int]] = {}

    def first_needed(self, count: int) -> int:
        return max(count - 1, 0)

    def plan_snapshots(self, placement: Placement, hit: int, shared: int) -> None:
        """Choose where a request that starts after `hit` blocks will save its state.

        It shares its first `shared` blocks with an earlier request.
        """
        ends = {shared, placement.logits_from // self.block_size}
        placement.snapshot_positions = sorted(end * self.block_size for end in ends if end > hit)

    def resume(self, placement: Placement) -> None:
        """Arrange for a request with a prefix cache hit to start from the matching snapshot."""
        if placement.scheduled:
            found = self.pool.find_prefix([self._hash(placement, placement.scheduled)])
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
        positions = filter(None, (placement.resumed_at, *placement.snapshot_positions))
        self.pool.discard([self._hash(placement, position) for position in positions])

    def _hash(self, placement: Placement, position: int) -> bytes:
        count = position // self.block_size
        return placement.block_hashes(count, self.block_size)[count - 1]
