"""Prepares a matmul's inputs: reorders them, and rounds them to int8 for integer products."""

from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from llmkit.kernels.codes import Coding
from llmkit.kernels.cpu import dot_products, quads
from llmkit.kernels.cpu.dot_products import InputNeeds
from llmkit.kernels.cpu.elementwise import Split, rows_of
from llmkit.kernels.cpu.native import Call, FloatPointer, IntPointer, kernel
from llmkit.kernels.cpu.quads import BLOCK
from llmkit.kernels.cpu.vector import (
    F32,
    I32,
    I64,
    advance,
    broadcast,
    call_llvm,
    floats_at,
    operation,
)
from llmkit.kernels.operands import Routes

# A rounded block is its int8 codes, their scale, their scaled sum, and the word that the sums of
# each of its groups start from.
SCALE_AT, SUM_AT, STARTS_AT, BLOCK_FLOATS = (BLOCK // 4 + at for at in (0, 1, 2, 4))

_LEAST_PEAK = 2.0**-100  # keeps the reciprocal finite
_FLOATS, _WORDS, _OCTETS = (ir.VectorType(each, BLOCK) for each in (F32, I32, ir.IntType(8)))


def groups_in_block(bits: int) -> int:
    """Q6_K, the one type with 6 bits, has two groups in a block. Their sums are separate."""
    return 2 if bits == 6 else 1


def _needs(coding: Coding) -> InputNeeds:
    return dot_products.best_dot_products().needs(quads.level_bits(coding.type))


def rounded(x: Tensor, coding: Coding) -> Tensor:
    """Return `x` with the values that `round_inputs` gives it, in plain PyTorch."""
    before, after = quads.margins(coding, x.shape[1])
    blocks = torch.nn.functional.pad(x, (before, after)).unflatten(1, (-1, BLOCK))
    peaks = blocks.abs().amax(dim=2, keepdim=True).clamp(min=_LEAST_PEAK)
    if _needs(coding).limits_pairs:
        pairs = blocks[..., ::2] + blocks[..., 1::2]
        peaks = peaks.maximum(pairs.abs().amax(dim=2, keepdim=True))
    codes = (blocks * (torch.tensor(127.0) / peaks)).round()
    return torch.flatten(codes * (peaks / 127), 1)[:, before : before + x.shape[1]]


class _Round(NamedTuple):
    x: FloatPointer
    out: FloatPointer
    inputs: int
    blocks: int
    before: int
    groups: int
    middle: int
    has_short_sums: int
    limits_pairs: int
    rows: int
    per_task: int


def round_inputs(x: Tensor, coding: Coding, out: Tensor) -> Call:
    """Round each block of each row to int8, by itself. A NaN or an infinity stays in the scale."""
    split, groups = Split.of(x), groups_in_block(coding.format.bits)
    sizes = (x.shape[1], out.shape[1] // BLOCK_FLOATS, coding.lead % BLOCK, groups)
    return _round_inputs.call(_Round(x, out, *sizes, *_needs(coding), *split), split.tasks, BLOCK)


@kernel(_Round, common=False)
def _round_inputs(call: Any, task: int, scratch: int) -> None:
    a = call[0]
    for row in rows_of(task, a.rows, a.per_task):
        for block in range(a.blocks):
            first = block * BLOCK - a.before
            source = advance(a.x, row * a.inputs + first)
            target = advance(a.out, (row * a.blocks + block) * BLOCK_FLOATS)
            if first < 0 or first + BLOCK > a.inputs:
                padded = floats_at(scratch)
                for i in range(BLOCK):
                    padded[i] = source[i] if 0 <= first + i < a.inputs else 0.0
                source = padded
            _round_block(source, a.limits_pairs, target)
            _sum_block(target, a.groups, a.middle, a.has_short_sums)


_POINTER = types.CPointer(types.float32)


def _select(b: Any, vector: Any, indices: list[int]) -> Any:
    return b.shuffle_vector(vector, vector, ir.VectorType(I32, len(indices))(indices))


@operation(types.void, _POINTER, types.int64, _POINTER)
def _round_block(b: Any, source: Any, limits_pairs: Any, target: Any) -> None:
    def magnitudes(floats: Any) -> Any:
        """As integers, magnitudes keep their order, and a NaN is the largest."""
        return b.and_(b.bitcast(floats, _WORDS), _WORDS([2**31 - 1] * BLOCK))

    values = b.load(b.bitcast(source, _FLOATS.as_pointer()), align=4)
    pairs = b.fadd(values, _select(b, values, [i ^ 1 for i in range(BLOCK)]))
    pairs = b.select(b.icmp_signed("!=", limits_pairs, I64(0)), pairs, values)
    sizes = call_llvm(b, f"llvm.smax.v{BLOCK}i32", _WORDS, magnitudes(values), magnitudes(pairs))
    peak = call_llvm(b, f"llvm.vector.reduce.smax.v{BLOCK}i32", I32, sizes)
    peak = call_llvm(b, "llvm.smax.i32", I32, peak, b.bitcast(F32(_LEAST_PEAK), I32))
    peak = b.bitcast(peak, F32)
    scaled = b.fmul(values, broadcast(b, b.fdiv(F32(127), peak), BLOCK))
    # Adding 1.5 * 2**23 rounds to an integer, and leaves it in the low bits.
    codes = b.bitcast(b.fadd(scaled, _FLOATS([1.5 * 2**23] * BLOCK)), _WORDS)
    b.store(b.trunc(codes, _OCTETS), b.bitcast(target, _OCTETS.as_pointer()), align=4)
    b.store(b.fdiv(peak, F32(127)), b.gep(target, [I32(SCALE_AT)]))


@operation(types.void, _POINTER, *[types.int64] * 3)
def _sum_block(b: Any, block: Any, groups: Any, middle: Any, has_short_sums: Any) -> None:
    codes = b.load(b.bitcast(block, _OCTETS.as_pointer()), align=4)
    sums = b.sext(codes, ir.VectorType(ir.IntType(16), BLOCK))
    for bit in (8, 4, 1):  # this leaves a sum for each half of the block and each half of a quad
        sums = b.add(sums, _select(b, sums, [i ^ bit for i in range(BLOCK)]))
    low, high, second_low, second_high = (
        b.sext(b.extract_element(sums, I32(at)), I32) for at in (0, 2, 16, 18)
    )
    whole_low, whole_high = b.add(low, second_low), b.add(high, second_high)
    total = b.sitofp(b.add(whole_low, whole_high), F32)
    b.store(b.fmul(total, b.load(b.gep(block, [I32(SCALE_AT)]))), b.gep(block, [I32(SUM_AT)]))

    is_whole, factor = b.icmp_signed("==", groups, I64(1)), b.neg(b.trunc(middle, I32))
    first = (b.select(is_whole, whole_low, low), b.select(is_whole, whole_high, high))
    for group, halves in enumerate([first, (second_low, second_high)]):
        low, high = (b.mul(each, factor) for each in halves)
        shorts = b.or_(b.and_(low, I32(0xFFFF)), b.shl(high, I32(16)))
        start = b.select(b.icmp_signed("!=", has_short_sums, I64(0)), shorts, b.add(low, high))
        b.store(start, b.bitcast(b.gep(block, [I32(STARTS_AT + group)]), I32.as_pointer()))


class _Reorder(NamedTuple):
    x: FloatPointer
    orders: IntPointer
    experts: IntPointer
    out: FloatPointer
    has_experts: int
    repeats: int
    inputs: int
    width: int
    rows: int
    per_task: int


def reorder_inputs(x: Tensor, orders: Tensor, routes: Routes | None, out: Tensor) -> Call:
    """`operands.reordered` is the specification."""
    split, experts = Split.of(out), routes.experts if routes else orders
    sizes = (len(out) // len(x), x.shape[1], out.shape[1])
    arguments = _Reorder(x, orders, experts, out, bool(routes), *sizes, *split)
    return _reorder_inputs.call(arguments, split.tasks)


@kernel(_Reorder, common=False)
def _reorder_inputs(call: Any, task: int, scratch: int) -> None:
    a = call[0]
    for row in rows_of(task, a.rows, a.per_task):
        order = advance(a.orders, max(a.experts[row], 0) * a.width if a.has_experts else 0)
        x, out = advance(a.x, row // a.repeats * a.inputs), advance(a.out, row * a.width)
        for k in range(a.width):
            out[k] = x[order[k]] if order[k] >= 0 else 0.0
