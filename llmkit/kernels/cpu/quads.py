"""The layout of integer weights for integer dot products, and the rounding of their inputs.

A lane has one output's codes for four consecutive inputs, which is what a dot product instruction
takes. A 4-bit byte has the panel's first vector in its low half, and the second in its high half.
"""

from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from llmkit.kernels.codes import Codes, Coding, Groups, join_nibbles
from llmkit.kernels.cpu.elementwise import rows_of
from llmkit.kernels.cpu.native import Call, FloatPointer, ceil_div, kernel
from llmkit.kernels.cpu.panels import PANEL
from llmkit.kernels.cpu.vector import (
    F32,
    I32,
    LANES,
    advance,
    broadcast,
    call_llvm,
    floats_at,
    operation,
)
from llmkit.kernels.memory.arena import Arena
from llmkit.kernels.operands import Matrix

QUAD = 4
BLOCK = 32  # inputs that are rounded with one scale
# A rounded block is its int8 codes, and then their scale and their sum as floats.
SCALE_AT, SUM_AT, BLOCK_FLOATS = BLOCK // 4, BLOCK // 4 + 1, BLOCK // 4 + 2

_LEAST_PEAK = 2.0**-100  # keeps the reciprocal finite
_TASK_INPUTS = 2**14
_I8 = ir.IntType(8)


def takes_quads(coding: Coding, inputs: int) -> bool:
    """Whether a matrix has this layout. Each block of inputs must lie within one of its groups."""
    is_integer = coding.type in ("int4", "int8")
    return is_integer and coding.rounds_inputs and coding.has_one_scale_in(BLOCK, inputs)


def has_quads(matrix: Matrix) -> bool:
    return bool(matrix.groups and takes_quads(matrix.groups.coding, matrix.inputs))


def allocate(outputs: int, inputs: int, coding: Coding, arena: Arena) -> tuple[Tensor, Groups]:
    count, vectors = ceil_div(outputs, PANEL), 1 if coding.has_nibbles else 2
    shape = (count, ceil_div(inputs, BLOCK) * BLOCK // QUAD, vectors, LANES, QUAD)
    data = arena.take(shape, torch.uint8)
    return data, Groups.allocate(coding, inputs, count * PANEL, arena.take)


def write_codes(matrix: Matrix, first: int, codes: Codes) -> None:
    assert matrix.groups
    margins = (0, -matrix.inputs % BLOCK, first % PANEL, -(first + len(codes.values)) % PANEL)
    padded = torch.nn.functional.pad(codes.values, margins)
    columns = padded.unflatten(1, (-1, QUAD)).unflatten(0, (-1, 2, LANES))
    if matrix.groups.coding.has_nibbles:
        columns = columns[:, :1] | columns[:, 1:] << 4
    # The first and the last panel may hold other outputs already.
    matrix.data[first // PANEL :][: len(columns)] |= columns.permute(0, 3, 1, 2, 4)
    matrix.groups.write(first, codes)


def unpack(matrix: Matrix) -> Tensor:
    columns = matrix.data.permute(0, 2, 3, 1, 4)
    if has_nibbles := columns.shape[1] == 1:
        columns = torch.cat([columns & 15, columns >> 4], dim=1)
    values = columns.flatten(3).flatten(0, 2)[: matrix.outputs, : matrix.inputs]
    return join_nibbles(values) if has_nibbles else values


def rounded_width(inputs: int) -> int:
    return ceil_div(inputs, BLOCK) * BLOCK_FLOATS


def rounded(x: Tensor) -> Tensor:
    """Return `x` with the values that `round_inputs` leaves. This is its specification."""
    blocks = torch.nn.functional.pad(x, (0, -x.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))
    peaks = blocks.abs().amax(dim=2, keepdim=True).clamp(min=_LEAST_PEAK)
    codes = (blocks * (torch.tensor(127.0) / peaks)).round()
    return torch.flatten(codes * (peaks / 127), 1)[:, : x.shape[1]]


class _Round(NamedTuple):
    x: FloatPointer
    out: FloatPointer
    rows: int
    inputs: int
    width: int
    per_task: int


def round_inputs(x: Tensor, out: Tensor) -> Call:
    """Round each block of each row to int8, by itself. A NaN or an infinity stays in the scale."""
    per_task = ceil_div(_TASK_INPUTS, x.shape[1])
    arguments = _Round(x, out, len(x), x.shape[1], out.shape[1], per_task)
    return _round_inputs.call(arguments, ceil_div(len(x), per_task), BLOCK)


@kernel(_Round, common=False)
def _round_inputs(call: Any, task: int, scratch: int) -> None:
    a = call[0]
    left = a.inputs % BLOCK
    for row in rows_of(task, a.rows, a.per_task):
        source, target = advance(a.x, row * a.inputs), advance(a.out, row * a.width)
        for block in range(a.inputs // BLOCK):
            _round_block(advance(source, block * BLOCK), advance(target, block * BLOCK_FLOATS))
        if left:
            padded = floats_at(scratch)
            for i in range(BLOCK):
                padded[i] = source[a.inputs - left + i] if i < left else 0.0
            _round_block(padded, advance(target, a.width - BLOCK_FLOATS))


@operation(types.void, types.CPointer(types.float32), types.CPointer(types.float32))
def _round_block(b: Any, source: Any, target: Any) -> None:
    floats, words, octets = (ir.VectorType(each, BLOCK) for each in (F32, I32, _I8))
    values = b.load(b.bitcast(source, floats.as_pointer()), align=4)
    # As integers, magnitudes keep their order, and a NaN is the largest.
    sizes = b.and_(b.bitcast(values, words), words([2**31 - 1] * BLOCK))
    peak = call_llvm(b, f"llvm.vector.reduce.smax.v{BLOCK}i32", I32, sizes)
    peak = b.bitcast(
        call_llvm(b, "llvm.smax.i32", I32, peak, b.bitcast(F32(_LEAST_PEAK), I32)), F32
    )
    scaled = b.fmul(values, broadcast(b, b.fdiv(F32(127), peak), BLOCK))
    # Adding 1.5 * 2**23 rounds to an integer, and leaves it in the low bits.
    rounder = floats([1.5 * 2**23] * BLOCK)
    codes = b.sub(b.bitcast(b.fadd(scaled, rounder), words), b.bitcast(rounder, words))
    b.store(b.trunc(codes, octets), b.bitcast(target, octets.as_pointer()), align=4)
    total = call_llvm(b, f"llvm.vector.reduce.add.v{BLOCK}i32", I32, codes)
    b.store(b.fdiv(peak, F32(127)), b.gep(target, [I32(SCALE_AT)]))
    b.store(b.sitofp(total, F32), b.gep(target, [I32(SUM_AT)]))
