"""Checksums of cache entries and of weights."""

import triton
import triton.language as tl
from torch import Tensor

from llmkit.kernels.noise import CHECKSUM_FACTOR
from llmkit.kernels.triton.launch import Call, call, jit

_BLOCK = 4096


def add_checksums(words: Tensor, places: Tensor, out: Tensor) -> Call:
    parts, entries, width = words.shape
    grid = (len(places), parts, triton.cdiv(width, _BLOCK))
    arguments = (words, places, out, entries, width)
    return call(_add_checksums, grid, *arguments, FACTOR=CHECKSUM_FACTOR, BLOCK=_BLOCK, num_warps=8)


@jit
def _add_checksums(
    words: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    entries: tl.tensor,
    width: tl.tensor,
    FACTOR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index, part = tl.program_id(0), tl.program_id(1).to(tl.int64)
    i = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    first = (part * entries + tl.load(places + index)) * width
    values = tl.load(words + first + i, i < width, 0).to(tl.int64) & 0xFFFFFFFF
    factors = ((part * width + i) * FACTOR + 1) & 0xFFFFFFFF
    tl.atomic_add(out + index, tl.sum(values * factors, 0))
