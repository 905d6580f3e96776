"""A request's blocks in one cache group."""

from array import array
from collections.abc import Iterable


def first_visible_block(window: int, position: int, block_size: int) -> int:
    """The index of the first block that a query at `position` attends to."""
    return max(position + 1 - window, 0) // block_size if window else 0


class BlockTable:
    """The ids of consecutive blocks, from index `first` on. Earlier ones have left the window."""

    __slots__ = ("block_size", "blocks", "first", "window")

    def __init__(
        self, window: int, block_size: int, blocks: Iterable[int] = (), first: int = 0
    ) -> None:
        self.window, self.block_size = window, block_size
        self.blocks, self.first = array("i", blocks), first

    @property
    def end(self) -> int:
        """One past the index of the last block."""
        return self.first + len(self.blocks)

    def visible(self, start: int, end: int) -> "array[int]":
        """The blocks that a span of the positions from `start` to `end` reads or writes."""
        first = first_visible_block(self.window, start, self.block_size)
        return self.blocks[first - self.first : -(-end // self.block_size) - self.first]

    def pop_before(self, index: int) -> "array[int]":
        """Remove and return the blocks before this index."""
        count = max(index - self.first, 0)
        removed = self.blocks[:count]
        del self.blocks[:count]
        self.first += count
        return removed
