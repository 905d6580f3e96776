"""The layout of weights, keys and values: panels of columns, stored row after row.

A panel's row is two vectors wide. In bfloat16 and FP8 the two are interleaved, so that one load
serves both.
"""

from typing import Any

import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from llmkit.kernels.cpu.native import always_inlined, helper
from llmkit.kernels.cpu.vector import (
    F32,
    I32,
    I64,
    LANES,
    VECTOR,
    broadcast,
    emit_load,
    floats_at,
    load,
    operation,
)

PANEL = 2 * LANES

BFLOAT16, FLOAT16, FLOAT32, FP8 = range(4)
KINDS = {torch.bfloat16: BFLOAT16, torch.float16: FLOAT16, torch.float32: FLOAT32, torch.uint8: FP8}
INTERLEAVED = (torch.bfloat16, torch.uint8)
FP8_FACTOR = 256  # read as a float16, the bits of an E4M3 number give this fraction of its value

_I16, _HALF = ir.IntType(16), ir.HalfType()
_FLOATS = ir.VectorType(F32, LANES)


def as_columns(panels: Tensor) -> Tensor:
    """View `[..., width]` panel rows as `[..., 2, width / 2]`, in the order of the columns."""
    if panels.dtype in INTERLEAVED:
        return torch.unflatten(panels, -1, (-1, 2)).transpose(-1, -2)
    return torch.unflatten(panels, -1, (2, -1))


def emit_widen(builder: Any, kind: int, address: Any, half: int) -> Any:
    """Load one of the two vectors of the panel row at `address`, as floats."""
    stored = ir.VectorType({BFLOAT16: I32, FLOAT16: _HALF, FLOAT32: F32, FP8: _I16}[kind], LANES)
    pointer = builder.bitcast(address, stored.as_pointer())
    if kind == BFLOAT16:
        return emit_half(builder, builder.load(pointer, align=2), half)
    if kind == FP8:
        return emit_fp8(builder, builder.load(pointer, align=2), half)
    loaded = builder.load(builder.gep(pointer, [I32(half)]), align=2)
    return builder.fpext(loaded, _FLOATS) if kind == FLOAT16 else loaded


def emit_half(builder: Any, pairs: Any, half: int) -> Any:
    """Widen one of the two vectors of a bfloat16 panel row that is already loaded."""
    if half:
        return builder.bitcast(builder.and_(pairs, pairs.type([-(2**16)] * LANES)), _FLOATS)
    return builder.bitcast(builder.shl(pairs, pairs.type([16] * LANES)), _FLOATS)


def emit_fp8(b: Any, pairs: Any, half: int) -> Any:
    """Widen one of each pair of E4M3 codes, to its value over `FP8_FACTOR`."""
    top = pairs if half else b.shl(pairs, pairs.type([8] * LANES))
    bits = b.and_(b.ashr(top, pairs.type([1] * LANES)), pairs.type([~0x407F] * LANES))
    return b.fpext(b.bitcast(bits, ir.VectorType(_HALF, LANES)), _FLOATS)


@helper
def item_bytes(kind: int) -> int:
    return 4 if kind == FLOAT32 else 1 if kind == FP8 else 2


