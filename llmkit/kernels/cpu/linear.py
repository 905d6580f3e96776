"""Matrix multiplication with dense, quantized and expert weights."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from llmkit.kernels.codes import Coding
from llmkit.kernels.cpu import codes, packed_bf16, panels, quads
from llmkit.kernels.cpu.integer_tile import (
    INTEGER_ROWS,
    RECIPROCAL_BITS,
    QuadPanel,
    multiply_integers,
)
from llmkit.kernels.cpu.native import (
    Address,
    Call,
    FloatPointer,
    IntPointer,
    ceil_div,
    helper,
    inlined,
    int64,
    kernel,
)
from llmkit.kernels.cpu.panels import PANEL
from llmkit.kernels.cpu.tile import (
    ALONE,
    MAX_PANELS,
    MAX_ROWS,
    RESTORED_BYTES,
    RESTORING,
    SLICE,
    TALL_PANELS,
    WIDENED,
    WIDENING_ROWS,
    CodedPanels,
    PackedBF16Panels,
    Panels,
    Rows,
    multiply_12bit,
    multiply_codes,
    multiply_panels,
    panels_at_once,
    tile_height,
)
from llmkit.kernels.cpu.vector import LANES, advance, copy, floats_at
from llmkit.kernels.memory.arena import Arena
from llmkit.kernels.operands import Experts, Matrix, Routes

# A task multiplies a block of rows by a run of panels. A slice of both stays in the L2 cache.
_BLOCK_ROWS = 16 * MAX_ROWS
_TASK_WEIGHTS = 2**18  # at most, so that threads finish together and progress is reported often
_WIDENED_FLOATS = TALL_PANELS * SLICE * PANEL
# The prefetch distance in bytes. A memory-bound product is fastest when it reads one panel at a
# time.
_STREAM_AHEAD = 2**13
_ZEROS = torch.zeros(MAX_PANELS * PANEL)


def new_matrix(
    outputs: int, inputs: int, dtype: torch.dtype, bias: Tensor | None, arena: Arena
) -> Matrix:
    data = arena.take((ceil_div(outputs, PANEL), inputs, PANEL), dtype)
    return Matrix(data, _padded(bias), outputs, inputs)


def new_quantized(
    outputs: int, inputs: int, coding: Coding, bias: Tensor | None, arena: Arena
) -> Matrix:
    layout = quads if quads.takes_quads(coding, inputs) else codes
    data, groups = layout.allocate(outputs, inputs, coding, arena)
    return Matrix(data, _padded(bias), outputs, inputs, groups=groups)


def _padded(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else torch.nn.functional.pad(bias.float(), (0, -len(bias) % PANEL))


def write_rows(matrix: Matrix, first: int, weight: Tensor) -> None:
    columns = panels.as_columns(matrix.data).permute(0, 2, 3, 1)
    skipped = min(-first % PANEL, len(weight))
    start, whole = (first + skipped) // PANEL, (len(weight) - skipped) // PANEL
    middle = weight[skipped : skipped + whole * PANEL]
    columns[start : start + whole] = middle.reshape(whole, 2, LANES, matrix.inputs)
    ragged = torch.cat([torch.arange(skipped), torch.arange(skipped + len(middle), len(weight))])
    rows = first + ragged
    columns[rows // PANEL, rows % PANEL // LANES, rows % LANES] = weight[ragged]


def unpack(data: Tensor) -> Tensor:
    return panels.as_columns(data).permute(0, 2, 3, 1).flatten(0, 2)


class _Linear(NamedTuple):
    x: FloatPointer
    weights: Address
    bias: FloatPointer
    out: FloatPointer
    kind: int
    row_bytes: int
    has_bias: int
    rows: int
    outputs: int
    inputs: int  # the floats in a row of x
    row_blocks: int
    runs: int
    # Only for experts.
    order: IntPointer = _ZEROS
    bounds: IntPointer = _ZEROS
    stride: int = 0
    repeats: int = 0  # choices that read the same row of x
    # Only for weights packed in 12 bits.
    packed_12bit: int = 0
    base: int = 0
    spilled: Address = 0
    # Only for quantized weights.
    scales: Address = 0
    zeros: Address = 0  # or FP4's factors
    scale_bytes: int = 0
    group_stride: int = 0
    group: int = 0
    lead: int = 0
    reciprocal: int = 0  # only for integer products, whose steps along K are blocks


def linear(x: Tensor, matrix: Matrix, out: Tensor, threads: int) -> Call:
    arguments = _arguments(x, matrix, out, ceil_div(len(x), _BLOCK_ROWS), threads)
    return _call(arguments, arguments.row_blocks * arguments.runs, _BLOCK_ROWS * PANEL)


def expert_linear(x: Tensor, experts: Experts, routes: Routes, out: Tensor, threads: int) -> Call:
    arguments = _arguments(x, experts.matrix, out, experts.count, threads)._replace(
        order=routes.order, bounds=routes.bounds, stride=experts.stride, repeats=len(out) // len(x)
    )
    widest = ceil_div(experts.stride // PANEL, arguments.runs) * PANEL
    scratch = _BLOCK_ROWS * (x.shape[1] + widest)
    return _call(arguments, experts.count * arguments.runs, scratch)


def _call(arguments: _Linear, tasks: int, scratch: int) -> Call:
    chosen = _quantized_linear if arguments.group else _linear
    chosen = _integer_linear if arguments.reciprocal else chosen
    return chosen.call(arguments, tasks, _WIDENED_FLOATS + scratch)


def _arguments(x: Tensor, matrix: Matrix, out: Tensor, row_blocks: int, threads: int) -> _Linear:
    count = ceil_div(out.shape[1], PANEL)
    groups = matrix.groups
    # A task's first panels are not prefetched. That costs most when there is little arithmetic for
    # each byte, so those cases get larger tasks.
    most = _TASK_WEIGHTS * (4 if len(x) == 1 else 2 if groups else 1)
    runs = min(ceil_div(count * PANEL * matrix.inputs, most * threads) * threads, count)
    arguments = _Linear(
        x,
        matrix.data,
        _ZEROS if matrix.bias is None else matrix.bias,
        out,
        codes.KINDS[groups.coding.type] if groups else panels.KINDS[matrix.data.dtype],
        matrix.data[0, 0].nbytes,
        matrix.bias is not None,
        len(x),
        out.shape[1],
        x.shape[1],
        row_blocks,
        runs,
    )
    if packed_12bit := matrix.packed_12bit:
        return arguments._replace(
            row_bytes=packed_bf16.ROW_BYTES, packed_12bit=True, **packed_12bit._asdict()
        )
    if not groups:
        return arguments
    arguments = arguments._replace(
        scales=groups.scales,
        zeros=next((each for each in (groups.zeros, groups.factors) if each is not None), 0),
        scale_bytes=groups.scales.itemsize,
        group_stride=groups.scales.stride(0),
        group=groups.coding.group,
        lead=groups.coding.lead,
    )
    if not quads.has_quads(matrix):
        return arguments
    has_groups = len(groups.scales) > 1
    blocks = groups.coding.group // quads.BLOCK if has_groups else 2**RECIPROCAL_BITS
    return arguments._replace(
        row_bytes=arguments.row_bytes * quads.BLOCK // quads.QUAD,
        lead=groups.coding.lead // quads.BLOCK,
        reciprocal=ceil_div(2**RECIPROCAL_BITS, blocks),
    )


@kernel(_Linear)
def _linear(call: Any, task: int, scratch: int) -> None:
    """Run one task of a dense or an expert product.

    The two share this kernel because each kernel compiles its own copy of every tile.
    """
    _run_task(call[0], _multiply_floats, task, scratch)


@kernel(_Linear, common=False)
def _quantized_linear(call: Any, task: int, scratch: int) -> None:
    _run_task(call[0], _multiply_codes, task, scratch)


@kernel(_Linear, common=False)
def _integer_linear(call: Any, task: int, scratch: int) -> None:
    _run_task(call[0], _multiply_integers, task, scratch)


@inlined
def _run_task(a: _Linear, multiply: Any, task: int, widened: int) -> None:
    scratch = widened + 4 * _WIDENED_FLOATS
    block, run = divmod(task, a.runs)
    count = (a.outputs + PANEL - 1) // PANEL
    first, end = count * run // a.runs, count * (run + 1) // a.runs
    if a.stride:
        _multiply_expert(a, multiply, widened, block, first, end, floats_at(scratch))
        return
    top, bottom = a.rows * block // a.row_blocks, a.rows * (block + 1) // a.row_blocks
    whole = min(end, a.outputs // PANEL)
    x, out = advance(a.x, top * a.inputs), advance(a.out, top * a.outputs)
    products = Rows(advance(out, first * PANEL), a.outputs)
    multiply(a, widened, x, bottom - top, first, whole, products)
    if whole < end:  # the last panel is wider than what is left of a row
        spare, column = floats_at(scratch), whole * PANEL
        multiply(a, widened, x, bottom - top, whole, end, Rows(spare, end * PANEL - column))
        for row in range(bottom - top):
            target = advance(out, row * a.outputs + column)
            copy(advance(spare, row * PANEL), target, a.outputs - column)


@inlined
def _multiply_expert(
    a: _Linear, multiply: Any, widened: int, expert: int, first: int, end: int, x: Any
) -> None:
    """Gather the expert's rows into `x`, a block at a time, multiply, and scatter the results."""
    products = Rows(advance(x, _BLOCK_ROWS * a.inputs), (end - first) * PANEL)
    skipped, column = expert * a.stride // PANEL, first * PANEL
    for top in range(a.bounds[expert], a.bounds[expert + 1], _BLOCK_ROWS):
        rows = min(a.bounds[expert + 1] - top, _BLOCK_ROWS)
        for row in range(rows):
            source = advance(a.x, a.order[top + row] // a.repeats * a.inputs)
            copy(source, advance(x, row * a.inputs), a.inputs)
        multiply(a, widened, x, rows, skipped + first, skipped + end, products)
        for row in range(rows):
            target = advance(a.out, a.order[top + row] * a.outputs + column)
            width = min(products.stride, a.outputs - column)
            copy(advance(products.first, row * products.stride), target, width)


@helper
def _multiply_floats(
    a: _Linear, widened: int, x: Any, rows: int, first: int, end: int, out: Rows
) -> None:
    _multiply(a, None, widened, x, rows, first, end, out)


@helper
def _multiply_codes(
    a: _Linear, widened: int, x: Any, rows: int, first: int, end: int, out: Rows
) -> None:
    _multiply(a, True, widened, x, rows, first, end, out)


@helper
def _multiply_integers(
    a: _Linear, widened: int, given: Any, rows: int, first: int, end: int, out: Rows
) -> None:
    blocks, tiles = a.inputs // quads.BLOCK_FLOATS, (rows + INTEGER_ROWS - 1) // INTEGER_ROWS
    panel_bytes, step = blocks * a.row_bytes, (a.row_bytes + tiles - 1) // tiles
    for panel in range(first, end):
        address, column = a.weights + panel * panel_bytes, panel * PANEL
        scales, zeros = a.scales + column * a.scale_bytes, a.zeros + column
        bias, row = Rows(advance(a.bias, column * a.has_bias), int64(0)), 0
        for tile in range(tiles):
            height = (rows - row + tiles - tile - 1) // (tiles - tile)
            ahead = address + (panel_bytes + tile * step * blocks if tiles > 1 else _STREAM_AHEAD)
            source = QuadPanel(
                address, ahead, step, scales, zeros, a.group_stride, a.lead, a.reciprocal
            )
            x = Rows(advance(given, row * a.inputs), a.inputs)
            y = Rows(advance(out.first, row * out.stride + (panel - first) * PANEL), out.stride)
            multiply_integers(a.kind, height, 1, x, source, blocks, bias, y)
            row += height


@helper
def _multiply(
    a: _Linear,
    coded: bool | None,
    widened: int,
    given: Any,
    rows: int,
    first: int,
    end: int,
    out: Rows,
) -> None:
    """Multiply `rows` rows by the panels from `first` to `end`.

    If the rows need several tiles, the first tile decodes the weights and stores them at `widened`
    for the others. Numba compiles the dense paths if `coded` is None, else the quantized ones.
    """
    panel_bytes = a.inputs * a.row_bytes
    tiles = (rows + MAX_ROWS - 1) // MAX_ROWS
    step = (a.row_bytes + tiles - 1) // tiles  # each tile fetches its share of the next panels
    most = SLICE if tiles > 1 else a.inputs
    one_stream = tiles == 1 and not a.group
    at_once = 1 if one_stream else panels_at_once(rows)
    for k in range(0, a.inputs, most):
        depth, panel = min(most, a.inputs - k), first
        while panel < end:
            groups = (end - panel + at_once - 1) // at_once
            count = (end - panel + groups - 1) // groups
            address = a.weights + panel * panel_bytes + k * a.row_bytes
            ahead = address + (_STREAM_AHEAD if one_stream else count * panel_bytes)
            bias = Rows(advance(a.bias, panel * PANEL * a.has_bias), int64(0))
            row = 0
            for tile in range(tiles):
                height = tile_height(rows - row)
                if (a.group or a.packed_12bit) and tile == 0 and tiles > 1:
                    height = max(rows - (tiles - 1) * MAX_ROWS, WIDENING_ROWS)
                x = Rows(advance(given, row * a.inputs + k), a.inputs)
                y = Rows(advance(out.first, row * out.stride + (panel - first) * PANEL), out.stride)
                start, wanted = y if k else bias, ahead + tile * step * depth
                source = Panels(address, panel_bytes, wanted, panel_bytes, step)
                if coded is not None:
                    coding = _coded(a, source, panel * PANEL, k, widened, tiles > 1)
                    kind = a.kind + WIDENED * (tile > 0)
                    multiply_codes(kind, height, count, x, coding, depth, start, y)
                elif a.packed_12bit and tile == 0:
                    packed_12bit = PackedBF16Panels(source, a.base, a.spilled, widened)
                    kind = RESTORING if tiles > 1 else ALONE
                    multiply_12bit(kind, height, count, x, packed_12bit, depth, start, y)
                else:
                    if a.packed_12bit:
                        source = Panels(widened, int64(RESTORED_BYTES), wanted, panel_bytes, step)
                    multiply_panels(a.kind, height, count, x, source, depth, start, y)
                row += height
            panel += count


@helper
def _coded(
    a: _Linear, source: Panels, column: int, k: int, widened: int, keep: bool
) -> CodedPanels:
    group, lead = divmod(a.lead + k, a.group)
    entry = group * a.group_stride + column
    scales, zeros = a.scales + entry * a.scale_bytes, a.zeros + entry
    if a.kind == codes.FP4:
        zeros = a.zeros + 4 * column
    step = 4 * PANEL * keep
    return CodedPanels(source, scales, zeros, a.group_stride, a.group, lead, widened, step)
