"""The tier in the host's memory. It keeps the buffers that it is given, and copies nothing."""

import dataclasses
import logging
from collections import OrderedDict
from collections.abc import Sequence

from llmkit.engine.kv.tiers.store import Entry, TierStats
from llmkit.util.machine import host_memory

logger = logging.getLogger(__name__)

_BYTES_BETWEEN_LOOKS = 2**26
_MOST_RESERVE = 2**31


class MemoryTier:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._limit = capacity  # lower while the machine is short of memory
        self._entries: OrderedDict[bytes, memoryview] = OrderedDict()  # the next to go is first
        self._held = 0
        self._added_since_look = 0
        self._has_warned = False
        self._stats = TierStats()

    def peek(self, key: bytes) -> memoryview | None:
        return self._entries.get(key)

    def count_hits(self, count: int) -> None:
        self._stats.hits += count

    def touch(self, keys: Sequence[bytes]) -> None:
        for key in reversed(keys):  # a prefix is useless without its head, so that goes last
            if key in self._entries:
                self._entries.move_to_end(key)

    def put(self, entries: Sequence[Entry]) -> None:
        self._added_since_look += sum(len(payload) for _, payload in entries)
        if self.capacity and self._added_since_look >= _BYTES_BETWEEN_LOOKS:
            self._fit_machine()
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

    def _fit_machine(self) -> None:
        """The host holds every request, so a cache must not be what gets it killed."""
        self._added_since_look = 0
        free, total = host_memory()
        room = self._held + free - min(total // 10, _MOST_RESERVE)
        self._limit = max(min(self.capacity, room), 0)
        if self._limit == self.capacity:
            self._has_warned = False
        elif self._held + _BYTES_BETWEEN_LOOKS > self._limit and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The machine is short of memory, so the KV memory tier keeps only %.1f GiB.",
                self._limit / 2**30,
            )
