"""The loop of a matmul along K, for each kind of weight.

Weights are the left operand and the batch is the right one. The left operand is never under 64 rows
tall, so every tile uses the same matrix instruction, and adds the inputs in the same order.
"""

import triton.language as tl

from llmkit.kernels.triton.codes import (
    PANEL_INPUTS,
    PANEL_ROWS,
    PANEL_WORDS,
    dequantize_fp4_pairs,
    dequantize_pairs,
    widen,
)
from llmkit.kernels.triton.launch import jit


@jit
def product(
    activations: tl.tensor,
    matrix: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    DEPTH: tl.constexpr,
    WHOLE_DEPTH: tl.constexpr,
    CODE: tl.constexpr,
    METHOD: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """Return [columns, rows]: the sum over the inputs from `start` to `end`. See `Method`."""
    x, row, real_row, inputs = activations
    weights, column, row_stride, group_stride, lead = matrix
    k = tl.arange(0, DEPTH)[None, :]
    batch = x + row.to(tl.int64)[:, None] * inputs + start + k
    line = column.to(tl.int64)[:, None]
    NIBBLES: tl.constexpr = CODE == "int4" or CODE == "fp4"
    if NIBBLES:
        panel = line // PANEL_ROWS * PANEL_ROWS * row_stride + line % PANEL_ROWS * PANEL_WORDS
        STEP: tl.constexpr = PANEL_ROWS * PANEL_WORDS
        own = weights + panel + start // PANEL_INPUTS * STEP + tl.arange(0, PANEL_WORDS)[None, :]
    else:
        STEP: tl.constexpr = DEPTH  # type: ignore[no-redef]
        own = weights + line * row_stride + start + k
    tl.assume(start < end)
    total = tl.zeros((column.shape[0], row.shape[0]), tl.float32)
    for done in range(start, end, DEPTH):
        if WHOLE_DEPTH:
            values = tl.load(batch, real_row[:, None], 0.0)
        else:
            values = tl.load(batch, real_row[:, None] & (k < end - done), 0.0)
        tile = tl.load(own) if WHOLE_DEPTH or NIBBLES else tl.load(own, k < end - done, 0.0)
        first, last = lead + done, lead + inputs - 1
        if METHOD == "fp8":
            scale = tl.load(scales + first // GROUP * group_stride + column)[:, None]
            term = tl.dot(tile, tl.trans(values))
            total = tl.fma(term, scale, total)
        else:
            if METHOD == "pairs":
                runs = tl.minimum(first + tl.arange(0, SPAN) * (DEPTH // SPAN), last)
                if CODE == "fp4":
                    tile = dequantize_fp4_pairs(
                        tile, _load_bits(scales, group_stride, runs // GROUP, column)
                    )
                else:
                    scale, zero = _load_both(scales, zeros, group_stride, runs // GROUP, column)
                    tile = dequantize_pairs(tile, scale, zero, values.dtype)
            elif METHOD == "widened":
                tile = widen(tile, CODE)
                if zeros is not None:
                    tile -= _of_groups(zeros + column, group_stride, first, last, k, GROUP, SPAN)
                tile *= _of_groups(scales + column, group_stride, first, last, k, GROUP, SPAN)
            total = tl.dot(tile.to(values.dtype), tl.trans(values), total, input_precision="ieee")
        batch += DEPTH
        own += STEP
    return total


@jit
def _load_both(
    scales: tl.tensor, zeros: tl.tensor, stride: tl.tensor, groups: tl.tensor, column: tl.tensor
) -> tl.tensor:
    """Load float16 scales and byte zeros, each [columns, groups]. `stride` is a multiple of 4.

    Triton prefetches a load well only if it has a whole word for each thread, so this is one load
    of the words that hold them.
    """
    WORDS: tl.constexpr = tl.pointer_type(tl.int32)
    which, line = tl.arange(0, 2)[None, None, :], column[:, None, None]
    firsts = tl.where(which == 0, scales.to(WORDS) + (line >> 1), zeros.to(WORDS) + (line >> 2))
    scale, zero = tl.split(tl.load(firsts + groups[None, :, None] * (stride >> (1 + which))))
    scale = (scale >> (column[:, None] & 1) * 16).to(tl.int16).to(tl.float16, bitcast=True)
    return scale, zero >> (column[:, None] & 3) * 8 & 15


@jit
def _load_bits(
    scales: tl.tensor, stride: tl.tensor, groups: tl.tensor, column: tl.tensor
) -> tl.tensor:
    """Like `_load_both`, for the bits of 16-bit scales alone."""
    words = scales.to(tl.pointer_type(tl.int32)) + (column[:, None] >> 1)
    return tl.load(words + groups[None, :] * (stride >> 1)) >> (column[:, None] & 1) * 16 & 0xFFFF


@jit
def _of_groups(
    table: tl.tensor,
    stride: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    k: tl.tensor,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """Load the scale or zero of each weight in a step along K, which has at most `SPAN` groups."""
    found = tl.load(table + first // GROUP * stride).to(tl.float32)[:, None]
    for later in tl.static_range(1, SPAN):
        group = tl.minimum(first // GROUP + later, last // GROUP)
        own = tl.load(table + group * stride).to(tl.float32)[:, None]
        found = tl.where(first + k >= group * GROUP, own, found)
    return found
