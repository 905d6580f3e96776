"""Progress reports that the GPU writes itself, since a launch only queues work."""

import torch
import triton.language as tl

from llmkit.kernels.triton.launch import Call, await_inputs, call, jit
from llmkit.util.progress_board import COLLECTIVES, LAYER, PHASE, Phase, ProgressBoard


class DeviceProgress:
    """Reports the device's progress through a tiny kernel that writes to pinned host memory.

    The kernel runs in the stream, so CUDA graphs include it. The host reads the memory without
    calling the driver, which could block if the device is stuck.
    """

    def __init__(self, device: torch.device, board: ProgressBoard) -> None:
        self._board = board
        self._counts = torch.zeros(2, dtype=torch.int64, device=device)
        pinned = device.type == "cuda"
        self._shown = torch.zeros(4, dtype=torch.int64, device="cpu", pin_memory=pinned)
        self._passed = self._collectives = 0

    def mark(self, phase: Phase, layer: int) -> Call:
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
    i = tl.arange(0, 4)
    counted = tl.load(counts + i, i < 2, 0) + tl.where(i == 0, 1, entered)
    tl.store(counts + i, counted, i < 2)
    tl.store(shown + i, tl.where(i < 2, counted, tl.where(i == 2, phase, layer)))
