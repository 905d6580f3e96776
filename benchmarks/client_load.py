"""Measures the benchmark client itself: its lag, CPU and memory under many fast streams.

    python -m benchmarks.client_load

The client is held to one core, and the mock server to the others. Run it on a quiet machine.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import random
import resource
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Any

import httptools
import psutil
import uvloop

from llmkit.bench.options.serve import BenchConfig
from llmkit.bench.serve.run import run_benchmark

MOST_LAG_MS = 10
STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
)


def event(text: str, tokens: int, finish_reason: str | None = None) -> bytes:
    """Encode a stream event as large as vLLM's, framed as an HTTP chunk."""
    choice = {"index": 0, "delta": {"content": text}, "logprobs": None}
    payload = {
        "id": "chatcmpl-" + "0" * 32,
        "object": "chat.completion.chunk",
        "created": 1_800_000_000,
        "model": "mock",
        "choices": [choice | {"finish_reason": finish_reason}],
        "usage": {"prompt_tokens": 32, "total_tokens": 32 + tokens, "completion_tokens": tokens},
    }
    data = f"data: {json.dumps(payload)}\n\n" + "data: [DONE]\n\n" * bool(finish_reason)
    return f"{len(data):x}\r\n{data}\r\n".encode() + b"0\r\n\r\n" * bool(finish_reason)


class FastMockServer(asyncio.Protocol):
    """A mock server that writes prebuilt events. The tests' mock needs over a core at this rate."""

    def __init__(self, events: list[bytes], gap: float) -> None:
        self._events, self._gap = events, gap
        self._parser = httptools.HttpRequestParser(self)

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_message_complete(self) -> None:
        if self._parser.get_method() != b"POST":
            self._transport.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
            return
        self._transport.write(STREAM_HEAD)
        self._send_later(0, time.monotonic() + random.uniform(0, self._gap))

    def _send_later(self, index: int, due: float) -> None:
        if index < len(self._events):
            asyncio.get_running_loop().call_later(due - time.monotonic(), self._send, index, due)

    def _send(self, index: int, due: float) -> None:
        if not self._transport.is_closing():
            self._transport.write(self._events[index])
            self._send_later(index + 1, due + self._gap)


def serve(listener: socket.socket, length: int, gap: float) -> None:
    events = [event(" word", n, "length" if n == length else None) for n in range(1, length + 1)]

    async def forever() -> None:
        loop = asyncio.get_running_loop()
        await loop.create_server(lambda: FastMockServer(events, gap), sock=listener, backlog=4096)
        await asyncio.Future()

    uvloop.run(forever())


def sample(mock_pid: int, samples: list[tuple[float, float, int]], done: threading.Event) -> None:
    """Sample the time, CPU seconds and resident bytes of this process and its readers."""
    me = psutil.Process()
    family = [me, *(child for child in me.children() if child.pid != mock_pid)]
    while not done.wait(0.5):
        try:
            cpu = sum(sum(each.cpu_times()[:2]) for each in family)
            samples.append((time.monotonic(), cpu, sum(each.memory_info().rss for each in family)))
        except psutil.Error:
            return


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--chunks-per-second", type=float, default=20_000)
    parser.add_argument("--output-len", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=40)
    args = parser.parse_args()
    *others, own = sorted(os.sched_getaffinity(0))
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    listener, gap = socket.create_server(("127.0.0.1", 0)), args.streams / args.chunks_per_second
    mock = multiprocessing.get_context("fork").Process(
        target=serve, args=(listener, args.output_len, gap)
    )
    os.sched_setaffinity(0, others or [own])
    mock.start()
    os.sched_setaffinity(0, {own})
    options = {
        "port": listener.getsockname()[1],
        "model": "mock",
        "backend": "openai-chat",
        "input_len": 32,
        "output_len": args.output_len,
        "max_concurrency": args.streams,
        "duration": args.seconds,
        "client_processes": 1,
        "disable_tqdm": True,
    }
    samples: list[tuple[float, float, int]] = []
    done = threading.Event()
    sampler = threading.Thread(target=sample, args=(mock.pid, samples, done))
    with tempfile.TemporaryDirectory() as folder:
        try:
            config, path = BenchConfig.from_options(options), Path(folder, "result.json")
            result = run_benchmark(config, path=path, on_start=lambda origin: sampler.start())
        finally:
            done.set()
            mock.kill()
            mock.join()
        chunks = Counter(int(at) for record in result.requests() for at in record.token_times)
    assert result.details
    lag, middle = result.details.client, samples[len(samples) // 4 : len(samples) * 3 // 4]
    (start, cpu_before, early), (end, cpu_after, late) = middle[0], middle[-1]
    rate, share = (
        sorted(chunks.values())[len(chunks) // 2],
        (cpu_after - cpu_before) / (end - start),
    )
    print(
        f"{result.flat['max_concurrent_requests']} streams, {rate} chunks/s in the median second, "
        f"{result.flat['completed']} requests, {result.flat['failed']} failed\n"
        f"lag: p99 {lag.read_p99_ms} ms, max {lag.read_max_ms} ms\n"
        f"CPU: {share:.0%} of one core, {share / rate * 1e6:.0f} us a chunk\n"
        f"memory: {early / 2**20:.0f} MiB after a quarter of the run, "
        f"{late / 2**20:.0f} MiB after three quarters"
    )
    kept_up = rate >= 0.98 * args.chunks_per_second and not result.flat["failed"]
    return 0 if kept_up and lag.read_p99_ms < MOST_LAG_MS else 1


if __name__ == "__main__":
    sys.exit(main())
