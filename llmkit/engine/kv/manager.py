"""The scheduler's one interface to the KV cache: blocks, prefix cache, snapshots and tiers."""

from collections.abc import Iterable, Sequence
from enum import Enum, auto

from llmkit.engine.kv.block_pool import BlockPool
from llmkit.engine.kv.snapshots import StateSnapshots
from llmkit.engine.kv.tiers.transfers import Transfers
from llmkit.engine.limits import Limits
from llmkit.engine.scheduler.placement import Placement, Span
from llmkit.engine.step import Ints

_MAX_FETCHES = 16


class Wait(Enum):
    """Why a waiting request cannot be admitted yet."""

    FOR_BLOCKS = auto()  # they must be freed or computed first; later requests wait behind it
    FOR_FETCH = auto()  # its prefix is being fetched from the tiers; later requests may pass it


class KVCacheManager:
    """Allocates KV cache blocks to requests, and decides which cached blocks they may reuse."""

    def __init__(self, limits: Limits, *, tiered: bool) -> None:
        self._limits, self._block_size, self._tiered = limits, limits.block_size, tiered
        self.has_recurrent_state = limits.snapshots is not None
        self.reset()

    def reset(self, waiting: Iterable[Placement] = ()) -> None:
        """Start empty, for a new group of workers. Waiting requests will ask the tiers again."""
        limits = self._limits
        self.pool = BlockPool(limits.num_blocks)
        self.snapshots = (
            None
            if limits.snapshots is None
            else StateSnapshots(limits.snapshots, limits.block_size, tiered=self._tiered)
        )
        self.transfers = Transfers(self.pool, self.snapshots) if self._tiered else None
        for placement in waiting:
            placement.fetched = None

    # Admission.

    def can_admit(self, free_slots: int) -> bool:
        """Whether a slot is left, after reserving one for each request with a fetch under way."""
        fetching = self.transfers.fetching if self.transfers else 0
        return fetching < min(free_slots, _MAX_FETCHES)

    def find_prefix(self, placement: Placement) -> list[int]:
        """Return the cached blocks that match the start of the request."""
        return self.pool.find_prefix(self._reusable_hashes(placement))

    def prepare_admission(
        self, placement: Placement, running: Iterable[Placement]
    ) -> list[int] | Wait:
        """Return the request's prefix cache hit if it can be admitted now, or why it must wait.

        If the tiers may hold more of its prefix, this starts a fetch. A request fetches only once.
        """
        transfers = self.transfers
        if transfers and transfers.is_awaited(placement):
            return Wait.FOR_FETCH
        hashes = self._reusable_hashes(placement)
        hits = found = self.pool.find_prefix(hashes)
        if len(found) < len(hashes) and self._is_being_computed(hashes, len(found), running):
            return Wait.FOR_BLOCKS
        if self.snapshots and self._uses_prefix_cache(placement):
            hits = self.snapshots.trim_hits(placement, found)

        wants_fetch = placement.fetched is None and len(hits) < len(hashes)
        may_join = wants_fetch and not placement.follows
        if transfers and may_join and transfers.join(placement, len(hits), hashes[len(hits)]):
            return Wait.FOR_FETCH  # another request is already fetching its next block
        reserved = transfers.reserved if transfers else 0
        if not self.pool.fits(self._count_new_blocks(placement, hits) + reserved, hits):
            return Wait.FOR_BLOCKS
        if transfers and wants_fetch:
            transfers.request(placement, hashes, found, len(hits))
            return Wait.FOR_FETCH
        return hits

    def allocate(self, placement: Placement, hits: list[int]) -> None:
        """Give a request that has its slot the blocks for all of its tokens, `hits` first."""
        blocks = self.pool.allocate(self._count_new_blocks(placement, hits), hits)
        assert blocks is not None, "prepare_admission has checked that they fit"
        placement.blocks.extend(blocks)
        placement.published, placement.scheduled = len(hits), len(hits) * self._block_size
        if self.snapshots:
            self.snapshots.resume(placement)

    def count_fetched_tokens(self, placement: Placement) -> int | None:
        """How much of a just admitted request's hit came from the tiers. None without tiers."""
        if not self.transfers:
            return None
        return min((placement.fetched or 0) * self._block_size, placement.scheduled)

    # Running requests.

    def append_block(self, placement: Placement) -> bool:
        """Give the request one more block. Returns False if none is available."""
        if (block := self.pool.allocate(1)) is None:
            return False
        placement.blocks.extend(block)
        return True

    def allocate_for_drafts(self, placement: Placement, count: int, keep_free: int) -> int:
        """Make room for up to `count` draft tokens, and return how many fit.

        It leaves `keep_free` blocks available.
        """
        while (room := len(placement.blocks) * self._block_size - placement.scheduled - 1) < count:
            if self.pool.available <= keep_free or not self.append_block(placement):
                return room
        return count

    @property
    def is_copying(self) -> bool:
        """Whether a copy to or from the tiers is under way. Its blocks are pinned until it ends."""
        return bool(self.transfers and self.transfers.copies)

    def plan_state_copies(self, spans: Sequence[Span]) -> dict[str, Ints]:
        """Return a step's `restores` and `saves`, if the model has a recurrent state."""
        return self.snapshots.plan_copies(spans) if self.snapshots else {}

    # Results.

    def publish(self, placement: Placement, end: int) -> None:
        """Add the full blocks before position `end`, which must be committed, to the cache."""
        count = end // self._block_size
        if count > placement.published and self._uses_prefix_cache(placement):
            hashes = placement.block_hashes(count, self._block_size)
            for index in range(placement.published, count):
                self.pool.publish(placement.blocks[index], hashes[index])
            if self.transfers:
                self.transfers.offer("block", hashes[placement.published : count])
            placement.published = count

    def commit_state(self, span: Span, *, valid: bool) -> None:
        """Unpin the span's snapshots, and publish the one that it saved if the span is `valid`."""
        saved = self.snapshots and self.snapshots.commit(span, valid=valid)
        if saved and self.transfers:
            self.transfers.offer("state", [saved])

    def release(self, placement: Placement) -> None:
        """Free the request's blocks. Published ones stay in the prefix cache until evicted."""
        self.pool.release(placement.blocks)
        if self.transfers and (count := placement.published) > 1:
            self.transfers.used.append(placement.block_hashes(count, self._block_size)[:count])

    def invalidate(self, placement: Placement) -> None:
        """Remove all that the request has used or published from the prefix cache and the tiers."""
        self.pool.invalidate(placement.blocks)
        if self.snapshots:
            self.snapshots.invalidate(placement)
        if self.transfers:
            count = min(placement.scheduled, len(placement.request.tokens)) // self._block_size
            placement.published = 0
            self.transfers.invalidated += placement.block_hashes(count, self._block_size)[:count]

    def invalidate_all(self) -> None:
        """Empty the prefix cache. The tiers keep their entries."""
        self.pool.invalidate_all()
        if self.snapshots:
            self.snapshots.pool.invalidate_all()

    def _count_new_blocks(self, placement: Placement, hits: list[int]) -> int:
        return -(-len(placement.request.tokens) // self._block_size) - len(hits)

    def _is_being_computed(
        self, hashes: list[bytes], index: int, running: Iterable[Placement]
    ) -> bool:
        """Whether an in-flight step of another request computes the block `hashes[index]`."""
        size = self._block_size
        return any(
            other.published <= index < min(other.scheduled, len(other.request.tokens)) // size
            and self._uses_prefix_cache(other)
            and other.block_hashes(index + 1, size)[index] == hashes[index]
            for other in running
        )

    def _uses_prefix_cache(self, placement: Placement) -> bool:
        return self._limits.prefix_caching and not placement.request.avoid_cache

    def _reusable_hashes(self, placement: Placement) -> list[bytes]:
        """The hashes of the full blocks before the first position whose logits are needed."""
        if not self._uses_prefix_cache(placement):
            return []
        count = placement.logits_from // self._block_size
        return placement.block_hashes(count, self._block_size)[:count]
