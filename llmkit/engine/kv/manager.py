"""The scheduler's one interface to the KV cache: cache groups, the prefix cache and tiers."""

import math
from collections.abc import Iterable, Sequence
from enum import Enum, auto

from llmkit.engine.crops import PlacedCrop, crop_around
from llmkit.engine.kv.block_pool import BlockPool
from llmkit.engine.kv.block_table import BlockTable
from llmkit.engine.kv.checksums import CacheChecksums, Damage
from llmkit.engine.kv.groups import CacheGroup, PagedGroup, Part, longest_hit
from llmkit.engine.kv.snapshots import RecurrentGroup
from llmkit.engine.kv.tiers.transfers import Transfers
from llmkit.engine.limits import Limits
from llmkit.engine.request import Request
from llmkit.engine.scheduler.placement import Placement, Span
from llmkit.engine.step import Ints, Longs

_MAX_FETCHES = 16  # how many waiting requests may fetch from the tiers at once


class Wait(Enum):
    """Why a waiting request cannot be admitted yet."""

    FOR_BLOCKS = auto()  # blocks must be freed first; later requests wait too
    FOR_PREFIX = auto()  # a running request is computing its next block; later requests wait too
    FOR_FETCH = auto()  # its prefix is being fetched from the tiers; later requests may pass it


