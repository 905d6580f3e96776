"""Checks in real time that a worker which gets little CPU is not reported as hung.

    python -m benchmarks.starved_worker

The worker computes one layer of a long prompt. It is repeatedly stopped and continued, until the
step has lasted twice `--step-timeout`. Run it on a quiet machine.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.checkpoints import build_checkpoint
from tests.support.rig import Rig, job

MODEL = {"hidden_size": 768, "intermediate_size": 4096, "num_hidden_layers": 1}
SIZES = {"max_model_len": 8192, "max_num_batched_tokens": 8192, "num_gpu_blocks_override": 512}
CPU_SECONDS_A_TURN, SECONDS_STOPPED = 0.02, 0.25


def give_a_turn(rig: Rig, worker: psutil.Process) -> None:
    goal = sum(worker.cpu_times()[:2]) + CPU_SECONDS_A_TURN
    rig.until(lambda: sum(worker.cpu_times()[:2]) >= goal or rig.counters.generated_tokens)
    worker.suspend()
    ends = time.monotonic() + SECONDS_STOPPED
    rig.until(lambda: time.monotonic() >= ends)
    worker.resume()


def starve(model: Path, kernels: str, timeout: float) -> str | None:
    """Returns what went wrong, if anything did."""
    options = {"kernels": kernels, "step_timeout": timeout, "cpu_threads": 1}
    with Rig(model, spare_workers=False, **options, **SIZES) as rig:
        worker = psutil.Process(*rig.pids)
        (stream,) = rig.submit([job([7] * 8000, max_tokens=1)])
        ends = time.monotonic() + 2 * timeout
        try:
            while time.monotonic() < ends and not rig.has_new_incident():
                give_a_turn(rig, worker)
        except psutil.NoSuchProcess:  # the host has killed it
            rig.until(rig.has_new_incident)
        if stream.ended:
            return "the step was too short to show anything: lower --step-timeout"
        rig.until(lambda: stream.ended or rig.has_new_incident())
        if incidents := rig.new_incidents():
            return f"a false alarm: {incidents[0].cause}"
        return stream.error and str(stream.error)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step-timeout", type=float, default=1.5)
    timeout, failed = parser.parse_args().step_timeout, False
    with tempfile.TemporaryDirectory() as folder:
        model = build_checkpoint(Path(folder), max_position_embeddings=8192, **MODEL)
        for kernels in ("cpu", "reference"):
            problem = starve(model, kernels, timeout)
            print(f"{kernels} kernels: {problem or 'no false alarm'}")
            failed |= bool(problem)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
