"""Cache groups: the parts of the cache that a request needs, and the prefix hit that all allow.

To continue after its first n blocks, a request needs the cache entries of a range of them. Full
attention needs all n, a sliding window needs the last few, and a recurrent state needs only the
snapshot that follows the last one.
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal

from llmkit.engine.kv.block_pool import BlockPool

Part = Literal["block", "state"]  # the two pools, whose entries differ in size


class CacheGroup:
    """Layers whose cache entries are allocated, found and evicted together."""

    part: Part
    keeps_all = False  # whether a request needs its entries from the first block on

    def __init__(self, pool: BlockPool, block_size: int) -> None:
        self.pool, self.block_size = pool, block_size

    def first_needed(self, count: int) -> int:
        """The index of the first entry that is needed to continue after `count` blocks."""
        raise NotImplementedError

    def keys(self, hashes: list[bytes]) -> list[bytes]:
        """The keys of this group's entries for these block hashes, in the pool and the tiers."""
        return hashes

    def needed_keys(self, hashes: list[bytes], count: int) -> list[bytes]:
        return self.keys(hashes[self.first_needed(count) : count])

    def count_cached(self, keys: list[bytes]) -> int:
        """How many of `keys` are in the prefix cache, up to the first miss."""
        return len(self.pool.find_prefix(keys))


class PagedGroup(CacheGroup):
    """Attention layers that share a block table. With a `window`, older blocks are freed."""

    part = "block"

    def __init__(self, pool: BlockPool, block_size: int, index: int, window: int) -> None:
        super().__init__(pool, block_size)
        self._index, self.window, self.keeps_all = index, window, not window

    def first_needed(self, count: int) -> int:
        return max(count - math.ceil(self.window / self.block_size), 0) if self.window else 0

    def keys(self, hashes: list[bytes]) -> list[bytes]:
        # The groups share one pool, so the same tokens need a different key in each group.
        if not self._index:
            return hashes
        return [bytes([each[0] ^ self._index]) + each[1:] for each in hashes]


def longest_hit(
    groups: Sequence[CacheGroup],
    hashes: list[bytes],
    count_present: Callable[[CacheGroup, list[bytes]], int] = CacheGroup.count_cached,
) -> int:
    """Return the most leading blocks of `hashes` after which every group can continue."""
    count = len(hashes)
    for group in groups:
        if group.keeps_all:
            count = count_present(group, group.needed_keys(hashes, count))
    while True:
        needed = ((g, g.needed_keys(hashes, count)) for g in groups if not g.keeps_all)
        missing = max((len(keys) - count_present(g, keys) for g, keys in needed), default=0)
        if not missing:
            return count
        # The hit must end before the first missing entry. It then needs earlier entries instead.
        count -= missing
