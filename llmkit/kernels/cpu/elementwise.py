"""Kernels that work on one row at a time."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from llmkit.kernels.cpu.native import (
    Call,
    FloatPointer,
    IntPointer,
    ceil_div,
    helper,
    inlined,
    kernel,
)
from llmkit.kernels.cpu.vector import (
    LANES,
    advance,
    copy,
    exp,
    fma,
    lane_sum,
    load,
    maximum,
    sigmoid,
    splat,
    store,
)

_TASK_FLOATS = 2**13  # fewer are not worth handing to another thread
_GELU_SCALE = 2 * math.sqrt(2 / math.pi)
SILU_MUL, GELU_MUL, ADD, COPY = range(4)


class Split(NamedTuple):
    """How rows are divided among tasks."""

    rows: int
    per_task: int

    @classmethod
    def of(cls, x: Tensor, inputs: int = 1) -> "Split":
        return cls(len(x), ceil_div(_TASK_FLOATS, inputs * x.shape[1]))

    @property
    def tasks(self) -> int:
        return ceil_div(self.rows, self.per_task)


@helper
def rows_of(task: int, rows: int, per_task: int) -> range:
    return range(task * per_task, min((task + 1) * per_task, rows))


class _Norm(NamedTuple):
    residual: FloatPointer
    update: FloatPointer
    weight: FloatPointer
    out: FloatPointer
    adds: int
    eps: float
    width: int
    rows: int
    per_task: int


def rms_norm(x: Tensor, update: Tensor | None, weight: Tensor, eps: float, out: Tensor) -> Call:
    split, adds = Split.of(x), update is not None
    arguments = _Norm(x, update if adds else x, weight, out, adds, eps, x.shape[1], *split)
    return _rms_norm.call(arguments, split.tasks)


@kernel(_Norm)
def _rms_norm(call: Any, task: int, scratch: int) -> None:
    a = call[0]
    width = a.width
    for row in rows_of(task, a.rows, a.per_task):
        x, update = advance(a.residual, row * width), advance(a.update, row * width)
        if a.adds:
            for i in range(0, width, LANES):
                store(x, i, width, load(x, i, width, 0.0) + load(update, i, width, 0.0))
        normalise(x, a.weight, a.eps, width, advance(a.out, row * width))


@helper
def normalise(x: Any, weight: Any, eps: float, width: int, out: Any) -> None:
    squares = splat(0.0)
    for i in range(0, width, LANES):
        value = load(x, i, width, 0.0)
        squares = fma(value, value, squares)
    factor = splat(1.0 / math.sqrt(lane_sum(squares) / width + eps))
    for i in range(0, width, LANES):
        store(out, i, width, load(x, i, width, 0.0) * factor * load(weight, i, width, 0.0))


class _Pair(NamedTuple):
    """Two inputs and an output, each of which may be some of a wider tensor's columns."""

    x: FloatPointer
    y: FloatPointer
    out: FloatPointer
    x_stride: int
    y_stride: int
    out_stride: int
    operation: int
    width: int
    rows: int
    per_task: int


def combine(operation: int, x: Tensor, y: Tensor, out: Tensor) -> Call:
    """Build a call that applies one of `SILU_MUL`, `GELU_MUL`, `ADD` and `COPY`."""
    split, strides = Split.of(out, inputs=2), (x.stride(0), y.stride(0), out.stride(0))
    return _combine.call(_Pair(x, y, out, *strides, operation, out.shape[1], *split), split.tasks)


@kernel(_Pair)
def _combine(call: Any, task: int, scratch: int) -> None:
    a = call[0]
    width, operation = a.width, a.operation
    for row in rows_of(task, a.rows, a.per_task):
        xs, ys = advance(a.x, row * a.x_stride), advance(a.y, row * a.y_stride)
        out = advance(a.out, row * a.out_stride)
        for i in range(0, width, LANES):
            x, y = load(xs, i, width, 0.0), load(ys, i, width, 0.0)
            if operation == SILU_MUL:
                x = x / (splat(1.0) + exp(splat(0.0) - x)) * y
            elif operation == GELU_MUL:
                x = gelu_tanh(x) * y
            elif operation == ADD:
                x += y
            store(out, i, width, x)


@inlined
def gelu_tanh(x: Any) -> Any:
    return x / (splat(1.0) + exp(splat(-_GELU_SCALE) * fma(splat(0.044715) * x * x, x, x)))


@inlined
def tanh(x: Any) -> Any:
    return splat(2.0) / (splat(1.0) + exp(splat(-2.0) * x)) - splat(1.0)


class _ClampedSwiglu(NamedTuple):
    gate_up: FloatPointer
    out: FloatPointer
    alpha: float
    limit: float
    width: int
    rows: int
    per_task: int


def clamped_swiglu(gate_up: Tensor, alpha: float, limit: float, out: Tensor) -> Call:
    split = Split.of(gate_up)
    arguments = _ClampedSwiglu(gate_up, out, alpha, limit, out.shape[1], *split)
    return _clamped_swiglu.call(arguments, split.tasks)


