"""Facts about this machine that a dump records. None needs torch or a live worker."""

import contextlib
import functools
import platform
import subprocess
from importlib import metadata

from llmkit.engine.messages import Device
from llmkit.util.nvidia import run_nvidia_smi

_PACKAGES = ("llmkit", "torch", "triton", "numba", "transformers")
_GPU_FIELDS = (
    "driver_version",
    "temperature.gpu",
    "ecc.errors.uncorrected.volatile.total",
    "retired_pages.pending",
)


@functools.cache
def versions() -> dict[str, str]:
    """Return the versions of Python, the platform and the relevant installed packages."""
    found = {"python": platform.python_version(), "platform": platform.platform()}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def device_errors(device: Device | None) -> dict[str, str]:
    """Return a GPU's health as `nvidia-smi` reports it, or nothing for another device."""
    if not device or not device.uuid:
        return {}
    query = [f"--id={device.uuid}", f"--query-gpu={','.join(_GPU_FIELDS)}", "--format=csv,noheader"]
    try:
        answer = run_nvidia_smi(*query, timeout=5)
    except (OSError, subprocess.TimeoutExpired) as error:
        return {"unreadable": str(error)}
    if answer.returncode:
        return {"unreadable": (answer.stdout + answer.stderr).strip()}
    return dict(zip(_GPU_FIELDS, answer.stdout.strip().split(", "), strict=False))
