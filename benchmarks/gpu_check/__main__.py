"""Tests and times llmkit on a GPU, with no network, and saves all results in one archive.

The exit status is 1 if a job failed or ran out of time, and 2 if the check could not start.
A missed speed target is only reported.
"""

import argparse
import math
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.gpu_check import ROOT
from benchmarks.gpu_check.jobs import Job, StageRunner
from benchmarks.gpu_check.results import Results
from benchmarks.gpu_check.stages import STAGES, Settings, setup
from benchmarks.gpu_check.wheels import WHEELS, make_site

# With the setup and the time to end a job, this stays within a limit of 600 s for a command.
STAGE_SECONDS = 560
_SETUP_SECONDS = 300


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    listing = "\n".join(f"  {name:10} {stage.__doc__}" for name, stage in STAGES.items())
    parser = argparse.ArgumentParser(
        prog="make gpu-check",
        description=__doc__,
        epilog=f"stages:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="default: all, in this order")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with a tiny model")
    parser.add_argument(
        "--stage-seconds",
        type=_seconds,
        default=STAGE_SECONDS,
        help=f"the time limit of each stage (default: {STAGE_SECONDS})",
    )
    parser.add_argument(
        "--seconds", type=_seconds, default=math.inf, help="a time limit for all stages together"
    )
    parser.add_argument(
        "--output",
        "--output-dir",
        type=Path,
        default=os.environ.get("OUT") or ROOT / "build" / "gpu-check",
        help="the folder for the archive (default: $OUT, or else build/gpu-check)",
    )
    args = parser.parse_args(arguments)
    if unknown := [name for name in args.stages if name not in STAGES]:
        parser.error(f"there is no stage {unknown[0]!r}: choose from {', '.join(STAGES)}")
    return args


def _seconds(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError("must be more than 0")
    return float(text)


def job_environment(site: Path, scratch: Path, *, rehearse: bool) -> dict[str, str]:
    """The environment of a job. Workers and pytest's processes inherit it, with its packages."""
    paths = filter(None, [str(ROOT), str(site), os.environ.get("PYTHONPATH")])
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "XDG_STATE_HOME": str(scratch / "state"),
        # The machine's own pytest plugins may not work with the pytest from the bundled wheels.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "COLUMNS": "120",
    }
    environment.pop("TRITON_INTERPRET", None)
    return environment | ({"CUDA_VISIBLE_DEVICES": ""} if rehearse else {})


def check(args: argparse.Namespace, results: Results, scratch: Path) -> int:
    began = time.monotonic()
    end = began + args.seconds
    print(f"Python: {sys.executable}\n{make_site(WHEELS, scratch / 'site')}", flush=True)
    environment = job_environment(scratch / "site", scratch, rehearse=args.rehearse)
    runner = StageRunner(results, environment)
    settings = Settings(scratch / "models", args.rehearse)

    def plan(stage: Callable[[Settings, Path], list[Job]]) -> Callable[[Path], list[Job]]:
        unlimited = {"share": 1.0} if args.rehearse else {}  # the shares are set for a GPU's speed
        return lambda folder: [job._replace(**unlimited) for job in stage(settings, folder)]

    if not runner.run("setup", plan(setup), min(_SETUP_SECONDS, args.seconds)):
        return 2
    passed = True
    for name in dict.fromkeys(args.stages or STAGES):
        # The setup counts towards the first stage, so that one stage's limit is the command's.
        seconds = min(began + args.stage_seconds, end) - time.monotonic()
        passed &= runner.run(name, plan(STAGES[name]), seconds)
        began = time.monotonic()
    return 0 if passed else 1


def main(arguments: Sequence[str] | None = None) -> int:
    args = parse_arguments(arguments)
    # With a handler here, jobs do not inherit an ignored SIGINT from a background shell.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    name = "gpu-check-rehearsal.zip" if args.rehearse else "gpu-check.zip"
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as scratch:
        try:
            results = Results(args.output.resolve() / name, Path(scratch, "results"))
            results.save()
        except OSError as error:
            print(f"Cannot write to {args.output}: {error}. Change --output.", file=sys.stderr)
            return 2
        try:
            status = check(args, results, Path(scratch))
        except KeyboardInterrupt:
            results.save()
            status = 130
        print(f"\n{results.summary()}\n")
    if args.rehearse:
        print("This was a rehearsal on the CPU: its figures say nothing about a GPU.")
    verdict = "Every job of this run passed" if status == 0 else "The check FAILED"
    print(f"{verdict}. Logs and results are in {results.archive}.")
    return status


if __name__ == "__main__":
    sys.exit(main())
