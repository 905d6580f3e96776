"""Lossless 12-bit packing of bfloat16 weights. Decoding is memory-bound, so this speeds it up.

All but a few in 10,000 of a matrix's weights have one of 16 consecutive exponents. With the lowest
of those subtracted, bits 11 to 14 of a weight are free. A quad is four rows of a panel, and its
first three rows store the fourth in their free bits.

A quad with a weight outside that range is spilled: two of its rows move to a second array, and its
own place holds a marker, their index in that array, and the other two rows.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from llmkit.kernels.cpu.native import Address, Call, LongPointer, helper, kernel
from llmkit.kernels.cpu.panels import PANEL
from llmkit.kernels.cpu.vector import I32, I64, LANES, broadcast, operation, prefetch
from llmkit.kernels.memory.arena import Arena
from llmkit.kernels.memory.host import lazy_zeros
from llmkit.kernels.operands import Matrix, PackedBF16

QUAD = 4
ROW_BYTES = 2 * PANEL * 3 // QUAD  # on average
QUAD_BYTES = QUAD * 2 * PANEL  # when unpacked

_EXPONENTS, _MANTISSA_BITS = 16, 7
_SIGN, _KEPT = 0x8000, 0x87FF
# For each of the first three rows: (mask of the fourth row's bits that it stores, left shift).
_FOURTH_ROW_BITS = ([(0x000F, 11)], [(0x00F0, 7)], [(0x0700, 3), (_SIGN, -1)])
_MARK = -1
_SAMPLED_QUADS = 256
_MOST_SPILLED = 1 / 8  # beyond that, little is saved, and the branch is often mispredicted
_SPILL_BYTES, _SPILLS_AHEAD = QUAD_BYTES // 2, 4

_WORDS = ir.VectorType(I32, LANES)  # two weights each


def _lowest_exponent(matrix: Matrix) -> int | None:
    """Find the 16 exponents that cover most of a sample of the matrix, and return the lowest.

    Returns None if the matrix cannot be packed, or if too many quads would be spilled.
    """
    if matrix.data.dtype != torch.bfloat16 or matrix.inputs % QUAD or not matrix.data.numel():
        return None
    quads = matrix.data.view(torch.int16).numpy().reshape(-1, QUAD * PANEL)
    # The sample is random, since a fixed stride could hit the same place in every panel.
    sample = np.random.default_rng(0).integers(len(quads), size=_SAMPLED_QUADS)
    exponents = quads[sample] >> _MANTISSA_BITS & 0xFF
    counts = np.bincount(exponents.ravel(), minlength=256)
    lowest = int(np.convolve(counts, np.ones(_EXPONENTS), "valid").argmax())
    spills = ((exponents < lowest) | (exponents >= lowest + _EXPONENTS)).any(axis=1)
    return lowest if spills.mean() <= _MOST_SPILLED else None


class _Pack(NamedTuple):
    quads: Address
    spilled: Address
    spill_count: LongPointer
    total: int
    base: int


def pack_12bit(matrix: Matrix, arena: Arena, run: Callable[[Call], None]) -> Matrix:
    """Pack a fully written matrix in place, if worthwhile, and give `arena` the freed memory."""
    if (lowest := _lowest_exponent(matrix)) is None:
        return matrix
    data, base = matrix.data, lowest << _MANTISSA_BITS
    count, spill_count = data.nbytes // QUAD_BYTES, torch.zeros(1, dtype=torch.int64)
    spare = lazy_zeros((count, 2, PANEL), data.dtype)
    run(_pack_12bit.call(_Pack(data, spare, spill_count, count, base), 1))
    data = arena.shorten(data, (len(data), matrix.inputs // QUAD * 3, PANEL))
    spilled = arena.take((int(spill_count), 2, PANEL), data.dtype)
    spilled.copy_(spare[: len(spilled)])
    return dataclasses.replace(matrix, data=data, packed_12bit=PackedBF16(base, spilled))


@kernel(_Pack, common=False)
def _pack_12bit(call: Any, task: int, scratch: int) -> None:
    a, spills = call[0], 0
    for quad in range(a.total):
        source, target = a.quads + quad * QUAD_BYTES, a.quads + quad * QUAD * ROW_BYTES
        spills += _write_quad(source, target, a.base, a.spilled, spills)
    a.spill_count[0] = spills


class _Restore(NamedTuple):
    quads: Address
    spilled: Address
    out: Address
    base: int
    depth: int  # in quads


def restore(matrix: Matrix, run: Callable[[Call], None]) -> Tensor:
    """Return the matrix's panels as they were before 12-bit packing."""
    if not matrix.packed_12bit:
        return matrix.data
    out = matrix.data.new_empty((len(matrix.data), matrix.inputs, PANEL))
    base, spilled = matrix.packed_12bit
    run(_restore.call(_Restore(matrix.data, spilled, out, base, matrix.inputs // QUAD), len(out)))
    return out


@kernel(_Restore, common=False)
def _restore(call: Any, panel: int, scratch: int) -> None:
    a = call[0]
    first = panel * a.depth
    restore_quads(a.quads, first, a.depth, a.base, a.spilled, a.out + first * QUAD_BYTES)


@helper
def restore_quads(quads: int, first: int, count: int, base: int, spilled: int, out: int) -> None:
    for i in range(count):
        _copy_quad(quads + (first + i) * QUAD * ROW_BYTES, base, spilled, out + i * QUAD_BYTES)


def _both(value: int) -> Any:
    return _WORDS([value << 16 | value] * LANES)


def _shifted(b: Any, words: Any, left: int) -> Any:
    return (b.shl if left > 0 else b.lshr)(words, _WORDS([abs(left)] * LANES))


def _bases(b: Any, base: Any) -> Any:
    return broadcast(b, b.mul(b.trunc(base, I32), I32(0x10001)))


def _rows_at(b: Any, address: Any, count: int) -> list[Any]:
    first = b.inttoptr(address, _WORDS.as_pointer())
    return [b.gep(first, [I32(row)]) for row in range(count)]


def emit_read_quad(b: Any, quad: Any, base: Any, spilled: Any) -> list[Any]:
    """Emit code that unpacks the four rows of the quad at the address `quad`."""
    head = b.inttoptr(quad, I32.as_pointer())
    with b.if_else(b.icmp_signed("==", b.load(head), I32(_MARK)), False) as (is_spilled, is_not):
        with is_spilled:
            index = b.zext(b.load(b.gep(head, [I32(1)])), I64)
            moved = b.add(spilled, b.mul(index, I64(_SPILL_BYTES)))
            prefetch(b, b.add(moved, I64(_SPILLS_AHEAD * _SPILL_BYTES)), _SPILL_BYTES)
            places = _rows_at(b, moved, 2) + _rows_at(b, quad, 3)[1:]
            whole, whole_block = [b.load(at, align=4) for at in places], b.block
        with is_not:
            carriers, fourth = [b.load(at, align=4) for at in _rows_at(b, quad, 3)], _both(0)
            for carrier, fields in zip(carriers, _FOURTH_ROW_BITS, strict=True):
                for bits, left in fields:
                    fourth = b.or_(fourth, b.and_(_shifted(b, carrier, -left), _both(bits)))
            counted = [*(b.and_(carrier, _both(_KEPT)) for carrier in carriers), fourth]
            decoded, decoded_block = [b.add(row, _bases(b, base)) for row in counted], b.block
    rows = [b.phi(_WORDS) for _ in range(QUAD)]
    for row, if_spilled, if_not in zip(rows, whole, decoded, strict=True):
        row.add_incoming(if_spilled, whole_block)
        row.add_incoming(if_not, decoded_block)
    return rows


def emit_write_rows(b: Any, rows: list[Any], address: Any) -> None:
    for row, place in zip(rows, _rows_at(b, address, len(rows)), strict=True):
        b.store(row, place, align=4)


@operation(types.void, *[types.int64] * 4)
def _copy_quad(b: Any, quad: Any, base: Any, spilled: Any, target: Any) -> None:
    emit_write_rows(b, emit_read_quad(b, quad, base, spilled), target)


@operation(types.int64, *[types.int64] * 5)
def _write_quad(b: Any, source: Any, target: Any, base: Any, spilled: Any, index: Any) -> Any:
    """Pack one quad, or spill it if it would not read back exactly. Returns 1 if it was spilled."""
    rows = [b.load(at, align=4) for at in _rows_at(b, source, QUAD)]
    *carriers, fourth = (b.and_(b.sub(row, _bases(b, base)), _both(_KEPT)) for row in rows)
    differences = _both(0)
    for row, counted in zip(rows, (*carriers, fourth), strict=True):
        differences = b.or_(differences, b.xor(row, b.add(counted, _bases(b, base))))
    for at, fields in enumerate(_FOURTH_ROW_BITS):
        for bits, left in fields:
            carriers[at] = b.or_(carriers[at], _shifted(b, b.and_(fourth, _both(bits)), left))
    emit_write_rows(b, carriers, target)

    differs = b.icmp_signed("!=", b.bitcast(differences, whole := ir.IntType(32 * LANES)), whole(0))
    looks_marked = b.icmp_signed("==", b.extract_element(carriers[0], I32(0)), I32(_MARK))
    with b.if_then(spills := b.or_(differs, looks_marked), False):
        emit_write_rows(b, rows[:2], b.add(spilled, b.mul(index, I64(_SPILL_BYTES))))
        emit_write_rows(b, rows[1:], target)  # the mark overwrites the first of these
        head = b.inttoptr(target, I32.as_pointer())
        b.store(I32(_MARK), head)
        b.store(b.trunc(index, I32), b.gep(head, [I32(1)]))
    return b.zext(spills, I64)
