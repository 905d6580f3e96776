"""Detects NVIDIA devices and the driver's version without importing torch."""

import re
import subprocess
from pathlib import Path

from llmkit.util.children import child_environment

_DEVICES = Path("/dev")
_DRIVER = Path("/proc/driver/nvidia/version")
# The first driver of each CUDA release that PyTorch is built for, newest first.
_BUILDS = ((580, "13.0"), (570, "12.8"), (525, "12.6"))


def has_gpu() -> bool:
    """Whether there is a GPU device file. A container with no GPU still sees the host's driver."""
    return any(_DEVICES.glob("nvidia[0-9]*"))


def driver_version() -> str | None:
    try:
        found = re.search(r"\b\d{3}\.\d+(\.\d+)?\b", _DRIVER.read_text())
    except OSError:
        return None
    return found[0] if found else None


def run_nvidia_smi(*arguments: str, timeout: float) -> subprocess.CompletedProcess[str]:
    """Raises OSError if it is not installed, and TimeoutExpired if the driver is stuck."""
    return subprocess.run(
        ["nvidia-smi", *arguments],
        capture_output=True,
        text=True,
        timeout=timeout,
        env=child_environment(),
    )


def explain_unusable(torch_version: str, torch_cuda: str | None) -> str:
    """Return a message that says why PyTorch cannot use the GPU, and how to fix that."""
    driver = driver_version()
    built = f"is built for CUDA {torch_cuda}" if torch_cuda else "is built without CUDA"
    fits = next((cuda for first, cuda in _BUILDS if driver and int(driver[:3]) >= first), None)
    if not driver:
        remedy = "Load or reinstall the NVIDIA driver"
    elif not fits:
        remedy = f"Upgrade the driver to {_BUILDS[-1][0]} or later"
    elif torch_cuda and int(torch_cuda.split(".")[0]) <= int(fits.split(".")[0]):
        remedy = (
            "They fit, so check nvidia-smi, CUDA_VISIBLE_DEVICES and the access to /dev/nvidia*"
        )
    else:
        remedy = (
            f"Install PyTorch's cu{fits.replace('.', '')} build, as pytorch.org/get-started shows"
        )
    return (
        f"There is an NVIDIA GPU, and PyTorch cannot use it: the driver is {driver or 'missing'}, "
        f"and torch {torch_version} {built}. {remedy}; or pass --device cpu."
    )
