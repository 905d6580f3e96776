"""Matrix multiplication in floats, with dense weights or those in the layout of `codes`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from llmkit.kernels.codes import Coding
from llmkit.kernels.cpu import codes, packed_bf16, panels, quads
from llmkit.kernels.cpu.matmul_tasks import Product, run_task
from llmkit.kernels.cpu.native import (
    Address,
    Call,
    ceil_div,
    helper,
    int64,
    kernel,
)
from llmkit.kernels.cpu.panels import PANEL
from llmkit.kernels.cpu.tile import (
    ALONE,
    MAX_ROWS,
    RESTORED_BYTES,
    RESTORING,
    SLICE,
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
from llmkit.kernels.cpu.vector import LANES, advance
from llmkit.kernels.memory.arena import Arena
from llmkit.kernels.operands import Matrix

# The prefetch distance in bytes. A memory-bound product is fastest when it reads one panel at a
# time.
_STREAM_AHEAD = 2**13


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


class _Weights(NamedTuple):
    data: Address
    kind: int
    row_bytes: int
    # Only for weights packed in 12 bits.
    packed_12bit: int = 0
    base: int = 0
    spilled: Address = 0
    # Only for quantized weights.
    scales: Address = 0
    zeros: Address = 0
    factors: Address = 0
    scale_bytes: int = 0
    group_stride: int = 0
    group: int = 0
    lead: int = 0


class _Linear(NamedTuple):
    product: Product
    weights: _Weights


def linear(product: Product, matrix: Matrix) -> Call:
    groups = matrix.groups
    kind = codes.KINDS[groups.coding.type] if groups else panels.KINDS[matrix.data.dtype]
    weights = _Weights(matrix.data, kind, matrix.data[0, 0].nbytes)
    if packed_12bit := matrix.packed_12bit:
        weights = weights._replace(
            row_bytes=packed_bf16.ROW_BYTES, packed_12bit=True, **packed_12bit._asdict()
        )
    if groups:
        weights = weights._replace(
            scales=groups.scales,
            zeros=0 if groups.zeros is None else groups.zeros,
            factors=0 if groups.factors is None else groups.factors,
            scale_bytes=groups.scales.itemsize,
            group_stride=groups.scales.stride(0),
            group=groups.coding.group,
            lead=groups.coding.lead,
        )
    return product.call(_quantized_linear if groups else _linear, _Linear(product, weights))


@kernel(_Linear)
def _linear(call: Any, task: int, scratch: int) -> None:
    """Run one task of a dense or an expert product.

    The two share this kernel because each kernel compiles its own copy of every tile.
    """
    run_task(call[0].product, call[0].weights, _multiply_floats, task, scratch)


@kernel(_Linear, common=False)
def _quantized_linear(call: Any, task: int, scratch: int) -> None:
    run_task(call[0].product, call[0].weights, _multiply_codes, task, scratch)


@helper
def _multiply_floats(
    a: Product, w: _Weights, widened: int, x: Any, rows: int, first: int, end: int, out: Rows
) -> None:
    _multiply(a, w, None, widened, x, rows, first, end, out)


@helper
def _multiply_codes(
    a: Product, w: _Weights, widened: int, x: Any, rows: int, first: int, end: int, out: Rows
) -> None:
    _multiply(a, w, True, widened, x, rows, first, end, out)


@helper
def _multiply(
    a: Product,
    w: _Weights,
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
    panel_bytes = a.inputs * w.row_bytes
    tiles = (rows + MAX_ROWS - 1) // MAX_ROWS
    step = (w.row_bytes + tiles - 1) // tiles  # each tile fetches its share of the next panels
    most = SLICE if tiles > 1 else a.inputs
    one_stream = tiles == 1 and not w.group
    at_once = 1 if one_stream else panels_at_once(rows)
    for k in range(0, a.inputs, most):
        depth, panel = min(most, a.inputs - k), first
        while panel < end:
            groups = (end - panel + at_once - 1) // at_once
            count = (end - panel + groups - 1) // groups
            address = w.data + panel * panel_bytes + k * w.row_bytes
            ahead = address + (_STREAM_AHEAD if one_stream else count * panel_bytes)
            bias = Rows(advance(a.bias, panel * PANEL * a.has_bias), int64(0))
            row = 0
            for tile in range(tiles):
                height = tile_height(rows - row)
                if (w.group or w.packed_12bit) and tile == 0 and tiles > 1:
                    height = max(rows - (tiles - 1) * MAX_ROWS, WIDENING_ROWS)
                x = Rows(advance(given, row * a.inputs + k), a.inputs)
                y = Rows(advance(out.first, row * out.stride + (panel - first) * PANEL), out.stride)
                start, wanted = y if k else bias, ahead + tile * step * depth
                source = Panels(address, panel_bytes, wanted, panel_bytes, step)
                if coded is not None:
                    coding = _coded(w, source, panel * PANEL, k, widened, tiles > 1)
                    kind = w.kind + WIDENED * (tile > 0)
                    multiply_codes(kind, height, count, x, coding, depth, start, y)
                elif w.packed_12bit and tile == 0:
                    packed_12bit = PackedBF16Panels(source, w.base, w.spilled, widened)
                    kind = RESTORING if tiles > 1 else ALONE
                    multiply_12bit(kind, height, count, x, packed_12bit, depth, start, y)
                else:
                    if w.packed_12bit:
                        source = Panels(widened, int64(RESTORED_BYTES), wanted, panel_bytes, step)
                    multiply_panels(w.kind, height, count, x, source, depth, start, y)
                row += height
            panel += count


@helper
def _coded(
    w: _Weights, source: Panels, column: int, k: int, widened: int, keep: bool
) -> CodedPanels:
    group, lead = divmod(w.lead + k, w.group)
    entry = group * w.group_stride + column
    scales, zeros = w.scales + entry * w.scale_bytes, w.zeros + entry
    if w.kind == codes.FP4:
        zeros = w.factors + 4 * column
    step = 4 * PANEL * keep
    return CodedPanels(source, scales, zeros, w.group_stride, w.group, lead, widened, step)
