"""A SIMD vector of floats for Numba, as wide as the CPU's registers.

By default LLVM may not reorder a sum of floats, so it cannot vectorize one. With fast-math it may
reorder the sum in any way. Explicit vectors are fast and fix the order.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import llvmlite.binding
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from llmkit.kernels.cpu.native import helper, intrinsic


def target_features() -> str:
    chosen = config.CPU_FEATURES
    return str(llvmlite.binding.get_host_cpu_features().flatten() if chosen is None else chosen)


# NEON has 32 registers of four lanes, which serve as 16 of eight.
LANES, REGISTERS = (16, 32) if "+avx512f" in target_features() else (8, 16)
LINE_BYTES = 64

I32, I64, F32 = ir.IntType(32), ir.IntType(64), ir.FloatType()
_FLOATS, _WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(name="Vector")


VECTOR = _VectorType()
_POINTER = types.CPointer(types.float32)
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def broadcast(builder: Any, value: Any, lanes: int = LANES) -> Any:
    empty = ir.VectorType(value.type, lanes)(ir.Undefined)
    first = builder.insert_element(empty, value, I32(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(I32, lanes)([0] * lanes))


def prefetch(builder: Any, address: Any, size: int) -> None:
    """Prefetch `size` bytes into the L2 cache. `address` is an integer or a pointer to bytes."""
    if address.type == I64:
        address = builder.inttoptr(address, ir.IntType(8).as_pointer())
    for offset in range(0, size, LINE_BYTES):
        line = builder.gep(address, [I64(offset)])
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(2), I32(1))


def operation(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turn `emit(builder, *values)` into a function that compiled code can call."""

    def declare(emit: Callable[..., Any]) -> Callable[..., Any]:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            made = emit(builder, *values)
            return context.get_dummy_value() if result is types.void else made

        typed = (result(*parameters), generate)
        # Numba reads the number of arguments from the function's own signature.
        by_count: list[Callable[..., Any]] = [
            lambda _: typed,
            lambda _, a: typed,
            lambda _, a, b: typed,
            lambda _, a, b, c: typed,
            lambda _, a, b, c, d: typed,
            lambda _, a, b, c, d, e: typed,
        ]
        return intrinsic(by_count[len(parameters)])

    return declare


def _pointer_to(element: Any, lowered: Any) -> Callable[..., Any]:
    """A function from an address to a pointer."""
    declare = operation(types.CPointer(element), types.int64)
    return declare(lambda builder, address: builder.inttoptr(address, lowered.as_pointer()))


floats_at = _pointer_to(types.float32, F32)
ints_at = _pointer_to(types.int32, I32)
longs_at = _pointer_to(types.int64, I64)


@intrinsic
def advance(typing: Any, pointer: Any, count: Any) -> Any:
    """The pointer `count` elements further on."""
    return pointer(pointer, types.int64), lambda _, builder, __, args: builder.gep(
        args[0], args[1:]
    )


@operation(VECTOR, types.float32)
def splat(builder: Any, value: Any) -> Any:
    return broadcast(builder, value)


def _first_lanes(builder: Any, count: Any) -> Any:
    limit = broadcast(builder, builder.trunc(count, I32))
    return builder.icmp_signed("<", _WORDS(list(range(LANES))), limit)


@operation(types.void, types.int64)
def prefetch_line(builder: Any, address: Any) -> None:
    prefetch(builder, address, LINE_BYTES)


@operation(VECTOR, _POINTER, types.int64, types.int64, types.float32)
def load(builder: Any, base: Any, start: Any, end: Any, fill: Any) -> Any:
    """Load a vector from `start`. Lanes at or past `end` are not read, and are set to `fill`."""
    return emit_load(builder, base, start, end, fill)


def emit_load(builder: Any, base: Any, start: Any, end: Any, fill: Any) -> Any:
    """Emit `load`, for elements of the type of `fill`."""
    vector, size = ir.VectorType(fill.type, LANES), 4 if fill.type == F32 else 2
    pointer = builder.bitcast(builder.gep(base, [start]), vector.as_pointer())
    count, result = builder.sub(end, start), cgutils.alloca_once(builder, vector)
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), True) as (whole, partial):
        with whole:
            builder.store(builder.load(pointer, align=size), result)
        with partial:
            arguments = pointer, I32(size), _first_lanes(builder, count), broadcast(builder, fill)
            name = f"llvm.masked.load.v{LANES}{fill.type.intrinsic_name}.p0"
            builder.store(call_llvm(builder, name, vector, *arguments), result)
    return builder.load(result)


@operation(types.void, _POINTER, types.int64, types.int64, VECTOR)
def store(builder: Any, base: Any, start: Any, end: Any, value: Any) -> None:
    """Store a vector at `start`, leaving out the lanes at or past `end`."""
    pointer = builder.bitcast(builder.gep(base, [start]), _FLOATS.as_pointer())
    count = builder.sub(end, start)
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), True) as (whole, partial):
        with whole:
            builder.store(value, pointer, align=4)
        with partial:
            arguments = value, pointer, I32(4), _first_lanes(builder, count)
            call_llvm(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), *arguments)


