"""Bidirectional attention within each span of a step, with no cache.

A task is one head of one span, and reads nothing else, so its result does not depend on the batch.
It copies the keys and values into panels, and multiplies with the matmul's register tile.
"""

from typing import Any, NamedTuple

from torch import Tensor

from llmkit.kernels.cpu.native import (
    Call,
    FloatPointer,
    IntPointer,
    ceil_div,
    float32,
    helper,
    int64,
    kernel,
)
from llmkit.kernels.cpu.panels import FLOAT32, PANEL
from llmkit.kernels.cpu.tile import MAX_ROWS, Panels, Rows, Tile, dispatch_tiles, tile_height
from llmkit.kernels.cpu.vector import (
    LANES,
    address_of,
    advance,
    exponentiate,
    floats_at,
    largest,
    load,
    splat,
    store,
)
from llmkit.kernels.operands import Batch

_multiply_panel = dispatch_tiles(
    Tile.walk_panels, [(FLOAT32, (rows, 1)) for rows in range(1, MAX_ROWS + 1)]
)


class _Attend(NamedTuple):
    qkv: FloatPointer
    bounds: IntPointer
    out: FloatPointer
    heads: int
    head_dim: int
    padded: int  # head_dim, in whole panels
    scale: float


def encoder_attention(qkv: Tensor, batch: Batch, heads: int, out: Tensor) -> Call:
    head_dim = out.shape[1] // heads
    padded = ceil_div(head_dim, PANEL) * PANEL
    longest = ceil_div(min(len(qkv), batch.history.shape[1]), PANEL) * PANEL
    scratch = (2 + MAX_ROWS) * PANEL + longest * (2 * padded + MAX_ROWS)
    arguments = _Attend(qkv, batch.bounds, out, heads, head_dim, padded, head_dim**-0.5)
    return _attend.call(arguments, (len(batch.bounds) - 1) * heads, scratch)


@kernel(_Attend, common=False)
def _attend(call: Any, task: int, scratch: int) -> None:
    a = call[0]
    span, head = divmod(task, a.heads)
    first, length = int64(a.bounds[span]), int64(a.bounds[span + 1] - a.bounds[span])
    if not length:
        return
    dim, width, columns = a.head_dim, a.heads * a.head_dim, (length + PANEL - 1) // PANEL * PANEL
    zeros = floats_at(scratch)
    totals, mixed = advance(zeros, PANEL), advance(zeros, 2 * PANEL)
    keys = advance(mixed, MAX_ROWS * PANEL)
    values = advance(keys, columns * a.padded)
    scores = advance(values, columns * a.padded)
    for i in range(PANEL):
        zeros[i] = 0.0
    queries = advance(a.qkv, 3 * first * width + head * dim)
    _pack_keys(advance(queries, width), 3 * width, length, dim, keys)
    _pack_values(advance(queries, 2 * width), 3 * width, length, dim, values)

    row = int64(0)
    while row < length:
        height, own = tile_height(length - row), Rows(advance(queries, 3 * row * width), 3 * width)
        for key in range(0, length, PANEL):
            products = Rows(advance(scores, key), columns)
            _multiply(height, own, advance(keys, key * dim), dim, zeros, products)
        for i in range(height):
            weights = advance(scores, i * columns)
            peak = largest(weights, length)
            totals[i] = exponentiate(weights, weights, length, peak, float32(a.scale))
        for d in range(0, dim, PANEL):
            panel, sums = advance(values, d * length), Rows(mixed, int64(PANEL))
            _multiply(height, Rows(scores, columns), panel, length, zeros, sums)
            count = min(dim - d, PANEL)
            for i in range(height):
                out = advance(a.out, (first + row + i) * width + head * dim + d)
                for j in range(0, count, LANES):
                    total = load(advance(mixed, i * PANEL), j, count, 0.0)
                    store(out, j, count, total / splat(totals[i]))
        row += height


@helper
def _pack_keys(keys: Any, stride: int, length: int, dim: int, out: Any) -> None:
    """Transpose the keys into panels with a column for each key. The last key fills the rest."""
    for key in range((length + PANEL - 1) // PANEL * PANEL):
        source = advance(keys, min(key, length - 1) * stride)
        column = advance(out, key // PANEL * PANEL * dim + key % PANEL)
        for d in range(dim):
            column[d * PANEL] = source[d]


@helper
def _pack_values(values: Any, stride: int, length: int, dim: int, out: Any) -> None:
    """Copy the values into panels with a row for each value. Zeros fill the last panel."""
    for row in range(length):
        source = advance(values, row * stride)
        for d in range(0, dim, PANEL):
            target = advance(out, d * length + row * PANEL)
            for j in range(0, PANEL, LANES):
                store(target, j, PANEL, load(source, d + j, dim, 0.0))


@helper
def _multiply(height: int, x: Rows, panel: Any, depth: int, zeros: Any, out: Rows) -> None:
    address, none = address_of(panel), int64(0)
    source = Panels(address, none, address, none, none)
    _multiply_panel(FLOAT32, height, 1, x, source, depth, Rows(zeros, none), out)
