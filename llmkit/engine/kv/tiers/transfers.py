"""The scheduler's side of the tiers: what to store, what to fetch, and the pins meanwhile.

A block is pinned only while a worker copies it, and never while a tier is asked. So a slow tier
holds up nothing but the request that waits for it.
"""

from collections import OrderedDict, deque
from collections.abc import Sequence
from typing import Literal, NamedTuple

from llmkit.engine.kv.block_pool import BlockPool
from llmkit.engine.kv.snapshots import StateSnapshots
from llmkit.engine.scheduler.placement import Placement

Part = Literal["block", "state"]

_MOST_USED = 256


class Fetch(NamedTuple):
    placement: Placement
    hashes: list[bytes]  # of every block that the request could reuse
    found: int  # how many of them the workers have
    usable: int  # of those; fewer where a recurrent state is missing


class Copy(NamedTuple):
    """Pinned places in the workers, and the hashes of their content."""

    part: Part
    hashes: Sequence[bytes]
    places: list[int]


class Transfers:
    def __init__(self, pool: BlockPool, snapshots: StateSnapshots | None) -> None:
        self.unstarted: deque[Fetch] = deque()
        self.doubted: list[bytes] = []  # hashes that the tiers must forget
        # The prefixes of requests that have left. Tails are stored last, and must be evicted first.
        self.used: deque[list[bytes]] = deque(maxlen=_MOST_USED)
        self.copies = 0
        self._pools: dict[Part, BlockPool] = {"block": pool}
        if snapshots:
            self._pools["state"] = snapshots.pool
        self._fetches: dict[Placement, Fetch] = {}
        # Only hashes wait. What is evicted or withdrawn before its turn is passed over.
        self._offered = {part: OrderedDict[bytes, None]() for part in self._pools}

    @property
    def fetching(self) -> int:
        return len(self._fetches)

    @property
    def has_offers(self) -> bool:
        return any(self._offered.values())

    @property
    def reserved(self) -> int:
        """The blocks that fetches will fill. Whatever took them would evict what has arrived."""
        return sum(len(fetch.hashes) - fetch.found + 1 for fetch in self._fetches.values())

    def is_awaited(self, placement: Placement) -> bool:
        return placement in self._fetches or placement.follows in self._fetches

    def join(self, placement: Placement, index: int, block_hash: bytes) -> bool:
        """Let it wait for a fetch that asks for this block, if there is one."""
        for leader, fetch in self._fetches.items():
            if fetch.hashes[index : index + 1] == [block_hash]:
                placement.follows = leader
                return True
        return False

    def request(
        self, placement: Placement, hashes: list[bytes], found: list[int], usable: int
    ) -> None:
        self._pools["block"].touch(found)  # or what arrives might evict them
        self._fetches[placement] = fetch = Fetch(placement, hashes, len(found), usable)
        self.unstarted.append(fetch)

    def end_fetch(self, fetch: Fetch, blocks: int) -> None:
        """With what has arrived, the request can reuse `blocks` blocks."""
        del self._fetches[fetch.placement]
        fetch.placement.fetched = max(blocks - fetch.usable, 0)

    def offer(self, part: Part, hashes: Sequence[bytes]) -> None:
        offered = self._offered[part]
        offered.update(dict.fromkeys(hashes))
        while len(offered) > 2 * self._pools[part].num_blocks:
            offered.popitem(last=False)

    def begin_export(self, most: dict[Part, int]) -> Copy | None:
        for part, pool in self._pools.items():
            offered, hashes = self._offered[part], list[bytes]()
            while offered and len(hashes) < most[part]:
                if pool.find_prefix([block_hash := offered.popitem(last=False)[0]]):
                    hashes.append(block_hash)
            if places := pool.find_prefix(hashes):
                pool.allocate(0, places)
                self.copies += 1
                return Copy(part, hashes, places)
        return None

    def end_export(self, copy: Copy) -> list[bool]:
        """Whether each entry may be stored. One that came into doubt meanwhile may not."""
        pool, pairs = self._pools[copy.part], zip(copy.hashes, copy.places, strict=True)
        sound = [pool.find_prefix([block_hash]) == [place] for block_hash, place in pairs]
        self._unpin(copy)
        return sound

    def begin_import(self, part: Part, hashes: Sequence[bytes]) -> Copy | None:
        """None if there is no room."""
        places = self._pools[part].allocate(len(hashes))
        if places is None:
            return None
        self.copies += 1
        return Copy(part, hashes, places)

    def end_import(self, copy: Copy) -> None:
        for block_hash, place in zip(copy.hashes, copy.places, strict=True):
            self._pools[copy.part].publish(place, block_hash)
        self._unpin(copy)

    def _unpin(self, copy: Copy) -> None:
        self._pools[copy.part].release(copy.places)
        self.copies -= 1
