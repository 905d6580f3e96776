"""Runs the modules that compile kernels, in a process without Triton's interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path

OLDEST_TRITON = "3.6"


def run_compiler(module, arguments, path):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    path = os.pathsep.join(filter(None, [path, os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "-m", f"tests.gpu.{module}", *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=environment | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return [json.loads(line) for line in done.stdout.splitlines()]
