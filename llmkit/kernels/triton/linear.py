"""Matrix multiplication with dense, quantized and expert weights, and embedding lookup."""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from llmkit.kernels.operands import Batch, Experts, Matrix, Routes
from llmkit.kernels.triton.codes import coded_product
from llmkit.kernels.triton.launch import Call, call, jit
from llmkit.kernels.triton.tiles import DEPTH_BYTES, Tile

_BAND = tl.constexpr(8)  # row tiles that run side by side, and so share weights in the L2 cache
_EMBED_BLOCK = 1024


def linear(x: Tensor, matrix: Matrix, out: Tensor, tile: Tile) -> Call:
    grid = (triton.cdiv(len(x), tile.rows) * triton.cdiv(matrix.outputs, tile.columns),)
    tensors = (x, matrix.data, matrix.bias, out)
    sizes = (*out.shape, matrix.inputs)
    return call(_linear, grid, *tensors, *sizes, *_groups(matrix), **_options(x, matrix, tile))


def expert_linear(x: Tensor, experts: Experts, routes: Routes, out: Tensor, tile: Tile) -> Call:
    most_tiles = min(len(out), len(out) // tile.rows + experts.count)
    return call(
        _expert_linear,
        (most_tiles * triton.cdiv(experts.outputs, tile.columns),),
        x,
        experts.matrix.data,
        out,
        routes.order,
        routes.bounds,
        experts.count,
        experts.stride,
        experts.outputs,
        experts.matrix.inputs,
        *_groups(experts.matrix),
        REPEATS=len(out) // len(x),
        EXPERTS=triton.next_power_of_2(experts.count),
        **_options(x, experts.matrix, tile),
    )


def _groups(matrix: Matrix) -> tuple[Any, ...]:
    if not (groups := matrix.groups):
        return (None,) * 5
    strides = (matrix.data.stride(0), groups.scales.stride(0))
    return groups.scales, groups.zeros, *strides, groups.coding.lead


def _options(x: Tensor, matrix: Matrix, tile: Tile) -> dict[str, Any]:
    depth = DEPTH_BYTES // x.element_size()
    code, group, lead = matrix.groups.coding if matrix.groups else ("", 0, 0)
    # The furthest into a quantization group that a step along K can begin.
    latest = group - math.gcd(group, lead, depth)
    return {
        "ROWS": tile.rows,
        "COLUMNS": tile.columns,
        "DEPTH": depth,
        "WHOLE_DEPTH": x.shape[1] % depth == 0,
        "CODE": code,
        "GROUP": group,
        "SPAN": triton.cdiv(latest + depth, group) if code else 0,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }


@jit
def _linear(
    x: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_bytes: tl.tensor,
    group_stride: tl.tensor,
    lead: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    WHOLE_DEPTH: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    per_band = _BAND * tl.cdiv(outputs, COLUMNS)
    band, within = tl.program_id(0) // per_band, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(rows, ROWS) - band * _BAND, _BAND)
    row = (band * _BAND + within % height) * ROWS + tl.arange(0, ROWS)[:, None]
    column = within // height * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    real_row, real_column = row < rows, column < outputs
    if scales is None:
        total = _product(x, row, real_row, weights, column, real_column, inputs, DEPTH, WHOLE_DEPTH)
    else:
        total = coded_product(
            (x, row, real_row, inputs),
            (weights, column, real_column, row_bytes),
            (scales, group_stride, lead),
            zeros,
            DEPTH,
            WHOLE_DEPTH,
            CODE,
            GROUP,
            SPAN,
        )
    if bias is not None:
        total += tl.load(bias + column, real_column, 0.0)
    tl.store(out + row.to(tl.int64) * outputs + column, total, real_row & real_column)


@jit
def _expert_linear(
    x: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_bytes: tl.tensor,
    group_stride: tl.tensor,
    lead: tl.tensor,
    REPEATS: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    WHOLE_DEPTH: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    across, i = tl.cdiv(outputs, COLUMNS), tl.arange(0, EXPERTS)
    tile = tl.program_id(0) // across
    sizes = tl.load(bounds + i + 1, i < count, 0) - tl.load(bounds + i, i < count, 0)
    tile_counts = tl.cdiv(sizes, ROWS)
    before = tl.cumsum(tile_counts, 0) <= tile
    expert = tl.sum(before.to(tl.int32), 0)
    if expert >= count:
        return
    top = tl.load(bounds + expert) + (tile - tl.sum(tl.where(before, tile_counts, 0), 0)) * ROWS
    place = top + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    real_row, real_column = place < tl.load(bounds + expert + 1), column < outputs
    choice = tl.load(order + place, real_row, 0)
    row, line = choice // REPEATS, expert * stride + column
    if scales is None:
        total = _product(x, row, real_row, weights, line, real_column, inputs, DEPTH, WHOLE_DEPTH)
    else:
        total = coded_product(
            (x, row, real_row, inputs),
            (weights, line, real_column, row_bytes),
            (scales, group_stride, lead),
            zeros,
            DEPTH,
            WHOLE_DEPTH,
            CODE,
            GROUP,
            SPAN,
        )
    tl.store(out + choice.to(tl.int64) * outputs + column, total, real_row & real_column)


@jit
def _product(
    x: tl.tensor,
    row: tl.tensor,
    real_row: tl.tensor,
    weights: tl.tensor,
    column: tl.tensor,
    real_column: tl.tensor,
    inputs: tl.tensor,
    DEPTH: tl.constexpr,
    WHOLE_DEPTH: tl.constexpr,
) -> tl.tensor:
    k = tl.arange(0, DEPTH)
    left = x + row.to(tl.int64) * inputs + k[None, :]
    right = weights + column.to(tl.int64) * inputs + k[:, None]
    total = tl.zeros((row.shape[0], column.shape[1]), tl.float32)
    for done in range(0, inputs, DEPTH):
        if WHOLE_DEPTH:
            a, b = tl.load(left, real_row, 0.0), tl.load(right, real_column, 0.0)
        else:
            a = tl.load(left, real_row & (k[None, :] < inputs - done), 0.0)
            b = tl.load(right, real_column & (k[:, None] < inputs - done), 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
        left += DEPTH
        right += DEPTH
    return total


def embed(table: Matrix, first_token: int, batch: Batch, out: Tensor) -> Call:
    return call(
        _embed,
        (len(out), triton.cdiv(table.inputs, _EMBED_BLOCK)),
        table.data,
        table.groups.scales if table.groups else None,
        batch.history,
        batch.slots,
        batch.positions,
        out,
        first_token,
        table.outputs,
        table.inputs,
        batch.history.stride(0),
        table.groups.scales.stride(0) if table.groups else None,
        GROUP=table.groups.coding.group if table.groups else 0,
        BLOCK=_EMBED_BLOCK,
    )


@jit
def _embed(
    table: tl.tensor,
    scales: tl.tensor,
    history: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    first_token: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    history_stride: tl.tensor,
    group_stride: tl.tensor,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    place = tl.load(slots + row).to(tl.int64) * history_stride + tl.load(positions + row)
    token = tl.load(history + place).to(tl.int64) - first_token
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    found = tl.where((token >= 0) & (token < tokens), width, 0)
    values = tl.load(table + token * width + i, i < found, 0)
    if scales is not None:
        scale = tl.load(scales + i // GROUP * group_stride + token, i < found, 0.0)
        values = values.to(tl.int8, bitcast=True).to(tl.float32) * scale
    tl.store(out + row * width + i, values, i < width)
