"""Declares Triton kernels, launches them, and notices when one is compiled."""

import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import triton

log = logging.getLogger(__name__)

F = TypeVar("F", bound=Callable[..., Any])

# Triton compiles a variant for each alignment of an integer argument. These arguments change from
# step to step, so they are not specialized.
_VARYING = {"rows", "span_count", "split", "segments", "history_stride", "top_width"}
_VARYING |= {"phase", "layer", "entered"}


def jit(function: F) -> F:
    """Declare a Triton kernel, or a function that kernels call."""
    varying = [name for name in function.__annotations__ if name in _VARYING]
    return cast(F, triton.jit(function, do_not_specialize=varying))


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

    def __init__(self) -> None:
        self.variants: set[Any] = set()
        self.late_compiles = 0
        self.serving = False  # every variant should have been compiled by now

    def __call__(self, call: Call) -> None:
        variant = self._launch(call)
        if variant in self.variants:
            return
        self.variants.add(variant)
        if self.serving:
            self.late_compiles += 1
            log.warning(
                "The kernel %s was compiled while serving, which stalled a step (%d so far).",
                call.kernel.__name__,
                self.late_compiles,
            )

    def _launch(self, call: Call) -> Any:
        return call.kernel[call.grid](*call.arguments, **call.options)


def warps_for(elements: int) -> int:
    """The number of warps at which each thread loads 16 bytes of a block."""
    return min(max(elements // 256, 1), 16)
