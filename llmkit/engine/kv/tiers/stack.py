"""Combines the memory, disk and Redis tiers into one store."""

import asyncio
import itertools
import time
from collections.abc import Sequence

from llmkit.config.tiers import TierPlan
from llmkit.engine.kv.tiers.disk import DiskStore
from llmkit.engine.kv.tiers.memory import MemoryTier
from llmkit.engine.kv.tiers.shared import SharedTier
from llmkit.engine.kv.tiers.store import TierStats


class Tiers:
    """Stores entries in every tier, and reads each from the fastest tier that has it.

    A key is 8 bytes of namespace followed by 32 bytes of hash. Pass the keys of a prefix in order,
    first block first. All methods must be called from one event loop, and never block it.
    """

    def __init__(self, plan: TierPlan) -> None:
        self.timeout = plan.timeout
        self._memory = MemoryTier(plan.memory_bytes)
        self._shared: dict[str, SharedTier] = {}  # the fastest first
        if plan.folder is not None:
            self._shared["disk"] = SharedTier(DiskStore(plan.folder, plan), plan)
        if plan.remote_url is not None:
            from llmkit.engine.kv.tiers.remote import RedisStore  # an optional dependency

            self._shared["remote"] = SharedTier(RedisStore(plan.remote_url, plan), plan)
        if self._shared:
            _recycle_buffers()
        self._written = [] if plan.role == "kv_consumer" else list(self._shared.values())
        self.stores = bool(plan.memory_bytes or self._written)  # whether `put` stores anything
        # For each read under way, the keys and prefixes that were removed since it began.
        self._removed_during: dict[object, list[bytes]] = {}

    async def get(self, keys: Sequence[bytes], size: int) -> list[memoryview]:
        """Return read-only payloads for the longest leading run of `keys` with valid entries."""
        held = {
            key: payload
            for key in keys
            if (payload := self._memory.peek(key)) is not None and len(payload) == size
        }
        reader = object()
        self._removed_during[reader] = []
        try:
            fetched = await self._fetch([key for key in keys if key not in held], size)
        finally:
            removed = tuple(self._removed_during.pop(reader))
        found = held | fetched
        run = list(itertools.takewhile(lambda k: k in found and not k.startswith(removed), keys))
        self._memory.put([(key, fetched[key]) for key in run if key in fetched])
        if hits := sum(key in held for key in run):
            self._memory.count_hits(hits)
            self.touch(run)
        return [found[key] for key in run]

    async def present(self, keys: Sequence[bytes]) -> list[bool]:
        """Return whether some tier has each key. Entries are validated only when they are read."""
        deadline = time.monotonic() + self.timeout
        absent = [key for key in keys if self._memory.peek(key) is None]
        for tier in self._shared.values():
            found = await tier.present(absent, deadline)
            absent = [key for key in absent if key not in found]
        lacking = set(absent)
        return [key not in lacking for key in keys]

    def touch(self, keys: Sequence[bytes]) -> None:
        """Mark a whole prefix as used, so that its head is evicted after its tail.

        Entries that a shared tier has lost are written again, if the memory tier still has them.
        """
        self._memory.touch(keys)
        for tier in self._written if keys else ():
            tier.touch(list(keys), self._memory.peek)

    def put(self, entries: Sequence[tuple[bytes, bytes | bytearray]]) -> None:
        """Store or replace entries. The payloads are not copied, and must not change afterwards."""
        views = [(key, memoryview(payload).toreadonly()) for key, payload in entries]
        self._memory.put(views)
        for tier in self._written:
            tier.put(views)

    def delete(self, keys: Sequence[bytes]) -> None:
        """Remove `keys` from every tier, whatever the server's `kv_role`.

        A tier that is down removes them once it is back.
        """
        self._memory.delete(keys)
        for removed in self._removed_during.values():
            removed.extend(keys)
        for tier in self._shared.values() if keys else ():
            tier.delete(keys)

    async def clear(self, namespace: bytes) -> None:
        """Like `delete`, for every key with this prefix."""
        self._memory.clear(namespace)
        for removed in self._removed_during.values():
            removed.append(namespace)
        for tier in self._shared.values():
            tier.clear(namespace)
        await self.flush()

    async def flush(self) -> None:
        """Wait until earlier changes are made or have failed, for a few timeouts at most."""
        await asyncio.gather(*(tier.flush() for tier in self._shared.values()))

    async def close(self) -> None:
        try:
            await self.flush()
        finally:
            self._memory.clear(b"")
            for tier in self._shared.values():
                tier.close()

    def stats(self) -> dict[str, TierStats]:
        """Return the statistics of each configured tier, by name."""
        memory = {"memory": self._memory.stats()} if self._memory.capacity else {}
        return memory | {name: tier.stats() for name, tier in self._shared.items()}

    async def _fetch(self, keys: list[bytes], size: int) -> dict[bytes, memoryview]:
        """Read a leading run of `keys` from the shared tiers.

        Each tier may hold a different part of the run, so they are asked in turn until all of them
        miss the same key.
        """
        deadline = time.monotonic() + self.timeout
        payloads: list[memoryview] = []
        turns, misses = itertools.cycle(self._shared.values()), 0
        while len(payloads) < len(keys) and misses < len(self._shared):
            run = await next(turns).get(keys[len(payloads) :], size, deadline)
            payloads += run
            misses = 0 if run else misses + 1
        return dict(zip(keys, payloads, strict=False))


def _recycle_buffers() -> None:
    """Allocate and free one large block, so that glibc reuses smaller ones (see mallopt(3)).

    Until then, glibc returns the pages of each read to the system, and the resulting page faults
    double the cost of a read.
    """
    bytes(2**24)
