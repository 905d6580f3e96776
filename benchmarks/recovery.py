"""How long streams stall when a worker fails, and how soon a failure is seen.

Every case also checks that the tokens and logprobs equal those of an undisturbed run.
"""

import argparse
import logging
import os
import signal
import tempfile
import time
from pathlib import Path

import httpx
from msgspec.structs import replace

from benchmarks.dummy_model import write_dummy_model
from benchmarks.stalls import MARKER, Load, read_streams, show, signal_last_rank, wait_for_standby
from llmkit.checkpoint.shapes import SHAPES
from tests.support.checkpoints import REAL_MODEL
from tests.support.rig import JOBS, MARKERS, Rig, job
from tests.support.servers import Server, serve, wait_until

LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SECOND_KILL_AFTER = 10.0  # seconds
LONG_CONTEXTS = Load(streams=8, prompt_tokens=1000, new_tokens=40)
SHORT_CONTEXTS = Load(streams=8, prompt_tokens=24, new_tokens=40)
BLOCK_SIZE = 16

Options = argparse.Namespace


def count_incidents(server: Server) -> int:
    return len(server.http.get("/status").json()["incidents"])


def time_signals(server: Server, load: Load, runs: int, number: int = signal.SIGKILL) -> None:
    undisturbed, stalls = read_streams(server, load), []
    for run in range(runs):
        wait_for_standby(server)
        reading = read_streams(server, load, lambda: signal_last_rank(server, number))
        reading.check_against(undisturbed)
        if count_incidents(server) != run + 1:
            raise SystemExit("The signal did not cause exactly one incident.")
        stalls.append(reading.longest_gap())
    show("an ordinary step", [undisturbed.usual_gap], "s")
    show("longest stall", stalls, "s")


def time_two_kills(server: Server, load: Load, runs: int) -> None:
    # The streams must outlast the second kill, however fast the machine is.
    step = read_streams(server, load).usual_gap
    load = load._replace(new_tokens=load.new_tokens + int(1.3 * SECOND_KILL_AFTER / step))
    undisturbed = read_streams(server, load)
    kills, firsts, seconds, standbys = ([] for _ in range(4))

    def kill_twice() -> None:
        (old,) = server.http.get("/status").json()["standby"]
        kills[:] = [signal_last_rank(server, signal.SIGKILL)]
        wait_until(lambda: old not in server.http.get("/status").json()["standby"], "the takeover")
        wait_for_standby(server)
        standbys.append(time.monotonic() - kills[0])
        time.sleep(max(kills[0] + SECOND_KILL_AFTER - time.monotonic(), 0))
        kills.append(signal_last_rank(server, signal.SIGKILL))

    for _ in range(runs):
        wait_for_standby(server)
        reading = read_streams(server, load, kill_twice)
        reading.check_against(undisturbed)
        firsts.append(reading.longest_gap(until=kills[1] - 1))
        seconds.append(reading.longest_gap(since=kills[1] - 1))
    show("an ordinary step", [undisturbed.usual_gap], "s")
    show("longest stall", firsts, "s")
    show(f"after a second kill, {SECOND_KILL_AFTER:g} s later", seconds, "s")
    show("a new standby is ready after", standbys, "s")


def kill(options: Options) -> None:
    """SIGKILL; the 360M model; eight streams of 1,000 tokens"""
    with serve(LARGER_MODEL) as server:
        time_two_kills(server, LONG_CONTEXTS, options.runs)


def large(options: Options) -> None:
    """SIGKILL; 3B parameters of dummy weights; two streams of 256 tokens"""
    sizes = {"hidden_size": 3072, "intermediate_size": 8192, "num_layers": 28, "num_heads": 24}
    spec = replace(SHAPES["llama-3.1-8b"], **sizes, tied_embeddings=True, max_positions=2048)
    model = write_dummy_model(options.folder / "3b", spec)
    with serve(model, "--load-format", "dummy") as server:
        time_two_kills(server, Load(streams=2, prompt_tokens=256, new_tokens=16), options.runs)


def ranks(options: Options) -> None:
    """SIGKILL of one of two ranks; eight streams of 1,000 tokens"""
    with serve(options.model, "-tp", 2) as server:
        time_signals(server, LONG_CONTEXTS, options.runs)


def replicas(options: Options) -> None:
    """SIGKILL of one of two replicas; eight streams of 1,000 tokens"""
    with serve(options.model, "-dp", 2) as server:
        time_signals(server, LONG_CONTEXTS, options.runs)


def stop(options: Options) -> None:
    """SIGSTOP, which takes --step-timeout to notice; eight streams of 24 tokens"""
    with serve(options.model, "--step-timeout", options.step_timeout) as server:
        time_signals(server, SHORT_CONTEXTS, options.runs, signal.SIGSTOP)


