"""Divides a step's attention into work, on the device, from the requests' real lengths.

A span with few rows for its context is split: each of its segments is a task, and each of its rows
needs a join. Any other span is divided into tiles of rows, which go through all of their segments.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from llmkit.kernels.operands import Batch
from llmkit.kernels.triton.launch import Call, await_inputs, call, jit

SEGMENT = tl.constexpr(256)
FIELDS = tl.constexpr(8)  # the room for an entry of a list
_MOST_SPLIT_ROWS = tl.constexpr(128)  # of one span
_BLOCK = tl.constexpr(512)


class Plan(NamedTuple):
    """Three lists. The first field of each holds its length, and its entries follow."""

    tiles: Tensor  # first row, rows, first position, block table
    tasks: (
        Tensor  # the same, then: segment, the first row's partial, partials from a row to the next
    )
    joins: Tensor  # row, first partial, partials


class Division(NamedTuple):
    """All that a plan depends on, besides the batch."""

    window: int
    tile_rows: int
    task_rows: int
    capacity: int  # how many partials (a row's results for one segment) fit in the scratch memory
    bidirectional: bool = False


def make_plan(batch: Batch, division: Division) -> tuple[Plan, Call]:
    rows, span_count = len(batch.positions), len(batch.bounds) - 1
    lengths = (rows, min(division.capacity, rows * most_segments(batch)), rows)
    device = batch.positions.device
    plan = Plan(
        *(torch.empty((n + 1, FIELDS.value), dtype=torch.int32, device=device) for n in lengths)
    )
    return plan, call(
        _plan,
        (span_count,),
        *plan,
        batch.bounds,
        batch.positions,
        batch.last_seen if division.bidirectional else None,
        batch.tables,
        division.capacity,
        WINDOW=division.window,
        TILE_ROWS=division.tile_rows,
        TASK_ROWS=division.task_rows,
    )


def most_segments(batch: Batch) -> int:
    return int(triton.cdiv(batch.history.shape[1], SEGMENT.value))


def splits_every_span(batch: Batch, division: Division) -> bool:
    """Whether no batch of this many rows can have a tile."""
    rows = len(batch.positions)
    return rows <= division.task_rows and rows * most_segments(batch) <= division.capacity


@jit
def _plan(
    tiles: tl.tensor,
    tasks: tl.tensor,
    joins: tl.tensor,
    bounds: tl.tensor,
    positions: tl.tensor,
    last_seen: tl.tensor,
    tables: tl.tensor,
    capacity: tl.tensor,
    WINDOW: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TASK_ROWS: tl.constexpr,
) -> None:
    """Each program adds up the entries of the spans as far as its own, and writes its own."""
    await_inputs()
    span = tl.program_id(0)
    tile_end, task_end, join_end, partial_end, own_split = 0, 0, 0, 0, 0
    for start in range(0, span + 1, _BLOCK):
        i = start + tl.arange(0, _BLOCK)
        _, counts, _first, widths = _measure(bounds, positions, i, i <= span, WINDOW)
        wants = (counts <= tl.minimum(TASK_ROWS * widths, _MOST_SPLIT_ROWS)) & (
            counts * widths <= capacity
        )
        partials = tl.where(wants, counts * widths, 0)
        split = wants & (partial_end + tl.cumsum(partials, 0) <= capacity)
        partial_end += tl.sum(partials, 0)
        tile_end += tl.sum(tl.where(split, 0, tl.cdiv(counts, TILE_ROWS)), 0)
        task_end += tl.sum(tl.where(split, tl.cdiv(counts, TASK_ROWS) * widths, 0), 0)
        join_end += tl.sum(tl.where(split, counts, 0), 0)
        own_split += tl.sum((split & (i == span)).to(tl.int32), 0)
    if span == tl.num_programs(0) - 1:
        tl.store(tiles, tile_end)
        tl.store(tasks, task_end)
        tl.store(joins, join_end)

    top, rows, first, segments = _measure(bounds, positions, span, span >= 0, WINDOW)
    table, n = tl.load(tables + top, rows > 0, 0), tl.arange(0, _BLOCK)
    if own_split != 0:
        first_partial, first_segment = (
            partial_end - rows * segments,
            first_seen(first, WINDOW) // SEGMENT,
        )
        count = tl.cdiv(rows, TASK_ROWS) * segments
        for done in range(0, count, _BLOCK):
            row, segment = (done + n) // segments * TASK_ROWS, (done + n) % segments
            own = (top + row, tl.minimum(rows - row, TASK_ROWS), first + row, table)
            more = (first_segment + segment, first_partial + row * segments + segment, segments)
            _write(tasks, task_end - count + done + n, done + n < count, own + more)
        seen = first_seen(first + n, WINDOW) // SEGMENT
        partial = first_partial + n * segments + seen - first_segment
        last = first + n if last_seen is None else tl.load(last_seen + top + n, n < rows, 0)
        _write(joins, join_end - rows + n, n < rows, (top + n, partial, last // SEGMENT + 1 - seen))
    else:
        count = tl.cdiv(rows, TILE_ROWS)
        for done in range(0, count, _BLOCK):
            row = (done + n) * TILE_ROWS
            own = (top + row, tl.minimum(rows - row, TILE_ROWS), first + row, table)
            _write(tiles, tile_end - count + done + n, done + n < count, own)


@jit
def _measure(
    bounds: tl.tensor, positions: tl.tensor, span: tl.tensor, real: tl.tensor, WINDOW: tl.constexpr
) -> tl.tensor:
    """A span's first row, its rows, its first position, and the segments that it sees."""
    top = tl.load(bounds + span, real, 0)
    rows = tl.load(bounds + span + 1, real, 0) - top
    first = tl.load(positions + top, rows > 0, 0)
    return top, rows, first, tl.cdiv(first + rows, SEGMENT) - first_seen(first, WINDOW) // SEGMENT


@jit
def _write(entries: tl.tensor, index: tl.tensor, real: tl.tensor, fields: tl.tensor) -> None:
    for field in tl.static_range(len(fields)):
        tl.store(entries + (index + 1) * FIELDS + field, fields[field], real)


@jit
def first_seen(position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    return tl.maximum(position + 1 - WINDOW, 0) if WINDOW > 0 else position * 0
