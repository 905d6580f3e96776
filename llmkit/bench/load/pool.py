"""Starts the reader processes, adds one when they are all busy, and collects their lag."""

import asyncio
import sys
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress

import msgspec
import numpy as np

from llmkit.bench.load.messages import (
    MAX_LINE_BYTES,
    Endpoint,
    FinishedRequest,
    Heartbeat,
    SendOrder,
    encode_line,
)
from llmkit.bench.results import ClientLag
from llmkit.errors import LLMKitError
from llmkit.util.children import child_environment
from llmkit.util.machine import usable_cores

_BUSY_SHARE = 0.6  # of a core; lag climbs steeply beyond it
_BUSY_HEARTBEATS = 3
_SHUTDOWN_SECONDS = 10.0

_decode = msgspec.json.Decoder(FinishedRequest | Heartbeat).decode


class _ReaderProcess:
    """The driver's handle on one reader process."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin and process.stdout
        self.process, self.orders, self.messages = process, process.stdin, process.stdout
        self.ready = asyncio.Event()
        self.open = 0
        self.reset()

    def reset(self) -> None:
        self.lags: Counter[int] = Counter()
        self.seconds = self.cpu_seconds = 0.0
        self.recent_shares: deque[float] = deque([0.0] * _BUSY_HEARTBEATS, _BUSY_HEARTBEATS)

    def record_heartbeat(self, beat: Heartbeat) -> None:
        if self.ready.is_set():
            self.lags.update(beat.lags)
            self.seconds += beat.seconds
            self.cpu_seconds += beat.cpu_seconds
            self.recent_shares.append(beat.cpu_seconds / max(beat.seconds, 1e-3))
        self.ready.set()

    def lag_ms(self, share: float) -> float:
        """Return a quantile of the reader's event loop lag. `share` is from 0 to 1."""
        if not self.lags:
            return 0.0
        tenths, counts = list(self.lags), list(self.lags.values())
        return float(np.quantile(tenths, share, weights=counts, method="inverted_cdf")) / 10


class ReaderPool:
    """The reader processes of a run.

    If `count` is None, readers are added as they are needed. If a reader dies, the error is raised
    in `tasks`.
    """

    def __init__(self, endpoint: Endpoint, count: int | None, tasks: asyncio.TaskGroup) -> None:
        self.on_ended: Callable[[FinishedRequest], None] = lambda ended: None
        self.last_token_at = 0.0  # `time.monotonic()`
        self.last_heartbeat_at = 0.0
        self._endpoint, self._tasks = endpoint, tasks
        self._least, self._most = count or 1, count or usable_cores()
        self._readers: list[_ReaderProcess] = []
        self._listeners: list[asyncio.Task[None]] = []
        self._closing = False

    async def start(self) -> None:
        for _ in range(self._least):
            self._add()
        while sum(reader.ready.is_set() for reader in self._readers) < self._least:
            await asyncio.sleep(0.005)

    def send(self, order: SendOrder) -> None:
        """Pass a request to the reader that has the fewest open requests."""
        ready = (reader for reader in self._readers if reader.ready.is_set())
        reader = min(ready, key=lambda reader: reader.open)
        reader.open += 1
        if not reader.orders.is_closing():
            reader.orders.write(encode_line(order))

    def reset_lag(self) -> None:
        for reader in self._readers:
            reader.reset()

    def lag(self) -> ClientLag:
        readers = self._readers
        return ClientLag(
            processes=len(readers),
            read_p99_ms=max((each.lag_ms(0.99) for each in readers), default=0.0),
            read_max_ms=max((each.lag_ms(1.0) for each in readers), default=0.0),
            cpu_share=max((r.cpu_seconds / r.seconds for r in readers if r.seconds), default=0.0),
        )

    async def close(self) -> None:
        """Stop the readers. Open requests are abandoned, and each is reported to `on_ended`."""
        self._closing = True
        for reader in self._readers:
            reader.orders.close()
        if self._listeners:
            _, late = await asyncio.wait(self._listeners, timeout=_SHUTDOWN_SECONDS)
            for listener in late:
                listener.cancel()

    def _add(self) -> None:
        self._listeners.append(self._tasks.create_task(self._run_reader()))

    async def _run_reader(self) -> None:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "llmkit.bench.load.reader"),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            limit=MAX_LINE_BYTES,
            env=child_environment(),
            start_new_session=True,  # only the driver gets Ctrl-C, and it collects open requests
        )
        try:
            if not self._closing:
                await self._listen(_ReaderProcess(process))
            if not self._closing:
                raise LLMKitError(f"A reader process ended with status {await process.wait()}.")
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    async def _listen(self, reader: _ReaderProcess) -> None:
        self._readers.append(reader)
        reader.orders.write(encode_line(self._endpoint))
        while (line := await reader.messages.readline()).endswith(b"\n"):
            message = _decode(line)
            if isinstance(message, FinishedRequest):
                reader.open -= 1
                self.on_ended(message)
            else:
                reader.record_heartbeat(message)
                self.last_token_at = max(self.last_token_at, message.last_token_at)
                self.last_heartbeat_at = time.monotonic()
                self._grow_if_busy()

    def _grow_if_busy(self) -> None:
        settled = len(self._readers) == len(self._listeners) < self._most and not self._closing
        if settled and all(min(each.recent_shares) > _BUSY_SHARE for each in self._readers):
            self._add()
