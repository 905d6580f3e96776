"""LoRA's two products: the shrink, `x @ A.T`, and the expand, which adds that times B.

Each slot's rows are divided into tiles, which the programs find from `LoraRows` on the device. As
in the other matmuls, weights are the left operand and at least 64 rows tall, so every tile uses the
same matrix instruction. The shrink's inputs are divided into parts by their number alone, and the
parts are added from first to last, whether one program has them all or each has its own.
"""

import itertools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from llmkit.kernels.operands import LoraRows, LoraWeights
from llmkit.kernels.triton.attention import SCRATCH_FLOATS
from llmkit.kernels.triton.launch import Call, Hardware, await_inputs, call, jit
from llmkit.kernels.triton.linear import Workspace

_LINES = tl.constexpr(64)  # rows of A in a block: the height of a matrix instruction
_COLUMNS = tl.constexpr(128)  # outputs in a tile of the expand
_RANKS = tl.constexpr(16)  # rows of B in a step of the expand
_FEW_ROWS = 256  # one of `ROW_CLASSES`, so that the warm-up reaches both tiles
_MOST_SPLIT_ROWS = 4096  # more have enough tiles to fill the device
_PART_UNIT = 256  # inputs: a multiple of every depth
_MOST_PARTS = 32
# Programs take further blocks and tiles in turn, so that a large `max_rank` or many slots do not
# launch many programs that find no work.
_MOST_BLOCKS = 4
_PROGRAMS = 8  # for each multiprocessor


class Tiling(NamedTuple):
    """Chooses the tiles and the grid from the number of rows."""

    hardware: Hardware
    one_tile: bool  # if set, every batch runs as the largest does

    def tile_rows(self, activations: Tensor) -> int:
        is_small = len(activations) <= _FEW_ROWS and not self.one_tile
        return 16 if is_small or activations.dtype == torch.float32 else 64

    def programs(self, rows: LoraRows, tile_rows: int, for_each_tile: int) -> int:
        """The grid's size along the tiles. Each tile gets `for_each_tile` programs."""
        filling = triton.cdiv(_PROGRAMS * self.hardware.multiprocessors, for_each_tile)
        wanted = max(triton.cdiv(len(rows.order), tile_rows), filling)
        return int(min(wanted, _most_tiles(rows, tile_rows)))


