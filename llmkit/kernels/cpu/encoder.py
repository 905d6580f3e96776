"""The row-wise kernels of encoders and pooling models."""

import math
from typing import Any, NamedTuple, get_args

from torch import Tensor

from llmkit.checkpoint.spec import Activation
from llmkit.kernels.cpu.elementwise import Split, gelu_tanh, rows_of, tanh
from llmkit.kernels.cpu.native import Call, FloatPointer, IntPointer, inlined, kernel
from llmkit.kernels.cpu.vector import (
    LANES,
    advance,
    exp,
    fma,
    lane_sum,
    load,
    maximum,
    splat,
    store,
)

_ACTIVATIONS = get_args(Activation)
_GELU, _GELU_TANH, _RELU = map(_ACTIVATIONS.index, ("gelu", "gelu_tanh", "relu"))


class _AddRows(NamedTuple):
    table: FloatPointer
    indices: IntPointer
    x: FloatPointer
    width: int
    rows: int
    per_task: int


def add_rows(table: Tensor, rows: Tensor, x: Tensor) -> Call:
    split = Split.of(x)
    return _add_rows.call(_AddRows(table, rows, x, x.shape[1], *split), split.tasks)


@kernel(_AddRows, common=False)
def _add_rows(call: Any, task: int, scratch: int) -> None:
    a = call[0]
    width = a.width
    for row in rows_of(task, a.rows, a.per_task):
        x, term = advance(a.x, row * width), advance(a.table, a.indices[row] * width)
        for i in range(0, width if a.indices[row] >= 0 else 0, LANES):
            store(x, i, width, load(x, i, width, 0.0) + load(term, i, width, 0.0))


class _LayerNorm(NamedTuple):
    x: FloatPointer
    update: FloatPointer
    weight: FloatPointer
    bias: FloatPointer
    adds: int
    eps: float
    width: int
    rows: int
    per_task: int


def layer_norm(x: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor, eps: float) -> Call:
    split, adds = Split.of(x), update is not None
    arguments = _LayerNorm(x, update if adds else x, weight, bias, adds, eps, x.shape[1], *split)
    return _layer_norm.call(arguments, split.tasks)


@kernel(_LayerNorm, common=False)
def _layer_norm(call: Any, task: int, scratch: int) -> None:
    a = call[0]
    width = a.width
    for row in rows_of(task, a.rows, a.per_task):
        x, update = advance(a.x, row * width), advance(a.update, row * width)
        total, squares = splat(0.0), splat(0.0)
        for i in range(0, width, LANES):
            value = load(x, i, width, 0.0)
            if a.adds:
                value += load(update, i, width, 0.0)
                store(x, i, width, value)
            total += value
        mean = lane_sum(total) / width
        for i in range(0, width, LANES):
            centred = load(x, i, width, mean) - splat(mean)
            squares = fma(centred, centred, squares)
        scale = splat(1.0 / math.sqrt(lane_sum(squares) / width + a.eps))
        for i in range(0, width, LANES):
            normal = (load(x, i, width, 0.0) - splat(mean)) * scale
            weight, bias = load(a.weight, i, width, 0.0), load(a.bias, i, width, 0.0)
            store(x, i, width, fma(normal, weight, bias))


class _Activate(NamedTuple):
    x: FloatPointer
    function: int
    width: int
    rows: int
    per_task: int


def activate(x: Tensor, function: Activation) -> Call:
    split = Split.of(x)
    arguments = _Activate(x, _ACTIVATIONS.index(function), x.shape[1], *split)
    return _activate.call(arguments, split.tasks)


@kernel(_Activate, common=False)
def _activate(call: Any, task: int, scratch: int) -> None:
    a = call[0]
    width, zero = a.width, splat(0.0)
    for row in rows_of(task, a.rows, a.per_task):
        values = advance(a.x, row * width)
        for i in range(0, width, LANES):
            x = load(values, i, width, 0.0)
            if a.function == _GELU:
                y = _gelu(x)
            elif a.function == _GELU_TANH:
                y = gelu_tanh(x)
            elif a.function == _RELU:
                y = maximum(zero, x)
            else:
                y = tanh(x)
            store(values, i, width, y)


@inlined
def _gelu(x: Any) -> Any:
    """max(x, 0) - |x| * erfc(|x| / sqrt(2)) / 2.

    erfc is formula 7.1.26 of Abramowitz and Stegun, whose error is below 1.5e-7.
    """
    size = maximum(splat(0.0) - x, x)
    t = splat(1.0) / fma(size, splat(0.3275911 * 0.5**0.5), splat(1.0))
    series = fma(splat(1.061405429), t, splat(-1.453152027))
    series = fma(series, t, splat(1.421413741))
    series = fma(series, t, splat(-0.284496736))
    series = fma(series, t, splat(0.254829592))
    half = splat(-0.5) * size
    return fma(series * t * half, exp(half * size), maximum(splat(0.0), x))


class _Pool(NamedTuple):
    x: FloatPointer
    firsts: IntPointer
    lasts: IntPointer
    out: FloatPointer
    takes_max: int
    width: int


def pool(x: Tensor, firsts: Tensor, lasts: Tensor, takes_max: bool, out: Tensor) -> Call:
    return _pool.call(_Pool(x, firsts, lasts, out, takes_max, x.shape[1]), len(out))


@kernel(_Pool, common=False)
def _pool(call: Any, task: int, scratch: int) -> None:
    a = call[0]
    width, first, last = a.width, a.firsts[task], a.lasts[task]
    out, count = advance(a.out, task * width), 1 if a.takes_max else last + 1 - first
    for i in range(0, width, LANES):
        result = load(advance(a.x, first * width), i, width, 0.0)
        for row in range(first + 1, last + 1):
            value = load(advance(a.x, row * width), i, width, 0.0)
            result = maximum(result, value) if a.takes_max else result + value
        store(out, i, width, result / splat(count))
