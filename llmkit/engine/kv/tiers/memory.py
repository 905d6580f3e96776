"""The tier in the host's memory."""

import dataclasses
import logging
from collections import OrderedDict
from collections.abc import Sequence

from llmkit.engine.kv.tiers.store import Entry, TierStats
from llmkit.util.machine import host_memory

logger = logging.getLogger(__name__)

_MEMORY_CHECK_BYTES = 2**26
_MAX_RESERVE = 2**31


class MemoryTier:
    """An LRU cache of entries. It keeps the buffers that it is given, without copying them."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._limit = capacity  # lower while the machine is short of memory
        self._entries: OrderedDict[bytes, memoryview] = OrderedDict()  # in eviction order
        self._held = 0
        self._added_since_check = 0
        self._has_warned = False
        self._stats = TierStats()

    def peek(self, key: bytes) -> memoryview | None:
        """Return the payload of `key`, without counting a hit or marking it as used."""
        return self._entries.get(key)

    def count_hits(self, count: int) -> None:
        self._stats.hits += count

    def touch(self, keys: Sequence[bytes]) -> None:
        """Mark `keys` as the most recently used."""
        # A prefix is useless without its head, so the head is evicted last.
        for key in reversed(keys):
            if key in self._entries:
                self._entries.move_to_end(key)

    def put(self, entries: Sequence[Entry]) -> None:
        self._added_since_check += sum(len(payload) for _, payload in entries)
        if self.capacity and self._added_since_check >= _MEMORY_CHECK_BYTES:
            self._fit_to_free_memory()
        for key, payload in reversed(entries):
            self.delete([key])
            if len(payload) > self._limit:
                self._stats.dropped += 1
                continue
            self._entries[key] = payload
            self._held += len(payload)
            self._stats.stores += 1
        while self._held > self._limit:
            self._held -= len(self._entries.popitem(last=False)[1])

    def delete(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            self._held -= len(self._entries.pop(key, b""))

    def clear(self, prefix: bytes) -> None:
        self.delete([key for key in self._entries if key.startswith(prefix)])

    def stats(self) -> TierStats:
        return dataclasses.replace(self._stats, bytes_held=self._held)

    def _fit_to_free_memory(self) -> None:
        """Lower the size limit while the machine is short of memory.

        The host process holds every request, so a cache must not cause it to be OOM-killed.
        """
        self._added_since_check = 0
        free, total = host_memory()
        room = self._held + free - min(total // 10, _MAX_RESERVE)
        self._limit = max(min(self.capacity, room), 0)
        if self._limit == self.capacity:
            self._has_warned = False
        elif self._held + _MEMORY_CHECK_BYTES > self._limit and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The machine is short of memory, so the KV memory tier keeps only %.1f GiB.",
                self._limit / 2**30,
            )
