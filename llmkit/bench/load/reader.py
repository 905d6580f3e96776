"""The reader process, which does nothing but send requests and read their streams.

Tokenizing, drawing progress and parsing /metrics stay in the driver, where they cannot delay a
timestamp. The driver writes `SendOrder`s to stdin. When stdin closes, open requests are abandoned
and reported.
"""

import asyncio
import gc
import resource
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress

import msgspec
import uvloop

from llmkit.bench.load.http import StreamingClient
from llmkit.bench.load.messages import MAX_LINE_BYTES, Endpoint, Heartbeat, SendOrder, encode_line
from llmkit.bench.load.stream import TimedRequest

_TICK_SECONDS = 0.005
_HEARTBEAT_SECONDS = 0.1
_SECONDS_PER_START = 0.002


class _RequestSender:
    """Sends each request when it is due, and reports results and heartbeats to the driver."""

    def __init__(
        self, client: StreamingClient, endpoint: Endpoint, write: Callable[[bytes], None]
    ) -> None:
        self._client, self._endpoint, self._write = client, endpoint, write
        self._due: asyncio.Queue[SendOrder] = asyncio.Queue()
        self._open: dict[asyncio.Task[None], TimedRequest] = {}
        self._lags: Counter[int] = Counter()
        self._last_token_at = 0.0
        self._beat_at, self._cpu_at_beat = time.monotonic(), time.process_time()

    async def run(self, orders: asyncio.StreamReader) -> None:
        decode = msgspec.json.Decoder(SendOrder).decode
        async with asyncio.TaskGroup() as tasks:
            background = [
                tasks.create_task(self._start_due(tasks)),
                tasks.create_task(self._tick()),
            ]
            self._send_heartbeat()
            while (line := await orders.readline()).endswith(b"\n"):
                self._hold_until_due(decode(line))
            for task in (*background, *self._open):
                task.cancel()
        self._send_heartbeat()

    def _hold_until_due(self, order: SendOrder) -> None:
        wait = 0 if order.planned is None else order.origin + order.planned - time.monotonic()
        if wait > 0:  # the loop's timers count whole milliseconds, and may come early
            asyncio.get_running_loop().call_later(max(wait, 0.001), self._hold_until_due, order)
        else:
            self._due.put_nowait(order)

    async def _start_due(self, tasks: asyncio.TaskGroup) -> None:
        """Start the requests that are due, a few at a time.

        If a whole burst were started at once, the client's own work would count as TTFT.
        """
        allowed = 1
        while True:
            self._start(tasks, await self._due.get())
            for _ in range(min(allowed - 1, self._due.qsize())):
                self._start(tasks, self._due.get_nowait())
            before = time.monotonic()
            await asyncio.sleep(0)
            allowed = 1 + min(int((time.monotonic() - before) / _SECONDS_PER_START), 16)

    def _start(self, tasks: asyncio.TaskGroup, order: SendOrder) -> None:
        exchange = TimedRequest(self._client, self._endpoint, order)
        task = tasks.create_task(self._report(exchange))
        self._open[task] = exchange
        task.add_done_callback(self._open.pop)

    async def _report(self, exchange: TimedRequest) -> None:
        self._write(encode_line(await exchange.run()))
        self._last_token_at = max(self._last_token_at, exchange.last_token_at)

    async def _tick(self) -> None:
        """Measure the event loop's lag with a timer, and send heartbeats.

        The timer fires as late as a chunk that arrived at the same moment would be read.
        """
        while True:
            pause = _TICK_SECONDS if self._open else _TICK_SECONDS * 4
            due, was_reading = time.monotonic() + pause, bool(self._open)
            await asyncio.sleep(pause)
            now = time.monotonic()
            if was_reading or self._open:
                lag = max(now - due, 0.0)
                while lag >= 0:  # also count the ticks that were missed in a long stall
                    self._lags[round(lag * 10_000)] += 1
                    lag -= _TICK_SECONDS
            if now - self._beat_at >= _HEARTBEAT_SECONDS:
                self._send_heartbeat()

    def _send_heartbeat(self) -> None:
        now, cpu = time.monotonic(), time.process_time()
        latest = max((each.last_token_at for each in self._open.values()), default=0.0)
        beat = Heartbeat(
            lags=dict(self._lags),
            seconds=now - self._beat_at,
            cpu_seconds=cpu - self._cpu_at_beat,
            last_token_at=max(latest, self._last_token_at),
        )
        self._write(encode_line(beat))
        self._lags.clear()
        self._beat_at, self._cpu_at_beat = now, cpu


async def serve_orders(orders: asyncio.StreamReader, write: Callable[[bytes], None]) -> None:
    """Read an `Endpoint`, then send requests until `orders` ends. Replies go to `write`."""
    if first := await orders.readline():
        endpoint = msgspec.json.decode(first, type=Endpoint)
        with closing(StreamingClient(endpoint)) as client:
            await _RequestSender(client, endpoint, write).run(orders)


async def _serve() -> None:
    loop, orders = asyncio.get_running_loop(), asyncio.StreamReader(MAX_LINE_BYTES)
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(orders), sys.stdin)
    pipe, _ = await loop.connect_write_pipe(asyncio.Protocol, sys.stdout)

    def write(data: bytes) -> None:
        if not pipe.is_closing():  # it closes if the driver was killed
            pipe.write(data)

    await serve_orders(orders, write)
    while not pipe.is_closing() and pipe.get_write_buffer_size():
        await asyncio.sleep(0.001)


def main() -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    gc.freeze()  # a collection would otherwise pause every stream to walk the imported modules
    uvloop.run(_serve())


if __name__ == "__main__":
    main()
