"""Declares Triton kernels, launches them, and notices when one is compiled."""

import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

log = logging.getLogger(__name__)

F = TypeVar("F", bound=Callable[..., Any])

# Triton compiles a variant for each alignment of an integer argument. These arguments change from
# step to step, so they are not specialized.
_VARYING = {"rows", "span_count", "capacity", "history_stride", "top_width"}
_VARYING |= {"phase", "layer", "entered"}

_SMALL_BUFFERS = 9 * 2**10  # shared memory for block tables, scales and reductions

INTERPRETING = tl.constexpr(bool(triton.knobs.runtime.interpret))


class Hardware(NamedTuple):
    """What the kernels need to know of a GPU. The defaults are the least that any GPU has."""

    name: str = "interpreted"
    capability: int = 80
    multiprocessors: int = 4
    shared_bytes: int = 99 * 2**10

    @classmethod
    def of(cls, device: torch.device) -> "Hardware":
        name = torch.cuda.get_device_name(device)  # this also starts the driver
        major, minor = torch.cuda.get_device_capability(device)
        card = triton.runtime.driver.active.utils.get_device_properties(device.index)
        return cls(name, 10 * major + minor, card["multiprocessor_count"], card["max_shared_mem"])

    @property
    def multiplies_registers(self) -> bool:
        """Whether the tensor cores take both operands from registers, and not shared memory."""
        return not 90 <= self.capability < 120

    def stages_that_fit(self, stage_bytes: int, other_bytes: int = 0) -> int:
        """How many of a loop's steps can have their loads in shared memory at once."""
        room = self.shared_bytes - other_bytes - _SMALL_BUFFERS
        return room // stage_bytes + self.multiplies_registers  # one stage is then in registers


def jit(function: F) -> F:
    """Declare a Triton kernel, or a function that kernels call."""
    varying = [name for name in function.__annotations__ if name in _VARYING]
    return cast(F, triton.jit(function, do_not_specialize=varying))


@jit
def await_inputs() -> None:
    """Wait for the previous kernel, and let the next one be scheduled.

    Every kernel must call this before it touches memory. From Hopper on, a kernel is launched
    before the previous one has ended (programmatic dependent launch), which hides that latency.
    """
    if not INTERPRETING and cuda_capability_geq(9):
        gdc_wait()
        gdc_launch_dependents()


def source_digest() -> str:
    here = Path(__file__).parent
    sources = [*sorted(here.glob("*.py")), here.parent / "noise.py"]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]


class Call(NamedTuple):
    """A kernel with its grid and arguments, ready to launch."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, Any]


def call(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> Call:
    # FMA fusion is off, because it could differ between variants and so change the rounding.
    return Call(kernel, grid, arguments, {"enable_fp_fusion": False, **options})


class KernelLauncher:
    """Launches kernels, and warns when one is compiled after the warm-up."""

    def __init__(self, hardware: Hardware) -> None:
        self._options = {"launch_pdl": True} if hardware.capability >= 90 else {}
        self.variants: set[Any] = set()
        self.late_compiles = 0
        self.serving = False  # every variant should have been compiled by now

    def __call__(self, *calls: Call) -> None:
        for call in calls:
            if (variant := self._launch(call)) not in self.variants:
                self._note_new(variant, call)

    def _note_new(self, variant: Any, call: Call) -> None:
        self.variants.add(variant)
        if self.serving:
            self.late_compiles += 1
            log.warning(
                "The kernel %s was compiled while serving, which stalled a step (%d so far).",
                call.kernel.__name__,
                self.late_compiles,
            )

    def _launch(self, call: Call) -> Any:
        return call.kernel[call.grid](*call.arguments, **call.options, **self._options)


def warps_for(elements: int) -> int:
    """The number of warps at which each thread loads 16 bytes of a block."""
    return min(max(elements // 256, 1), 16)
