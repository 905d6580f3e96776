"""The cache group of recurrent layers: snapshots of their states.

A state is overwritten in place and is large, so only a few are kept for prefix cache hits: one at
the end of a prompt, which a repeat or the next turn of a chat can use, and one where a prompt
diverges from an earlier one. A running request also holds a recent one as its backup, since a
failure leaves its own state half written.

Workers run steps in order, restore before a step and save after it. A snapshot is pinned while it
is saved, and also while it is restored if the step checksums it or a tier could overwrite it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from llmkit.checkpoint.cache_specs import DELTA_CHUNK
from llmkit.engine.kv.block_pool import BlockPool
from llmkit.engine.kv.groups import CacheGroup
from llmkit.engine.scheduler.placement import Placement, Span
from llmkit.engine.step import Ints

_BLOCKS_PER_BACKUP = 2  # a copy costs about as much as one token, and a failure loses the rest


class _Backup(NamedTuple):
    position: int
    snapshot: int


class RecurrentGroup(CacheGroup):
    """A pool of saved recurrent states, each keyed by the hash of the block that it follows."""

    part = "state"

    def __init__(self, count: int, block_size: int, *, backups: int, pins_restores: bool) -> None:
        """`backups` of the `count` snapshots may be held by running requests."""
        super().__init__(BlockPool(count), block_size)
        self._most_backups, self._pins_restores = backups, pins_restores
        self._restores: list[int] = []
        self._restoring: dict[Placement, list[int]] = {}
        self._saving: dict[tuple[Placement, int], list[int]] = {}
        self._backups: dict[Placement, _Backup] = {}

    def first_needed(self, count: int) -> int:
        return max(count - 1, 0)

    def plan_snapshots(
        self, placement: Placement, hit: int, common: int, *, is_shared: bool
    ) -> None:
        """Choose where a request that starts after `hit` blocks will save its state.

        Its first `common` blocks are also an earlier request's. `is_shared` says whether later
        requests may use its snapshots.
        """
        # A snapshot splits a span, and a control request must fill a step of a given size.
        is_useful = is_shared or placement.request.params.max_tokens > 1
        ends = {common, placement.logits_from // self.block_size} if is_useful else set()
        placement.snapshot_positions = sorted(end * self.block_size for end in ends if end > hit)
        placement.prefill_unit = self.block_size if self._most_backups else 1

    def resume(self, placement: Placement) -> list[int]:
        """Arrange for a request with a prefix cache hit to start from a snapshot, and return it."""
        if not (position := placement.scheduled):
            return []
        found = self.pool.find_prefix([self._hash(placement, position)])
        placement.resumed_at = placement.saved_at = position
        self._restores += [placement.slot, *found]
        self.pool.touch(found)
        if self._pins_restores:
            self.pool.allocate(0, found)
            self._restoring[placement] = found
        return found

    def most_drafts(self, placement: Placement) -> int:
        """No draft token may end a chunk, which changes the state for good, or a block.

        A block's last position then always holds a certain token, so its state can be saved.
        """
        after = placement.scheduled + 1
        return min(unit - 1 - after % unit for unit in (DELTA_CHUNK, self.block_size))

    def plan_copies(self, spans: Sequence[Span]) -> dict[str, Ints]:
        """Return the `restores` and `saves` arrays for the step that has these spans."""
        saves: list[int] = []
        for span in spans:
            placement, end = span.placement, span.certain_end
            wanted = end in placement.snapshot_positions or self._is_backup_due(placement, end)
            if wanted and span.length and (index := self.pool.allocate(1)):
                self._saving[placement, end], placement.saved_at = index, end
                saves += [placement.slot, *index]
        restores, self._restores = self._restores, []
        return {"restores": np.array(restores, np.int32), "saves": np.array(saves, np.int32)}

    def commit(self, span: Span, *, valid: bool) -> bytes | None:
        """Unpin a finished span's snapshots. Returns the hash of the one it published, if any."""
        placement, end, published = span.placement, span.certain_end, None
        if restored := self._restoring.pop(placement, None):
            self._unpin(placement, _Backup(span.start, *restored), valid=valid)
        if saved := self._saving.pop((placement, end), None):
            if valid and end in placement.snapshot_positions:
                self.pool.publish(saved[0], published := self._hash(placement, end))
            self._unpin(placement, _Backup(end, *saved), valid=valid)
        return published

    def publish_for_resume(self, placement: Placement) -> None:
        """Publish the request's backup, so that it finds it when it is admitted again."""
        if backup := self._backups.get(placement):
            self.pool.republish(backup.snapshot, self._hash(placement, backup.position))

    def release(self, placement: Placement) -> None:
        if backup := self._backups.pop(placement, None):
            self.pool.release([backup.snapshot])

    def invalidate(self, placement: Placement) -> None:
        """Remove the snapshots that the request restored or saved, because they may be wrong."""
        positions = filter(None, (placement.resumed_at, *placement.snapshot_positions))
        self.pool.discard([self._hash(placement, position) for position in positions])

    def restart(self) -> None:
        """Forget the copies and the backups of workers that are gone."""
        self._restores, self._restoring, self._saving, self._backups = [], {}, {}, {}

    def _is_backup_due(self, placement: Placement, end: int) -> bool:
        return (
            end % self.block_size == 0
            and end - placement.saved_at >= _BLOCKS_PER_BACKUP * self.block_size
            and self._may_have_backup(placement)
        )

    def _may_have_backup(self, placement: Placement) -> bool:
        return placement in self._backups or len(self._backups) < self._most_backups

    def _unpin(self, placement: Placement, snapshot: _Backup, *, valid: bool) -> None:
        """Release a snapshot, or else hold it in place of the request's older backup."""
        if valid and self._may_have_backup(placement):
            self.release(placement)
            self._backups[placement] = snapshot
        else:
            self.pool.release([snapshot.snapshot])

    def _hash(self, placement: Placement, position: int) -> bytes:
        count = position // self.block_size
        return placement.block_hashes(count, self.block_size)[count - 1]
