"""How long streams stall when a worker is killed or stopped, and how soon a failure is seen."""

import argparse
import itertools
import logging
import os
import signal
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil

from tests.support.checkpoints import REAL_MODEL
from tests.support.rig import JOBS, MARKERS, Rig, job, marked
from tests.support.servers import PATIENCE, Server, serve, wait_until
from tests.support.streams import read_stream

STREAMS = 8


class Load(NamedTuple):
    prompt_tokens: int
    new_tokens: int
    signal_after: int  # tokens of the fastest stream


ONE_REPLICA, TWO_REPLICAS = Load(24, 40, 24), Load(12, 20, 12)


def read_streams(server: Server, midway: threading.Event, load: Load) -> tuple[list[object], float]:
    """The streams, and the longest wait between two tokens of any of them."""

    def read(index: int) -> tuple[object, float]:
        times: list[float] = []

        def note(count: int) -> None:
            times.extend([time.monotonic()] * count)
            if len(times) >= load.signal_after:
                midway.set()

        prompt = [1000 + 100 * index + offset for offset in range(load.prompt_tokens)]
        body = {"prompt": prompt, "max_tokens": load.new_tokens, "ignore_eos": True, "seed": index}
        stream = read_stream(server.url, body, note)
        return stream, max(later - earlier for earlier, later in itertools.pairwise(times))

    with ThreadPoolExecutor(STREAMS) as pool:
        streams, stalls = zip(*pool.map(read, range(STREAMS)), strict=True)
    return list(streams), max(stalls)


def wait_for_spares(host: psutil.Process, ranks: int) -> None:
    """Wait until the spare workers are idle, so that their imports do not count as recovery."""

    def cpu_times() -> list[object]:
        return [child.cpu_times() for child in host.children()]

    def settled() -> bool:
        before = cpu_times()
        time.sleep(0.5)
        return len(before) == 2 * ranks and cpu_times() == before

    wait_until(settled, "the spare workers")


def measure_stall(server: Server, ranks: int, number: int, load: Load) -> float:
    wait_for_spares(psutil.Process(server.process.pid), ranks)
    expected, _ = read_streams(server, threading.Event(), load)
    before, midway = server.http.get("/status").json(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read_streams, server, midway, load)
        midway.wait(PATIENCE)
        os.kill(before["workers"][-1]["pid"], number)
        streams, stall = reading.result()
    if streams != expected:
        raise SystemExit("The streams differ from an undisturbed run.")
    if len(server.http.get("/status").json()["incidents"]) != len(before["incidents"]) + 1:
        raise SystemExit("The signal did not cause exactly one incident.")
    return stall


def measure_detection(rig: Rig, *, kill: bool) -> float:
    """Seconds until the host sees a kill, or an exception in the first layer of a step."""
    streams = rig.submit([JOBS[0] if kill else marked(MARKERS[0])])
    if kill:
        rig.until(lambda: streams[0].outputs)
    began = time.monotonic()
    if kill:
        rig.signal(-1, signal.SIGKILL)
    rig.until(lambda: rig.engine.state != "ready")
    seen = time.monotonic()
    rig.until(rig.has_new_incident)
    rig.new_incidents()
    rig.engine.abort(streams[0].id)
    rig.run([job([5, 6], max_tokens=2)])  # returns once the new workers serve
    return seen - began


def show(what: str, samples: list[float], unit: str) -> None:
    low, middle, high = min(samples), statistics.median(samples), max(samples)
    print(f"  {what:<34} {middle:6.2f} {unit:<2} ({low:.2f} to {high:.2f})", flush=True)


def show_stalls(options: argparse.Namespace, ranks: int, dumps: str) -> None:
    flags = ["-tp", ranks, "--step-timeout", options.step_timeout, "--dump-dir", dumps]
    with serve(options.model, *flags) as server:
        for what, number in (
            ("longest stall after a kill", signal.SIGKILL),
            (f"after a stop, timeout {options.step_timeout:g} s", signal.SIGSTOP),
        ):
            stalls = [
                measure_stall(server, ranks, number, ONE_REPLICA) for _ in range(options.runs)
            ]
            show(what, stalls, "s")


def show_detection(options: argparse.Namespace, ranks: int, dumps: str) -> None:
    fault = f"raise:token={MARKERS[0]},rank={ranks - 1}"
    with Rig(options.model, tensor_parallel_size=ranks, inject_fault=fault, dump_dir=dumps) as rig:
        for what, kill in (("a kill is seen after", True), ("an exception is seen after", False)):
            samples = []
            for _ in range(options.runs):
                wait_for_spares(psutil.Process(), ranks)
                samples.append(1000 * measure_detection(rig, kill=kill))
            show(what, samples, "ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--ranks", type=int, nargs="*", default=[1, 2])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--step-timeout", type=float, default=10)
    options = parser.parse_args()
    logging.disable(logging.ERROR)  # every incident here is intended

    for ranks in options.ranks:
        print(f"{options.model}, {ranks} rank(s): median of {options.runs} (range)", flush=True)
        with tempfile.TemporaryDirectory() as dumps:
            show_stalls(options, ranks, dumps)
            show_detection(options, ranks, dumps)
    print(f"{options.model}, two replicas", flush=True)
    with (
        tempfile.TemporaryDirectory() as dumps,
        serve(options.model, "-dp", 2, "--dump-dir", dumps) as server,
    ):
        stalls = [
            measure_stall(server, 2, signal.SIGKILL, TWO_REPLICAS) for _ in range(options.runs)
        ]
        show("longest stall after a kill", stalls, "s")


if __name__ == "__main__":
    main()
