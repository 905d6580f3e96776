"""Matrix multiplication with dense, quantized and expert weights.

A narrow matrix has too few tiles to fill the device, so its inputs are divided into parts
(split-K). The parts depend only on the matrix, and are added from first to last. A small batch
gives each part its own program, and a large one runs them in turn.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from llmkit.kernels.codes import LARGEST_FP8
from llmkit.kernels.operands import Experts, Matrix, Routes
from llmkit.kernels.triton.codes import WORD_INPUTS
from llmkit.kernels.triton.launch import Call, await_inputs, call, jit, warps_for
from llmkit.kernels.triton.products import sum_of_parts
from llmkit.kernels.triton.tiles import Method, Schedule

_BAND = tl.constexpr(8)  # row tiles that run side by side, and so share weights in the L2 cache
_LARGEST_FP8 = tl.constexpr(LARGEST_FP8)


class Activations(NamedTuple):
    """A matmul's input. In FP8, each row has a scale."""

    values: Tensor
    scales: Tensor | None = None


class PartialSums(NamedTuple):
    """The split-K workspace."""

    sums: Tensor
    arrivals: Tensor  # a count for each tile, which is zero between launches


Workspace = Callable[[int, int], PartialSums]  # takes the number of tiles, and of floats


def linear(
    x: Activations, matrix: Matrix, out: Tensor, schedule: Schedule, workspace: Workspace
) -> Call:
    """If `out` is half as wide as the matrix, the product is gated."""
    tile = schedule.tile
    tiles = triton.cdiv(len(out), tile.rows) * triton.cdiv(matrix.outputs, tile.columns)
    grid, parts = _parts(tiles, matrix, schedule, workspace)
    return call(
        _linear,
        grid,
        matrix.bias,
        out,
        *out.shape,
        **parts,
        **_operands(x, matrix, schedule),
        GATED=out.shape[1] < matrix.outputs,
    )


