"""Sends a tiny model bursts of chats and completions, through every kind of fault.

At intervals a worker, a standby or the fork server is killed, and a worker damages the KV cache and
dies. Some bursts have a faulty request, and all have requests whose values get a bit flipped. It
fails unless every other request equals an undisturbed run, and memory and descriptors stay flat.
"""

import argparse
import contextlib
import itertools
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import psutil

from benchmarks.stalls import wait_for_standby
from tests.support.checkpoints import build_checkpoint
from tests.support.rig import MARKERS
from tests.support.servers import Server, serve
from tests.support.streams import StreamFailed, read_stream

MIB = 2**20
MEMORY_SLACK = 0.05  # allocators do not return memory at the same moments in every burst
SEGFAULT_TOKEN, BIT_FLIP_TOKEN = MARKERS[:2]
NO_MARKERS = dict.fromkeys(MARKERS, -100)
BURSTS_PER_FAULTY_REQUEST = 3
FLIPPED_PER_BURST = 16
STEPS_PER_WILD_WRITE = 1000
AUDIT_RATE = 0.1

Body = dict[str, Any]


class Usage(NamedTuple):
    memory: float
    descriptors: float


def draw_burst(size: int) -> list[Body]:
    draw = random.Random(0)
    stems = [draw.choices(range(MARKERS.start), k=200) for _ in range(size // 4 + 1)]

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
            "logit_bias": NO_MARKERS,
            "temperature": draw.choice([0.5, 1.0]),
            "repetition_penalty": draw.choice([1.0, 1.2]),
        }
        for seed in range(size)
    ]


def describe_faults(seconds: float) -> str:
    """The value of --inject-fault. A wild write is tied to a step, so that it fires only once."""
    steps = (STEPS_PER_WILD_WRITE * (i + 1) for i in range(int(seconds / 5)))
    faults = [
        f"segfault:token={SEGFAULT_TOKEN}",
        f"bit-flip:token={BIT_FLIP_TOKEN},probability=0.5",
    ]
    return ";".join(faults + [f"wild-write:step={step}" for step in steps])


def read(server: Server, body: Body) -> object:
    try:
        return read_stream(server.url, body)
    except (StreamFailed, OSError) as error:
        print(f"A request failed: {error}", file=sys.stderr)
        return None


class Soak:
    def __init__(self, server: Server, burst: list[Body], kill_every: float) -> None:
        self._server, self._burst, self._kill_every = server, burst, kill_every
        self._draw = random.Random(0)
        self._next_kill = time.monotonic() + kill_every
        self._victims = itertools.cycle(("workers", "standby", "workers", "fork server"))
        self.counts: Counter[str] = Counter()
        self.usage: dict[str, list[Usage]] = {"host": [], "its children": []}

    def run(self, seconds: float, expected: list[object]) -> None:
        end = time.monotonic() + seconds
        with ThreadPoolExecutor(len(self._burst) + FLIPPED_PER_BURST + 1) as pool:
            for number in itertools.count():
                if time.monotonic() >= end:
                    break
                results = self._send_burst(pool, faulty=number % BURSTS_PER_FAULTY_REQUEST == 0)
                for result, wanted in zip(results, expected, strict=True):
                    self.counts["requests"] += 1
                    self.counts["differing"] += result is not None and result != wanted
                self._measure()
        metrics = self._server.metrics()
        self.counts["restarts"] = int(metrics["llmkit:restarts_total"])
        self.counts["damaged blocks"] = int(metrics["llmkit:damaged_blocks_total"])
        self.counts["flips found"] = int(metrics["llmkit:audits_total different"])

    def _send_burst(self, pool: ThreadPoolExecutor, *, faulty: bool) -> list[object]:
        flipped = [self._marked(BIT_FLIP_TOKEN) for _ in range(FLIPPED_PER_BURST)]
        readings = [pool.submit(read, self._server, body) for body in self._burst + flipped]
        refusals = [pool.submit(self._send_faulty)] if faulty else []
        while wait([*readings, *refusals], timeout=0.1).not_done:
            if time.monotonic() >= self._next_kill:
                self._kill()
        for refusal in refusals:
            refusal.result()
        results = [reading.result() for reading in readings]
        self.counts["failed"] += results.count(None)
        return results[: len(self._burst)]

    def _marked(self, marker: int) -> Body:
        """New content each time, since the server remembers what it has refused."""
        prompt = [marker, *self._draw.choices(range(MARKERS.start), k=8)]
        return {"prompt": prompt, "max_tokens": 4, "logit_bias": NO_MARKERS}

    def _send_faulty(self) -> None:
        reply = self._server.http.post("/v1/completions", json=self._marked(SEGFAULT_TOKEN))
        self.counts["isolated" if "worker fail" in reply.text else "failed"] += 1

    def _kill(self) -> None:
        status = self._server.http.get("/status").json()
        if status["state"] != "ready" or not (status["workers"] and status["standby"]):
            return
        victims = next(self._victims)
        with contextlib.suppress(psutil.NoSuchProcess):
            worker = psutil.Process(
                self._draw.choice(status.get(victims, status["workers"]))["pid"]
            )
            (worker.parent() if victims == "fork server" else worker).kill()
            self.counts["kills"] += 1
        self._next_kill += self._kill_every

    def _measure(self) -> None:
        self._server.wait_until_idle()
        while True:
            wait_for_standby(self._server)
            host, children = psutil.Process(self._server.process.pid), self._server.processes()
            with contextlib.suppress(psutil.NoSuchProcess):  # one was killed a moment ago
                found = {"host": usage_of([host]), "its children": usage_of(children)}
                break
        for name, usage in found.items():
            self.usage[name].append(usage)


def usage_of(processes: list[psutil.Process]) -> Usage:
    memory = sum(process.memory_full_info().pss for process in processes)
    return Usage(memory, sum(process.num_fds() for process in processes))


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
        flags += ["--dump-dir", f"{folder}/dumps"]
        burst = draw_burst(options.burst)
        with serve(model, *flags) as server, ThreadPoolExecutor(len(burst)) as pool:
            expected = list(pool.map(read, itertools.repeat(server), burst))
        flags += ["--inject-fault", describe_faults(options.seconds), "--audit-rate", AUDIT_RATE]
        with serve(model, *flags) as server:
            soak = Soak(server, burst, options.kill_every)
            soak.run(options.seconds, expected)
    faults, losses = ("kills", "isolated", "damaged blocks", "flips found"), ("failed", "differing")
    names = ("requests", "restarts", *faults, *losses)
    print(", ".join(f"{name}: {soak.counts[name]}" for name in names))
    grown = [report_growth(name, samples) for name, samples in soak.usage.items()]
    if missing := [name for name in faults if not soak.counts[name]]:
        print(f"Too short for any {' or '.join(missing)}. Raise --seconds.")
    passed = not (missing or any(soak.counts[name] for name in losses) or any(grown))
    print("Passed." if passed else "FAILED.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
