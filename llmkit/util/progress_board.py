"""A few integers through which a rank shows where it is and how much it has done.

They live in memory that the rank's executor maps too. Reading them needs nothing of the rank, so
they are exact even when it is stopped, stuck with the GIL held, or dead.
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

# Only a traced rank says which kernel it is in.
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
)


class Phase(enum.IntEnum):
    STARTING = 0
    LOADING = enum.auto()
    COMPILING = enum.auto()
    WARMING_UP = enum.auto()
    IDLE = enum.auto()
    FORWARD = enum.auto()
    COLLECTIVE = enum.auto()
    SAMPLING = enum.auto()
    HANDING_OVER = enum.auto()  # between two stages

    @property
    def meets_others(self) -> bool:
        return self in (Phase.COLLECTIVE, Phase.HANDING_OVER)

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", " ")


class Mark(NamedTuple):
    """What a board showed at one moment."""

    phase: Phase = Phase.STARTING
    layer: int = NO_LAYER
    work: int = 0  # changes only when work was done
    step: int = -1
    collectives: int = 0  # how many this rank has entered
    done: int = 0  # of loading or compiling
    total: int = 0
    kernel: int = 0  # an index into KERNEL_NAMES
    grace: int = 0  # milliseconds that the step's work may rightly add between two counts

    @property
    def label(self) -> str:
        in_layer = self.phase in (Phase.FORWARD, Phase.COLLECTIVE) and self.layer != NO_LAYER
        return self.phase.label + (f" at layer {self.layer}" if in_layer else "")


class Board:
    def __init__(self, descriptor: int = -1) -> None:
        """Map a file of BOARD_BYTES, or private memory if there is none."""
        self.cells = memoryview(mmap.mmap(descriptor, BOARD_BYTES)).cast("q")
        self.address = ctypes.addressof(ctypes.c_int64.from_buffer(self.cells))

    def read(self) -> Mark:
        phase, *rest = self.cells.tolist()
        return Mark(Phase(phase), *rest)

    def advance(self) -> None:
        self.cells[WORK] += 1

    def enter(self, phase: Phase, done: int = 0, total: int = 0) -> None:
        cells = self.cells
        cells[PHASE], cells[DONE], cells[TOTAL] = phase, done, total
        cells[WORK] += 1

    @contextlib.contextmanager
    def meeting(self, phase: Phase = Phase.COLLECTIVE) -> Iterator[None]:
        """Tells the host that a wait or an error in here may be another rank's doing."""
        before = Phase(self.cells[PHASE])
        self.cells[COLLECTIVES] += phase == Phase.COLLECTIVE
        self.enter(phase)
        yield
        self.enter(before)  # not after an error, which belongs to the collective
