"""Thread pools that take work off the event loop: a small, fixed pool for each size of work.

A thread keeps as much memory as it ever used, because malloc gives each thread its own heap and the
tokenizer gives each its own cache. With the event loop's default pool, memory would grow until each
of up to 32 threads had run the largest job. Separate pools also keep small jobs from waiting behind
large ones.
"""

import asyncio
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import msgspec

T = TypeVar("T")

_SMALL_SIZE, _MEDIUM_SIZE = 2**15, 2**18
_CHARACTERS_PER_VALUE = 16  # rendering one value costs as much as tokenizing 16 characters


class SizedThreadPool(NamedTuple):
    """A named thread pool, whose threads are created on first use."""

    name: str
    threads: int

    async def run(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(_pool(self), work)


_SMALL, _MEDIUM, _LARGE = (
    SizedThreadPool("small", 2),
    SizedThreadPool("medium", 2),
    SizedThreadPool("large", 1),
)


def pool_for(size: int) -> SizedThreadPool:
    """Returns the pool for a job that costs as much as tokenizing `size` characters.

    Each character takes about a microsecond and 150 bytes.
    """
    return _SMALL if size <= _SMALL_SIZE else _MEDIUM if size <= _MEDIUM_SIZE else _LARGE


def size_of(*values: object) -> int:
    """Estimates the size of a job on nested data. It stops counting once the job is large."""
    size, unseen = 0, list(values)
    while unseen and size <= _MEDIUM_SIZE:
        value = unseen.pop()
        if isinstance(value, msgspec.Struct):
            value = msgspec.structs.astuple(value)
        if isinstance(value, str):
            size += len(value)
        elif isinstance(value, dict | list | tuple):
            size += _CHARACTERS_PER_VALUE * len(value)
            if size <= _MEDIUM_SIZE:
                unseen += (*value, *value.values()) if isinstance(value, dict) else value
    return size


@functools.cache
def _pool(pool: SizedThreadPool) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(pool.threads, f"llmkit-{pool.name}")


os.register_at_fork(after_in_child=_pool.cache_clear)  # a forked child has no threads
