"""The prefix cache: what a request may reuse, and what it offers to others."""

from collections.abc import Iterable

from llmkit.engine.kv.block_pool import BlockPool
from llmkit.engine.kv.snapshots import StateSnapshots
from llmkit.engine.kv.tiers.transfers import Transfers
from llmkit.engine.scheduler.placement import Placement, Span


class KVCacheManager:
    """Accounts for all that one group of workers holds, and ends with that group."""

    def __init__(
        self, blocks: int, block_size: int, snapshots: int | None, *, shared: bool, tiered: bool
    ) -> None:
        self.pool = BlockPool(blocks)
        self.snapshots = (
            None if snapshots is None else StateSnapshots(snapshots, block_size, tiered=tiered)
        )
        self.transfers = Transfers(self.pool, self.snapshots) if tiered else None
        self._size, self._shared = block_size, shared

    def find(self, placement: Placement) -> list[int]:
        """The cached blocks that the request begins with."""
        return self.pool.find_prefix(self._reusable(placement))

    def is_coming(self, placement: Placement, found: int, running: Iterable[Placement]) -> bool:
        """Whether the next block is being computed for another request."""
        hashes, size = self._reusable(placement), self._size
        if found == len(hashes):
            return False
        return any(
            other.published <= found < min(other.scheduled, len(other.request.tokens)) // size
            and self._shares(other)
            and other.block_hashes(found + 1, size)[found] == hashes[found]
            for other in running
        )

    def usable(self, placement: Placement, found: list[int]) -> list[int]:
        """A recurrent model can only go on from a saved state."""
        if self.snapshots and self._shares(placement):
            return self.snapshots.usable(placement, found)
        return found

    def fits(self, count: int, hits: list[int]) -> bool:
        return self.pool.fits(count + (self.transfers.reserved if self.transfers else 0), hits)

    def follow(self, placement: Placement, usable: int) -> bool:
        """Whether it is to wait for another request's fetch, which asks for its next block."""
        if (
            not (self.transfers and self.transfers.fetching)
            or placement.fetched is not None
            or placement.follows
        ):
            return False
        hashes = self._reusable(placement)
        return usable < len(hashes) and self.transfers.join(placement, usable, hashes[usable])

    def fetch(self, placement: Placement, found: list[int], usable: int) -> bool:
        """Ask the tiers, once, for what the workers lack. Returns whether to wait for them."""
        if not self.transfers or placement.fetched is not None:
            return False
        hashes = self._reusable(placement)
        if usable == len(hashes):
            return False
        self.transfers.request(placement, hashes, found, usable)
        return True

    def publish(self, placement: Placement, end: int) -> None:
        """Offer the full blocks before position `end`, which must be committed."""
        count = end // self._size
        if count > placement.published and self._shares(placement):
            hashes = placement.block_hashes(count, self._size)
            for index in range(placement.published, count):
                self.pool.publish(placement.blocks[index], hashes[index])
            if self.transfers:
                self.transfers.offer("block", hashes[placement.published : count])
            placement.published = count

    def release(self, placement: Placement) -> None:
        self.pool.release(placement.blocks)
        if self.transfers and (count := placement.published) > 1:
            self.transfers.used.append(placement.block_hashes(count, self._size)[:count])

    def settle_state(self, span: Span, *, sound: bool) -> None:
        """Offer the state that the span has saved, if it has."""
        saved = self.snapshots and self.snapshots.settle(span, sound=sound)
        if saved and self.transfers:
            self.transfers.offer("state", [saved])

    def withdraw(self, placement: Placement) -> None:
        """All that the request has used or offered is in doubt, wherever it has got to."""
        self.pool.withdraw(placement.blocks)
        if self.snapshots:
            self.snapshots.withdraw(placement)
        if self.transfers:
            count = min(placement.scheduled, len(placement.request.tokens)) // self._size
            placement.published = 0
            self.transfers.doubted += placement.block_hashes(count, self._size)[:count]

    def withdraw_all(self) -> None:
        self.pool.withdraw_all()
        if self.snapshots:
            self.snapshots.pool.withdraw_all()

    def _shares(self, placement: Placement) -> bool:
        return self._shared and not placement.request.avoid_cache

    def _reusable(self, placement: Placement) -> list[bytes]:
        count = placement.first_owed // self._size if self._shares(placement) else 0
        return placement.block_hashes(count, self._size)[:count]
