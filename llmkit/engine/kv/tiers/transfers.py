"""The scheduler's record of what to store in the tiers and what to fetch from them.

A block is pinned only while a worker copies it, and never during a call to a tier. So a slow tier
delays only the request that waits for it.
"""

from collections import OrderedDict, deque
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from llmkit.engine.kv.block_pool import BlockPool
from llmkit.engine.kv.groups import CacheGroup, Part, longest_hit
from llmkit.engine.scheduler.placement import Placement

Entries = tuple[Part, list[bytes]]  # keys of one pool

_MAX_USED = 256


class Fetch(NamedTuple):
    """A request's lookup of its prefix in the tiers."""

    placement: Placement
    hashes: list[bytes]  # of every block that the request could reuse
    hit: int  # how many of those blocks it can reuse without the tiers
    reserved: int  # how many blocks the fetch may fill


class Copy(NamedTuple):
    """The pinned blocks or state slots of one copy, and the hashes of their contents."""

    part: Part
    hashes: Sequence[bytes]
    places: list[int]


class Transfers:
    """Tracks pending fetches and stores, and pins blocks while they are copied.

    It does no I/O: `KVTransferWorker` polls it and makes the copies. An export copies entries from
    the workers to the tiers, and an import copies them back.
    """

    def __init__(self, groups: Sequence[CacheGroup]) -> None:
        self.unstarted: deque[Fetch] = deque()
        self.invalidated: list[Entries] = []  # they may be corrupt, so the tiers must delete them
        # The prefixes of requests that have left, to be marked as used in the tiers. A prefix's
        # tail is stored last, so it would otherwise be evicted after its head.
        self.used: deque[list[bytes]] = deque(maxlen=_MAX_USED)
        self.copies = 0
        self._groups = groups
        self._pools: dict[Part, BlockPool] = {group.part: group.pool for group in groups}
        self._fetches: dict[Placement, Fetch] = {}
        # The hashes that wait to be stored. Their blocks are not pinned, so one that is evicted or
        # invalidated before its turn is skipped.
        self._offered = {part: OrderedDict[bytes, None]() for part in self._pools}

    @property
    def fetching(self) -> int:
        return len(self._fetches)

    @property
    def has_offers(self) -> bool:
        return any(self._offered.values())

    @property
    def reserved(self) -> int:
        """The number of blocks that pending fetches will fill.

        Allocating them to another request would evict the blocks that have already been fetched.
        """
        return sum(fetch.reserved for fetch in self._fetches.values())

    def is_awaited(self, placement: Placement) -> bool:
        """Return whether the request is waiting for its own fetch, or for one that it joined."""
        return placement in self._fetches or placement.follows in self._fetches

    def join(self, placement: Placement, index: int, block_hash: bytes) -> bool:
        """Make the request wait for a pending fetch of this block. Return whether there is one."""
        for leader, fetch in self._fetches.items():
            if fetch.hashes[index : index + 1] == [block_hash]:
                placement.follows = leader
                return True
        return False

    def request(self, placement: Placement, hashes: list[bytes], shared: int, hit: int) -> None:
        """Queue a fetch of the request's prefix, whose first `shared` blocks are already cached."""
        count, reserved = len(hashes), 0
        for group in self._groups:
            if group.part == "block":
                # Otherwise the fetched blocks might evict the cached ones.
                group.pool.touch(group.pool.find_prefix(group.needed_keys(hashes, shared)))
                reserved += count + 1 - max(shared, group.first_needed(count))
        self._fetches[placement] = fetch = Fetch(placement, hashes, hit, reserved)
        self.unstarted.append(fetch)

    def keys_to_look_up(self, fetch: Fetch) -> list[Entries]:
        """The entries whose presence in the tiers decides where the fetch should end.

        Full attention needs no lookup, because its blocks are useful up to the first miss.
        """
        return [
            (group.part, group.keys(fetch.hashes[group.first_needed(fetch.hit + 1) :]))
            for group in self._groups
            if not group.keeps_all
        ]

    def plan_imports(
        self, fetch: Fetch, present: Collection[tuple[Part, bytes]]
    ) -> Iterator[Entries]:
        """Yield what to import for the longest hit. `present` is the result of the lookup.

        Import each item, as far as possible, before taking the next: if full attention's blocks
        end early, the other groups need the entries for that shorter hit.
        """

        def count_available(group: CacheGroup, keys: list[bytes]) -> int:
            for index, key in enumerate(keys):
                if (group.part, key) not in present and not group.count_cached([key]):
                    return index
            return len(keys)

        partial = [group for group in self._groups if not group.keeps_all]
        count = longest_hit(partial, fetch.hashes, count_available)
        for group in self._groups:  # those that keep all come first
            if count <= fetch.hit:
                return
            keys = group.needed_keys(fetch.hashes, count)
            yield group.part, keys[group.count_cached(keys) :]
            if group.keeps_all and (arrived := group.count_cached(keys)) < count:
                count = longest_hit(partial, fetch.hashes[:arrived], count_available)

    def end_fetch(self, fetch: Fetch) -> None:
        """Finish a fetch, so that its request can be admitted."""
        del self._fetches[fetch.placement]
        fetch.placement.fetched = max(longest_hit(self._groups, fetch.hashes) - fetch.hit, 0)

    def offer(self, part: Part, hashes: Sequence[bytes]) -> None:
        """Queue entries to be stored. If too many are waiting, the oldest are dropped."""
        offered = self._offered[part]
        offered.update(dict.fromkeys(hashes))
        while len(offered) > 2 * self._pools[part].num_blocks:
            offered.popitem(last=False)

    def begin_export(self, batch_size: dict[Part, int]) -> Copy | None:
        """Pin the next batch of offered entries. Return None if none is left."""
        for part, pool in self._pools.items():
            offered, hashes = self._offered[part], list[bytes]()
            while offered and len(hashes) < batch_size[part]:
                if pool.find_prefix([block_hash := offered.popitem(last=False)[0]]):
                    hashes.append(block_hash)
            if places := pool.find_prefix(hashes):
                pool.allocate(0, places)
                self.copies += 1
                return Copy(part, hashes, places)
        return None

    def end_export(self, copy: Copy) -> list[bool]:
        """Unpin the entries, and return whether each may be stored.

        An entry that was invalidated during the copy must not be stored.
        """
        pool, pairs = self._pools[copy.part], zip(copy.hashes, copy.places, strict=True)
        valid = [pool.find_prefix([block_hash]) == [place] for block_hash, place in pairs]
        self._unpin(copy)
        return valid

    def begin_import(self, part: Part, hashes: Sequence[bytes]) -> Copy | None:
        """Allocate and pin places for fetched entries. Return None if there is no room."""
        places = self._pools[part].allocate(len(hashes))
        if places is None:
            return None
        self.copies += 1
        return Copy(part, hashes, places)

    def end_import(self, copy: Copy) -> None:
        """Add the imported entries to the prefix cache, and unpin them."""
        for block_hash, place in zip(copy.hashes, copy.places, strict=True):
            self._pools[copy.part].publish(place, block_hash)
        self._unpin(copy)

    def _unpin(self, copy: Copy) -> None:
        self._pools[copy.part].release(copy.places)
        self.copies -= 1
