"""Kernels that work on one row at a time. Block sizes depend on the width, never on the batch."""

from typing import Literal

import triton
import triton.language as tl
from torch import Tensor

from llmkit.kernels.triton.launch import Call, await_inputs, call, jit, warps_for
from llmkit.kernels.triton.progress import Mark, write_mark

_BLOCK = 1024
_WIDEST = 8192


def rms_norm(
    x: Tensor, update: Tensor | None, weight: Tensor, eps: float, out: Tensor, mark: Mark
) -> Call:
    rows, width = x.shape
    block = triton.next_power_of_2(width)
    arguments = (x, update, weight, out, eps, width, *mark)
    return call(_rms_norm, (rows,), *arguments, BLOCK=block, num_warps=warps_for(block))


@jit
def _rms_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    width: tl.tensor,
    counts: tl.tensor,
    shown: tl.tensor,
    phase: tl.tensor,
    layer: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    i = tl.arange(0, BLOCK)
    place, inside = tl.program_id(0).to(tl.int64) * width + i, i < width
    x = tl.load(residual + place, inside, 0.0)
    if update is not None:
        x = (x.to(tl.float32) + tl.load(update + place, inside, 0.0).to(tl.float32)).to(x.dtype)
        tl.store(residual + place, x, inside)
    wide = x.to(tl.float32)
    scale = tl.rsqrt(tl.sum(wide * wide, 0) / width + eps)
    tl.store(out + place, wide * scale * tl.load(weight + i, inside, 0.0), inside)
    if tl.program_id(0) == 0:
        write_mark(counts, shown, phase, layer, 0)


def combine(
    operation: Literal["silu_mul", "gelu_mul", "add"], x: Tensor, y: Tensor | None, out: Tensor
) -> Call:
    """Each of the three tensors may be some of a wider tensor's columns."""
    rows, width = out.shape
    strides = (x.stride(0), None if y is None else y.stride(0), out.stride(0))
    grid = (rows, triton.cdiv(width, _BLOCK))
    return call(_combine, grid, x, y, out, *strides, width, OPERATION=operation, BLOCK=_BLOCK)


@jit
def _combine(
    xs: tl.tensor,
    ys: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    y_stride: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    OPERATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(xs + row * x_stride + i, i < width, 0.0).to(tl.float32)
    if ys is not None:
        y = tl.load(ys + row * y_stride + i, i < width, 0.0).to(tl.float32)
        if OPERATION == "silu_mul":
            x = x / (1 + tl.exp(-x)) * y
        elif OPERATION == "gelu_mul":
            x = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x))) * y
        else:
            x += y
    tl.store(out + row * out_stride + i, x, i < width)


def gather_rows(x: Tensor, rows: Tensor, out: Tensor) -> Call:
    grid = (len(out), triton.cdiv(out.shape[1], _BLOCK))
    return call(_gather_rows, grid, x, rows, out, out.shape[1], BLOCK=_BLOCK)


@jit
def _gather_rows(
    x: tl.tensor, indices: tl.tensor, out: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    await_inputs()
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = tl.load(indices + row).to(tl.int64)
    inside = i < tl.where(source >= 0, width, 0)
    tl.store(out + row * width + i, tl.load(x + source * width + i, inside), inside)


def scatter_columns(x: Tensor, columns: Tensor, out: Tensor) -> Call:
    grid = (len(x), triton.cdiv(x.shape[1], _BLOCK))
    return call(_scatter_columns, grid, x, columns, out, x.shape[1], out.shape[1], BLOCK=_BLOCK)


@jit
def _scatter_columns(
    x: tl.tensor,
    columns: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    out_width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + row * width + i, i < width)
    tl.store(out + row * out_width + tl.load(columns + i, i < width, 0), values, i < width)


def row_options(width: int) -> dict[str, int]:
    """Launch options for a kernel in which one program loops over a whole row."""
    block = min(triton.next_power_of_2(width), _WIDEST)
    return {"BLOCK": block, "num_warps": warps_for(block)}


def all_finite(x: Tensor, out: Tensor) -> Call:
    return call(_all_finite, (len(x),), x, out, x.shape[1], **row_options(x.shape[1]))


@jit
def _all_finite(x: tl.tensor, out: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    finite = tl.full((BLOCK,), 1, tl.int32)
    for start in range(0, width, BLOCK):
        i = start + tl.arange(0, BLOCK)
        values = tl.load(x + row * width + i, i < width, 0.0).to(tl.float32)
        finite &= (tl.abs(values) < float("inf")).to(tl.int32)
    tl.store(out + row, tl.min(finite, 0))


def add_in_order(terms: Tensor, out: Tensor) -> Call:
    count, size = terms.shape
    grid = (triton.cdiv(size, _BLOCK),)
    return call(_add_in_order, grid, terms, out, size, COUNT=count, BLOCK=_BLOCK)


@jit
def _add_in_order(
    terms: tl.tensor, out: tl.tensor, size: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    await_inputs()
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    term = terms + i
    total = tl.load(term, i < size).to(tl.float32)
    for _ in tl.static_range(1, COUNT):
        term += size
        total += tl.load(term, i < size).to(tl.float32)
    tl.store(out + i, total, i < size)


def gate(gates: Tensor, weight: Tensor | None, eps: float, x: Tensor) -> Call:
    """Build a call of `gated_norm` if there is a weight, and of `sigmoid_mul` if not."""
    rows, width = x.shape
    size = width if weight is None else len(weight)
    block = triton.next_power_of_2(size)
    arguments = (gates, weight, x, eps, size)
    return call(_gate, (rows, width // size), *arguments, BLOCK=block, num_warps=warps_for(block))


@jit
def _gate(
    gates: tl.tensor,
    weight: tl.tensor,
    x: tl.tensor,
    eps: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    i = tl.arange(0, BLOCK)
    place = (tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * width + i
    values = tl.load(x + place, i < width, 0.0).to(tl.float32)
    given = tl.load(gates + place, i < width, 0.0).to(tl.float32)
    if weight is not None:
        values *= tl.rsqrt(tl.sum(values * values, 0) / width + eps)
        values *= tl.load(weight + i, i < width, 0.0) * given
    tl.store(x + place, values / (1 + tl.exp(-given)), i < width)


def scale(x: Tensor, factor: float, cap: float | None) -> Call:
    rows, width = x.shape
    return call(_scale, (rows, triton.cdiv(width, _BLOCK)), x, factor, cap, width, BLOCK=_BLOCK)


@jit
def _scale(
    values: tl.tensor, factor: tl.tensor, cap: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    await_inputs()
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    place = values + tl.program_id(0).to(tl.int64) * width + i
    x = tl.load(place, i < width, 0.0).to(tl.float32) * factor
    if cap is not None:
        x = cap * (2 / (1 + tl.exp(-2 * x / cap)) - 1)
    tl.store(place, x, i < width)


def clamped_swiglu(gate_up: Tensor, alpha: float, limit: float, out: Tensor) -> Call:
    rows, width = out.shape
    grid = (rows, triton.cdiv(width, _BLOCK))
    return call(_clamped_swiglu, grid, gate_up, out, alpha, limit, width, BLOCK=_BLOCK)


@jit
def _clamped_swiglu(
    gate_up: tl.tensor,
    out: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_up + 2 * row * width + i, i < width, 0.0).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * width + i, i < width, 0.0).to(tl.float32)
    gate = tl.where(gate > limit, limit, gate)  # unlike a minimum, this keeps a NaN
    up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    tl.store(out + row * width + i, gate / (1 + tl.exp(-alpha * gate)) * (up + 1), i < width)
