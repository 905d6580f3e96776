"""A worker that answers each step at once, and a way to run `llmkit` with such workers.

python -m benchmarks.instant_worker serve MODEL --load-format dummy
"""

import socket
import subprocess
import sys
from typing import Any, NoReturn
from unittest import mock

import numpy as np

from llmkit.engine.messages import Allocate, Command, Device, Loaded, LoadModel, Ready
from llmkit.engine.step import Step, StepResult
from llmkit.engine.worker.__main__ import main as run_fork_server
from llmkit.engine.worker.channel import Channel

_NO_INTS, _NO_FLOATS = np.empty(0, np.int32), np.empty(0, np.float32)
_PLENTY = 2**40


def answer(step: Step) -> StepResult:
    rows = int(step.logit_counts.sum())
    return StepResult(
        step_id=step.id,
        finite=np.ones(len(step.slots), np.uint8),
        checksums=np.zeros(rows, np.int64),
        tokens=(np.arange(rows, dtype=np.int32) * 7 + step.id) % 1000 + 2,
        logprobs=_NO_FLOATS,
        ranks=_NO_INTS,
        top_width=0,
        top_ids=_NO_INTS,
        top_logprobs=_NO_FLOATS,
        cache_sums=np.zeros(len(step.checked_blocks), np.int64),
    )


def serve(connection: socket.socket, *_: object) -> NoReturn:
    host: Channel[Command] = Channel(connection, Command)
    sizes = {"block_bytes": 1, "weight_bytes": 0, "free_bytes": _PLENTY, "total_bytes": _PLENTY}
    while True:
        match host.receive():
            case LoadModel():
                host.send(Loaded(device=Device(name="cpu"), **sizes))
            case Allocate():
                host.send(Ready(kernels="none", threads=1, build="instant", assured=True))
            case Step() as step:
                host.send(answer(step))


def run_llmkit() -> int:
    from llmkit.cli import main

    class Popen(subprocess.Popen[Any]):
        def __init__(self, command: list[str], **options: Any) -> None:
            if "llmkit.engine.worker" in command:
                command = [sys.executable, "-m", "benchmarks.instant_worker", "work", *command[-2:]]
            super().__init__(command, **options)

    with mock.patch("subprocess.Popen", Popen):
        return main()


if __name__ == "__main__":
    sys.exit(run_fork_server(lambda: serve) if sys.argv[1] == "work" else run_llmkit())