def expert_linear(
    x: Activations,
    experts: Experts,
    routes: Routes,
    out: Tensor,
    schedule: Schedule,
    workspace: Workspace,
) -> Call:
    tile = schedule.tile
    most_down = min(len(out), len(out) // tile.rows + experts.count)
    tiles = most_down * triton.cdiv(experts.outputs, tile.columns)
    grid, parts = _parts(tiles, experts.matrix, schedule, workspace)
    return call(
        _expert_linear,
        grid,
        out,
        routes.order,
        routes.bounds,
        experts.count,
        experts.stride,
        out.shape[1],
        **parts,
        **_operands(x, experts.matrix, schedule),
        REPEATS=len(out) // len(x.values),
        EXPERTS=triton.next_power_of_2(experts.count),
        GATED=out.shape[1] < experts.outputs,
    )


def _parts(
    tiles: int, matrix: Matrix, schedule: Schedule, workspace: Workspace
) -> tuple[tuple[int, int], dict[str, Any]]:
    """Return the grid, and the arguments for `sum_of_parts`."""
    parts = triton.cdiv(matrix.inputs, schedule.part_inputs)
    options = {"sums": None, "arrivals": None, "part_inputs": schedule.part_inputs, "PARTS": parts}
    if not schedule.is_split:
        return (tiles, 1), options
    floats = tiles * parts * schedule.tile.rows * schedule.tile.columns
    return (tiles, parts), options | workspace(tiles, floats)._asdict()


def _operands(x: Activations, matrix: Matrix, schedule: Schedule) -> dict[str, Any]:
    method, tile = schedule.method, schedule.tile
    groups, weights = matrix.groups, matrix.data
    code, group, lead = groups.coding[:3] if groups else ("", 0, 0)
    code, span = code.removesuffix("_zeros"), 0
    if code:
        # The furthest into a quantization group that a step along K can begin.
        latest = group - math.gcd(group, lead, tile.depth)
        span = triton.cdiv(latest + tile.depth, group)
    if method == Method.PAIRS and span > 1:
        span = tile.depth // WORD_INPUTS
    if groups and groups.coding.has_nibbles:
        weights = weights.view(torch.int32)
    elif method == Method.FP8:
        weights = weights.view(torch.float8_e4m3fn)
    return {
        "x": x.values,
        "row_scales": x.scales,
        "weights": weights,
        "scales": groups and groups.scales,
        "zeros": groups and groups.zeros,
        "factors": groups and groups.factors,
        "inputs": matrix.inputs,
        "row_stride": weights.stride(0),
        "group_stride": groups.scales.stride(0) if groups else 0,
        "LEAD": lead,
        "ROWS": tile.rows,
        "COLUMNS": tile.columns,
        "DEPTH": tile.depth,
        "WHOLE_DEPTH": matrix.inputs % tile.depth == 0,
        "CODE": code,
        "METHOD": method.value,
        "GROUP": group,
        "SPAN": span,
        "IN_HALVES": tile.in_halves,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        "maxnreg": 255,  # otherwise ptxas may spill a few, to fit one more program
    }


@jit
def _linear(
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    sums: tl.tensor,
    arrivals: tl.tensor,
    part_inputs: tl.tensor,
    x: tl.tensor,
    row_scales: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    factors: tl.tensor,
    inputs: tl.tensor,
    row_stride: tl.tensor,
    group_stride: tl.tensor,
    LEAD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    WHOLE_DEPTH: tl.constexpr,
    CODE: tl.constexpr,
    METHOD: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    IN_HALVES: tl.constexpr,
    PARTS: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    await_inputs()
    tile, per_band = tl.program_id(0), _BAND * tl.cdiv(outputs, COLUMNS >> GATED)
    band, within = tile // per_band, tile % per_band
    height = tl.minimum(tl.cdiv(rows, ROWS) - band * _BAND, _BAND)
    row = (band * _BAND + within % height) * ROWS + tl.arange(0, ROWS)
    line = _weight_rows(within // height, outputs, COLUMNS, GATED)
    activations = (x, row, row < rows, inputs)
    matrix = (weights, line, row_stride, group_stride, LEAD)
    total, is_whole = sum_of_parts(
        activations, matrix, scales, zeros, sums, arrivals, part_inputs,
        DEPTH, WHOLE_DEPTH, CODE, METHOD, GROUP, SPAN, IN_HALVES, PARTS,
    )  # fmt: skip
    if is_whole:
        if row_scales is not None:
            total *= tl.load(row_scales + row, row < rows, 0.0)[None, :]
        if factors is not None:
            total *= tl.load(factors + line)[:, None]
        if bias is not None:
            total += tl.load(bias + line)[:, None]
        _store(total, out, row, row < rows, within // height, outputs, GATED)


@jit
def _expert_linear(
    out: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    outputs: tl.tensor,
    sums: tl.tensor,
    arrivals: tl.tensor,
    part_inputs: tl.tensor,
    x: tl.tensor,
    row_scales: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    factors: tl.tensor,
    inputs: tl.tensor,
    row_stride: tl.tensor,
    group_stride: tl.tensor,
    LEAD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    WHOLE_DEPTH: tl.constexpr,
    CODE: tl.constexpr,
    METHOD: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    IN_HALVES: tl.constexpr,
    PARTS: tl.constexpr,
    REPEATS: tl.constexpr,
    EXPERTS: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    await_inputs()
    across, i = tl.cdiv(outputs, COLUMNS >> GATED), tl.arange(0, EXPERTS)
    tile = tl.program_id(0) // across
    sizes = tl.load(bounds + i + 1, i < count, 0) - tl.load(bounds + i, i < count, 0)
    tile_counts = tl.cdiv(sizes, ROWS)
    before = tl.cumsum(tile_counts, 0) <= tile
    expert = tl.sum(before.to(tl.int32), 0)
    if expert >= count:
        return
    top = tl.load(bounds + expert) + (tile - tl.sum(tl.where(before, tile_counts, 0), 0)) * ROWS
    place = top + tl.arange(0, ROWS)
    real_row = place < tl.load(bounds + expert + 1)
    choice = tl.load(order + place, real_row, 0)
    activations = (x, choice // REPEATS, real_row, inputs)
    line = expert * stride + _weight_rows(tl.program_id(0) % across, outputs, COLUMNS, GATED)
    matrix = (weights, line, row_stride, group_stride, LEAD)
    total, is_whole = sum_of_parts(
        activations, matrix, scales, zeros, sums, arrivals, part_inputs,
        DEPTH, WHOLE_DEPTH, CODE, METHOD, GROUP, SPAN, IN_HALVES, PARTS,
    )  # fmt: skip
    if is_whole:
        if row_scales is not None:
            total *= tl.load(row_scales + choice // REPEATS, real_row, 0.0)[None, :]
        if factors is not None:
            total *= tl.load(factors + line)[:, None]
        _store(total, out, choice, real_row, tl.program_id(0) % across, outputs, GATED)


@jit
def _weight_rows(
    index: tl.tensor, outputs: tl.tensor, COLUMNS: tl.constexpr, GATED: tl.constexpr
) -> tl.tensor:
    """The rows of the matrix for a tile. Past the last output, they repeat it.

    Gate and up rows alternate in eights, which puts an output's two sums in the same thread.
    """
    i = tl.arange(0, COLUMNS)
    if GATED:
        column = index * (COLUMNS // 2) + i // 16 * 8 + i % 8
        return tl.minimum(column, outputs - 1) + i // 8 % 2 * outputs
    else:
        return tl.minimum(index * COLUMNS + i, outputs - 1)


@jit
def _store(
    total: tl.tensor,
    out: tl.tensor,
    row: tl.tensor,
    real_row: tl.tensor,
    index: tl.tensor,
    outputs: tl.tensor,
    GATED: tl.constexpr,
) -> None:
    COLUMNS: tl.constexpr = total.shape[0] >> GATED
    if GATED:
        pairs = tl.reshape(total, (COLUMNS // 8, 2, 8, row.shape[0]))
        gate, up = tl.split(tl.permute(pairs, (0, 2, 3, 1)))
        result = tl.reshape(gate / (1 + tl.exp(-gate)) * up, (COLUMNS, row.shape[0]))
    else:
        result = total
    column = index * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    places = out + row.to(tl.int64)[None, :] * outputs + column
    tl.store(places, result, real_row[None, :] & (column < outputs))


def round_to_fp8(x: Tensor, out: Activations) -> Call:
    rows, width = x.shape
    block = triton.next_power_of_2(width)
    return call(_round_to_fp8, (rows,), x, *out, width, BLOCK=block, num_warps=warps_for(block))


@jit
def _round_to_fp8(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    await_inputs()
    row, i = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    given = tl.load(x + row * width + i, i < width, 0.0).to(tl.float32)
    largest = tl.maximum(tl.max(tl.abs(given), 0), 1e-30)
    tl.store(scales + row, tl.div_rn(largest, _LARGEST_FP8))
    scaled = given * tl.div_rn(_LARGEST_FP8, largest)
    tl.store(values + row * width + i, scaled.to(tl.float8e4nv), i < width)
