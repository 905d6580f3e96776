"""Progress reports that the GPU writes itself, since a launch only queues work."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from llmkit.kernels.triton.launch import Call, await_inputs, call, jit
from llmkit.util.progress_board import COLLECTIVES, LAYER, PHASE, Phase, ProgressBoard

_NO_PHASE = tl.constexpr(-1)


class Mark(NamedTuple):
    """The arguments with which a kernel calls `write_mark`."""

    counts: Tensor
    shown: Tensor
    phase: int
    layer: int


class DeviceProgress:
    """Reports the device's progress through marks that kernels write to pinned host memory.

    They run in the stream, so CUDA graphs include them. The host reads the memory without
    calling the driver, which could block if the device is stuck.
    """

    def __init__(self, device: torch.device, board: ProgressBoard) -> None:
        self._board = board
        self._counts = torch.zeros(2, dtype=torch.int64, device=device)
        pinned = device.type == "cuda"
        self._shown = torch.zeros(4, dtype=torch.int64, device="cpu", pin_memory=pinned)
        self._passed = self._collectives = 0
        self._deferred: tuple[Phase, int] | None = None

    def defer(self, phase: Phase, layer: int) -> None:
        """Leave a mark to the norm that begins a layer, which saves a launch."""
        self._deferred = phase, layer

    def take_deferred(self) -> Mark:
        (phase, layer), self._deferred = self._deferred or (_NO_PHASE.value, 0), None
        return Mark(self._counts, self._shown, int(phase), layer)

    def flush(self) -> list[Call]:
        """Launch a deferred mark that no norm has taken."""
        return [self.mark(*self._deferred)] if self._deferred else []

    def mark(self, phase: Phase, layer: int) -> Call:
        self._deferred = None
        entered = int(phase == Phase.COLLECTIVE)
        return call(_mark, (1,), self._counts, self._shown, int(phase), layer, entered, num_warps=1)

    def publish(self) -> None:
        """Copy the device's latest progress to the progress board."""
        passed, collectives, phase, layer = self._shown.tolist()
        if passed != self._passed:
            cells = self._board.cells
            cells[PHASE], cells[LAYER] = phase, layer
            cells[COLLECTIVES] += collectives - self._collectives
            self._passed, self._collectives = passed, collectives
            self._board.advance()


@jit
def _mark(
    counts: tl.tensor, shown: tl.tensor, phase: tl.tensor, layer: tl.tensor, entered: tl.tensor
) -> None:
    await_inputs()
    write_mark(counts, shown, phase, layer, entered)


@jit
def write_mark(
    counts: tl.tensor, shown: tl.tensor, phase: tl.tensor, layer: tl.tensor, entered: tl.tensor
) -> None:
    if phase != _NO_PHASE:
        passed, collectives = tl.load(counts) + 1, tl.load(counts + 1) + entered
        tl.debug_barrier()  # every warp loads the counts
        tl.store(counts, passed)
        tl.store(counts + 1, collectives)
        i = tl.arange(0, 4)
        places = tl.where(i == 2, phase, layer)
        tl.store(shown + i, tl.where(i == 0, passed, tl.where(i == 1, collectives, places)))
