"""Compares the benchmark's own HTTP client with aiohttp, in CPU time and timestamp delay.

    python -m benchmarks.http_clients

The two take turns against the same mock server, and feed the same event parser. The mock writes its
send time into each chunk. CPU time is reliable on a busy machine, but the delays are not.
"""

import argparse
import asyncio
import gc
import multiprocessing
import resource
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing
from typing import NamedTuple

import aiohttp
import numpy as np
import uvloop

from benchmarks.client_load import FastMockServer, event
from llmkit.bench.load.events import StreamedAnswer
from llmkit.bench.load.http import HttpResponse, StreamingClient
from llmkit.bench.load.messages import Endpoint
from llmkit.bench.request_log import MeasuredRequest

BODY = b"{}" * 200
STAMP = "X" * 16  # the text of each chunk, which the mock replaces with the time

Send = Callable[[StreamedAnswer], Awaitable[None]]


class Scenario(NamedTuple):
    streams: int
    requests_per_stream: int
    chunks: int
    seconds_between_chunks: float
    ramp_seconds: float


SCENARIOS = {
    "1,000 streams at 20,000 chunks a second": Scenario(1000, 1, 100, 0.05, 1.0),
    "5,000 requests of one chunk": Scenario(50, 100, 1, 0.0, 0.0),
}


class StampingServer(FastMockServer):
    def _send(self, index: int, due: float) -> None:
        if not self._transport.is_closing():
            now = b"%0*.6f" % (len(STAMP), time.monotonic())
            self._transport.write(self._events[index].replace(STAMP.encode(), now))
            self._send_later(index + 1, due + self._gap)


def serve(listener: socket.socket, scenario: Scenario) -> None:
    last, gap = scenario.chunks, scenario.seconds_between_chunks
    events = [event(STAMP, n, "length" if n == last else None) for n in range(1, last + 1)]

    async def forever() -> None:
        loop = asyncio.get_running_loop()
        await loop.create_server(lambda: StampingServer(events, gap), sock=listener, backlog=4096)
        await asyncio.Future()

    uvloop.run(forever())


@asynccontextmanager
async def own_client(url: str) -> AsyncIterator[Send]:
    async def send(answer: StreamedAnswer) -> None:
        await client.post(
            BODY, "id", HttpResponse(lambda data: answer.feed(data, time.monotonic()))
        )

    with closing(StreamingClient(Endpoint(url=url, headers={}))) as client:
        yield send


@asynccontextmanager
async def aiohttp_client(url: str) -> AsyncIterator[Send]:
    async def send(answer: StreamedAnswer) -> None:
        async with session.post(url, data=BODY, headers={"X-Request-Id": "id"}) as response:
            while data := await response.content.readany():
                answer.feed(data, time.monotonic())

    # Everything optional is turned off, so that aiohttp is as fast as it can be.
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
    ) as session:
        yield send


CLIENTS = {"llmkit": own_client, "aiohttp": aiohttp_client}


async def measure(client: str, url: str, scenario: Scenario) -> str:
    records: list[MeasuredRequest] = []

    async def run_stream(send: Send, number: int) -> None:
        await asyncio.sleep(scenario.ramp_seconds * number / scenario.streams)
        for _ in range(scenario.requests_per_stream):
            answer = StreamedAnswer(MeasuredRequest(index=0, sent=0, ended=0))
            await send(answer)
            records.append(answer.ended().record)

    async with CLIENTS[client](url) as send:
        before = time.process_time()
        await asyncio.gather(*(run_stream(send, number) for number in range(scenario.streams)))
        cpu_seconds = time.process_time() - before
    delays = [
        received - float(record.text[index * len(STAMP) : (index + 1) * len(STAMP)])
        for record in records
        for index, received in enumerate(record.token_times)
    ]
    median, p99 = 1000 * np.percentile(delays, [50, 99])
    return (
        f"{cpu_seconds / len(delays) * 1e6:.1f} us of CPU a chunk; "
        f"timestamps late by {median:.1f} ms at p50 and {p99:.1f} ms at p99"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    gc.freeze()  # as in a reader process
    for title, scenario in SCENARIOS.items():
        print(title)
        listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1/completions"
        mock = multiprocessing.get_context("fork").Process(target=serve, args=(listener, scenario))
        mock.start()
        try:
            for client in [*CLIENTS] * rounds:
                print(f"  {client:8}{uvloop.run(measure(client, url, scenario))}", flush=True)
        finally:
            mock.kill()
            mock.join()


if __name__ == "__main__":
    main()