@kernel(_ClampedSwiglu, common=False)
def _clamped_swiglu(call: Any, task: int, scratch: int) -> None:
    a = call[0]
    width, zero, least = a.width, splat(0.0), splat(-a.limit)
    for row in rows_of(task, a.rows, a.per_task):
        gates, out = advance(a.gate_up, 2 * row * width), advance(a.out, row * width)
        for i in range(0, width, LANES):
            gate = zero - maximum(least, zero - load(gates, i, width, 0.0))
            up = zero - maximum(least, zero - load(advance(gates, width), i, width, 0.0))
            swish = gate * sigmoid(splat(a.alpha) * gate)
            store(out, i, width, swish * (maximum(least, up) + splat(1.0)))


class _Scale(NamedTuple):
    x: FloatPointer
    factor: float
    cap: float
    width: int
    rows: int
    per_task: int


def scale(x: Tensor, factor: float, cap: float | None) -> Call:
    split = Split.of(x)
    return _scale.call(_Scale(x, factor, cap or 0.0, x.shape[1], *split), split.tasks)


@kernel(_Scale, common=False)
def _scale(call: Any, task: int, scratch: int) -> None:
    a = call[0]
    width, factor, cap = a.width, splat(a.factor), splat(a.cap)
    for row in rows_of(task, a.rows, a.per_task):
        values = advance(a.x, row * width)
        for i in range(0, width, LANES):
            x = load(values, i, width, 0.0) * factor
            store(values, i, width, cap * tanh(x / cap) if a.cap else x)


class _Gather(NamedTuple):
    x: FloatPointer
    indices: IntPointer
    out: FloatPointer
    width: int
    rows: int
    per_task: int


def gather_rows(x: Tensor, rows: Tensor, out: Tensor) -> Call:
    split = Split.of(out)
    return _gather_rows.call(_Gather(x, rows, out, out.shape[1], *split), split.tasks)


@kernel(_Gather)
def _gather_rows(call: Any, task: int, scratch: int) -> None:
    a = call[0]
    for row in rows_of(task, a.rows, a.per_task):
        if a.indices[row] >= 0:
            copy(advance(a.x, a.indices[row] * a.width), advance(a.out, row * a.width), a.width)


class _ScatterColumns(NamedTuple):
    x: FloatPointer
    columns: IntPointer
    out: FloatPointer
    width: int
    out_width: int


def scatter_columns(x: Tensor, columns: Tensor, out: Tensor) -> Call:
    arguments = _ScatterColumns(x, columns, out, x.shape[1], out.shape[1])
    return _scatter_columns.call(arguments, len(x))


@kernel(_ScatterColumns, common=False)
def _scatter_columns(call: Any, row: int, scratch: int) -> None:
    a = call[0]
    for i in range(a.width):
        a.out[row * a.out_width + a.columns[i]] = a.x[row * a.width + i]


class _AllFinite(NamedTuple):
    bits: IntPointer
    out: IntPointer
    width: int
    rows: int
    per_task: int


def all_finite(x: Tensor, out: Tensor) -> Call:
    split = Split.of(x)
    return _all_finite.call(_AllFinite(x, out, x.shape[1], *split), split.tasks)


@kernel(_AllFinite)
def _all_finite(call: Any, task: int, scratch: int) -> None:
    a = call[0]
    for row in rows_of(task, a.rows, a.per_task):
        bits, carries = advance(a.bits, row * a.width), 0
        for i in range(a.width):
            carries |= (bits[i] & 0x7F800000) + 0x800000  # an exponent of all ones reaches bit 31
        a.out[row] = carries & 0x80000000 == 0


class _Gate(NamedTuple):
    gate: FloatPointer
    weight: FloatPointer
    x: FloatPointer
    norms: int
    eps: float
    width: int
    rows: int
    per_task: int


def gate(gates: Tensor, weight: Tensor | None, eps: float, x: Tensor) -> Call:
    """Build a call of `gated_norm` if there is a weight, and of `sigmoid_mul` if not."""
    norms, heads = weight is not None, x if weight is None else x.view(-1, len(weight))
    split = Split.of(heads)
    arguments = _Gate(gates, weight if norms else x, x, norms, eps, heads.shape[1], *split)
    return _gate.call(arguments, split.tasks)


@kernel(_Gate, common=False)
def _gate(call: Any, task: int, scratch: int) -> None:
    a = call[0]
    for row in rows_of(task, a.rows, a.per_task):
        x, gates = advance(a.x, row * a.width), advance(a.gate, row * a.width)
        if a.norms:
            normalise(x, a.weight, a.eps, a.width, x)
        for i in range(0, a.width, LANES):
            given = load(gates, i, a.width, 0.0)
            factor = given * sigmoid(given) if a.norms else sigmoid(given)
            store(x, i, a.width, load(x, i, a.width, 0.0) * factor)
