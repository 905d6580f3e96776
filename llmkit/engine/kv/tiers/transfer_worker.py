"""Copies cache entries between one group of workers and the tiers, while steps run."""

import asyncio
import hashlib
import itertools
import logging
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from llmkit.engine.kv.groups import Part
from llmkit.engine.kv.tiers.copy_client import KVCopyClient
from llmkit.engine.kv.tiers.stack import Tiers
from llmkit.engine.kv.tiers.transfers import Fetch, Transfers

log = logging.getLogger(__name__)

_BATCH_BYTES = 4 * 2**20  # the size of one copy, which also bounds how much is pinned
_FLUSH_WAIT = 5.0
# A fetch is cut short if it takes two timeouts longer than it would at this many bytes a second.
_MIN_RATE = 32 * 2**20


class KVTransferWorker:
    """Carries out the fetches, stores and deletions that the scheduler queues in `Transfers`.

    `on_change` is called whenever the scheduler may have something new to do. `on_fault` receives
    any exception from this class's own tasks, so that a bug is not mistaken for a slow tier.
    """

    def __init__(
        self,
        tiers: Tiers,
        client: KVCopyClient,
        transfers: Transfers,
        namespace: bytes,
        on_change: Callable[[], None],
        on_fault: Callable[[BaseException], None],
    ) -> None:
        self._tiers, self._client, self._transfers = tiers, client, transfers
        self._namespace, self._on_change, self._on_fault = namespace, on_change, on_fault
        self._batch: dict[Part, int] = {
            "block": max(_BATCH_BYTES // max(client.entry_bytes("block"), 1), 1),
            "state": 1,
        }
        self._tasks: set[asyncio.Task[None]] = set()
        self._warned = False
        self._storing: asyncio.Task[None] | None = None

    def poll(self) -> None:
        """Start whatever the scheduler has asked for since the last time."""
        transfers = self._transfers
        if invalidated := transfers.invalidated:
            transfers.invalidated = []
            self._tiers.delete([key for entries in invalidated for key in self._keys(*entries)])
        while transfers.unstarted:
            self._start(self._fetch(transfers.unstarted.popleft()))
        has_work = self._tiers.stores and (transfers.has_offers or transfers.used)
        if has_work and (not self._storing or self._storing.done()):
            self._storing = self._start(self._store())

    async def flush(self) -> None:
        """Wait, for a bounded time, until the blocks computed so far are in the shared tiers."""
        self.poll()
        if self._storing:
            await asyncio.wait([self._storing], timeout=_FLUSH_WAIT)
        await self._tiers.flush()

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._client.close()

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._on_done)
        return task

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()):
            self._on_fault(error)

    async def _store(self) -> None:
        while copy := self._transfers.begin_export(self._batch):
            entries = await self._client.read(copy)
            keys, valid = self._keys(copy.part, copy.hashes), self._transfers.end_export(copy)
            self._tiers.put([(k, e) for k, e, ok in zip(keys, entries, valid, strict=True) if ok])
            self._on_change()
        while self._transfers.used:
            self._tiers.touch(self._keys("block", self._transfers.used.popleft()))

    async def _fetch(self, fetch: Fetch) -> None:
        present: set[tuple[Part, bytes]] = set()
        for part, hashes in self._transfers.keys_to_look_up(fetch):
            found = await self._tiers.present(self._keys(part, hashes))
            present.update((part, each) for each in itertools.compress(hashes, found))
        for part, hashes in self._transfers.plan_imports(fetch, present):
            await self._import_entries(fetch, part, hashes)
        self._transfers.end_fetch(fetch)
        self._on_change()

    async def _import_entries(self, fetch: Fetch, part: Part, hashes: Sequence[bytes]) -> None:
        """Import entries up to the first miss."""
        size, batch_size, done = self._client.entry_bytes(part), self._batch[part], 0
        keys, began = self._keys(part, hashes), time.monotonic()
        entries = await self._tiers.get(keys[:batch_size], size) if keys else []
        while entries:
            end = done + len(entries)
            if not (copy := self._transfers.begin_import(part, hashes[done:end])):
                break
            writing = self._start(self._client.write(copy, entries))
            # The next batch is read while this one is written.
            more = keys[end : end + batch_size] if len(entries) == batch_size else []
            if more and (fetch.placement.evicted or self._is_slow(end * size, began)):
                more = []
            reading = asyncio.ensure_future(self._tiers.get(more, size)) if more else None
            await writing
            self._transfers.end_import(copy)
            self._on_change()
            entries, done = await reading if reading else [], end

    def _is_slow(self, size: int, began: float) -> bool:
        """Return whether a fetch has become too slow to continue.

        Each read has its own timeout, but a long prefix takes many reads.
        """
        slow = time.monotonic() - began > 2 * self._tiers.timeout + size / _MIN_RATE
        if slow and not self._warned:
            self._warned = True
            log.warning("A KV tier is slow. The rest of a long prefix is computed instead.")
        return slow

    def _keys(self, part: Part, hashes: Sequence[bytes]) -> list[bytes]:
        if part == "state":
            hashes = [hashlib.sha256(b"state" + each).digest() for each in hashes]
        return [self._namespace + each for each in hashes]
