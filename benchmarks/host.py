"""Shows that the host will not starve a GPU, by timing it with a worker that costs nothing.

    python -m benchmarks.host

Targets are judged by CPU time, which other work on the machine hardly changes.
"""

import argparse
import asyncio
import json
import random
import re
import socket
import statistics
import sys
import tempfile
import time
from collections import deque
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import uvloop

from benchmarks.dummy_model import write_dummy_model
from benchmarks.instant_worker import answer
from llmkit.checkpoint.shapes import SHAPES
from llmkit.engine.limits import Limits
from llmkit.engine.request import Request, TokenParams
from llmkit.engine.scheduler.scheduler import Scheduler
from llmkit.engine.step import StepResult
from llmkit.engine.wire import MessageDecoder, encode
from tests.support.servers import launch

MOST_STEP_MS, LEAST_TOKENS_PER_SECOND = 1.0, 20_000
PROMPT_LEN, STEPS = 1024, 500
LAGGING_TOKENS = 5000  # as single events, more than a slow connection's buffers hold
LEAST_SHARE_OF_CHAT = 0.8
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
_MESSAGES, _USAGE = [{"role": "user", "content": "aaad " * 31}], {"include_usage": True}
# Each route's fields, its name for the output's length, and the text in one of its events.
ROUTES = {
    "completions": ({"prompt": [5] * 32, "stream_options": _USAGE}, "max_tokens", rb'"text":"'),
    "chat/completions": (
        {"messages": _MESSAGES, "stream_options": _USAGE},
        "max_tokens",
        rb'"content":"',
    ),
    "responses": ({"input": _MESSAGES}, "max_output_tokens", rb'"delta":"'),
    "messages": ({"messages": _MESSAGES}, "max_tokens", rb'"text":"'),
}


