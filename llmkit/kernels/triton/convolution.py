"""The short causal convolution of a gated delta net."""

import triton
import triton.language as tl
from torch import Tensor

from llmkit.kernels.operands import Batch, States
from llmkit.kernels.triton.launch import Call, await_inputs, call, jit

_CHANNELS = 1024


def convolve(x: Tensor, taps: Tensor, batch: Batch, states: States, out: Tensor) -> list[Call]:
    rows, channels = x.shape
    grid = (rows, triton.cdiv(channels, _CHANNELS))
    options = {"KEPT": states.recent.shape[1], "BLOCK": _CHANNELS}
    shared = (x, states.recent, batch.slots, batch.positions, channels)
    # The ring buffer is written by a later launch, after every row has read it.
    return [
        call(_convolve, grid, *shared, taps, out, EARLIER=len(taps) - 1, **options),
        call(_save_recent, grid, *shared, rows, **options),
    ]


@jit
def _convolve(
    x: tl.tensor,
    recent: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    channels: tl.tensor,
    taps: tl.tensor,
    out: tl.tensor,
    EARLIER: tl.constexpr,
    KEPT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot, position = tl.load(slots + row), tl.load(positions + row)
    total = tl.zeros((BLOCK,), tl.float32)
    for back in tl.static_range(EARLIER + 1):
        if position >= back:
            if tl.load(slots + row - back, row >= back, -1) == slot:
                value = tl.load(x + (row - back) * channels + i, i < channels, 0.0).to(tl.float32)
            else:
                line = slot.to(tl.int64) * KEPT + (position - back) % KEPT
                value = tl.load(recent + line * channels + i, i < channels, 0.0)
            total += value * tl.load(taps + (EARLIER - back) * channels + i, i < channels, 0.0)
    tl.store(out + row * channels + i, total / (1 + tl.exp(-total)), i < channels)


@jit
def _save_recent(
    x: tl.tensor,
    recent: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    channels: tl.tensor,
    rows: tl.tensor,
    KEPT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots + row)
    if tl.load(slots + row + KEPT, row + KEPT < rows, -1) != slot:
        line = slot.to(tl.int64) * KEPT + tl.load(positions + row) % KEPT
        value = tl.load(x + row * channels + i, i < channels)
        tl.store(recent + line * channels + i, value.to(tl.float32), i < channels)
