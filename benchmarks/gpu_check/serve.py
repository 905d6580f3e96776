"""Checks batch invariance and recovery on a real server with dummy weights.

A few requests run alone, from the prefix cache, among many others, and through a kill of the
worker. Their tokens and log probabilities must be the same every time. Unknown flags go to `llmkit
serve`.
"""

import argparse
import json
import math
import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from tests.support.streams import read_stream

LLMKIT = [sys.executable, "-m", "llmkit"]
_KILL_AFTER_TOKENS = 8
_SAMPLING = (
    {"temperature": 0},
    {"temperature": 1.0, "top_p": 0.9, "repetition_penalty": 1.1},
    {"temperature": 0.7, "top_k": 40, "frequency_penalty": 0.3},
)

Body = dict[str, Any]
Stream = dict[str, Any]


class Load(NamedTuple):
    prompt_lengths: tuple[int, ...]  # of the requests that are compared
    new_tokens: int
    other_requests: tuple[int, ...]  # how many other requests run beside them


# The batch sizes reach every matmul tile, steps too large for a graph, and attention with and
# without split-KV. The longest prompt needs two steps.
REAL = Load(prompt_lengths=(5, 40, 300, 1500, 9000), new_tokens=96, other_requests=(0, 20, 90, 200))
REHEARSAL = Load(prompt_lengths=(5, 40, 300), new_tokens=400, other_requests=(4,))


class Server:
    """A client for the server under test."""

    def __init__(self, url: str, log: Path, vocab_size: int) -> None:
        self._url, self._log, self._vocab_size = url, log, vocab_size

    def get(self, path: str) -> Any:
        return httpx.get(self._url + path, trust_env=False, timeout=60).raise_for_status().json()

    def log_lines(self, pattern: str) -> list[str]:
        return re.findall(f".*(?:{pattern}).*", self._log.read_text(errors="replace"))

    def reset_prefix_cache(self) -> None:
        url = f"{self._url}/reset_prefix_cache?reset_running_requests=true"
        if not httpx.post(url, trust_env=False, timeout=60).raise_for_status().json()["success"]:
            raise SystemExit("The server did not reset its prefix cache.")

    def request(self, seed: int, length: int, new_tokens: int) -> Body:
        prompt = random.Random(seed).choices(range(2, self._vocab_size), k=length)
        body = {"prompt": prompt, "seed": seed, "max_tokens": new_tokens, "ignore_eos": True}
        return body | {"logprobs": 1} | _SAMPLING[seed % len(_SAMPLING)]

    def run(
        self, bodies: Sequence[Body], on_tokens: Callable[[int], None] = lambda count: None
    ) -> list[Stream]:
        """Send all requests at once. `on_tokens` gets the token counts of the first one."""

        def read(index: int) -> Stream:
            follow = [] if index else [on_tokens]
            return dict(read_stream(self._url, bodies[index], *follow)[0])

        with ThreadPoolExecutor(len(bodies)) as pool:
            return list(pool.map(read, range(len(bodies))))


@contextmanager
def serving(model: Path, folder: Path, flags: Sequence[str]) -> Iterator[Server]:
    log = folder / "server.log"
    command = [*LLMKIT, "serve", model, "--load-format", "dummy", "--dump-dir", folder, *flags]
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", "0"], stdout=output, stderr=output
        )
    try:
        while not (found := re.search(r"Serving .* at (http://[\d.:]+)\s", _text(log))):
            if process.poll() is not None:
                raise SystemExit(f"The server ended with status {process.returncode}.")
            time.sleep(0.1)
        yield Server(found[1], log, json.loads(_text(model / "config.json"))["vocab_size"])
    except BaseException:
        print("The end of the server's log:", *_text(log).splitlines()[-25:], sep="\n  ")
        raise
    finally:
        process.terminate()
        process.wait()


def _text(path: Path) -> str:
    return path.read_text(errors="replace")


def first_difference(wanted: Sequence[Stream], got: Sequence[Stream]) -> str:
    """Describe the first difference between two sets of streams, or return an empty string."""
    for index, streams in enumerate(zip(wanted, got, strict=True)):
        before, after = (list(zip(s["ids"], s["logprobs"], strict=True)) for s in streams)
        for position, (old, new) in enumerate(zip(before, after, strict=False)):
            if old != new:
                return f"request {index}, token {position}: (id, logprob) was {old}, and is {new}"
        if len(before) != len(after):
            return f"request {index} had {len(before)} tokens, and has {len(after)}"
    return ""


class Findings:
    """Prints each result at once, so that a run that is cut short keeps them."""

    def __init__(self) -> None:
        self.failed = False
        self._began = time.monotonic()

    def note(self, text: str) -> None:
        print(f"[{time.monotonic() - self._began:4.0f} s] {text}", flush=True)

    def check(self, claim: str, fault: object) -> None:
        self.failed |= bool(fault)
        self.note(f"FAILED: {claim}: {fault}" if fault else f"ok: {claim}")


