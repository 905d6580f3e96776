"""What the KV tiers save on a long prompt after a restart or a kill, and what a miss costs."""

import argparse
import itertools
import os
import random
import signal
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.stalls import show
from tests.support.checkpoints import REAL_MODEL
from tests.support.redis import RedisServer
from tests.support.servers import Server, serve
from tests.support.streams import read_stream

KILL_AFTER = 8  # tokens


def body_of(seed: int, length: int, new_tokens: int) -> dict[str, object]:
    prompt = random.Random(seed).choices(range(300, 40_000), k=length)
    return {"prompt": prompt, "max_tokens": new_tokens, "ignore_eos": True, "seed": seed}


def first_token(server: Server, body: dict[str, object]) -> tuple[object, float]:
    began, times = time.monotonic(), []
    stream = read_stream(server.url, body, lambda count: times.append(time.monotonic()))
    return stream, times[0] - began


def stall_after_kill(server: Server, body: dict[str, object]) -> tuple[object, float]:
    pid, times = server.http.get("/status").json()["workers"][0]["pid"], []

    def note(count: int) -> None:
        times.append(time.monotonic())
        if len(times) == KILL_AFTER:
            os.kill(pid, signal.SIGKILL)

    stream = read_stream(server.url, body, note)
    return stream, max(later - earlier for earlier, later in itertools.pairwise(times))


def cpu_seconds(server: Server, others: list[psutil.Process]) -> tuple[float, float]:
    """CPU seconds of the kernel threads, and of the rest: the host, the copy thread and Redis."""
    host = psutil.Process(server.process.pid)
    worker = psutil.Process(server.http.get("/status").json()["workers"][0]["pid"])
    threads = sorted(thread.user_time + thread.system_time for thread in worker.threads())
    cores = len(os.sched_getaffinity(0))
    rest = sum(sum(each.cpu_times()[:2]) for each in (host, *others)) + sum(threads[:-cores])
    return sum(threads[-cores:]), rest


def measure(options: argparse.Namespace, flags: list[object], others: list[psutil.Process]) -> None:
    bodies = [body_of(seed, options.tokens, 24) for seed in range(options.runs)]
    with serve(options.model, *flags) as server:
        first_token(server, body_of(-1, 600, 2))
        before = cpu_seconds(server, others)
        streams, computed = zip(*(first_token(server, body) for body in bodies), strict=True)
        time.sleep(1)  # for the last writes
        compute, rest = (b - a for a, b in zip(before, cpu_seconds(server, others), strict=True))
    show("first token, computed", list(computed), "s")
    print(f"  CPU time beside the kernels'       {100 * rest / compute:6.2f} %", flush=True)
    if not flags:
        return
    loaded, stalls = [], []
    for body, wanted in zip(bodies, streams, strict=True):
        # A kill then loses the cache, as the loss of a node does.
        with serve(options.model, *flags, "--no-keep-memory") as server:
            stream, seconds = first_token(server, body)
            again, stall = stall_after_kill(server, body)
        if not stream == again == wanted:
            raise SystemExit("A stream differs from the one that was computed.")
        loaded.append(seconds)
        stalls.append(stall)
    show("first token, after a restart", loaded, "s")
    show("which is sooner by", [a / b for a, b in zip(computed, loaded, strict=True)], "x")
    show("stall after the cache is lost", stalls, "s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, RedisServer(Path(folder, "redis")) as redis:
        os.environ["XDG_STATE_HOME"] = folder  # for the dumps
        redis_process = psutil.Process(redis.client.info()["process_id"])
        for name, flags, others in (
            ("No tier", [], []),
            ("A folder", ["--kv-cache-dir", Path(folder, "kv")], []),
            ("Redis", ["--kv-remote-url", redis.url], [redis_process]),
        ):
            print(f"{name}, {options.tokens} tokens: median of {options.runs} (range)", flush=True)
            measure(options, flags, others)


if __name__ == "__main__":
    main()
