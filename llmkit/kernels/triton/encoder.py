"""The row-wise kernels of encoders and pooling models. Block sizes never depend on the batch."""

import triton
import triton.language as tl
from torch import Tensor

from llmkit.checkpoint.spec import Activation
from llmkit.kernels.triton.launch import Call, await_inputs, call, jit, warps_for

_BLOCK = 1024
_POOLED_ROWS, _POOLED_COLUMNS = 16, 128


def add_rows(table: Tensor, rows: Tensor, x: Tensor) -> Call:
    grid = (len(x), triton.cdiv(x.shape[1], _BLOCK))
    return call(_add_rows, grid, table, rows, x, x.shape[1], BLOCK=_BLOCK)


@jit
def _add_rows(
    table: tl.tensor, indices: tl.tensor, x: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    await_inputs()
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    index, place = tl.load(indices + row).to(tl.int64), x + row * width + i
    term = tl.load(table + index * width + i, i < tl.where(index < 0, 0, width), 0.0)
    tl.store(place, tl.load(place, i < width, 0.0).to(tl.float32) + term, i < width)


def layer_norm(x: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor, eps: float) -> Call:
    rows, width = x.shape
    block = triton.next_power_of_2(width)
    arguments = (x, update, weight, bias, eps, width)
    return call(_layer_norm, (rows,), *arguments, BLOCK=block, num_warps=warps_for(block))


@jit
def _layer_norm(
    x: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    i = tl.arange(0, BLOCK)
    place, inside = tl.program_id(0).to(tl.int64) * width + i, i < width
    total = tl.load(x + place, inside, 0.0).to(tl.float32)
    if update is not None:
        total += tl.load(update + place, inside, 0.0).to(tl.float32)
    centred = tl.where(inside, total - tl.sum(total, 0) / width, 0.0)
    normal = centred * tl.rsqrt(tl.sum(centred * centred, 0) / width + eps)
    scaled = normal * tl.load(weight + i, inside, 0.0) + tl.load(bias + i, inside, 0.0)
    tl.store(x + place, scaled, inside)


def activate(x: Tensor, function: Activation) -> Call:
    grid = (len(x), triton.cdiv(x.shape[1], _BLOCK))
    return call(_activate, grid, x, x.shape[1], FUNCTION=function, BLOCK=_BLOCK)


@jit
def _activate(
    values: tl.tensor, width: tl.tensor, FUNCTION: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    await_inputs()
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    place = values + tl.program_id(0).to(tl.int64) * width + i
    x = tl.load(place, i < width, 0.0).to(tl.float32)
    if FUNCTION == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif FUNCTION == "gelu_tanh":
        y = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    elif FUNCTION == "relu":
        y = tl.where(x < 0, 0.0, x)  # unlike a maximum, this keeps a NaN
    else:
        y = 2 / (1 + tl.exp(-2 * x)) - 1
    tl.store(place, y, i < width)


def pool(x: Tensor, firsts: Tensor, lasts: Tensor, takes_max: bool, out: Tensor) -> Call:
    grid = (len(out), triton.cdiv(x.shape[1], _POOLED_COLUMNS))
    sizes = {"ROWS": _POOLED_ROWS, "BLOCK": _POOLED_COLUMNS}
    return call(_pool, grid, x, firsts, lasts, out, x.shape[1], MAX=takes_max, **sizes)


@jit
def _pool(
    x: tl.tensor,
    firsts: tl.tensor,
    lasts: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    MAX: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    index, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    first = tl.load(firsts + index)
    count = tl.load(lasts + index) + 1 - first
    neutral: tl.constexpr = -float("inf") if MAX else 0.0
    partial = tl.full((ROWS, BLOCK), neutral, tl.float32)
    for start in range(0, count, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        inside = (row < count) & (i[None, :] < width)
        tile = tl.load(x + (first + row).to(tl.int64) * width + i[None, :], inside, 0.0)
        wide = tl.where(inside, tile.to(tl.float32), neutral)
        partial = tl.maximum(partial, wide) if MAX else partial + wide
    result = tl.max(partial, 0) if MAX else tl.sum(partial, 0) / count
    tl.store(out + index * width + i, result, i < width)
