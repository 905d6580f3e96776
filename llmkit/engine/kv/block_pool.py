"""Accounts for the blocks of the KV cache. The bytes themselves live in the workers."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable, Sequence


def chain_hash(parent: bytes, content: bytes) -> bytes:
    """Name a block by all that came before it. Collisions would leak one prompt into another."""
    return hashlib.sha256(parent + content).digest()


class BlockPool:
    """A block is free, filling (held, with no hash) or valid (published under a hash).

    A valid block that nobody holds stays findable until its space is needed.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._holders = [0] * num_blocks
        # A stack, so that the same few blocks are reused and the others cost no memory.
        self._free = list(range(num_blocks - 1, -1, -1))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    @property
    def held(self) -> int:
        return self.num_blocks - self.available

    def find_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """The valid blocks of `hashes`, up to the first miss."""
        found = []
        for block_hash in hashes:
            block = self._block_of.get(block_hash)
            if block is None:
                break
            found.append(block)
        return found

    def fits(self, count: int, shared: Sequence[int] = ()) -> bool:
        return count <= self.available - sum(block in self._evictable for block in shared)

    def allocate(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """Hold `shared` and `count` new blocks, and return them all; or hold nothing."""
        if not self.fits(count, shared):
            return None
        for block in shared:
            self._evictable.pop(block, None)
        blocks = [*shared, *(self._take() for _ in range(count))]
        for block in blocks:
            self._holders[block] += 1
        return blocks

    def touch(self, blocks: Sequence[int]) -> None:
        """Make valid blocks the most recently used."""
        self.allocate(0, blocks)
        self.release(blocks)

    def publish(self, block: int, block_hash: bytes) -> None:
        # Of two equal blocks the first is shared, and the second stays its owner's alone.
        if self._block_of.setdefault(block_hash, block) == block:
            self._hash_of[block] = block_hash

    def withdraw(self, blocks: Iterable[int]) -> None:
        """Make held blocks unfindable, because their content is in doubt."""
        for block in blocks:
            if block in self._hash_of:
                del self._block_of[self._hash_of.pop(block)]

    def withdraw_all(self) -> None:
        self._block_of.clear()
        self._hash_of.clear()
        self._free.extend(self._evictable)
        self._evictable.clear()

    def release(self, blocks: Sequence[int]) -> None:
        # Tails go first: a block is of no use once the one before it is evicted.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._hash_of:
                self._evictable[block] = None
            else:
                self._free.append(block)

    def _take(self) -> int:
        if self._free:
            return self._free.pop()
        block, _ = self._evictable.popitem(last=False)
        del self._block_of[self._hash_of.pop(block)]
        return block