class KVCacheManager:
    """Allocates blocks to requests, for all cache groups or for none, and finds prefix hits."""

    def __init__(self, limits: Limits, *, tiered: bool, kept: bool = False) -> None:
        """`kept` says whether the cache outlives its workers."""
        self._limits, self._block_size, self._tiered = limits, limits.block_size, tiered
        kept = kept and not limits.whole_prompts  # no request could continue from its blocks
        self.is_kept, size = kept, limits.block_size
        self.pool = BlockPool(limits.num_blocks)
        # The groups come from the layers' specs in checkpoint/cache_specs.py. A request has one
        # block table for each paged group, in the same order.
        self._paged = [PagedGroup(self.pool, size, *each) for each in enumerate(limits.windows)]
        self._groups: list[CacheGroup] = [*self._paged]
        self.snapshots: RecurrentGroup | None = None
        if limits.snapshots is not None:
            backups = (limits.backups or 0) if kept else 0
            self.snapshots = RecurrentGroup(
                limits.snapshots, size, backups=backups, pins_restores=tiered or kept
            )
            self._groups.append(self.snapshots)
        self._pools: dict[Part, BlockPool] = {group.part: group.pool for group in self._groups}
        self.restart()

    def restart(self, waiting: Iterable[Placement] = ()) -> None:
        """Prepare for new workers. Only cached entries that they can verify are kept."""
        for pool in self._pools.values():
            pool.restart()
        if self.snapshots:
            self.snapshots.restart()
        self._checksums = CacheChecksums(self._pools, self._block_size) if self.is_kept else None
        self.transfers = Transfers(self._groups) if self._tiered else None
        for placement in waiting:
            placement.fetched = None  # so that it asks the tiers again

    # Admission.

    def uses_prefix_cache(self, request: Request) -> bool:
        """Whether the request shares cached blocks and snapshots with others."""
        return self._limits.prefix_caching and not request.avoid_cache

    def can_admit(self, free_slots: int) -> bool:
        """Whether a slot is left, after reserving one for each request with a fetch under way."""
        fetching = self.transfers.fetching if self.transfers else 0
        return fetching < min(free_slots, _MAX_FETCHES)

    def count_cached_blocks(self, placement: Placement) -> int:
        """Return how many leading blocks of the request the attention layers have cached."""
        return self._longest_paged_hit(placement, self._reusable_hashes(placement))

    def prepare_admission(self, placement: Placement, running: Iterable[Placement]) -> int | Wait:
        """Return the request's prefix hit in blocks if it can be admitted now, or why it must wait.

        If the tiers may hold more of its prefix, this starts a fetch. A request fetches only once.
        """
        transfers = self.transfers
        if transfers and transfers.is_awaited(placement):
            return Wait.FOR_FETCH
        hashes = self._reusable_hashes(placement)
        hit = paged_hit = self._longest_paged_hit(placement, hashes)
        if paged_hit < len(hashes) and self._is_being_computed(hashes, paged_hit, running):
            return Wait.FOR_PREFIX
        if self.snapshots and (self.is_kept or self.uses_prefix_cache(placement.request)):
            hit = longest_hit(self._groups, hashes[:paged_hit])
            is_shared = self.uses_prefix_cache(placement.request)
            self.snapshots.plan_snapshots(placement, hit, paged_hit, is_shared=is_shared)

        wants_fetch = placement.fetched is None and hit < len(hashes)
        may_join = wants_fetch and not placement.follows
        if transfers and may_join and transfers.join(placement, hit, hashes[hit]):
            return Wait.FOR_FETCH  # another request is already fetching its next block
        new_blocks = sum(self._count_new_blocks(placement, hit))
        reserved = transfers.reserved if transfers else 0
        if not self.pool.fits(new_blocks + reserved, self._cached_blocks(placement, hit)):
            return Wait.FOR_BLOCKS
        if transfers and wants_fetch:
            transfers.request(placement, hashes, paged_hit, hit)
            return Wait.FOR_FETCH
        return hit

    def allocate(self, placement: Placement, hit: int) -> None:
        """Give a request that has its slot the cached blocks of its hit, and new ones."""
        cached, counts = self._cached_blocks(placement, hit), self._count_new_blocks(placement, hit)
        partial = self._find_partial(placement, hit)
        blocks = self.pool.allocate(sum(counts) - len(partial), cached + partial)
        assert blocks is not None, "prepare_admission has checked that they fit"
        new = blocks[len(cached) + len(partial) :]
        self.pool.invalidate(partial)  # they are about to be written
        if self._checksums:
            self._checksums.verify("block", cached, placement)
        for index, group in enumerate(self._paged):
            first, count = group.first_needed(hit), counts[index] - bool(partial)
            own = cached[: hit - first] + partial[index : index + 1] + new[:count]
            placement.tables.append(BlockTable(group.window, self._block_size, own, first))
            del cached[: hit - first], new[:count]
        unlimited = self._limits.max_model_len  # an encoder has no cache group
        placement.capacity = (hit + min(counts)) * self._block_size if counts else unlimited
        placement.full_blocks, placement.scheduled = hit, hit * self._block_size
        placement.partial = placement.partial if partial else None
        if placement.partial and self._checksums:
            placement.scheduled = placement.partial.end
            self._checksums.check_partial(placement, *placement.partial)
        if self.snapshots and (found := self.snapshots.resume(placement)) and self._checksums:
            self._checksums.verify("state", found, placement)

    def count_fetched_tokens(self, placement: Placement) -> int | None:
        """How much of a just admitted request's hit came from the tiers. None without tiers."""
        if not self.transfers:
            return None
        return min((placement.fetched or 0) * self._block_size, placement.scheduled)

    # Running requests.

    def append_block(self, placement: Placement) -> bool:
        """Raise the request's capacity by one block. Returns False if too few are available."""
        short, end = placement.tables, placement.capacity // self._block_size
        if len(short) > 1:
            short = [table for table in short if table.end == end]
        if (blocks := self.pool.allocate(len(short))) is None:
            return False
        for table, block in zip(short, blocks, strict=True):
            table.blocks.append(block)
        placement.capacity += self._block_size
        return True

    def make_room(self, placement: Placement, count: int, keep_free: int = 0) -> int:
        """Allocate for up to `count` more positions, and return how many fit.

        It takes no block once only `keep_free` are available.
        """
        while (room := placement.capacity - placement.scheduled) < count:
            if self.pool.available <= keep_free or not self.append_block(placement):
                return room
        return count

    def most_drafts(self, placement: Placement) -> int:
        """How many draft tokens the cache could take back after the request's next position."""
        return self.snapshots.most_drafts(placement) if self.snapshots else self._limits.max_span

    def will_free_blocks(self, running: Iterable[Placement]) -> bool:
        """Whether blocks will be freed when the steps and copies under way have ended."""
        if self.transfers and self.transfers.copies:
            return True
        return any(
            group.first_needed(placement.scheduled // self._block_size) > table.first
            for placement in running
            for group, table in zip(self._paged, placement.tables, strict=True)
        )

    def plan_step(self, spans: Sequence[Span]) -> dict[str, Ints]:
        """Return a step's copies of recurrent states, and the entries that it must checksum."""
        copies = self.snapshots.plan_copies(spans) if self.snapshots else {}
        if not (checksums := self._checksums):
            return copies
        size = self._block_size
        unit = math.gcd(self._limits.partial_interval or size, size)
        filled: list[int] = []
        for span in [each for each in spans if each.start % unit + each.length >= unit]:
            first, end = span.start // size, (span.start + span.length) // size
            for table in span.placement.tables if first < end else ():
                filled += table.blocks[first - table.first : end - table.first]
            certain = span.certain_end // unit * unit
            if certain % size:
                checksums.check_partial(span.placement, certain)
        checksums.record("block", filled)
        if copies:
            checksums.record("state", copies["saves"][1::2].tolist())
        return copies | checksums.end_step()

    # Results.

    def commit_checksums(self, sums: Longs) -> Damage:
        """Record or compare the checksums in a result. Call it before committing the spans."""
        return self._checksums.commit(sums) if self._checksums else Damage()

    def commit(self, placement: Placement, end: int) -> None:
        """Cache the full blocks before position `end`, and free those that have left a window.

        A freed block stays in the prefix cache until its space is needed.
        """
        count, start = end // self._block_size, placement.full_blocks
        hashes, placement.full_blocks = [], count
        if count > start and self.uses_prefix_cache(placement.request):
            hashes = placement.block_hashes(count, self._block_size)[start:count]
        for index, table in enumerate(placement.tables):
            group = self._paged[index]
            keys = group.keys(hashes)
            for at, key in enumerate(keys, start - table.first):
                self.pool.publish(table.blocks[at], key)
            if self.transfers:
                self.transfers.offer("block", keys)
            if table.window:
                self.pool.release(table.pop_before(group.first_needed(count)))

    def commit_state(self, span: Span, *, valid: bool) -> None:
        """Unpin the span's snapshots, and publish the one that it saved if the span is `valid`."""
        saved = self.snapshots and self.snapshots.commit(span, valid=valid)
        if saved and self.transfers and self.uses_prefix_cache(span.placement.request):
            self.transfers.offer("state", [saved])

    def publish_for_resume(self, placement: Placement) -> None:
        """Put all that a request needs to continue into the prefix cache, before it is released.

        Without prefix caching its hashes have a root of their own, so no other request finds them.
        """
        count = placement.full_blocks
        hashes = placement.block_hashes(count, self._block_size)
        for group, table in zip(self._paged, placement.tables, strict=True):
            keys = group.keys(hashes[table.first : count])
            for block, key in zip(table.blocks, keys, strict=False):
                self.pool.republish(block, key)
        if (partial := placement.partial) and (keys := self._partial_keys(placement, count)):
            for table, key, checksum in zip(placement.tables, keys, partial.checksums, strict=True):
                self.pool.set_checksum(block := table.blocks[count - table.first], checksum)
                self.pool.republish(block, key)
        if self.snapshots:
            self.snapshots.publish_for_resume(placement)

    def release(self, placement: Placement) -> None:
        """Free the request's blocks. Published ones stay in the prefix cache until evicted."""
        for table in placement.tables:
            self.pool.release(table.blocks)
        if self.snapshots:
            self.snapshots.release(placement)
        count = placement.full_blocks
        if self.transfers and count > 1 and self.uses_prefix_cache(placement.request):
            hashes = placement.block_hashes(count, self._block_size)
            self.transfers.used.extend(group.needed_keys(hashes, count) for group in self._paged)

    def invalidate(self, placement: Placement) -> None:
        """Remove all that the request has used or published from the prefix cache and the tiers."""
        count = min(placement.scheduled, len(placement.request.tokens)) // self._block_size
        hashes = placement.block_hashes(count, self._block_size)[:count]
        for group, table in zip(self._paged, placement.tables, strict=True):
            self.pool.invalidate(table.blocks)
            self.pool.discard(group.keys(hashes[: table.first]))
        if self.snapshots:
            self.snapshots.invalidate(placement)
        if self.transfers:
            self.transfers.invalidated += [(g.part, g.keys(hashes)) for g in self._groups]

    def discard(self, placement: Placement) -> None:
        """Like `invalidate`, for whatever is cached for the tokens of a request with no blocks."""
        count = len(placement.request.tokens) // self._block_size
        hashes = placement.block_hashes(count, self._block_size)[:count]
        for group in self._groups:
            group.pool.discard(group.keys(hashes))
        if self.transfers:
            self.transfers.invalidated += [(g.part, g.keys(hashes)) for g in self._groups]

    def invalidate_all(self) -> None:
        """Empty the prefix cache. The tiers keep their entries."""
        for pool in self._pools.values():
            pool.invalidate_all()

    def _longest_paged_hit(self, placement: Placement, hashes: list[bytes]) -> int:
        hit = longest_hit(self._paged, hashes)
        while crop := self._crop_cut_at(placement, hit * self._block_size):
            hit = longest_hit(self._paged, hashes[: crop.start // self._block_size])
        return hit

    def _crop_cut_at(self, placement: Placement, position: int) -> PlacedCrop | None:
        """The crop that keeps a span from starting at `position`, if any."""
        return crop_around(placement.request.crops, position) if self._limits.whole_crops else None

    def _cached_blocks(self, placement: Placement, hit: int) -> list[int]:
        """The blocks of a prefix hit, group after group."""
        hashes, blocks = placement.block_hashes(hit, self._block_size), []
        for group in self._paged:
            blocks += self.pool.find_prefix(group.needed_keys(hashes, hit))
        return blocks

    def _partial_keys(self, placement: Placement, index: int) -> list[bytes]:
        """The key in each group of the request's block `index`, if that has partial checksums."""
        partial, size = placement.partial, self._block_size
        if not partial or partial.end // size != index or self._crop_cut_at(placement, partial.end):
            return []
        block_hash = placement.partial_hash(partial.end, size)
        return [group.keys([block_hash])[0] for group in self._paged]

    def _find_partial(self, placement: Placement, hit: int) -> list[int]:
        """The partial block that the request had after its hit, in every group or in none."""
        found = self.pool.find_prefix(self._partial_keys(placement, hit))
        return found if len(found) == len(self._paged) else []

    def _count_new_blocks(self, placement: Placement, hit: int) -> list[int]:
        """How many blocks each group takes at admission.

        A group takes the most that it will hold during the prefill, so that a prompt is seldom
        preempted half done. That is the whole prompt, or else one window and one span.
        """
        size = self._block_size
        whole = -(-len(placement.request.tokens) // size) - hit
        one_span = -(-self._limits.max_span // size)
        return [
            min(whole, max(-(-window // size) - hit, 0) + one_span) if window else whole
            for window in self._limits.windows
        ]

    def _is_being_computed(
        self, hashes: list[bytes], index: int, running: Iterable[Placement]
    ) -> bool:
        """Whether an in-flight step of another request computes the block `hashes[index]`."""
        size = self._block_size
        return any(
            other.full_blocks <= index < min(other.scheduled, len(other.request.tokens)) // size
            and self.uses_prefix_cache(other.request)
            and other.block_hashes(index + 1, size)[index] == hashes[index]
            for other in running
        )

    def _reusable_hashes(self, placement: Placement) -> list[bytes]:
        """The hashes of the blocks that may be hits. Positions that need logits are recomputed."""
        count = placement.resumable_blocks  # its logits there are known
        if self.uses_prefix_cache(placement.request):
            count = max(count, placement.logits_from // self._block_size)
        return placement.block_hashes(count, self._block_size)[:count]
