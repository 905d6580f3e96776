"""Checksums of cache entries and of weights."""

import triton
import triton.language as tl
from torch import Tensor

from llmkit.kernels.noise import CHECKSUM_FACTOR
from llmkit.kernels.operands import Entries
from llmkit.kernels.triton.launch import Call, await_inputs, call, jit

_BLOCK = 4096


def add_checksums(entries: Entries, places: Tensor, fills: Tensor, out: Tensor) -> Call:
    parts, count, width = entries.words.shape
    grid = (len(places), parts, triton.cdiv(width, _BLOCK))
    arguments = (entries.words, entries.positions, places, fills, out, count, width)
    return call(_add_checksums, grid, *arguments, FACTOR=CHECKSUM_FACTOR, BLOCK=_BLOCK, num_warps=8)


@jit
def _add_checksums(
    words: tl.tensor,
    positions: tl.tensor,
    places: tl.tensor,
    fills: tl.tensor,
    out: tl.tensor,
    entries: tl.tensor,
    width: tl.tensor,
    FACTOR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    index, part = tl.program_id(0), tl.program_id(1).to(tl.int64)
    i = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    first = (part * entries + tl.load(places + index)) * width
    counted = (i < width) & (tl.load(positions + i, i < width, 0) < tl.load(fills + index))
    values = tl.load(words + first + i, counted, 0).to(tl.int64) & 0xFFFFFFFF
    factors = ((part * width + i) * FACTOR + 1) & 0xFFFFFFFF
    tl.atomic_add(out + index, tl.sum(values * factors, 0))
