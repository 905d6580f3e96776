"""Runs the jobs of a stage in turn, each as a child process with a time limit."""

import contextlib
import datetime
import os
import signal
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu_check import ROOT
from benchmarks.gpu_check.results import Results

PASSED = "passed"
_SAVE_SECONDS = 15  # at most this much of a running job's log is lost if the check is killed
_INTERRUPT_SECONDS = 5  # how long a job that is out of time gets to print its output
_FAILURE_LINES = 40


class Job(NamedTuple):
    """One Python command of a stage."""

    name: str
    arguments: Sequence[object]  # the arguments to Python
    # Its largest share of the stage's time, so that a hang leaves some for later jobs.
    share: float = 1.0
    shown_lines: int = 60  # from the end of its output
    only_if_failed: str | None = None  # the name of an earlier job


class StageRunner:
    """Runs a stage's jobs, and records their logs and verdicts."""

    def __init__(self, results: Results, environment: Mapping[str, str]) -> None:
        self._results, self._environment = results, environment

    def run(self, stage: str, plan: Callable[[Path], Sequence[Job]], seconds: float) -> bool:
        """Run a stage, and return whether every job passed. `plan` gets its results folder."""
        folder, deadline = self._results.begin_stage(stage), time.monotonic() + seconds
        jobs = plan(folder)
        verdicts = {job.name: "not run" for job in jobs if not job.only_if_failed}
        began = datetime.datetime.now(datetime.UTC).isoformat()
        outcome = {"stage": stage, "began": began, "jobs": verdicts}
        for job in jobs:
            if job.only_if_failed and verdicts[job.only_if_failed].startswith(PASSED):
                continue
            limit = min(job.share * seconds, deadline - time.monotonic())
            if limit <= 0:
                verdicts[job.name] = "FAILED: no time was left to start it"
                continue
            print(f"\n== {stage}/{job.name}", flush=True)
            verdicts[job.name] = "FAILED: the check ended while it ran"
            self._results.record(stage, outcome)
            verdicts[job.name] = self._run_job(job, folder / f"{job.name}.log", limit)
        self._results.record(stage, outcome)
        return all(verdict.startswith(PASSED) for verdict in verdicts.values())

    def _run_job(self, job: Job, log: Path, limit: float) -> str:
        started = time.monotonic()
        status = self._run_python(job.arguments, log, started + limit)
        fault = {0: "", None: "out of time"}.get(status, f"exit status {status}")
        verdict = f"FAILED: {fault}" if fault else PASSED
        verdict += f" ({time.monotonic() - started:.0f} s)"
        count = max(job.shown_lines, _FAILURE_LINES) if fault else job.shown_lines
        lines = log.read_text(errors="replace").splitlines()[-count:]
        print(textwrap.indent("\n".join([*(line[:300] for line in lines), verdict]), "   "))
        sys.stdout.flush()
        return verdict

    def _run_python(self, arguments: Sequence[object], log: Path, deadline: float) -> int | None:
        """The exit status, or None if the deadline came first."""
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=ROOT,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
        try:
            while (left := deadline - time.monotonic()) > 0:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    return process.wait(min(left, _SAVE_SECONDS))
                self._results.save()
            process.send_signal(signal.SIGINT)  # Python prints where it was, and pytest its report
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_INTERRUPT_SECONDS)
            return None
        finally:
            # Kill the group after a normal exit too: a leftover server would hold the GPU's memory.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in the driver
                process.wait(_INTERRUPT_SECONDS)
