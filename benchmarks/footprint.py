"""A server's start-up time, memory and idle CPU time, and the cost of its safety checks."""

import argparse
import statistics
import subprocess
import time
from collections.abc import Callable

import httpx
import psutil
import torch

from llmkit.engine.request import Request, TokenParams
from llmkit.kernels.cpu import CpuKernels
from tests.support.checkpoints import REAL_MODEL
from tests.support.inline import InlineModel
from tests.support.servers import LLMKIT, serve

MIB = 2**20
CACHE_MIB = 128
IDLE_SECONDS = 15


def seconds(work: Callable[[], object], runs: int) -> float:
    times = []
    for _ in range(runs):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def measure_server(model: str) -> None:
    import openai  # noqa: F401  # or `serve` would import it while it is timed

    began = time.perf_counter()
    with serve(model, "--kv-cache-memory-bytes", f"{CACHE_MIB}M") as server:
        print(f"ready after {time.perf_counter() - began:.1f} s")
        host = psutil.Process(server.process.pid)
        family = [host, *host.children(recursive=True)]
        prompts = [list(range(first, first + 1400)) for first in range(4)]
        body = {"prompt": prompts, "max_tokens": 16, "prompt_logprobs": 5}
        httpx.post(f"{server.url}/v1/completions", json=body, timeout=600).raise_for_status()
        sizes = [round(process.memory_full_info().pss / MIB) for process in family]
        print(f"PSS with {CACHE_MIB} MiB of cache, after prompt logprobs: {sizes} MiB")

        time.sleep(25)  # until the statistics line has stopped
        before = sum(sum(process.cpu_times()[:2]) for process in family)
        time.sleep(IDLE_SECONDS)
        used = sum(sum(process.cpu_times()[:2]) for process in family) - before
        print(f"CPU time in {IDLE_SECONDS} idle seconds: {used:.2f} s")


def measure_checks(model: str) -> None:
    """Time the checksum and both finiteness checks against whole decode steps, on one thread."""
    inline = InlineModel(model, kernels := CpuKernels(threads=1))
    spec, steps = inline.model.spec, 64
    for rows in (1, 16):
        logits, hidden = torch.randn(rows, spec.vocab_size), torch.randn(rows, spec.hidden_size)
        sums, flags = torch.empty(rows, dtype=torch.int64), torch.empty(rows, dtype=torch.int32)

        def check(logits=logits, hidden=hidden, sums=sums, flags=flags) -> None:
            kernels.all_finite(hidden, flags)
            kernels.all_finite(logits, flags)
            kernels.checksum(logits, sums)

        def decode(rows=rows) -> None:
            inline.run([Request(str(n), [n], TokenParams(max_tokens=steps)) for n in range(rows)])

        share = seconds(kernels.record(check), 200) / (seconds(decode, 3) / steps)
        print(f"checksums and finiteness at {rows} rows: {share:.2%} of a step")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    model = parser.parse_args().model
    help_time = seconds(lambda: subprocess.run([*LLMKIT, "--help"], capture_output=True), 7)
    print(f"llmkit --help: {help_time:.2f} s")
    measure_checks(model)  # first, so that the kernels are in the cache
    measure_server(model)


if __name__ == "__main__":
    main()
