import json
import os
import resource
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from llmkit.config.doctor import DoctorConfig
from llmkit.doctor import command, system, workers
from llmkit.doctor.check import Check
from llmkit.doctor.environment import shown_variables
from llmkit.engine.recovery.incident import Cause
from llmkit.replay.dumps.session import ReplayOutcome, ReplaySession
from tests.support.servers import LLMKIT

GIB = 2**30


def doctor(*flags, **variables):
    arguments = [*LLMKIT, "doctor", *map(str, flags)]
    return subprocess.run(arguments, capture_output=True, text=True, env=os.environ | variables)


def test_real_workers_pass(monkeypatch):
    monkeypatch.setattr(workers, "_DTYPES", ("bfloat16",))
    for check in (workers.check_kernels, workers.check_collective):
        assert check(DoctorConfig()).status == "ok"


@pytest.mark.full
def test_the_whole_command_runs_and_no_secret_is_printed(tmp_path):
    result = doctor("--json", "--dump-dir", tmp_path, HF_TOKEN="private", NCCL_DEBUG="WARN")
    report = json.loads(result.stdout)
    checks = {check["name"]: check for check in report["checks"]}
    names = ["devices", "/dev/shm", "memory", "open files", "dump folder", "kernels", "collective"]
    assert list(checks) == names
    assert checks["kernels"]["status"] == checks["collective"]["status"] == "ok"
    assert "2 ranks" in checks["collective"]["found"]
    # The rest depends on the machine.
    assert result.returncode == any(check["status"] == "failed" for check in checks.values())
    assert all(check["remedy"] for check in checks.values() if check["status"] != "ok")
    assert report["environment"].items() >= {"HF_TOKEN": "(hidden)", "NCCL_DEBUG": "WARN"}.items()
    assert "torch" in report["environment"] and "private" not in result.stdout + result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.full
def test_a_missing_device_fails_with_a_remedy():
    result = doctor("--device", "cuda:99", "-tp", 1)
    assert result.returncode == 1
    assert "cuda:99 cannot be used" in result.stdout and "No worker could start" in result.stdout
    assert "one rank has none" in result.stdout


def test_failing_workers_fail_their_checks(monkeypatch):
    async def run(session, dump):
        session.launcher.ready = {0: SimpleNamespace(build="a build")}
        return ReplayOutcome(Cause(kind="crash", rank=0, text="linear disagrees", signature=""))

    monkeypatch.setattr(ReplaySession, "run", run)
    kernels = workers.check_kernels(DoctorConfig())
    assert (kernels.status, kernels.found) == ("failed", "in bfloat16: linear disagrees")
    assert "--kernels reference" in kernels.remedy
    collective = workers.check_collective(DoctorConfig())
    assert collective.status == "failed" and "loopback" in collective.remedy


def test_a_failed_check_is_shown_with_its_remedy(monkeypatch, capsys, tmp_path):
    for name in ("check_kernels", "check_collective"):
        monkeypatch.setattr(workers, name, lambda *_: Check("workers", "ok", "fine"))
    monkeypatch.setenv("NCCL_DEBUG", "\x1b[2J")
    monkeypatch.setenv("HF_TOKEN", "private")
    (tmp_path / "file").touch()
    assert not command.run(DoctorConfig(dump_dir=str(tmp_path / "file" / "dumps")))
    shown = capsys.readouterr().out
    assert "failed   dump folder" in shown and "Give --dump-dir a folder" in shown
    assert "\\x1b[2J" in shown and "HF_TOKEN" in shown and "private" not in shown


@pytest.mark.parametrize(
    ("script", "torch", "status", "remedy"),
    [
        ("echo 0, H100", "2.11.0", "ok", ""),
        ("echo 0, H100", "2.11.0+cpu", "warning", "Install a build for CUDA"),
        ("echo H100: version mismatch; exit 18", "2.11.0", "failed", "reinstall the NVIDIA driver"),
    ],
)
def test_the_device_check_reports_driver_problems(
    monkeypatch, tmp_path, script, torch, status, remedy
):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(system, "versions", lambda: {"torch": torch})
    check = system.check_devices()
    assert check.status == status and "H100" in check.found and remedy in check.remedy


@pytest.mark.parametrize(("free", "status"), [(64 * 2**20, "warning"), (8 * GIB, "ok")])
def test_free_space(monkeypatch, tmp_path, free, status):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    for check in (system.check_shared_memory(tmp_path), system.check_dump_folder(str(tmp_path))):
        assert (check.status, bool(check.remedy)) == (status, status != "ok")


@pytest.mark.parametrize(
    ("free", "status"), [(GIB - 1, "failed"), (GIB, "warning"), (2 * GIB, "ok")]
)
def test_memory_in_a_container(monkeypatch, free, status):
    monkeypatch.setattr(system, "host_memory", lambda: (free, 3 * GIB))
    monkeypatch.setattr(system.psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GIB))
    check = system.check_memory()
    assert (check.status, bool(check.remedy)) == (status, status != "ok")
    assert "the container's limit" in check.found


@pytest.mark.parametrize(
    ("limit", "status"), [(1024, "warning"), (65536, "ok"), (resource.RLIM_INFINITY, "ok")]
)
def test_the_open_files_check_uses_the_hard_limit(monkeypatch, limit, status):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, limit))
    check = system.check_open_files()
    assert (check.status, "ulimit" in check.remedy) == (status, status != "ok")


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("HF_TOKEN", "private", "(hidden)"),
        ("VLLM_API_KEY", "private", "(hidden)"),
        ("https_proxy", "http://me:pri v@te@proxy:3128", "http://(hidden)@proxy:3128"),
        ("HTTP_PROXY", "me:private@proxy:3128", "(hidden)@proxy:3128"),
        ("HTTP_PROXY", "private@proxy", "(hidden)@proxy"),
        ("HF_ENDPOINT", "https://hub.example/?sig=private", "https://hub.example/?(hidden)"),
        ("VLLM_EXTRA", '{"port": 1, "password": "private"}', '{"port": 1, "(hidden)'),
        ("HF_OTHER", "hf_privateprivate", "(hidden)"),
        ("CUDA_VISIBLE_DEVICES", "0,1", "0,1"),
        ("LD_LIBRARY_PATH", "/opt/python@3.11/lib:/lib", "/opt/python@3.11/lib:/lib"),
        ("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True", "expandable_segments:True"),
        ("DATABASE_URL", "private", None),
    ],
)
def test_secrets_are_removed(name, value, shown):
    assert shown_variables({name: value}).get(name) == shown