def time_steps(requests: int) -> tuple[list[float], list[float]]:
    """Milliseconds of CPU for each full decode step: scheduling and commit, and the encoding."""
    length = PROMPT_LEN + STEPS + 64
    limits = Limits(
        num_blocks=requests * (length // 16 + 1),
        block_size=16,
        max_model_len=length,
        max_seqs=requests,
        max_tokens=8192,
        max_span=8192,
    )
    scheduler, draw = (
        Scheduler(limits, b"", compare_checksums=True, keeps_cache=True),
        random.Random(0),
    )
    for index in range(requests):
        prompt = draw.choices(range(100_000), k=PROMPT_LEN)
        scheduler.add(Request(str(index), prompt, TokenParams(max_tokens=STEPS + 64)))
    decode, replies = MessageDecoder[StepResult](StepResult), deque[bytes]()
    own, wire = [], []
    while len(own) < STEPS:
        start = time.thread_time()
        step = scheduler.schedule()
        scheduled = time.thread_time()
        assert step
        replies.append(encode(answer(step)))
        if len(replies) < 2:  # two steps are in flight
            continue
        answered = time.thread_time()
        encode(step)
        result = decode(replies.popleft())
        decoded = time.thread_time()
        scheduler.commit(result)
        if len(step.slots) == requests == step.lengths.sum():
            own.append(1000 * (scheduled - start + time.thread_time() - decoded))
            wire.append(1000 * (decoded - answered))
    return own, wire


async def stream(
    port: int, tokens: int, route: str = "completions", lagging: psutil.Process | None = None
) -> list[int]:
    """Return the number of tokens in each event. With `lagging`, read once that server is idle."""
    connection, loop = socket.socket(), asyncio.get_running_loop()
    if lagging:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
    connection.setblocking(False)
    fields, length, text_key = ROUTES[route]
    body = json.dumps(fields | {"model": "m", length: tokens, "ignore_eos": True, "stream": True})
    head = f"POST /v1/{route} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    with connection:
        await loop.sock_connect(connection, ("127.0.0.1", port))
        await loop.sock_sendall(connection, (head + body).encode())
        before = None
        while lagging and before != (before := cpu_seconds(lagging)):
            await asyncio.sleep(0.3)
        reply = bytearray()
        while data := await loop.sock_recv(connection, 2**16):
            reply += data
    sizes = [len(text.split()) for text in re.findall(text_key + rb'([a-z ]+)"', reply)]
    assert sum(sizes) == tokens, f"The stream lost tokens: {reply[-500:]!r}"
    return sizes


def cpu_seconds(process: psutil.Process) -> float:
    return float(sum(process.cpu_times()[:2]))


async def time_route(
    port: int, host: psutil.Process, route: str, requests: int, tokens: int
) -> tuple[float, float, float]:
    """Tokens for each second of the host's CPU time, for each second, and for each event."""
    await stream(port, 16, route)
    cpu, start = cpu_seconds(host), time.perf_counter()
    streams = await asyncio.gather(*(stream(port, tokens, route) for _ in range(requests)))
    cpu, clock, total = cpu_seconds(host) - cpu, time.perf_counter() - start, requests * tokens
    return total / cpu, total / clock, total / sum(map(len, streams))


async def time_server(
    port: int, host: psutil.Process, requests: int, tokens: int, rounds: int
) -> bool:
    # The routes take turns, so that a change in the machine's speed affects all of them alike.
    runs = [
        {route: await time_route(port, host, route, requests, tokens) for route in ROUTES}
        for _ in range(rounds)
    ]
    fast = True
    for route in ROUTES:
        by_cpu, by_clock, each = map(
            statistics.median, zip(*(run[route] for run in runs), strict=True)
        )
        share = statistics.median(run[route][0] / run["chat/completions"][0] for run in runs)
        met, target = True, ""
        if route == "completions":
            met = by_cpu > LEAST_TOKENS_PER_SECOND
            target = f" (over {LEAST_TOKENS_PER_SECOND:,}: {verdict(met)})"
        elif route != "chat/completions":
            met = share >= LEAST_SHARE_OF_CHAT
            target = f", {share:.2f} of chat's ({LEAST_SHARE_OF_CHAT} or more: {verdict(met)})"
        fast &= met
        print(
            f"{requests} streams of /v1/{route}: {by_clock:,.0f} tokens/s by the clock, {each:.2f} "
            f"tokens an event, {by_cpu:,.0f} tokens/s of the host's CPU time{target}"
        )
    sizes = await stream(port, LAGGING_TOKENS, lagging=host)
    merged = max(sizes) > LAGGING_TOKENS / 10
    print(
        f"A lagging client: {LAGGING_TOKENS:,} tokens in {len(sizes):,} events, the largest of "
        f"{max(sizes):,} (merged: {verdict(merged)})"
    )
    return fast and merged


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument("--output-len", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=5, help="figures are their medians")
    parser.add_argument("--unmerged", action="store_true", help="one step in flight, not two")
    args = parser.parse_args()
    own, wire = time_steps(args.requests)
    quick = (mean := statistics.mean(own)) < MOST_STEP_MS
    print(
        f"Scheduling and commit of {args.requests} requests: {mean:.2f} ms of CPU a step, "
        f"p99 {statistics.quantiles(own, n=100)[-1]:.2f}, and {statistics.mean(wire):.2f} to "
        f"encode and decode (under {MOST_STEP_MS:g}: {verdict(quick)})",
        flush=True,
    )
    flags = ["--load-format", "dummy", "--served-model-name", "m", "--no-spare-workers"]
    flags += ["--max-num-seqs", args.requests, "--num-gpu-blocks-override", 2**16]
    flags += ["--chat-template", TEMPLATE]
    flags += ["--no-async-scheduling"] * args.unmerged
    command = [sys.executable, "-m", "benchmarks.instant_worker"]
    with tempfile.TemporaryDirectory() as folder:
        model = write_dummy_model(Path(folder, "model"), SHAPES["llama-3.1-8b"])
        with launch(model, *flags, command=command) as server:
            port = urlsplit(server.wait_for_log(r"Serving .* at (http://\S+)")[1]).port
            host = psutil.Process(server.process.pid)
            fast = uvloop.run(time_server(port, host, args.requests, args.output_len, args.rounds))
    return 0 if quick and fast else 1


if __name__ == "__main__":
    sys.exit(main())
