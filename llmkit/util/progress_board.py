"""A few integers in shared memory, through which a rank reports its phase and progress.

The rank's executor maps the same memory. Reading it needs no help from the rank, so the values are
exact even when the rank is stopped, stuck with the GIL held, or dead.
"""

import contextlib
import ctypes
import enum
import mmap
from collections.abc import Iterator
from typing import NamedTuple

PHASE, LAYER, WORK, STEP, COLLECTIVES, DONE, TOTAL, KERNEL, GRACE = range(9)
BOARD_BYTES = 9 * 8
NO_LAYER = -1

# A rank records its current kernel only under `llmkit replay --trace`.
KERNEL_NAMES = (
    "",
    "embed",
    "linear",
    "rms_norm",
    "add_rms_norm",
    "silu_mul",
    "rope_and_cache",
    "attention",
    "all_reduce",
    "gather_rows",
    "all_finite",
    "checksum",
    "sample",
    "score",
    "sigmoid_mul",
    "gated_norm",
    "route",
    "expert_linear",
    "mix_experts",
    "convolve",
    "delta_rule",
    "gated_linear",
    "gated_expert_linear",
    "add_rows",
    "layer_norm",
    "activate",
    "encoder_attention",
    "pool",
    "lora_shrink",
    "lora_embed",
    "lora_expand",
    "gelu_mul",
    "scale",
    "clamped_swiglu",
    "add",
    "cache_latent",
    "scatter_columns",
)


class Phase(enum.IntEnum):
    """What a rank is doing."""

    STARTING = 0
    LOADING = enum.auto()
    COMPILING = enum.auto()
    WARMING_UP = enum.auto()
    IDLE = enum.auto()
    FORWARD = enum.auto()
    COLLECTIVE = enum.auto()
    SAMPLING = enum.auto()
    HANDING_OVER = enum.auto()  # passing activations between two pipeline stages

    @property
    def is_communication(self) -> bool:
        """Whether a rank in this phase communicates with other ranks, and so may wait for them."""
        return self in (Phase.COLLECTIVE, Phase.HANDING_OVER)

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", " ")


class RankProgress(NamedTuple):
    """A snapshot of a progress board."""

    phase: Phase = Phase.STARTING
    layer: int = NO_LAYER
    work: int = 0  # changes only when work was done
    step: int = -1
    collectives: int = 0  # how many this rank has entered
    done: int = 0  # progress of loading or compiling, out of `total`
    total: int = 0
    kernel: int = 0  # an index into KERNEL_NAMES
    grace: int = 0  # extra milliseconds that this step may take between two changes of `work`

    @property
    def label(self) -> str:
        in_layer = self.phase in (Phase.FORWARD, Phase.COLLECTIVE) and self.layer != NO_LAYER
        return self.phase.label + (f" at layer {self.layer}" if in_layer else "")


class ProgressBoard:
    """One rank's progress counters, which the rank writes and its executor reads."""

    def __init__(self, descriptor: int = -1) -> None:
        """Map a file of BOARD_BYTES, or private memory if there is none."""
        self.cells = memoryview(mmap.mmap(descriptor, BOARD_BYTES)).cast("q")
        self.address = ctypes.addressof(ctypes.c_int64.from_buffer(self.cells))

    def read(self) -> RankProgress:
        phase, *rest = self.cells.tolist()
        return RankProgress(Phase(phase), *rest)

    def advance(self) -> None:
        self.cells[WORK] += 1

    def enter(self, phase: Phase, done: int = 0, total: int = 0) -> None:
        cells = self.cells
        cells[PHASE], cells[DONE], cells[TOTAL] = phase, done, total
        cells[WORK] += 1

    @contextlib.contextmanager
    def communicating(self, phase: Phase = Phase.COLLECTIVE) -> Iterator[None]:
        """Mark a communication with other ranks, in which a wait or an error may be their fault."""
        before = Phase(self.cells[PHASE])
        self.cells[COLLECTIVES] += phase == Phase.COLLECTIVE
        self.enter(phase)
        yield
        self.enter(before)  # skipped after an error, so that the board still shows the collective