@helper
def read(kind: int, row: int, column: int) -> Any:
    """Read one element of the panel row at the address `row`."""
    if kind == BFLOAT16:
        return _read_bfloat16(row + 4 * (column % LANES) + 2 * (column // LANES))
    if kind == FLOAT16:
        return _read_float16(row + 2 * column)
    return floats_at(row)[column]


@always_inlined
def load_weights(kind: int, row: int, start: int, end: int) -> Any:
    """Like `load`, from the plain row of weights at the address `row`. It fills with zeros."""
    if kind == BFLOAT16:
        return _load_bfloat16(row, start, end)
    if kind == FLOAT16:
        return _load_float16(row, start, end)
    return load(floats_at(row), start, end, 0.0)


@operation(VECTOR, types.int64, types.int64, types.int64)
def _load_bfloat16(b: Any, row: Any, start: Any, end: Any) -> Any:
    bits = emit_load(b, b.inttoptr(row, _I16.as_pointer()), start, end, _I16(0))
    return emit_half(b, b.zext(bits, ir.VectorType(I32, LANES)), 0)


@operation(VECTOR, types.int64, types.int64, types.int64)
def _load_float16(b: Any, row: Any, start: Any, end: Any) -> Any:
    bits = emit_load(b, b.inttoptr(row, _I16.as_pointer()), start, end, _I16(0))
    return b.fpext(b.bitcast(bits, ir.VectorType(_HALF, LANES)), _FLOATS)


@operation(types.float32, types.int64)
def _read_bfloat16(builder: Any, address: Any) -> Any:
    bits = builder.zext(builder.load(builder.inttoptr(address, _I16.as_pointer())), I32)
    return builder.bitcast(builder.shl(bits, I32(16)), F32)


@operation(types.float32, types.int64)
def _read_float16(builder: Any, address: Any) -> Any:
    return builder.fpext(builder.load(builder.inttoptr(address, _HALF.as_pointer())), F32)


def _emit_narrow(b: Any, kind: Any, row: Any, lane: Any, halves: list[Any]) -> None:
    """Round a vector for each half of the panel row at `row`, and store them from `lane` on."""
    lanes = halves[0].type.count
    words = ir.VectorType(I32, lanes)

    def put(value: Any, index: Any) -> None:
        first = b.gep(b.inttoptr(row, value.type.element.as_pointer()), [index])
        b.store(value, b.bitcast(first, value.type.as_pointer()), align=2)

    def to_bfloat16(value: Any) -> Any:
        bits, sixteen = b.bitcast(value, words), words([16] * lanes)
        odd = b.and_(b.lshr(bits, sixteen), words([1] * lanes))
        nearest_even = b.lshr(b.add(bits, b.add(odd, words([0x7FFF] * lanes))), sixteen)
        # Rounding could carry a NaN's payload into its sign, and make it a zero.
        is_nan = b.fcmp_unordered("uno", value, value)
        return b.select(is_nan, words([0x7FC0] * lanes), nearest_even)

    def to_fp8(value: Any) -> Any:
        def all_of(number: int) -> Any:
            return words([number] * lanes)

        bits = b.bitcast(value, words)
        size = b.and_(bits, all_of(2**31 - 1))
        odd = b.and_(b.lshr(size, all_of(20)), all_of(1))
        normal = b.lshr(b.add(b.add(size, odd), all_of(2**19 - 1 - (120 << 23))), all_of(20))
        normal = b.select(b.icmp_signed(">", normal, all_of(126)), all_of(126), normal)
        # Beside 2**14, a float's last bit is worth as much as a subnormal code's.
        small = b.bitcast(b.fadd(b.bitcast(size, value.type), value.type([2.0**14] * lanes)), words)
        is_small = b.icmp_signed("<", size, all_of(121 << 23))
        code = b.select(is_small, b.and_(small, all_of(15)), normal)
        return b.or_(code, b.and_(b.lshr(bits, all_of(24)), all_of(128)))

    with b.if_then(b.icmp_signed("==", kind, I64(FP8))):
        low, high = map(to_fp8, halves)
        put(b.trunc(b.or_(low, b.shl(high, words([8] * lanes))), ir.VectorType(_I16, lanes)), lane)
    with b.if_then(b.icmp_signed("==", kind, I64(BFLOAT16))):
        low, high = map(to_bfloat16, halves)
        put(b.or_(low, b.shl(high, words([16] * lanes))), lane)
    for each, element in ((FLOAT16, _HALF), (FLOAT32, F32)):
        with b.if_then(b.icmp_signed("==", kind, I64(each))):
            for half, value in enumerate(halves):
                put(b.fptrunc(value, ir.VectorType(element, lanes)), b.add(lane, I64(half * LANES)))


@operation(types.void, types.int64, types.int64, VECTOR, VECTOR)
def write_row(builder: Any, kind: Any, row: Any, *halves: Any) -> None:
    _emit_narrow(builder, kind, row, I64(0), list(halves))


@operation(types.void, *[types.int64] * 3, *[types.float32] * 2)
def write_lane(builder: Any, kind: Any, row: Any, lane: Any, *halves: Any) -> None:
    """Write one lane of both vectors."""
    _emit_narrow(builder, kind, row, lane, [broadcast(builder, value, 1) for value in halves])
