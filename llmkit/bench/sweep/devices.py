"""Names the devices of a server on this machine."""

import contextlib
import platform
import re
import subprocess
from collections.abc import Collection
from pathlib import Path

from llmkit.util.machine import usable_cores
from llmkit.util.nvidia import run_nvidia_smi


def parse_devices(text: str) -> list[str]:
    """Expand `--devices` into one name per device: `2x H100` gives two."""
    found = re.fullmatch(r"(\d+)\s*x\s+(\S.*)", text, re.DOTALL)
    return [found[2]] * int(found[1]) if found else [text]


def local_devices(pids: Collection[int]) -> list[str]:
    """Name the GPUs that these processes use, or the CPU if no process uses a GPU.

    The list is empty if GPUs are in use but none can be matched to these processes.
    """
    users = _gpu_users()
    if not users:
        return [f"{_cpu_name()} ({usable_cores()} cores)"]
    # In a container, pids are not the ones that the driver knows.
    return list({uuid: name for pid, uuid, name in users if int(pid) in pids}.values())


def _gpu_users() -> list[tuple[str, str, str]]:
    query = ["--query-compute-apps=pid,gpu_uuid,gpu_name", "--format=csv,noheader"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        answer = run_nvidia_smi(*query, timeout=10)
        answer.check_returncode()
        return re.findall(r"^(\d+), (\S+), (.+)$", answer.stdout, re.MULTILINE)
    return []


def _cpu_name() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return " ".join(found[1].split())
    return f"{platform.machine()} CPU"
