"""Tracks which KV cache blocks are free, in use or cached. Their contents live in the workers."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable, Sequence


def chain_hash(parent: bytes, content: bytes) -> bytes:
    """Hash a block together with its whole prefix.

    The hash is cryptographic, because a collision would leak one prompt into another.
    """
    return hashlib.sha256(parent + content).digest()


class BlockPool:
    """A reference-counted pool of blocks, with a prefix cache that evicts by LRU.

    A block is free, filling (held, with no hash) or valid (published under a hash). A valid block
    that no request holds stays in the prefix cache until its space is needed.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._ref_counts = [0] * num_blocks
        # A stack, so that the same few blocks are reused and the others cost no memory.
        self._free = list(range(num_blocks - 1, -1, -1))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._checksums: dict[int, int] = {}  # see checksums.py
        self._inherited: set[int] = set()  # earlier workers wrote these, and they may be damaged

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    @property
    def held(self) -> int:
        return self.num_blocks - self.available

    def find_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """Return the cached blocks for `hashes`, up to the first miss."""
        found = []
        for block_hash in hashes:
            block = self._block_of.get(block_hash)
            if block is None:
                break
            found.append(block)
        return found

    def fits(self, count: int, shared: Sequence[int] = ()) -> bool:
        """Whether `count` new blocks can be allocated without evicting any of `shared`."""
        return count <= self.available - sum(block in self._evictable for block in shared)

    def allocate(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """Hold and return `shared` and `count` new blocks. Returns None if they do not fit."""
        if count > self.available or (shared and not self.fits(count, shared)):
            return None
        blocks = list(shared)
        for block in shared:
            self._evictable.pop(block, None)
        for _ in range(count):
            blocks.append(self._take())
        for block in blocks:
            self._ref_counts[block] += 1
        return blocks

    def touch(self, blocks: Sequence[int]) -> None:
        """Make valid blocks the most recently used."""
        self.allocate(0, blocks)
        self.release(blocks)

    def publish(self, block: int, block_hash: bytes) -> None:
        """Add a full block to the prefix cache."""
        # If an equal block is already cached, this one stays private to its request. The exception
        # is a cached block that is not verified yet: the tiers must not store it under this hash.
        if (cached := self._block_of.get(block_hash, block)) != block:
            if cached not in self._inherited:
                return
            self.discard([block_hash])
        self._block_of[block_hash], self._hash_of[block] = block, block_hash

    def republish(self, block: int, block_hash: bytes) -> None:
        """Publish a held block unless it has been invalidated, or an equal one can be verified."""
        if block in self._checksums and self._block_of.get(block_hash) not in self._checksums:
            self.discard([block_hash])
            self.publish(block, block_hash)

    def checksum_of(self, block: int) -> int | None:
        return self._checksums.get(block)

    def set_checksum(self, block: int, checksum: int) -> None:
        """Record the checksum that the current workers have computed."""
        self._checksums[block] = checksum
        self._inherited.discard(block)

    def unverified(self, blocks: Iterable[int]) -> list[int]:
        """Return those of `blocks` whose checksum the current workers have not computed."""
        return [each for each in blocks if each in self._inherited or each not in self._checksums]

    def restart(self) -> None:
        """Release every block, and keep in the prefix cache those that new workers can verify."""
        in_order = [*self._evictable, *reversed(self._hash_of)]  # the held ones are evicted last
        self._evictable = OrderedDict.fromkeys(b for b in in_order if b in self._checksums)
        self._hash_of = {block: self._hash_of[block] for block in self._evictable}
        self._block_of = {block_hash: block for block, block_hash in self._hash_of.items()}
        self._inherited, self._ref_counts = set(self._evictable), [0] * self.num_blocks
        self._free = [b for b in range(self.num_blocks - 1, -1, -1) if b not in self._inherited]

    def invalidate(self, blocks: Iterable[int]) -> None:
        """Remove held blocks from the prefix cache, because their contents may be wrong."""
        for block in blocks:
            self._checksums.pop(block, None)
            if block in self._hash_of:
                del self._block_of[self._hash_of.pop(block)]

    def discard(self, hashes: Iterable[bytes]) -> None:
        """Like `invalidate`, for the blocks that are cached under `hashes`, held or not."""
        blocks = [self._block_of[each] for each in hashes if each in self._block_of]
        self.allocate(0, blocks)
        self.invalidate(blocks)
        self.release(blocks)

    def invalidate_all(self) -> None:
        self._block_of.clear()
        self._hash_of.clear()
        self._checksums.clear()
        self._free.extend(self._evictable)
        self._evictable.clear()

    def release(self, blocks: Sequence[int]) -> None:
        # Later blocks are evicted first, since a block is useless without the one before it.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            if block in self._hash_of:
                self._evictable[block] = None
            else:
                self._free.append(block)

    def _take(self) -> int:
        if self._free:
            block = self._free.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._block_of[self._hash_of.pop(block)]
        self._checksums.pop(block, None)
        self._inherited.discard(block)
        return block
