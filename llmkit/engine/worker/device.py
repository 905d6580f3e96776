"""Chooses a rank's device and kernels."""

import importlib.util
import logging
import os

import torch

from llmkit.config.engine import DeviceConfig
from llmkit.engine.messages import Device
from llmkit.errors import ConfigError
from llmkit.kernels.cpu import CpuKernels, host_cpu
from llmkit.kernels.interface import Kernels
from llmkit.kernels.reference import ReferenceKernels
from llmkit.util.machine import host_memory
from llmkit.util.nvidia import explain_unusable, has_gpu
from llmkit.util.progress_board import ProgressBoard

log = logging.getLogger(__name__)

_OLDEST_CAPABILITY = (8, 0)  # Triton's


def device_memory(device: torch.device) -> tuple[int, int]:
    """Return the device's free and total bytes."""
    return torch.cuda.mem_get_info(device) if device.type == "cuda" else host_memory()


def open_kernels(
    config: DeviceConfig, dtype: torch.dtype, device_offset: int, threads: int, board: ProgressBoard
) -> Kernels:
    """Open a rank's device, and return the kernel back end that `config` selects for it."""
    device = _open_device(choose_device(config), device_offset)
    name = _best_kernels(device) if config.kernels == "auto" else config.kernels
    if name == "reference":
        return ReferenceKernels(device, board)
    if name == "triton":
        return _open_triton(device, dtype, board, config.deterministic)
    if device.type != "cpu":
        raise ConfigError(f"--kernels cpu cannot run on --device {device}. Use --kernels auto.")
    return CpuKernels(threads, board)


def describe(device: torch.device) -> Device:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return Device(name=str(device), model=card.name, uuid=f"GPU-{card.uuid}")
    return Device(name=str(device), model=host_cpu() if device.type == "cpu" else "")


def choose_device(config: DeviceConfig) -> str:
    """Resolve `--device auto`. It refuses to ignore an NVIDIA GPU that PyTorch cannot use."""
    if config.device != "auto":
        return config.device
    if config.kernels == "cpu":
        return "cpu"
    if torch.cuda.is_available():
        return "cuda"
    if has_gpu():
        if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
            raise ConfigError(explain_unusable(torch.__version__, torch.version.cuda))
        log.warning("CUDA_VISIBLE_DEVICES hides every GPU, so the CPU is used.")
    return "cpu"


def _open_device(name: str, device_offset: int) -> torch.device:
    """Open a rank's device. Ranks take consecutive devices, starting from the one in `name`."""
    try:
        device = torch.device(name)
        if device.type != "cpu":
            device = torch.device(device.type, (device.index or 0) + device_offset)
        if device.type == "cuda":
            _select_gpu(device)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises all three
        # Keep only the first sentence, since one of these errors goes on to list every back end.
        reason = str(error).splitlines()[0].partition(". ")[0].rstrip(".")
        raise ConfigError(f"--device {name} cannot be used: {reason}. Try --device cpu.") from error
    return device


def _select_gpu(device: torch.device) -> None:
    if not torch.cuda.is_available() and has_gpu():
        raise ConfigError(explain_unusable(torch.__version__, torch.version.cuda))
    if 0 < (count := torch.cuda.device_count()) <= device.index:
        raise ConfigError(
            f"A rank needs {device}, and {count} GPUs are visible. "
            "Use fewer ranks, stages or replicas, or check --device and CUDA_VISIBLE_DEVICES."
        )
    torch.cuda.init()
    torch.cuda.set_device(device)


def _best_kernels(device: torch.device) -> str:
    if device.type == "cpu":
        return "cpu"
    is_nvidia = device.type == "cuda" and not torch.version.hip
    if is_nvidia and torch.cuda.get_device_capability(device) >= _OLDEST_CAPABILITY:
        return "triton"
    log.warning(
        "llmkit is untested on %s. It uses its slow reference kernels there, and outputs are "
        "not batch-invariant.",
        describe(device).model or device,
    )
    return "reference"


def _open_triton(
    device: torch.device, dtype: torch.dtype, board: ProgressBoard, deterministic: bool
) -> Kernels:
    if not importlib.util.find_spec("triton"):
        raise ConfigError("The triton kernels need Triton. Run: pip install triton")
    from llmkit.kernels.triton import TritonKernels
    from llmkit.kernels.triton.interpreter import interpreting

    if device.type != ("cpu" if interpreting() else "cuda"):
        raise ConfigError(
            f"--kernels triton cannot run on {device}. It needs an NVIDIA GPU, or else "
            "--device cpu with TRITON_INTERPRET=1, which is very slow."
        )
    if device.type == "cuda":
        _check_compiler()
    return TritonKernels(device, dtype, board, deterministic=deterministic)


def _check_compiler() -> None:
    """Check for the C compiler that Triton builds its launchers with. Slim images lack one."""
    import triton

    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:
        raise ConfigError(
            f"Triton cannot start: {str(error).strip().rstrip('.')}. It needs a C compiler and "
            "Python's headers, such as Debian's gcc and python3-dev."
        ) from error
