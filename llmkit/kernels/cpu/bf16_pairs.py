"""Matrix multiplication with AVX-512 BF16, which does twice as many products as float32 does.

The inputs are rounded to bfloat16. Two neighbours along K then fill one 32-bit word, in the weights
and in the inputs, and the float32 tile runs on those words with another instruction. Each output is
still one chain along K, so it does not depend on the batch.
"""

import dataclasses
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from llmkit.kernels.cpu import panels
from llmkit.kernels.cpu.dot_products import WORDS
from llmkit.kernels.cpu.elementwise import Split, rows_of
from llmkit.kernels.cpu.matmul_tasks import Product, run_task
from llmkit.kernels.cpu.native import Address, Call, IntPointer, helper, inlined, int64, kernel
from llmkit.kernels.cpu.panels import FLOAT32, PANEL
from llmkit.kernels.cpu.tile import (
    MAX_ROWS,
    SLICE,
    TALL_PANELS,
    TALL_SHAPES,
    Panels,
    Rows,
    Tile,
    dispatch_tiles,
    tile_height,
)
from llmkit.kernels.cpu.vector import LANES, advance, call_llvm, target_features
from llmkit.kernels.operands import Matrix

_ROW_BYTES = 4 * PANEL


def can_pair(matrix: Matrix) -> bool:
    is_supported = LANES == 16 and "+avx512bf16" in target_features()
    return is_supported and matrix.data.dtype == torch.bfloat16 and matrix.inputs % 2 == 0


def has_pairs(matrix: Matrix) -> bool:
    return matrix.data.dtype == torch.int32 and not matrix.groups


def pair(matrix: Matrix) -> Matrix:
    """Rearrange a fully written matrix in place."""
    columns = panels.as_columns(matrix.data).flatten(2)  # a copy
    data = matrix.data.view(len(columns), -1, PANEL, 2)
    data.copy_(torch.unflatten(columns, 1, (-1, 2)).mT)
    return dataclasses.replace(matrix, data=data.view(torch.int32)[..., 0])


def unpack(matrix: Matrix) -> Tensor:
    weights = matrix.data[..., None].view(torch.bfloat16).transpose(1, 2)
    return weights.reshape(-1, matrix.inputs)[: matrix.outputs]


class _Round(NamedTuple):
    x: IntPointer  # the bits of the floats
    out: IntPointer
    pairs: int
    rows: int
    per_task: int


def round_inputs(x: Tensor, out: Tensor) -> Call:
    split = Split.of(x)
    return _round_to_pairs.call(_Round(x, out, out.shape[1], *split), split.tasks)


@kernel(_Round, common=False)
def _round_to_pairs(call: Any, task: int, scratch: int) -> None:
    a = call[0]
    x, out, pairs = a.x, a.out, a.pairs
    for row in rows_of(task, a.rows, a.per_task):
        for i in range(row * pairs, (row + 1) * pairs):
            out[i] = _rounded(x[2 * i]) | _rounded(x[2 * i + 1]) << 16


@inlined
def _rounded(bits: int) -> int:
    """To the nearest bfloat16, or the even one of two. A NaN stays one."""
    is_nan = bits & 0x7FFFFFFF > 0x7F800000
    return 0x7FC0 if is_nan else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 & 0xFFFF


class _PairTile(Tile):
    def fma(self, *terms: Any) -> Any:
        *factors, total = terms
        pairs = (self.builder.bitcast(each, WORDS) for each in factors)
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        return call_llvm(self.builder, name, self.floats, total, *pairs)


_multiply_pairs = dispatch_tiles(Tile.walk_panels, product([FLOAT32], TALL_SHAPES), _PairTile)


class _Linear(NamedTuple):
    product: Product
    weights: Address


def linear(product: Product, matrix: Matrix) -> Call:
    return product.call(_paired_linear, _Linear(product, matrix.data))


@kernel(_Linear, common=False)
def _paired_linear(call: Any, task: int, scratch: int) -> None:
    run_task(call[0].product, call[0].weights, _multiply, task, scratch)


@helper
def _multiply(
    a: Product, weights: int, unused: int, given: Any, rows: int, first: int, end: int, out: Rows
) -> None:
    panel_bytes, tiles = a.inputs * _ROW_BYTES, (rows + MAX_ROWS - 1) // MAX_ROWS
    step = (_ROW_BYTES + tiles - 1) // tiles  # each tile fetches its share of the next panels
    for k in range(0, a.inputs, SLICE):
        depth = min(SLICE, a.inputs - k)
        for panel in range(first, end, TALL_PANELS):
            count, address = (
                min(TALL_PANELS, end - panel),
                weights + panel * panel_bytes + k * _ROW_BYTES,
            )
            bias, row = Rows(advance(a.bias, panel * PANEL * a.has_bias), int64(0)), 0
            for tile in range(tiles):
                height, ahead = tile_height(rows - row), address + count * panel_bytes
                x = Rows(advance(given, row * a.inputs + k), a.inputs)
                y = Rows(advance(out.first, row * out.stride + (panel - first) * PANEL), out.stride)
                source = Panels(
                    address, panel_bytes, ahead + tile * step * depth, panel_bytes, step
                )
                _multiply_pairs(FLOAT32, height, count, x, source, depth, y if k else bias, y)
                row += height
