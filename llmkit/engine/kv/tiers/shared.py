"""The asynchronous wrapper around a blocking store, which is a folder or Redis."""

import asyncio
import dataclasses
import itertools
import time
from collections.abc import Callable, Sequence

from llmkit.config.tiers import TierPlan
from llmkit.engine.kv.tiers.backoff import Backoff
from llmkit.engine.kv.tiers.entry import CorruptEntry, OtherVersion
from llmkit.engine.kv.tiers.store import Entry, KVStore, TierStats, Unwritable
from llmkit.engine.kv.tiers.thread_pool import Abandoned, IOThreadPool, Outcome

WRITE_TIMEOUTS = 5  # nobody waits for a write, so it may take this many times as long as a read
_READERS = 4
_BYTES_PER_TIMEOUT = 2**24  # a write gets one more timeout for each this many bytes
_KEYS_PER_TIMEOUT = 1000
_CLEAR_TIMEOUTS = 300
_KEY_BYTES = 256  # the memory that is charged for each key in the write queue
_MAX_HIDDEN = 2**17  # the most keys that are remembered as removed, or as of another version


class SharedTier:
    """Runs a store's calls on threads, with timeouts and a bounded write queue.

    It also tracks the store's health. A store that fails is skipped, and is probed in the
    background until it works again.
    """

    def __init__(self, store: KVStore, plan: TierPlan) -> None:
        self._store = store
        self._title = title = store.title
        self._timeout = plan.timeout
        self._queue_bytes = plan.queue_bytes
        self._readers = IOThreadPool("llmkit-tier-read", _READERS)
        self._writer = IOThreadPool("llmkit-tier-write", 1)
        self._stats = TierStats()
        self._has_starved_reader = False
        self._recovery: asyncio.Task[None] | None = None
        self._down = Backoff(f"{title} works again.")
        self._full = Backoff(f"{title} takes blocks again.")
        self._behind = Backoff(f"{title} keeps up with writes again.")
        self._busy = Backoff(f"{title} keeps up with reads again.")
        self._damaged = Backoff(f"{title} gives sound blocks again.")

        self._unwritten: dict[bytes, memoryview] = {}
        self._queued = 0
        self._last_change: Outcome | None = None
        self._last_refill: Outcome | None = None
        # Deleted keys and prefixes are hidden from reads until the store has removed them, however
        # long it is down. The values are serial numbers, which distinguish one removal of a key
        # from a later one.
        self._hidden_keys: dict[bytes, int] = {}
        self._hidden_prefixes: dict[bytes, int] = {}
        self._serials = itertools.count()
        self._must_retry_removals = False
        # Keys whose entries have another format version; they count as absent until they are
        # written again.
        self._other_versions: set[bytes] = set()

        self._submit(self._readers, store.probe, self._timeout)

    def stats(self) -> TierStats:
        return dataclasses.replace(self._stats, bytes_held=self._store.bytes_held())

    async def get(self, keys: Sequence[bytes], size: int, deadline: float) -> list[memoryview]:
        """Return the payloads of a leading run of `keys`.

        The run comes either from the write queue or from the store, so it may stop short where
        queued entries and stored ones meet.
        """
        found: list[memoryview] = []
        for key in keys:
            if (payload := self._unwritten.get(key)) is None or len(payload) != size:
                break
            found.append(payload)
        if not found and (stored := list(itertools.takewhile(self._may_be_stored, keys))):
            arrived: list[memoryview] = []

            def read() -> None:
                for payload in self._store.read(stored, size):
                    # One by one, so that a read that times out still returns some entries.
                    arrived.append(payload)

            if await self._read(read, deadline) and arrived:
                self._damaged.succeed()
            found = arrived[:]
        self._stats.hits += len(found)
        return found

    async def present(self, keys: Sequence[bytes], deadline: float) -> set[bytes]:
        """Return those of `keys` that are in the write queue or in the store."""
        found = [key for key in keys if key in self._unwritten]
        if stored := [k for k in keys if k not in self._unwritten and self._may_be_stored(k)]:
            await self._read(
                lambda: found.extend(itertools.compress(stored, self._store.has(stored))), deadline
            )
        return set(found)

    def put(self, entries: Sequence[Entry]) -> None:
        """Queue entries to be written, or drop them if the store or the queue cannot take them."""
        if not self._stats.up or self._full.is_pausing:
            self._stats.dropped += len(entries)
            return
        taken = self._fitting(entries, self._queue_bytes)
        if len(taken) < len(entries):
            self._stats.dropped += len(entries) - len(taken)
            self._behind.fail(f"{self._title} is written too slowly, so some blocks are left out.")
        else:
            self._behind.succeed()
        self._write(taken)

    def touch(self, keys: Sequence[bytes], lookup: Callable[[bytes], memoryview | None]) -> None:
        """Mark `keys` as used. Those that the store has lost are written again from `lookup`."""
        if not self._stats.up or self._full.is_pausing or self._queued > self._queue_bytes // 2:
            return
        lost: list[bytes] = []

        def touch() -> None:
            lost.extend(k for k, has in zip(keys, self._store.touch(keys), strict=True) if not has)

        def refill(outcome: Outcome) -> None:
            if outcome.result() is None and self._stats.up:
                known = [(key, lookup(key)) for key in lost if key not in self._unwritten]
                entries = [(key, payload) for key, payload in known if payload is not None]
                if self._write(self._fitting(entries, self._queue_bytes // 2)):
                    self._last_refill = self._last_change

        cost = _KEY_BYTES * len(keys)
        self._change(touch, len(keys) / _KEYS_PER_TIMEOUT, cost).add_done_callback(refill)

    def delete(self, keys: Sequence[bytes]) -> None:
        """Hide `keys` at once, and remove them from the store in the background."""
        for key in keys:
            self._unwritten.pop(key, None)
        hidden = dict.fromkeys(keys, next(self._serials))
        self._hidden_keys |= hidden
        excess = max(len(self._hidden_keys) - _MAX_HIDDEN, 0)
        for key in list(itertools.islice(self._hidden_keys, excess)):
            del self._hidden_keys[key]
        self._remove(hidden, {})

    def clear(self, prefix: bytes) -> None:
        """Like `delete`, for every key that starts with `prefix`."""
        self._unwritten = {k: v for k, v in self._unwritten.items() if not k.startswith(prefix)}
        hidden = {prefix: next(self._serials)}
        self._hidden_prefixes |= hidden
        self._remove({}, hidden)

    async def flush(self) -> None:
        """Wait until the queued changes have finished, for `WRITE_TIMEOUTS` timeouts at most."""
        deadline = time.monotonic() + WRITE_TIMEOUTS * self._timeout
        await _wait(self._last_change, deadline)
        await _wait(self._last_refill, deadline)

    def close(self) -> None:
        self._stats.up = False
        if self._recovery:
            self._recovery.cancel()
        self._readers.close()
        self._writer.close(self._store.close)

    def _may_be_stored(self, key: bytes) -> bool:
        return (
            self._stats.up
            and key not in self._hidden_keys
            and key not in self._other_versions
            and not key.startswith(tuple(self._hidden_prefixes))
        )

    async def _read(self, work: Callable[[], None], deadline: float) -> bool:
        """Run `work` on a reader thread, and return whether it succeeded before the deadline."""
        if time.monotonic() >= deadline:
            return False
        outcome = self._submit(self._readers, work, self._timeout)
        outcome.add_done_callback(self._update_read_load)
        try:
            await _wait(outcome, deadline)
        finally:
            never_began = self._readers.withdraw(outcome)
        if never_began:
            self._stats.errors += 1
            # The outcome of the reads ahead of this one will show whether the store is busy or
            # stuck.
            self._has_starved_reader = True
        return outcome.done() and outcome.result() is None

    def _update_read_load(self, outcome: Outcome) -> None:
        """After a successful read, warn if another read timed out while it waited for a thread."""
        if outcome.result() is not None:
            return
        if self._has_starved_reader:
            self._has_starved_reader = False
            self._busy.fail(f"{self._title} is read too slowly, so some blocks are recomputed.")
        else:
            self._busy.succeed()

    def _fitting(self, entries: Sequence[Entry], bound: int) -> Sequence[Entry]:
        """Return the leading entries that fit in the write queue without exceeding `bound`."""
        queued = self._queued
        for count, (_, payload) in enumerate(entries):
            if queued and queued + len(payload) + _KEY_BYTES > bound:  # one entry always fits
                return entries[:count]
            queued += len(payload) + _KEY_BYTES
        return entries

    def _write(self, entries: Sequence[Entry]) -> bool:
        if not entries:
            return False
        self._retry_removals()
        self._unwritten.update(entries)
        written: list[bytes] = []

        def account(outcome: Outcome) -> None:
            stored = written[:]
            self._stats.stores += len(stored)
            self._stats.dropped += len(entries) - len(stored)
            self._other_versions.difference_update(stored)
            for key, payload in entries:
                if self._unwritten.get(key) is payload:
                    del self._unwritten[key]
            if outcome.result() is None:
                self._full.succeed()

        cost = sum(len(payload) + _KEY_BYTES for _, payload in entries)
        timeouts = cost / _BYTES_PER_TIMEOUT + len(entries) / _KEYS_PER_TIMEOUT
        outcome = self._change(lambda: written.extend(self._store.write(entries)), timeouts, cost)
        outcome.add_done_callback(account)
        return True

    def _remove(self, keys: dict[bytes, int], prefixes: dict[bytes, int]) -> None:
        if not self._stats.up:
            self._must_retry_removals = True
            return

        def remove() -> None:
            if keys:
                self._store.remove(list(keys))
            for prefix in prefixes:
                self._store.clear(prefix)

        def account(outcome: Outcome) -> None:
            if outcome.result() is not None:
                self._must_retry_removals = True
                return
            for removed, hidden in ((keys, self._hidden_keys), (prefixes, self._hidden_prefixes)):
                for name, serial in removed.items():
                    if hidden.get(name) == serial:
                        del hidden[name]

        timeouts = len(keys) / _KEYS_PER_TIMEOUT + len(prefixes) * _CLEAR_TIMEOUTS
        self._change(remove, timeouts, _KEY_BYTES * len(keys)).add_done_callback(account)

    def _retry_removals(self) -> None:
        if self._must_retry_removals:
            self._must_retry_removals = False
            self._remove(dict(self._hidden_keys), dict(self._hidden_prefixes))

    def _change(self, work: Callable[[], None], more_timeouts: float, cost: int) -> Outcome:
        """Queue `work` on the writer thread, and charge `cost` bytes to the queue until it ends."""

        def release(_: Outcome) -> None:
            self._queued -= cost

        self._queued += cost
        limit = round(WRITE_TIMEOUTS + more_timeouts) * self._timeout
        self._last_change = self._submit(self._writer, work, limit)
        self._last_change.add_done_callback(release)
        return self._last_change

    def _submit(self, pool: IOThreadPool, work: Callable[[], None], limit: float) -> Outcome:
        outcome = pool.submit(work, limit)
        outcome.add_done_callback(self._update_health)
        return outcome

    def _update_health(self, outcome: Outcome) -> None:
        """Update the tier's health and error count from the outcome of one call to the store."""
        error = outcome.result()
        if not self._stats.up or isinstance(error, Abandoned):
            return
        if error is None:
            self._down.succeed()
            return
        self._stats.errors += 1
        if isinstance(error, CorruptEntry):
            self._damaged.fail(f"{self._title} holds a block that is recomputed, since {error}.")
            if not isinstance(error, OtherVersion):
                self.delete([error.key])
            elif len(self._other_versions) < _MAX_HIDDEN:
                self._other_versions.add(error.key)
        elif isinstance(error, Unwritable):
            self._full.fail(f"{self._title} takes no more blocks, but is still read: {error}.")
        else:
            self._stats.up = False
            self._report_down(error)
            self._readers.abandon()
            self._writer.abandon()
            self._recovery = asyncio.create_task(self._recover())

    def _report_down(self, error: Exception) -> None:
        cause = str(error).rstrip(".") or type(error).__name__
        self._down.fail(f"{self._title} is skipped until it works again: {cause}.")

    async def _recover(self) -> None:
        """Probe the store until it answers, then mark the tier as up."""
        while True:
            await asyncio.sleep(self._down.pause)
            # The probes have no timeout, so that they do not pile up behind a thread that is stuck.
            error = await self._writer.submit(self._store.probe, None)
            if not (error := error or await self._readers.submit(self._store.probe, None)):
                break
            self._report_down(error)
        self._stats.up = True
        self._has_starved_reader = False
        self._retry_removals()


async def _wait(outcome: Outcome | None, deadline: float) -> None:
    """Wait for `outcome` until the deadline. Cancelling the caller does not cancel `outcome`."""
    if outcome is not None:
        await asyncio.wait([outcome], timeout=max(deadline - time.monotonic(), 0))