def wild_write(options: Options) -> None:
    """A worker damages a few blocks and dies; eight streams of 1,000 tokens"""
    load = LONG_CONTEXTS._replace(new_tokens=100)
    # A pass takes a step for each token, and a few more. The first two are undisturbed.
    steps = [(run + 2) * load.new_tokens + 60 for run in range(options.runs)]
    faults = ";".join(f"wild-write:step={step}" for step in steps)
    names = ("vllm:iteration_tokens_total_sum", "llmkit:damaged_blocks_total")
    with serve(options.model, "--inject-fault", faults) as server:
        undisturbed, passes = read_streams(server, load), []
        for _ in range(1 + options.runs):
            wait_for_standby(server)
            before, reading, after = server.metrics(), read_streams(server, load), server.metrics()
            reading.check_against(undisturbed)
            passes.append([after[name] - before[name] for name in names])
        if count_incidents(server) != options.runs:
            raise SystemExit("Some passes had no fault.")
    usual, context = passes.pop(0)[0], load.prompt_tokens + load.new_tokens
    for tokens, damaged in passes:
        again, total = tokens - usual, load.streams * context
        print(f"  {damaged:.0f} damaged blocks: {again:.0f} of {total} tokens are computed again")
        if again > damaged * context + load.streams * 2 * BLOCK_SIZE:
            raise SystemExit("That is more than the rest of their requests.")


def faulty(options: Options) -> None:
    """A faulty request among 16 streams of 256 tokens, whose client retries after 1 s"""
    load, stalls, waits = Load(streams=16, prompt_tokens=256, new_tokens=120), [], []

    def retry_until_refused() -> None:
        body, began = {"prompt": [300 + len(waits), MARKER, 7]}, time.monotonic()
        while True:
            try:
                reply = server.http.post("/v1/completions", json=body, timeout=1)
            except httpx.TimeoutException:
                continue
            if "worker fail" not in reply.text:
                raise SystemExit(f"The faulty request was not refused: {reply.text}")
            return waits.append(time.monotonic() - began)

    with serve(options.model, "--inject-fault", f"segfault:token={MARKER}") as server:
        undisturbed = read_streams(server, load)
        for _ in range(options.runs):
            wait_for_standby(server)
            reading = read_streams(server, load, retry_until_refused)
            reading.check_against(undisturbed)
            stalls.append(reading.longest_gap())
        server.http.get("/health").raise_for_status()
    show("longest stall of another stream", stalls, "s")
    show("the request is refused after", waits, "s")


def measure_detection(rig: Rig, run: int, *, by_kill: bool) -> float:
    """Seconds until the host sees a kill, or an exception in the first layer of a step."""
    rig.until(lambda: rig.engine.status().standby)
    # Each run has other content, since a repeated failure would start a search.
    streams = rig.submit([JOBS[0] if by_kill else job([run, MARKERS[0]], max_tokens=1)])
    if by_kill:
        rig.until(lambda: streams[0].outputs)
    began = time.monotonic()
    if by_kill:
        rig.signal(-1, signal.SIGKILL)
    rig.until(lambda: rig.engine.state != "ready")
    seen = time.monotonic()
    rig.until(rig.has_new_incident)
    rig.new_incidents()
    rig.engine.abort(streams[0].id)
    rig.run([job([5, 6], max_tokens=2)])  # returns once the new workers serve
    return seen - began


def detection(options: Options) -> None:
    """How soon the host sees a failure"""
    with Rig(options.model, inject_fault=f"raise:token={MARKERS[0]}") as rig:
        for what, by_kill in (("a kill", True), ("an exception", False)):
            samples = [
                1000 * measure_detection(rig, run, by_kill=by_kill) for run in range(options.runs)
            ]
            show(what, samples, "ms")


_CASES = (kill, large, ranks, wild_write, faulty, replicas, stop, detection)
CASES = {case.__name__.replace("_", "-"): case for case in _CASES}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--model", default=REAL_MODEL, help="for the cases that name none")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--step-timeout", type=float, default=10)
    options = parser.parse_args()
    logging.disable(logging.ERROR)  # every incident here is intended

    print(f"Median of {options.runs} runs (range). The model is {options.model}, unless named.")
    with tempfile.TemporaryDirectory() as folder:
        options.folder, os.environ["XDG_STATE_HOME"] = Path(folder), folder  # for the dumps
        for name in options.cases:
            print(f"{name}: {CASES[name].__doc__}", flush=True)
            CASES[name](options)


if __name__ == "__main__":
    main()
