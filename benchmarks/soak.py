"""Sends a tiny model bursts of chats and completions, and kills one of its workers at intervals.

It fails unless every request equals an undisturbed run, and memory and descriptors stay flat.
"""

import argparse
import contextlib
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import psutil

from tests.support.checkpoints import TINY_LLAMA, build_checkpoint
from tests.support.servers import Server, serve, wait_until
from tests.support.streams import StreamFailed, read_stream

MIB = 2**20
MEMORY_SLACK = 0.05  # allocators do not return memory at the same moments in every burst

Body = dict[str, Any]


class Usage(NamedTuple):
    memory: float
    descriptors: float


def draw_burst(size: int) -> list[Body]:
    draw = random.Random(0)
    stems = [draw.choices(range(TINY_LLAMA["vocab_size"]), k=200) for _ in range(size // 4 + 1)]

    def completion() -> Body:
        prompt = draw.choice(stems)[: draw.randint(1, 200)]
        return {"prompt": prompt, "logprobs": draw.choice([None, 1])}

    def chat() -> Body:
        text = " ".join(map(str, draw.choice(stems)[: draw.randint(1, 30)]))
        return {"messages": [{"role": "user", "content": text}], "logprobs": draw.random() < 0.5}

    return [
        {
            **(chat() if seed % 2 else completion()),
            "max_tokens": draw.randint(1, 100),
            "n": draw.choice([1, 1, 1, 2]),
            "seed": seed,
            "temperature": draw.choice([0.5, 1.0]),
            "repetition_penalty": draw.choice([1.0, 1.2]),
        }
        for seed in range(size)
    ]


class Soak:
    def __init__(self, server: Server, burst: list[Body], kill_every: float) -> None:
        self._server, self._burst, self._kill_every = server, burst, kill_every
        self._draw = random.Random(0)
        self._next_kill = float("inf")
        self.counts: Counter[str] = Counter()
        self.usage: dict[str, list[Usage]] = {"host": [], "workers": []}

    def run(self, seconds: float) -> None:
        with ThreadPoolExecutor(len(self._burst)) as pool:
            expected = self._send_burst(pool)
            began = time.monotonic()
            self._next_kill = began + self._kill_every
            while time.monotonic() < began + seconds and self._server.process.poll() is None:
                for result, wanted in zip(self._send_burst(pool), expected, strict=True):
                    self.counts["requests"] += 1
                    self.counts["differing"] += result is not None and result != wanted
                self._measure()

    def _send_burst(self, pool: ThreadPoolExecutor) -> list[object]:
        readings = [pool.submit(self._read, body) for body in self._burst]
        while wait(readings, timeout=0.1).not_done:
            if time.monotonic() >= self._next_kill and (workers := self._workers()):
                with contextlib.suppress(psutil.NoSuchProcess):
                    self._draw.choice(workers).kill()
                    self.counts["kills"] += 1
                self._next_kill += self._kill_every
        results = [reading.result() for reading in readings]
        self.counts["failed"] += results.count(None)
        return results

    def _read(self, body: Body) -> object:
        try:
            return read_stream(self._server.url, body)
        except (StreamFailed, OSError) as error:
            print(f"A request failed: {error}", file=sys.stderr)
            return None

    def _workers(self) -> list[psutil.Process]:
        status = self._server.http.get("/status").json()
        ready = status["state"] == "ready"
        return [psutil.Process(worker["pid"]) for worker in status["workers"] if ready]

    def _measure(self) -> None:
        workers = wait_until(self._workers, "the workers")
        host = psutil.Process(self._server.process.pid)
        for name, processes in (("host", [host]), ("workers", workers)):
            memory = sum(process.memory_info().rss for process in processes)
            descriptors = sum(process.num_fds() for process in processes)
            self.usage[name].append(Usage(memory, descriptors))


def median(samples: list[Usage]) -> Usage:
    return Usage(*map(statistics.median, zip(*samples, strict=True)))


def report_growth(name: str, samples: list[Usage]) -> bool:
    """Whether usage grew from the run's second quarter to its last. Pools fill in the first."""
    quarter = len(samples) // 4
    if not quarter:
        print(f"{name}: too few bursts to tell. Raise --seconds.")
        return True
    early, late = median(samples[quarter : 2 * quarter]), median(samples[-quarter:])
    print(
        f"{name}: memory {early.memory / MIB:.0f} -> {late.memory / MIB:.0f} MiB, "
        f"descriptors {early.descriptors:g} -> {late.descriptors:g}"
    )
    return late.memory > early.memory * (1 + MEMORY_SLACK) or late.descriptors > early.descriptors


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--kill-every", type=float, default=20, help="seconds")
    parser.add_argument("--burst", type=int, default=500, help="requests")
    parser.add_argument("--ranks", type=int, default=1)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        flags = ["-tp", options.ranks, "--num-gpu-blocks-override", 2048]
        model = build_checkpoint(f"{folder}/model")
        with serve(model, *flags, "--dump-dir", f"{folder}/dumps") as server:
            soak = Soak(server, draw_burst(options.burst), options.kill_every)
            soak.run(options.seconds)
    names = ("requests", "kills", "failed", "differing")
    print(", ".join(f"{soak.counts[name]} {name}" for name in names))
    grown = [report_growth(name, samples) for name, samples in soak.usage.items()]
    passed = not (soak.counts["failed"] or soak.counts["differing"] or any(grown))
    print("Passed." if passed else "FAILED.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
