"""Matrix multiplication with quantized weights, which are dequantized just before `tl.dot`."""

import triton.language as tl

from llmkit.kernels.triton.launch import jit


@jit
def coded_product(
    activations: tl.tensor,
    matrix: tl.tensor,
    groups: tl.tensor,
    zeros: tl.tensor,
    DEPTH: tl.constexpr,
    WHOLE_DEPTH: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    x, row, real_row, inputs = activations
    weights, column, real_column, row_bytes = matrix
    scales, group_stride, lead = groups
    PER_BYTE: tl.constexpr = 2 if CODE == "int4" else 1
    k, octet = tl.arange(0, DEPTH), tl.arange(0, DEPTH // PER_BYTE)[:, None]
    left = x + row.to(tl.int64) * inputs + k[None, :]
    right = weights + column.to(tl.int64) * row_bytes + octet
    total = tl.zeros((row.shape[0], column.shape[1]), tl.float32)
    for done in range(0, inputs, DEPTH):
        if WHOLE_DEPTH:
            a, octets = tl.load(left, real_row, 0.0), tl.load(right, real_column, 0)
        else:
            a = tl.load(left, real_row & (k[None, :] < inputs - done), 0.0)
            octets = tl.load(right, real_column & (octet * PER_BYTE < inputs - done), 0)
        step = (lead + done + k[:, None], lead + done, lead + inputs)
        b = _widen(octets, CODE)
        if zeros is not None:
            b -= _of_groups(zeros + column, real_column, group_stride, step, GROUP, SPAN)
        b *= _of_groups(scales + column, real_column, group_stride, step, GROUP, SPAN)
        total = tl.dot(a, b.to(a.dtype), total, input_precision="ieee")
        left += DEPTH
        right += DEPTH // PER_BYTE
    return total


@jit
def _of_groups(
    table: tl.tensor,
    real: tl.tensor,
    stride: tl.tensor,
    step: tl.tensor,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """Load the scale or zero of each weight in a step along K, which has at most `SPAN` groups."""
    places, start, end = step
    first = start // GROUP
    found = tl.load(table + first * stride, real, 0).to(tl.float32)
    for later in tl.static_range(1, SPAN):
        group = tl.minimum(first + later, (end - 1) // GROUP)
        own = tl.load(table + group * stride, real, 0).to(tl.float32)
        found = tl.where(places >= group * GROUP, own, found)
    return found


@jit
def _widen(octets: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    if CODE == "int4":
        lines = tl.trans(octets)
        values = tl.trans(tl.interleave(lines & 15, lines >> 4)).to(tl.float32)
    elif CODE == "int8":
        values = octets.to(tl.int8, bitcast=True).to(tl.float32)
    else:
        # Not every GPU can convert E4M3. Read as a float16, its bits give 1/256 of its value.
        bits = octets.to(tl.uint16)
        half = ((bits & 128) << 8 | (bits & 127) << 7).to(tl.float16, bitcast=True)
        values = half.to(tl.float32) * 256
    return values
