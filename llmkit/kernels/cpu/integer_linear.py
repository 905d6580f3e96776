"""Matrix multiplication with weights in the layout of `quads`."""

from typing import Any, NamedTuple

from llmkit.kernels.cpu import panels, quads
from llmkit.kernels.cpu.integer_tile import (
    ARITHMETIC_OF_KIND,
    FACTOR_BYTES,
    INTEGER_ROWS,
    LEVEL_BYTES,
    UnpackedPanel,
    dequantize_block,
    multiply_block,
    multiply_unpacked,
    unpack_block,
)
from llmkit.kernels.cpu.matmul_inputs import BLOCK_FLOATS
from llmkit.kernels.cpu.matmul_tasks import Product, run_task
from llmkit.kernels.cpu.native import Call, helper, int64, kernel
from llmkit.kernels.cpu.panels import PANEL
from llmkit.kernels.cpu.quads import BLOCK, PackedPanel, QuadMatrix
from llmkit.kernels.cpu.tile import SLICE, Panels, Rows, multiply_panels, tile_height
from llmkit.kernels.cpu.vector import address_of, advance, copy
from llmkit.kernels.operands import Matrix

_SLICE_BLOCKS = SLICE // BLOCK
_FLOAT_ROW_BYTES = 4 * PANEL
# Up to this many rows fit in the L2 cache at any width. More are read one slice at a time.
_FEW_ROWS = 16
# One row's product is bound by memory. With 8 bits, a core reads about 15% faster from several
# distant panels in turn. Narrower types need more work for each byte, and gain nothing.
_BYTE_STREAMS = 3


class _Weights(NamedTuple):
    matrix: QuadMatrix
    kind: int
    arithmetic: int
    block_bytes: int
    before: int  # the padding before the first input


class _Linear(NamedTuple):
    product: Product
    weights: _Weights


def linear(product: Product, matrix: Matrix) -> Call:
    """If the matrix's coding rounds inputs, `product` must have the rounded ones."""
    assert matrix.groups
    coding = matrix.groups.coding
    kind = quads.TYPES.index(coding.type)
    weights = _Weights(
        QuadMatrix.of(matrix),
        kind,
        ARITHMETIC_OF_KIND[kind],
        matrix.data[0, 0].nbytes,
        coding.lead % BLOCK,
    )
    chosen = _integer_linear if coding.rounds_inputs else _dequantizing_linear
    return product.call(chosen, _Linear(product, weights))


@kernel(_Linear, common=False)
def _integer_linear(call: Any, task: int, scratch: int) -> None:
    run_task(call[0].product, call[0].weights, _multiply_integers, task, scratch)


@kernel(_Linear, common=False)
def _dequantizing_linear(call: Any, task: int, scratch: int) -> None:
    run_task(call[0].product, call[0].weights, _multiply_dequantized, task, scratch)


@helper
def _multiply_integers(
    a: Product, w: _Weights, unpacked: int, x: Any, rows: int, first: int, end: int, out: Rows
) -> None:
    blocks = w.matrix.blocks
    if rows == 1:
        _multiply_one_row(a, w, x, first, end, out.first)
        return
    slices, tiles = -(-blocks // _SLICE_BLOCKS), -(-rows // INTEGER_ROWS)
    factors, share = unpacked + _SLICE_BLOCKS * LEVEL_BYTES, -(-w.block_bytes // tiles)
    for step in range(slices * (end - first)):
        panel, block = _place(step, rows, slices, first, end)
        depth, row = min(blocks - block, _SLICE_BLOCKS), 0
        for i in range(depth):
            addresses = unpacked + i * LEVEL_BYTES, factors + i * FACTOR_BYTES
            unpack_block(
                w.kind, PackedPanel(w.matrix, panel), block + i, addresses[0], addresses[1]
            )
        levels = _address(w, (panel, block)) if w.block_bytes == LEVEL_BYTES else unpacked
        ahead = _address(w, _place(step + 1, rows, slices, first, end))
        for tile in range(tiles):  # each fetches its share of the next step's weights
            height = -(-(rows - row) // (tiles - tile))
            source = UnpackedPanel(levels, factors, ahead + tile * share * depth, share)
            own = Rows(advance(x, row * a.inputs + block * BLOCK_FLOATS), a.inputs)
            y = Rows(advance(out.first, row * out.stride + (panel - first) * PANEL), out.stride)
            start = y if block else _bias(a, panel)
            multiply_unpacked(w.arithmetic, height, 1, own, source, depth, start, y)
            row += height


@helper
def _multiply_one_row(a: Product, w: _Weights, x: Any, first: int, end: int, out: Any) -> None:
    apart = -(-(end - first) // (_BYTE_STREAMS if w.block_bytes == LEVEL_BYTES else 1))
    for panel in range(first, end):
        copy(_bias(a, panel).first, advance(out, (panel - first) * PANEL), int64(PANEL))
    for lead in range(first, first + apart):
        for block in range(w.matrix.blocks):
            rounded, panel = address_of(advance(x, block * BLOCK_FLOATS)), lead
            while panel < end:
                y = address_of(advance(out, (panel - first) * PANEL))
                multiply_block(w.kind, PackedPanel(w.matrix, panel), block, rounded, y)
                panel += apart


@helper
def _place(step: int, rows: int, slices: int, first: int, end: int) -> tuple[int, int]:
    """The panel and the first block of a step."""
    if rows <= _FEW_ROWS or slices == 1:
        return first + step // slices, step % slices * _SLICE_BLOCKS
    return first + step % (end - first), step // (end - first) * _SLICE_BLOCKS


@helper
def _address(w: _Weights, place: tuple[int, int]) -> Any:
    return w.matrix.data + (place[0] * w.matrix.blocks + place[1]) * w.block_bytes


@helper
def _bias(a: Product, panel: int) -> Rows:
    return Rows(advance(a.bias, panel * PANEL * a.has_bias), int64(0))


@helper
def _multiply_dequantized(
    a: Product, w: _Weights, widened: int, x: Any, rows: int, first: int, end: int, out: Rows
) -> None:
    """Give the same bits as a dense product with the dequantized weights."""
    none = int64(0)
    for panel in range(first, end):
        for block in range(0, w.matrix.blocks, _SLICE_BLOCKS):
            count = min(w.matrix.blocks - block, _SLICE_BLOCKS)
            for i in range(count):
                address = widened + i * BLOCK * _FLOAT_ROW_BYTES
                dequantize_block(w.kind, PackedPanel(w.matrix, panel), block + i, address, none)
            k = block * BLOCK - w.before
            skipped, row = max(-k, 0), 0
            depth = min(count * BLOCK, a.inputs - k) - skipped
            source = Panels(widened + skipped * _FLOAT_ROW_BYTES, none, widened, none, none)
            while row < rows:
                height = tile_height(rows - row)
                own = Rows(advance(x, row * a.inputs + k + skipped), a.inputs)
                y = Rows(advance(out.first, row * out.stride + (panel - first) * PANEL), out.stride)
                start = y if block else _bias(a, panel)
                multiply_panels(panels.FLOAT32, height, 1, own, source, depth, start, y)
                row += height