def check_start(server: Server, findings: Findings, kernels: str) -> None:
    info = server.get("/server_info")
    findings.note(f"Serving on {', '.join(info['devices'])}, up to {info['max_model_len']} tokens")
    findings.check(f"the kernels are {kernels}", info["kernels"] != kernels and info["kernels"])
    findings.check("the kernels passed the self-test", server.log_lines("SELF-TEST FAILED"))
    findings.check("the memory can outlive a worker", server.log_lines("cannot outlive"))
    findings.check("a standby is ready", not server.get("/status")["standby"] and "there is none")
    findings.check("the server promises batch invariance", not info["deterministic"] and "no")
    for line in server.log_lines("Trying one tile"):
        findings.note(f"Correct but slow: {line}")


def check_invariance(
    server: Server, findings: Findings, load: Load, bodies: list[Body]
) -> list[Stream]:
    """Compare the requests alone, cached and batched. Returns their streams when run alone."""
    alone, cached = ([server.run([body])[0] for body in bodies] for _ in range(2))
    complete = all(
        len(stream["ids"]) == load.new_tokens and all(map(math.isfinite, stream["logprobs"]))
        for stream in alone
    )
    findings.check("each request gets all its tokens", not complete and "some are missing or NaN")
    # A model that ignored its input would pass every comparison.
    greedy = alone[0]["logprobs"]
    findings.check("the logits depend on the input", len(set(greedy)) == 1 and "all are equal")
    findings.check("the same from the prefix cache", first_difference(alone, cached))
    for size in load.other_requests:
        server.reset_prefix_cache()
        others = [server.request(100 + n, 3 + n % 50, load.new_tokens) for n in range(size)]
        together = server.run([*bodies, *others])[: len(bodies)]
        claim = f"the same among {len(bodies) + size} concurrent requests"
        findings.check(claim, first_difference(alone, together))
    findings.check("no worker failed by itself", server.get("/status")["incidents"])
    return alone


def check_kill(server: Server, findings: Findings, bodies: list[Body], wanted: list[Stream]) -> str:
    """Kill the worker mid-stream. Returns the path of the dump, or an empty string."""
    server.reset_prefix_cache()
    before, killed = server.get("/status"), threading.Event()
    pid, arrivals = before["workers"][0]["pid"], list[float]()

    def kill_once(count: int) -> None:
        arrivals.extend([time.monotonic()] * count)
        if len(arrivals) >= _KILL_AFTER_TOKENS and not killed.is_set():
            killed.set()
            os.kill(pid, signal.SIGKILL)

    streams, after = server.run(bodies, kill_once), server.get("/status")
    incidents = after["incidents"][len(before["incidents"]) :]
    # Streams that ended before the kill would leave the server still recovering now.
    recovered = after["state"] == "ready" and after["workers"][0]["pid"] != pid
    findings.check("a new worker finished the streams", not recovered and after)
    findings.check("it took over the weights and the cache", server.log_lines("not kept|damaged"))
    findings.check("the kill caused one incident", len(incidents) != 1 and str(incidents))
    findings.check("the same after a kill of the worker", first_difference(wanted, streams))
    stall = max(map(float.__sub__, arrivals[1:], arrivals))
    findings.note(f"The streams stalled for {stall:.2f} s")
    deadline, dump = time.monotonic() + 30, None
    while incidents and not dump and time.monotonic() < deadline:
        time.sleep(0.1)
        dump = server.get("/status")["incidents"][-1]["dump"]
    findings.check("the incident has a dump", not dump and "none was written")
    return dump or ""


def check_replay(dump: str, folder: Path, findings: Findings) -> None:
    with (folder / "replay.log").open("w") as log:
        done = subprocess.run(
            [*LLMKIT, "replay", dump, "--json"], stdout=subprocess.PIPE, stderr=log
        )
    (folder / "replay.json").write_bytes(done.stdout)
    report = json.loads(done.stdout or "{}")
    same = report.get("verdict") == "clean" and report["checksums_compared"] > 0
    fault = report.get("summary") or _text(folder / "replay.log")[-1000:] or "no report"
    findings.check("the dump replays with the recorded logits", not same and fault)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", type=Path)
    parser.add_argument("folder", type=Path, help="for the server's log and the dump")
    parser.add_argument("--replay", action="store_true", help="also replay the dump")
    parser.add_argument("--rehearse", action="store_true")
    args, flags = parser.parse_known_args()
    args.folder.mkdir()
    load, findings = REHEARSAL if args.rehearse else REAL, Findings()
    with serving(args.model, args.folder, flags) as server:
        check_start(server, findings, "cpu" if args.rehearse else "triton")
        lengths = enumerate(load.prompt_lengths)
        bodies = [server.request(seed, length, load.new_tokens) for seed, length in lengths]
        alone = check_invariance(server, findings, load, bodies)
        dump = check_kill(server, findings, bodies, alone)
        for line in server.log_lines("was compiled while serving"):
            findings.note(f"Correct but slow: {line}")
    if dump and args.replay:  # only now, since it needs the memory that the server had
        check_replay(dump, args.folder, findings)
    return int(findings.failed)


if __name__ == "__main__":
    sys.exit(main())
