"""The threads that take work off the event loop: a fixed few for each size of work.

A thread keeps as much memory as it ever used, since malloc gives each a heap of its own, and the
tokenizer a cache of its own. In the loop's pool, memory would grow until each of up to 32 threads
had met the largest job. Lanes also keep small jobs from waiting behind large ones.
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
_CHARACTERS_A_VALUE = 16  # as many take as long to tokenize as one value takes to render


class SizedThreadPool(NamedTuple):
    name: str
    threads: int

    async def run(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(_pool(self), work)


_SMALL, _MEDIUM, _LARGE = (
    SizedThreadPool("small", 2),
    SizedThreadPool("medium", 2),
    SizedThreadPool("large", 1),
)


def lane_for(size: int) -> SizedThreadPool:
    """`size` is in characters to tokenize. Each takes about a microsecond and 150 bytes."""
    return _SMALL if size <= _SMALL_SIZE else _MEDIUM if size <= _MEDIUM_SIZE else _LARGE


def size_of(*values: object) -> int:
    """The size of a job on nested data. It stops counting where the largest lane begins."""
    size, unseen = 0, list(values)
    while unseen and size <= _MEDIUM_SIZE:
        value = unseen.pop()
        if isinstance(value, msgspec.Struct):
            value = msgspec.structs.astuple(value)
        if isinstance(value, str):
            size += len(value)
        elif isinstance(value, dict | list | tuple):
            size += _CHARACTERS_A_VALUE * len(value)
            if size <= _MEDIUM_SIZE:
                unseen += (*value, *value.values()) if isinstance(value, dict) else value
    return size


@functools.cache
def _pool(lane: SizedThreadPool) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(lane.threads, f"llmkit-{lane.name}")


os.register_at_fork(after_in_child=_pool.cache_clear)  # a child has none of the threads
