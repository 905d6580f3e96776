"""The tiers as one store. Its methods belong to one event loop, and never block it."""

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
    """A key is 8 bytes of namespace and 32 of hash. Give keys in the order of their prefix."""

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
        self.stores = bool(plan.memory_bytes or self._written)  # or `put` keeps nothing
        # For each read under way, the keys and prefixes that were removed since it began.
        self._removed_during: dict[object, list[bytes]] = {}

    async def get(self, keys: Sequence[bytes], size: int) -> list[memoryview]:
        """Read-only payloads of the longest leading run of `keys` that is present and sound."""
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
        """Whether some tier has each key. An entry's soundness shows only when it is read."""
        deadline = time.monotonic() + self.timeout
        absent = [key for key in keys if self._memory.peek(key) is None]
        for tier in self._shared.values():
            found = await tier.present(absent, deadline)
            absent = [key for key in absent if key not in found]
        lacking = set(absent)
        return [key not in lacking for key in keys]

    def touch(self, keys: Sequence[bytes]) -> None:
        """Count a use of a whole prefix, so that its head is the last of it to be evicted.

        What a shared tier has lost of it is written again, if memory still has it.
        """
        self._memory.touch(keys)
        for tier in self._written if keys else ():
            tier.touch(list(keys), self._memory.peek)

    def put(self, entries: Sequence[tuple[bytes, bytes | bytearray]]) -> None:
        """Replaces what is stored. The payloads are kept, and must not change afterwards."""
        views = [(key, memoryview(payload).toreadonly()) for key, payload in entries]
        self._memory.put(views)
        for tier in self._written:
            tier.put(views)

    def delete(self, keys: Sequence[bytes]) -> None:
        """From every tier, whatever the role. A tier that is down removes them once it is back."""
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
        """Of the tiers that the plan has."""
        memory = {"memory": self._memory.stats()} if self._memory.capacity else {}
        return memory | {name: tier.stats() for name, tier in self._shared.items()}

    async def _fetch(self, keys: list[bytes], size: int) -> dict[bytes, memoryview]:
        """Tiers take turns, since each may hold a different part, until all lack the same key."""
        deadline = time.monotonic() + self.timeout
        payloads: list[memoryview] = []
        turns, misses = itertools.cycle(self._shared.values()), 0
        while len(payloads) < len(keys) and misses < len(self._shared):
            run = await next(turns).get(keys[len(payloads) :], size, deadline)
            payloads += run
            misses = 0 if run else misses + 1
        return dict(zip(keys, payloads, strict=False))


def _recycle_buffers() -> None:
    """Once glibc has freed a block this large, it reuses smaller ones (see mallopt(3)).

    Until then it returns each read's pages to the system, and the faults double a read's cost.
    """
    bytes(2**24)
