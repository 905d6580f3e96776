import os
import sys

import pytest

from llmkit.bench.sweep.devices import local_devices, parse_devices
from llmkit.bench.sweep.process import LoggedProcess
from llmkit.util.redaction import Redactor
from tests.support.servers import has_ended, wait_until

STUBBORN = """
import os, signal, subprocess, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
subprocess.Popen(["sleep", "600"], start_new_session=True)
print("ready with", os.environ["MY_TOKEN"], sys.argv[1:])
signal.pause()
"""


def test_a_server_that_ignores_sigterm_is_killed_with_its_workers_and_logs_no_secret(tmp_path):
    words = ["MY_TOKEN=first-secret", sys.executable, "-c", STUBBORN, "--api-key", "second-secret"]
    redactor = Redactor()
    redactor.command(words)
    process = LoggedProcess(words, tmp_path / "log", redactor)
    try:
        wait_until(lambda: process.last_line, "its first line")
        [worker] = process.descendants()
    finally:
        process.stop(0.2)
    assert "signal 9" in wait_until(process.exit_reason, "its end")
    wait_until(lambda: has_ended(worker), "the worker's end")
    assert (tmp_path / "log").read_text() == "ready with REDACTED ['--api-key', 'REDACTED']\n"


@pytest.mark.parametrize(("pids", "expected"), [({7, 8}, ["H100", "H100"]), ({1}, [])])
def test_only_the_gpus_that_the_server_uses_are_named(tmp_path, monkeypatch, pids, expected):
    tool = tmp_path / "nvidia-smi"
    tool.write_text(
        "#!/bin/sh\nprintf '7, GPU-a, H100\\n8, GPU-a, H100\\n8, GPU-b, H100\\n9, GPU-c, T4\\n'"
    )
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert local_devices(pids) == expected


def test_devices_may_be_counted():
    assert parse_devices("2x H100") == ["H100", "H100"]
    assert parse_devices("Xeon 8480") == ["Xeon 8480"]