def _most_tiles(rows: LoraRows, tile_rows: int) -> int:
    return min(len(rows.order), len(rows.order) // tile_rows + len(rows.bounds) - 1)


def slot_operands(lora: LoraWeights, rows: LoraRows) -> dict[str, Any]:
    return {
        "order": rows.order,
        "bounds": rows.bounds,
        "ranks": lora.ranks,
        "slot_count": len(lora.ranks),
        "max_rank": lora.max_rank,
        "SLOTS": triton.next_power_of_2(len(lora.ranks)),
    }


def shrink(
    x: Tensor, lora: LoraWeights, rows: LoraRows, out: Tensor, tiling: Tiling, workspace: Workspace
) -> Call:
    inputs, lines, tile_rows = x.shape[1], lora.modules * lora.max_rank, tiling.tile_rows(x)
    part_inputs = triton.cdiv(inputs, _MOST_PARTS * _PART_UNIT) * _PART_UNIT
    parts, blocks = triton.cdiv(inputs, part_inputs), triton.cdiv(lines, _LINES.value)
    counts = _most_tiles(rows, tile_rows) * blocks
    floats = counts * parts * _LINES.value * tile_rows
    # The scratch must not grow, since the memory profile runs only the largest step.
    if tiling.one_tile or len(x) > _MOST_SPLIT_ROWS or floats > SCRATCH_FLOATS:
        parts, floats = 1, 0
    across = min(blocks, _MOST_BLOCKS)
    is_exact = x.dtype == torch.float32
    return call(
        _lora_shrink,
        (across, parts, tiling.programs(rows, tile_rows, across * parts)),
        x,
        lora.a,
        out,
        *workspace(counts, floats),
        inputs,
        part_inputs,
        x.stride(0),
        out.stride(0),
        **slot_operands(lora, rows),
        MODULES=lora.modules,
        ROWS=tile_rows,
        DEPTH=32 if is_exact else 128 if x.dtype == lora.a.dtype else 64,
        EXACT=is_exact,
        num_stages=2 if is_exact else 3,
        maxnreg=255,  # otherwise ptxas may spill a few, to fit one more program
    )


@jit
def _lora_shrink(
    x: tl.tensor,
    a: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    arrivals: tl.tensor,
    inputs: tl.tensor,
    part_inputs: tl.tensor,
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    ranks: tl.tensor,
    slot_count: tl.tensor,
    max_rank: tl.tensor,
    SLOTS: tl.constexpr,
    MODULES: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    EXACT: tl.constexpr,
) -> None:
    await_inputs()
    starts, ends, tile_counts = _load_slots(bounds, slot_count, SLOTS, ROWS)
    part, parts, lines = tl.program_id(1), tl.num_programs(1), MODULES * max_rank
    first = part * part_inputs
    end = tl.where(part == parts - 1, inputs, first + part_inputs)
    tiles = tl.sum(tile_counts, 0)
    # Values that were hoisted out of these loops would take registers from the inner one.
    for tile in tl.range(tl.program_id(2), tiles, tl.num_programs(2), disable_licm=True):
        slot, place, real_row = _find_tile(starts, ends, tile_counts, tile, ROWS)
        row = tl.load(order + place, real_row, 0).to(tl.int64)
        own_ranks, used = ranks + slot * MODULES, 0
        for module in tl.static_range(MODULES):
            used += tl.load(own_ranks + module)
        blocks = tl.cdiv(used, _LINES)
        for block in tl.range(tl.program_id(0), blocks, tl.num_programs(0), disable_licm=True):
            index = block * _LINES + tl.arange(0, _LINES)
            line, real_line = _lines_in_use(own_ranks, index, max_rank, MODULES), index < used
            total = _sum_over_inputs(
                a + (slot * lines + line) * inputs, real_line, x + row * x_stride, real_row,
                first, end, inputs, part_inputs, DEPTH, EXACT,
            )  # fmt: skip
            is_whole = parts == 1
            if parts > 1:
                own, left = tile * tl.cdiv(lines, _LINES) + block, used - block * _LINES
                total, is_whole = _add_parts(total, left, real_row, sums, arrivals, own)
            if is_whole:
                targets = out + row[None, :] * out_stride + line[:, None]
                tl.store(targets, total, real_line[:, None] & real_row[None, :])


@jit
def _lines_in_use(
    ranks: tl.tensor, index: tl.tensor, max_rank: tl.tensor, MODULES: tl.constexpr
) -> tl.tensor:
    """The rows of a slot's A, where `index` counts only those within their modules' ranks.

    So the modules of a small adapter share a block, and read `x` once.
    """
    line, used = index, 0
    for module in tl.static_range(1, MODULES):
        used += tl.load(ranks + module - 1)
        line = tl.where(index >= used, index - used + module * max_rank, line)
    return line


@jit
def _sum_over_inputs(
    lines: tl.tensor,
    real_line: tl.tensor,
    batch: tl.tensor,
    real_row: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    inputs: tl.tensor,
    part_inputs: tl.tensor,
    DEPTH: tl.constexpr,
    EXACT: tl.constexpr,
) -> tl.tensor:
    """Return [lines, rows]. One loop runs over all parts, so that loads stay in flight."""
    k = tl.arange(0, DEPTH)[None, :]
    total = tl.zeros((lines.shape[0], batch.shape[0]), tl.float32)
    term, left = total, part_inputs
    for done in range(first, end, DEPTH):
        inside = k < inputs - done
        weights = tl.load(lines[:, None] + k + done, real_line[:, None] & inside, 0.0)
        values = tl.load(batch[:, None] + k + done, real_row[:, None] & inside, 0.0)
        term = _multiply_add(weights, tl.trans(values), term, EXACT)
        left -= DEPTH
        if left == 0:
            total, term, left = total + term, tl.zeros(term.shape, tl.float32), part_inputs
    return total + term


@jit
def _add_parts(
    total: tl.tensor,
    lines: tl.tensor,
    real_row: tl.tensor,
    sums: tl.tensor,
    arrivals: tl.tensor,
    block: tl.tensor,
) -> tl.tensor:
    """Store this program's part. Return the sum of all parts, and whether it was the last."""
    ROWS: tl.constexpr = real_row.shape[0]
    parts, i = tl.num_programs(1), tl.arange(0, _LINES)[:, None]
    terms = sums + block * parts * _LINES * ROWS + (i + tl.arange(0, ROWS)[None, :] * _LINES)
    real = (i < tl.cdiv(lines, 4) * 4) & real_row[None, :]  # in fours, to move 16 bytes at a time
    tl.store(terms + tl.program_id(1) * _LINES * ROWS, total, real)
    tl.debug_barrier()
    is_last = tl.atomic_add(arrivals + block, 1, sem="acq_rel") == parts - 1
    if is_last:
        tl.store(arrivals + block, 0)
        total = tl.zeros(total.shape, tl.float32)
        # Only a small tile has the registers to load many parts at once.
        for part in tl.range(parts, loop_unroll_factor=8 if ROWS <= 16 else 1):
            total += tl.load(terms + part * _LINES * ROWS, real, 0.0, cache_modifier=".cg")
    return total, is_last


def expand(shrunk: Tensor, lora: LoraWeights, rows: LoraRows, out: Tensor, tiling: Tiling) -> Call:
    assert lora.modules <= 3, "the kernel has an argument for each module's end"
    widths = (end - start for start, end in itertools.pairwise(lora.bounds))
    across = sum(triton.cdiv(width, _COLUMNS.value) for width in widths)
    ends, tile_rows = (*lora.bounds[1:], *lora.bounds[-1:] * 2)[:3], tiling.tile_rows(out)
    return call(
        _lora_expand,
        (across, tiling.programs(rows, tile_rows, across)),
        shrunk,
        lora.b,
        out,
        *ends,
        shrunk.stride(0),
        out.stride(0),
        **slot_operands(lora, rows),
        MODULES=lora.modules,
        ROWS=tile_rows,
        EXACT=out.dtype == torch.float32,
        num_stages=3,
        maxnreg=255,
    )


@jit
def _lora_expand(
    shrunk: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    first_end: tl.tensor,
    second_end: tl.tensor,
    outputs: tl.tensor,
    shrunk_stride: tl.tensor,
    out_stride: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    ranks: tl.tensor,
    slot_count: tl.tensor,
    max_rank: tl.tensor,
    SLOTS: tl.constexpr,
    MODULES: tl.constexpr,
    ROWS: tl.constexpr,
    EXACT: tl.constexpr,
) -> None:
    await_inputs()
    starts, ends, tile_counts = _load_slots(bounds, slot_count, SLOTS, ROWS)
    module, column, real_column = _find_columns(first_end, second_end, outputs)
    k = tl.arange(0, _RANKS)
    for tile in range(tl.program_id(1), tl.sum(tile_counts, 0), tl.num_programs(1)):
        slot, place, real_row = _find_tile(starts, ends, tile_counts, tile, ROWS)
        row = tl.load(order + place, real_row, 0).to(tl.int64)
        rank = tl.load(ranks + slot * MODULES + module)
        if rank > 0:
            targets = out + row[None, :] * out_stride + column[:, None]
            real = real_column[:, None] & real_row[None, :]
            before = tl.load(targets, real, 0.0)
            lines = b + (slot * max_rank + k[None, :]) * outputs + column[:, None]
            batch = shrunk + row[None, :] * shrunk_stride + module * max_rank + k[:, None]
            total = tl.zeros((_COLUMNS, ROWS), tl.float32)
            for done in range(0, rank, _RANKS):
                inside = k < rank - done
                weights = tl.load(lines, real_column[:, None] & inside[None, :], 0.0)
                values = tl.load(batch + done, inside[:, None] & real_row[None, :], 0.0)
                total = _multiply_add(weights, values, total, EXACT)
                lines += _RANKS * outputs
            tl.store(targets, before.to(tl.float32) + total, real)


@jit
def _find_columns(first_end: tl.tensor, second_end: tl.tensor, outputs: tl.tensor) -> tl.tensor:
    """Return this program's module and its outputs there, with their mask."""
    index, second = tl.program_id(0), tl.cdiv(first_end, _COLUMNS)
    third = second + tl.cdiv(second_end - first_end, _COLUMNS)
    module = (index >= second).to(tl.int32) + (index >= third).to(tl.int32)
    index -= tl.where(module == 0, 0, tl.where(module == 1, second, third))
    start = tl.where(module == 0, 0, tl.where(module == 1, first_end, second_end))
    end = tl.where(module == 0, first_end, tl.where(module == 1, second_end, outputs))
    column = start + index * _COLUMNS + tl.arange(0, _COLUMNS)
    return module, column, column < end


@jit
def _load_slots(
    bounds: tl.tensor, slot_count: tl.tensor, SLOTS: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    """Return where each slot's rows start and end in `order`, and its number of tiles."""
    i = tl.arange(0, SLOTS)
    starts = tl.load(bounds + i, i < slot_count, 0)
    ends = tl.load(bounds + i + 1, i < slot_count, 0)
    return starts, ends, tl.cdiv(ends - starts, ROWS)


@jit
def _find_tile(
    starts: tl.tensor, ends: tl.tensor, tile_counts: tl.tensor, tile: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    """Return a tile's slot, in 64 bits, and its places in `order`, with their mask."""
    within = tile - (tl.cumsum(tile_counts, 0) - tile_counts)
    is_own = (within >= 0) & (within < tile_counts)
    slot = tl.sum(tl.where(is_own, tl.arange(0, starts.shape[0]), 0), 0)
    place = tl.sum(tl.where(is_own, starts + within * ROWS, 0), 0) + tl.arange(0, ROWS)
    return slot.to(tl.int64), place, place < tl.sum(tl.where(is_own, ends, 0), 0)


@jit
def _multiply_add(
    weights: tl.tensor, values: tl.tensor, total: tl.tensor, EXACT: tl.constexpr
) -> tl.tensor:
    """Return `total + weights @ values`. `EXACT` multiplies in float32, without tensor cores.

    Tensor cores take two operands of one 16-bit type. Any others are written as the sum of two
    bfloat16 numbers, which keeps 16 bits of precision and the range of float32.
    """
    if EXACT:
        total = tl.dot(weights.to(tl.float32), values.to(tl.float32), total, input_precision="ieee")
    elif weights.dtype == values.dtype and values.dtype != tl.float32:
        total = tl.dot(weights, values, total)
    else:
        high_weights, high_values = _to_bfloat16(weights), _to_bfloat16(values)
        total = tl.dot(high_weights, high_values, total)
        if values.dtype != tl.bfloat16:
            total = tl.dot(high_weights, _remainder(values, high_values), total)
        if weights.dtype != tl.bfloat16:
            total = tl.dot(_remainder(weights, high_weights), high_values, total)
    return total


@jit
def _to_bfloat16(x: tl.tensor) -> tl.tensor:
    return x if x.dtype == tl.bfloat16 else x.to(tl.float32).to(tl.bfloat16)


@jit
def _remainder(whole: tl.tensor, high: tl.tensor) -> tl.tensor:
    return (whole.to(tl.float32) - high.to(tl.float32)).to(tl.bfloat16)
