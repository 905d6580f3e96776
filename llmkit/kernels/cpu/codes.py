"""The panel layout of quantized weights that are decoded to floats as they are multiplied.

A panel's row has a pair of codes for each lane: the first vector's in the low half, and the
second's in the high half. One widening load then serves both vectors.
"""

from typing import Any

import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from llmkit.kernels.codes import Codes, Coding, Groups, join_bits
from llmkit.kernels.cpu.native import ceil_div, helper
from llmkit.kernels.cpu.panels import PANEL, emit_fp8
from llmkit.kernels.cpu.vector import F32, I32, LANES, call_llvm, operation
from llmkit.kernels.memory.arena import Arena
from llmkit.kernels.operands import Matrix

INT4, INT8, FP8, FP4 = range(4)
KINDS = {"int4": INT4, "int8": INT8, "fp8": FP8, "fp4": FP4}
ROW_BYTES = {INT4: LANES, INT8: PANEL, FP8: PANEL, FP4: LANES}

# `emit_decode` leaves a code in the cheapest bit position, and these factors correct the
# scale for that. Read as a float16, the bits of an E4M3 number give 1/256 of its value, even if it
# is subnormal. Those of an E2M1 number give 2**-14 of it.
_CORRECTIONS = {INT8: (2.0**-24, 2.0**-8), FP8: (256.0, 256.0), FP4: (2.0**14, 2.0**14)}

_I8, _I16, _HALF = ir.IntType(8), ir.IntType(16), ir.HalfType()
_FLOATS, _WORDS, _SHORTS, _HALVES = (
    ir.VectorType(element, LANES) for element in (F32, I32, _I16, _HALF)
)


def allocate(outputs: int, inputs: int, coding: Coding, arena: Arena) -> tuple[Tensor, Groups]:
    count = ceil_div(outputs, PANEL)
    data = arena.take((count, inputs, ROW_BYTES[KINDS[coding.type]]), torch.uint8)
    return data, Groups.allocate(coding, inputs, count * PANEL, arena.take)


def write_codes(matrix: Matrix, first: int, codes: Codes) -> None:
    assert matrix.groups
    margins = (0, 0, first % PANEL, -(first + len(codes.values)) % PANEL)
    columns = torch.nn.functional.pad(codes.values, margins).unflatten(0, (-1, 2, LANES))
    if matrix.groups.coding.has_nibbles:
        rows = (columns[:, 0] | columns[:, 1] << 4).transpose(1, 2)
    else:
        rows = columns.permute(0, 3, 2, 1).flatten(2)
    # The first and the last panel may hold other outputs already.
    matrix.data[first // PANEL :][: len(rows)] |= rows
    matrix.groups.write(first, codes)


def unpack(matrix: Matrix) -> Tensor:
    columns = matrix.data.transpose(1, 2)
    if columns.shape[1] < PANEL:
        columns = join_bits(torch.cat([columns & 15, columns >> 4], dim=1))
    else:
        columns = torch.cat([columns[:, ::2], columns[:, 1::2]], dim=1)
    return columns.flatten(0, 1)[: matrix.outputs]


def load_vector(builder: Any, element: Any, base: Any, vector: int) -> Any:
    first = builder.gep(builder.bitcast(base, element.as_pointer()), [I32(vector * LANES)])
    return builder.load(builder.bitcast(first, ir.VectorType(element, LANES).as_pointer()), align=1)


def scale_bytes(kind: int) -> int:
    return 2 if kind in (INT4, FP4) else 4


def emit_factors(builder: Any, kind: int, scales: Any, zeros: Any, vector: int) -> tuple[Any, Any]:
    """Load the scale and the offset that decode one vector of a group's columns.

    For FP4, `zeros` points to the outputs' factors.
    """
    if kind == INT4:
        scale = builder.fpext(load_vector(builder, _HALF, scales, vector), _FLOATS)
        zero = builder.uitofp(load_vector(builder, _I8, zeros, vector), _FLOATS)
        return scale, builder.fneg(builder.fmul(zero, scale))  # exact: 11 bits times 4
    if kind == FP4:
        bits = builder.shl(
            builder.zext(load_vector(builder, _I16, scales, vector), _WORDS), _WORDS([16] * LANES)
        )
        scale = builder.fmul(
            builder.bitcast(bits, _FLOATS), load_vector(builder, F32, zeros, vector)
        )
    else:
        scale = load_vector(builder, F32, scales, vector)
    return builder.fmul(scale, _FLOATS([_CORRECTIONS[kind][vector % 2]] * LANES)), None


def emit_decode(builder: Any, kind: int, row: Any, half: int, factors: tuple[Any, Any]) -> Any:
    """Decode one of the two vectors of a panel's row. int8 weights are left unscaled."""
    b, (scale, offset) = builder, factors
    if kind == INT4:
        both = b.zext(load_vector(b, _I8, row, 0), _WORDS)
        code = b.lshr(both, _WORDS([4] * LANES)) if half else b.and_(both, _WORDS([15] * LANES))
        return call_llvm(
            b, f"llvm.fma.v{LANES}f32", _FLOATS, b.sitofp(code, _FLOATS), scale, offset
        )
    if kind == FP4:
        top = b.shl(
            b.zext(load_vector(b, _I8, row, 0), _SHORTS), _SHORTS([8 if half else 12] * LANES)
        )
        bits = b.and_(b.ashr(top, _SHORTS([3] * LANES)), _SHORTS([~0x71FF] * LANES))
        return b.fmul(b.fpext(b.bitcast(bits, _HALVES), _FLOATS), scale)
    pair = load_vector(b, _I16, row, 0)
    if kind == INT8:
        both = b.sext(pair, _WORDS)
        code = b.and_(both, _WORDS([-256] * LANES)) if half else b.shl(both, _WORDS([24] * LANES))
        return b.sitofp(code, _FLOATS)
    return b.fmul(emit_fp8(b, pair, half), scale)


@helper
def read_int8(panel: int, k: int, column: int) -> Any:
    """Read one code from the panel at the address `panel`."""
    return _read_signed(panel + k * PANEL + 2 * (column % LANES) + column // LANES)


@operation(types.float32, types.int64)
def _read_signed(builder: Any, address: Any) -> Any:
    return builder.sitofp(builder.load(builder.inttoptr(address, _I8.as_pointer())), F32)
