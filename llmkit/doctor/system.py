"""Checks that need no worker."""

import resource
import shutil
import subprocess
from pathlib import Path

import psutil

from llmkit.config.engine import DumpConfig
from llmkit.doctor.check import Check
from llmkit.engine.recovery.dumps.environment import versions
from llmkit.engine.recovery.dumps.folder import DumpFolder
from llmkit.engine.sizing import format_bytes
from llmkit.util.machine import host_memory
from llmkit.util.nvidia import run_nvidia_smi

GIB = 2**30
_ENOUGH_FILES = 4096  # each connection uses a file descriptor


def check_devices() -> Check:
    query = ["--query-gpu=index,name,memory.total,driver_version", "--format=csv,noheader"]
    repair = "Reload or reinstall the NVIDIA driver; in a container, start it with --gpus."
    try:
        answer = run_nvidia_smi(*query, timeout=20)
    except OSError:
        if Path("/dev/nvidiactl").exists():
            return Check("devices", "warning", "an NVIDIA device, but no nvidia-smi", repair)
        return Check("devices", "ok", "no NVIDIA driver, so the CPU is used")
    except subprocess.TimeoutExpired:
        return Check("devices", "failed", "nvidia-smi hangs", "Reset the GPUs, or reboot.")
    found = "; ".join((answer.stdout + answer.stderr).strip().splitlines())
    if answer.returncode:
        return Check("devices", "failed", found, repair)
    if (torch := versions().get("torch", "")).endswith("+cpu"):
        remedy = f"torch {torch} cannot use a GPU. Install a build for CUDA."
        return Check("devices", "warning", found, remedy)
    return Check("devices", "ok", found)


def check_shared_memory(folder: Path = Path("/dev/shm")) -> Check:
    free = shutil.disk_usage(folder).free if folder.is_dir() else 0
    if free >= GIB:
        return Check(str(folder), "ok", f"{format_bytes(free)} free")
    remedy = (
        "Ranks on a CPU need none. For several GPUs, NCCL does: use --shm-size=8g, "
        "or mount a memory-backed volume there."
    )
    return Check(str(folder), "warning", f"{format_bytes(free)} free", remedy)


def check_memory() -> Check:
    free, total = host_memory()
    bound = (
        "the container's limit" if total < psutil.virtual_memory().total else "no container limit"
    )
    found = f"{format_bytes(free)} free of {format_bytes(total)} ({bound})"
    if free >= 2 * GIB:
        return Check("memory", "ok", found)
    remedy = "A server needs its weights, its KV cache and 1 GiB. Free memory, or raise the limit."
    return Check("memory", "warning" if free >= GIB else "failed", found, remedy)


def check_open_files() -> Check:
    _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)  # a server raises its soft limit itself
    if limit == resource.RLIM_INFINITY or limit >= _ENOUGH_FILES:
        return Check(
            "open files", "ok", "no limit" if limit == resource.RLIM_INFINITY else f"up to {limit}"
        )
    remedy = "Each connection takes one. Raise it: ulimit -n 65536, or LimitNOFILE= in systemd."
    return Check("open files", "warning", f"up to {limit}", remedy)


def check_dump_folder(chosen: str | None) -> Check:
    config = DumpConfig(dump_dir=chosen)
    folder = DumpFolder(config)
    try:
        folder.check()
    except OSError as error:
        found = f"{folder.path}: {error.strerror}"
        return Check(
            "dump folder", "failed", found, "Give --dump-dir a folder that can be written."
        )
    free = shutil.disk_usage(folder.path).free
    found = f"{folder.path}, {format_bytes(free)} free"
    if free < config.max_dump_bytes:
        return Check(
            "dump folder", "warning", found, "Free some space, or choose another --dump-dir."
        )
    return Check("dump folder", "ok", found)
