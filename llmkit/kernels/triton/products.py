"""The loop of a matmul along K, for each kind of weight.

Weights are the left operand and the batch is the right one. The left operand is never under 64 rows
tall, so every tile uses the same matrix instruction, and adds the inputs in the same order.
"""

import triton.language as tl

from llmkit.kernels.triton.codes import (
    PANEL_INPUTS,
    PANEL_ROWS,
    PANEL_WORDS,
    SMALL_BY,
    dequantize_fp4_pairs,
    dequantize_pairs,
    widen,
)
from llmkit.kernels.triton.launch import jit


@jit
def sum_of_parts(
    activations: tl.tensor,
    matrix: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    sums: tl.tensor,
    arrivals: tl.tensor,
    part_inputs: tl.tensor,
    DEPTH: tl.constexpr,
    WHOLE_DEPTH: tl.constexpr,
    CODE: tl.constexpr,
    METHOD: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    IN_HALVES: tl.constexpr,
    PARTS: tl.constexpr,
) -> tl.tensor:
    """Return a tile's product as [columns, rows], and whether this program has all of it.

    With `sums`, each part has a program, and the last to finish adds them up.
    """
    real_row, inputs = activations[2], activations[3]
    COLUMNS: tl.constexpr = matrix[1].shape[0]
    ROWS: tl.constexpr = real_row.shape[0]
    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    # Values that were hoisted out of this loop would take registers from the inner one.
    for turn in tl.range(PARTS if sums is None else 1, disable_licm=True):
        start = (tl.program_id(1) + turn) * part_inputs
        end = tl.minimum(start + part_inputs, inputs)
        term = _product(
            activations, matrix, scales, zeros, start, end,
            DEPTH, WHOLE_DEPTH, CODE, METHOD, GROUP, SPAN, IN_HALVES,
        )  # fmt: skip
        total = total + term if sums is None and PARTS > 1 else term
    is_last = True
    if sums is not None:
        tile = tl.program_id(0)
        place = tl.arange(0, COLUMNS)[:, None] + tl.arange(0, ROWS)[None, :] * COLUMNS
        own, real = sums + tile * PARTS * COLUMNS * ROWS + place, real_row[None, :]
        tl.store(own + tl.program_id(1) * COLUMNS * ROWS, total, real)
        tl.debug_barrier()
        is_last = tl.atomic_add(arrivals + tile, 1, sem="acq_rel") == PARTS - 1
        if is_last:
            tl.store(arrivals + tile, 0)
            total = tl.zeros((COLUMNS, ROWS), tl.float32)
            # Only a small tile has the registers to load all of its parts at once.
            for part in tl.range(PARTS, loop_unroll_factor=PARTS if ROWS <= 32 else 1):
                total += tl.load(own + part * COLUMNS * ROWS, real, 0.0, cache_modifier=".cg")
    return total, is_last


@jit
def _product(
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
    IN_HALVES: tl.constexpr,
) -> tl.tensor:
    """Return [columns, rows]: the sum over the inputs from `start` to `end`. See `Method`."""
    x, row, real_row, inputs = activations
    weights, column, row_stride, group_stride, lead = matrix
    k = tl.arange(0, DEPTH)[None, :]
    WIDTH: tl.constexpr = DEPTH // 2 if IN_HALVES else DEPTH
    j = tl.arange(0, WIDTH)[None, :]
    batch = x + row.to(tl.int64)[:, None] * inputs + j
    line = column.to(tl.int64)[:, None]
    NIBBLES: tl.constexpr = CODE == "int4" or CODE == "fp4"
    if NIBBLES:
        panel = line // PANEL_ROWS * PANEL_ROWS * row_stride + line % PANEL_ROWS * PANEL_WORDS
        STRIDE: tl.constexpr = PANEL_ROWS * PANEL_WORDS // PANEL_INPUTS  # for each input
        own = weights + panel + tl.arange(0, PANEL_WORDS)[None, :]
    else:
        STRIDE: tl.constexpr = 1  # type: ignore[no-redef]
        own = weights + line * row_stride + k
    tl.assume(start < end)
    total = tl.zeros((column.shape[0], row.shape[0]), tl.float32)
    for done in range(start, end, DEPTH):
        values = _load_inputs(batch + done, real_row, j < end - done, WHOLE_DEPTH)
        codes = own + done * STRIDE
        tile = tl.load(codes) if WHOLE_DEPTH or NIBBLES else tl.load(codes, k < end - done, 0.0)
        first, last = lead + done, lead + inputs - 1
        if METHOD == "fp8":
            scale = tl.load(scales + first // GROUP * group_stride + column)[:, None]
            term = tl.dot(tile, tl.trans(values))
            total = tl.fma(term, scale, total)
        else:
            if METHOD == "pairs":
                runs = first + tl.arange(0, SPAN) * (DEPTH // SPAN)
                groups = _group_of(runs, last, GROUP, WHOLE_DEPTH)
                if CODE == "fp4":
                    scale = _load_bits(scales, group_stride, groups, column)
                    later = scale
                    if GROUP < DEPTH // SPAN:
                        groups = _group_of(runs + GROUP, last, GROUP, WHOLE_DEPTH)
                        later = _load_bits(scales, group_stride, groups, column)
                    tile = dequantize_fp4_pairs(tile, scale, later)
                else:
                    scale, zero = _load_both(scales, zeros, group_stride, groups, column)
                    tile = dequantize_pairs(tile, scale, zero, values.dtype)
            elif METHOD == "widened":
                tile = widen(tile, CODE)
                if zeros is not None:
                    tile -= _of_groups(zeros + column, group_stride, first, last, k, GROUP, SPAN)
                tile *= _of_groups(scales + column, group_stride, first, last, k, GROUP, SPAN)
            tile = tile.to(values.dtype)
            if IN_HALVES:
                halves = tl.reshape(tile, (tile.shape[0], 2, WIDTH))
                early, tile = tl.split(tl.permute(halves, (0, 2, 1)))
                total = tl.dot(early, tl.trans(values), total)
                values = _load_inputs(
                    batch + done + WIDTH, real_row, j + WIDTH < end - done, WHOLE_DEPTH
                )
            total = tl.dot(tile, tl.trans(values), total, input_precision="ieee")
    if METHOD == "pairs" and x.dtype.element_ty == tl.bfloat16:
        total *= SMALL_BY
    return total


@jit
def _load_inputs(
    batch: tl.tensor, real_row: tl.tensor, real_input: tl.tensor, WHOLE_DEPTH: tl.constexpr
) -> tl.tensor:
    return tl.load(batch, real_row[:, None] if WHOLE_DEPTH else real_row[:, None] & real_input, 0.0)


@jit
def _group_of(
    inputs: tl.tensor, last: tl.tensor, GROUP: tl.constexpr, WHOLE_DEPTH: tl.constexpr
) -> tl.tensor:
    within = inputs if WHOLE_DEPTH else tl.minimum(inputs, last)
    return (within.to(tl.uint32) // GROUP).to(tl.int32)  # a signed division takes more instructions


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