@operation(VECTOR, VECTOR, VECTOR, VECTOR)
def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call_llvm(builder, f"llvm.fma.v{LANES}f32", _FLOATS, a, b, c)


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


maximum = operation(VECTOR, VECTOR, VECTOR)(_larger)  # the second, if either is NaN


@operation(VECTOR, VECTOR, VECTOR, VECTOR)
def where_at_least(builder: Any, x: Any, floor: Any, value: Any) -> Any:
    """`value` in the lanes where `x >= floor`, and zero in the others."""
    return builder.select(builder.fcmp_unordered(">=", x, floor), value, _FLOATS([0.0] * LANES))


def _reduction(combine: Callable[[Any, Any, Any], Any]) -> Callable[..., Any]:
    def fold_halves(builder: Any, x: Any) -> Any:
        while (half := x.type.count // 2) > 0:
            mask = ir.VectorType(I32, half)
            low = builder.shuffle_vector(x, x, mask(list(range(half))))
            high = builder.shuffle_vector(x, x, mask(list(range(half, 2 * half))))
            x = combine(builder, low, high)
        return builder.extract_element(x, I32(0))

    return operation(types.float32, VECTOR)(fold_halves)


lane_sum = _reduction(ir.IRBuilder.fadd)
lane_max = _reduction(_larger)


def _define_operator(symbol: Any, in_place: Any, emit: Callable[..., Any]) -> None:
    apply = operation(VECTOR, VECTOR, VECTOR)(lambda builder, a, b: emit(builder, a, b))

    def choose(a, b):  # type: ignore[no-untyped-def]  # Numba compares it with the lambda
        return (lambda a, b: apply(a, b)) if a == b == VECTOR else None

    for form in (symbol, in_place):
        overload(form)(choose)


_define_operator(operator.add, operator.iadd, ir.IRBuilder.fadd)
_define_operator(operator.sub, operator.isub, ir.IRBuilder.fsub)
_define_operator(operator.mul, operator.imul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, operator.itruediv, ir.IRBuilder.fdiv)


@operation(VECTOR, VECTOR)
def exp(builder: Any, x: Any) -> Any:
    """e**x = 2**n * e**r, with |r| <= ln(2) / 2. Within 2 ulp; 0 below -87; NaN stays NaN."""

    def constant(value: float) -> Any:
        return _FLOATS([value] * LANES)

    def multiply_add(*terms: Any) -> Any:
        return call_llvm(builder, f"llvm.fma.v{LANES}f32", _FLOATS, *terms)

    x = builder.select(builder.fcmp_ordered(">", x, constant(88.0)), constant(88.0), x)
    # Adding 1.5 * 2**23 rounds to an integer and leaves it in the low bits; 127 biases it.
    rounder = constant(1.5 * 2**23 + 127)
    shifted = multiply_add(x, constant(1.4426950408889634), rounder)
    n = builder.fsub(shifted, rounder)
    r = multiply_add(n, constant(-0.693359375), x)  # ln(2) in two parts, the first exact
    r = multiply_add(n, constant(2.12194440e-4), r)
    series = constant(1 / 5040)
    for factorial in (720, 120, 24, 6, 2, 1, 1):
        series = multiply_add(series, r, constant(1 / factorial))
    power = builder.shl(builder.bitcast(shifted, _WORDS), _WORDS([23] * LANES))
    result = builder.fmul(series, builder.bitcast(power, _FLOATS))
    return builder.select(builder.fcmp_ordered("<", x, constant(-87.0)), constant(0.0), result)


@helper
def copy(source: Any, target: Any, count: int) -> None:
    for i in range(0, count, LANES):
        store(target, i, count, load(source, i, count, 0.0))


@helper
def largest(values: Any, count: int) -> Any:
    """The largest of `count` floats, ignoring NaN."""
    best = splat(-math.inf)
    for i in range(0, count, LANES):
        best = maximum(load(values, i, count, -math.inf), best)
    return lane_max(best)


@helper
def exponentiate(source: Any, target: Any, count: int, shift: float, scale: float) -> Any:
    """Write exp((source - shift) * scale), and return the sum of it."""
    total = splat(0.0)
    for i in range(0, count, LANES):
        value = exp((load(source, i, count, -math.inf) - splat(shift)) * splat(scale))
        store(target, i, count, value)
        total += value
    return lane_sum(total)


@helper
def sigmoid(x: Any) -> Any:
    return splat(1.0) / (splat(1.0) + exp(splat(0.0) - x))


@operation(types.int64, _POINTER)
def address_of(builder: Any, pointer: Any) -> Any:
    return builder.ptrtoint(pointer, I64)
