"""bfloat16 weights in 12 bits each, without loss. Decoding is bound by the bytes that it reads.

All but a few in 10,000 of a matrix's weights have one of 16 neighbouring exponents. Counted from
the lowest of those, a weight leaves bits 11 to 14 free. So of a quad, which is four rows of a
panel, the first three hold the fourth in their free bits. A quad with any other weight is spilled:
two of its rows move to a second array, and its place holds a mark, their index and the other two.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from llmkit.kernels.cpu.memory import Arena, untouched
from llmkit.kernels.cpu.native import Address, Call, LongPointer, helper, kernel
from llmkit.kernels.cpu.panels import PANEL
from llmkit.kernels.cpu.vector import I32, I64, LANES, broadcast, operation, prefetch
from llmkit.kernels.interface import Matrix, PackedBF16

QUAD = 4
ROW_BYTES = 2 * PANEL * 3 // QUAD  # on average
QUAD_BYTES = QUAD * 2 * PANEL  # when whole

_EXPONENTS, _MANTISSA_BITS = 16, 7
_SIGN, _KEPT = 0x8000, 0x87FF
# For each of the first three rows: (bits of the fourth, how far left of them that row keeps them).
_GUESTS = ([(0x000F, 11)], [(0x00F0, 7)], [(0x0700, 3), (_SIGN, -1)])
_MARK = -1
_SAMPLED_QUADS = 256
_MOST_SPILLED = 1 / 8  # beyond that, little is saved, and the branch is often mispredicted
_SPILL_BYTES, _SPILLS_AHEAD = QUAD_BYTES // 2, 4

_WORDS = ir.VectorType(I32, LANES)  # two weights each


def _lowest_exponent(matrix: Matrix) -> int | None:
    """Of the 16 that suit a sample of the matrix best. None if squeezing it would not pay."""
    if matrix.data.dtype != torch.bfloat16 or matrix.inputs % QUAD or not matrix.data.numel():
        return None
    quads = matrix.data.view(torch.int16).numpy().reshape(-1, QUAD * PANEL)
    # At an even stride, all could lie at the same place of their panels.
    sample = np.random.default_rng(0).integers(len(quads), size=_SAMPLED_QUADS)
    exponents = quads[sample] >> _MANTISSA_BITS & 0xFF
    counts = np.bincount(exponents.ravel(), minlength=256)
    lowest = int(np.convolve(counts, np.ones(_EXPONENTS), "valid").argmax())
    spills = ((exponents < lowest) | (exponents >= lowest + _EXPONENTS)).any(axis=1)
    return lowest if spills.mean() <= _MOST_SPILLED else None


class _Squeeze(NamedTuple):
    quads: Address
    spilled: Address
    spill_count: LongPointer
    total: int
    base: int


def squeeze(matrix: Matrix, arena: Arena, run: Callable[[Call], None]) -> Matrix:
    """Rewrite a full matrix in place, if that pays, and give the rest of its memory back."""
    if (lowest := _lowest_exponent(matrix)) is None:
        return matrix
    data, base = matrix.data, lowest << _MANTISSA_BITS
    count, spill_count = data.nbytes // QUAD_BYTES, torch.zeros(1, dtype=torch.int64)
    spare = untouched((count, 2, PANEL), data.dtype)
    run(_squeeze.call(_Squeeze(data, spare, spill_count, count, base), 1))
    data = arena.shorten(data, (len(data), matrix.inputs // QUAD * 3, PANEL))
    spilled = arena.take((int(spill_count), 2, PANEL), data.dtype)
    spilled.copy_(spare[: len(spilled)])
    return dataclasses.replace(matrix, data=data, squeezed=PackedBF16(base, spilled))


@kernel(_Squeeze, common=False)
def _squeeze(call: Any, task: int, scratch: int) -> None:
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
    """The panels as they were before any squeezing."""
    if not matrix.squeezed:
        return matrix.data
    out = matrix.data.new_empty((len(matrix.data), matrix.inputs, PANEL))
    base, spilled = matrix.squeezed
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
    """The four rows of the quad at the address `quad`, as they were."""
    head = b.inttoptr(quad, I32.as_pointer())
    with b.if_else(b.icmp_signed("==", b.load(head), I32(_MARK)), False) as (is_spilled, is_not):
        with is_spilled:
            index = b.zext(b.load(b.gep(head, [I32(1)])), I64)
            moved = b.add(spilled, b.mul(index, I64(_SPILL_BYTES)))
            prefetch(b, b.add(moved, I64(_SPILLS_AHEAD * _SPILL_BYTES)), _SPILL_BYTES)
            places = _rows_at(b, moved, 2) + _rows_at(b, quad, 3)[1:]
            whole, whole_block = [b.load(at, align=4) for at in places], b.block
        with is_not:
            hosts, fourth = [b.load(at, align=4) for at in _rows_at(b, quad, 3)], _both(0)
            for host, guests in zip(hosts, _GUESTS, strict=True):
                for bits, left in guests:
                    fourth = b.or_(fourth, b.and_(_shifted(b, host, -left), _both(bits)))
            counted = [*(b.and_(host, _both(_KEPT)) for host in hosts), fourth]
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
    """Returns 1 if it was spilled, which is whenever reading it back gives other bits."""
    rows = [b.load(at, align=4) for at in _rows_at(b, source, QUAD)]
    *hosts, fourth = (b.and_(b.sub(row, _bases(b, base)), _both(_KEPT)) for row in rows)
    differences = _both(0)
    for row, counted in zip(rows, (*hosts, fourth), strict=True):
        differences = b.or_(differences, b.xor(row, b.add(counted, _bases(b, base))))
    for at, guests in enumerate(_GUESTS):
        for bits, left in guests:
            hosts[at] = b.or_(hosts[at], _shifted(b, b.and_(fourth, _both(bits)), left))
    emit_write_rows(b, hosts, target)

    differs = b.icmp_signed("!=", b.bitcast(differences, whole := ir.IntType(32 * LANES)), whole(0))
    looks_marked = b.icmp_signed("==", b.extract_element(hosts[0], I32(0)), I32(_MARK))
    with b.if_then(spills := b.or_(differs, looks_marked), False):
        emit_write_rows(b, rows[:2], b.add(spilled, b.mul(index, I64(_SPILL_BYTES))))
        emit_write_rows(b, rows[1:], target)  # the mark overwrites the first of these
        head = b.inttoptr(target, I32.as_pointer())
        b.store(I32(_MARK), head)
        b.store(b.trunc(index, I32), b.gep(head, [I32(1)]))
    return b.zext(spills, I64)
