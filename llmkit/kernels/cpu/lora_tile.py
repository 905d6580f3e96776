"""LoRA's two products, for some rows of one adapter. The weights are plain rows.

A tile has up to four rows and four vectors of weights. Its shape is a constant where it is called,
so LLVM drops the sums that it does not use. Each sum has the same order in every shape.
"""

from typing import Any, NamedTuple

from llmkit.kernels.cpu.native import always_inlined, helper, int64
from llmkit.kernels.cpu.panels import BFLOAT16, FLOAT16, FLOAT32, item_bytes, load_weights
from llmkit.kernels.cpu.vector import (
    LANES,
    LINE_BYTES,
    REGISTERS,
    advance,
    fma,
    lane_sum,
    load,
    prefetch_line,
    splat,
    store,
)

TILE_ROWS = 4

_WIDEST, _TALL_WIDTH = 4, REGISTERS // 8  # a tile's sums take at most half of the registers
_A_AHEAD, _B_AHEAD = 2**13, 2**8  # the prefetch distances in bytes; that of B is in each row


class Update(NamedTuple):
    """One product of a module. The strides are those of `x`, `out` and the weights."""

    expands: bool  # whether it is `out += x @ B`, and not `out = x @ A.T`
    kind: int
    weights: int  # an address
    rank: int
    columns: int
    stride: int
    x: Any
    x_stride: int
    out: Any
    out_stride: int


@helper
def multiply(u: Update, rows: Any, count: int) -> None:
    """Compute the `count` rows that `rows` lists."""
    for top in range(0, count, TILE_ROWS):
        height = min(count - top, TILE_ROWS)
        x = _pointers(u.x, u.x_stride, advance(rows, top), height)
        out = _pointers(u.out, u.out_stride, advance(rows, top), height)
        if u.kind == BFLOAT16:
            _multiply_rows(int64(BFLOAT16), u, x, out, height)
        elif u.kind == FLOAT16:
            _multiply_rows(int64(FLOAT16), u, x, out, height)
        else:
            _multiply_rows(int64(FLOAT32), u, x, out, height)


@always_inlined
def _pointers(matrix: Any, stride: int, rows: Any, count: int) -> Any:
    """Four rows of the matrix. The last is repeated if there are fewer."""
    return (
        advance(matrix, rows[0] * stride),
        advance(matrix, rows[min(1, count - 1)] * stride),
        advance(matrix, rows[min(2, count - 1)] * stride),
        advance(matrix, rows[min(3, count - 1)] * stride),
    )


@always_inlined
def _multiply_rows(kind: int, u: Update, x: Any, out: Any, count: int) -> None:
    if count == 1:
        _multiply_tiles(kind, int64(1), int64(_WIDEST), u, x, out, count)
    elif count == 2:
        _multiply_tiles(kind, int64(2), int64(_WIDEST), u, x, out, count)
    else:
        _multiply_tiles(kind, int64(TILE_ROWS), int64(_TALL_WIDTH), u, x, out, count)


@always_inlined
def _multiply_tiles(
    kind: int, height: int, width: int, u: Update, x: Any, out: Any, count: int
) -> None:
    if not u.expands:
        for first in range(0, u.rank, width):
            _shrink(kind, height, width, u, x, out, first)
        return
    step = width * LANES
    whole = u.columns - u.columns % step
    for first in range(0, whole, step):  # these need no masks
        _expand(kind, height, width, u, x, out, count, first, first + step)
    for first in range(whole, u.columns, LANES):
        _expand(kind, height, int64(1), u, x, out, count, first, u.columns)


@always_inlined
def _shrink(kind: int, height: int, width: int, u: Update, x: Any, out: Any, first: int) -> None:
    """Write the ranks from `first` on. Each lane sums every so many inputs."""
    size, last, sums = item_bytes(kind), u.rank - 1, _zeros()
    rows = (
        u.weights + first * u.stride * size,
        u.weights + min(first + 1, last) * u.stride * size,
        u.weights + min(first + 2, last) * u.stride * size,
        u.weights + min(first + 3, last) * u.stride * size,
    )
    whole = u.columns - u.columns % LANES
    for k in range(0, whole, LANES):
        _prefetch(rows[0] + width * (u.stride + k) * size + _A_AHEAD, width * LANES * size)
        sums = _shrink_step(kind, x, rows, k, k + LANES, sums)
    if whole < u.columns:
        sums = _shrink_step(kind, x, rows, whole, u.columns, sums)
    for j in range(width):
        for i in range(height):
            out[i][min(first + j, last)] = lane_sum(sums[j][i])


@always_inlined
def _shrink_step(kind: int, x: Any, rows: Any, k: int, end: int, sums: Any) -> Any:
    inputs = (
        load(x[0], k, end, 0.0),
        load(x[1], k, end, 0.0),
        load(x[2], k, end, 0.0),
        load(x[3], k, end, 0.0),
    )
    return (
        _add_products(inputs, load_weights(kind, rows[0], k, end), sums[0]),
        _add_products(inputs, load_weights(kind, rows[1], k, end), sums[1]),
        _add_products(inputs, load_weights(kind, rows[2], k, end), sums[2]),
        _add_products(inputs, load_weights(kind, rows[3], k, end), sums[3]),
    )


@always_inlined
def _expand(
    kind: int, height: int, width: int, u: Update, x: Any, out: Any, count: int, k: int, end: int
) -> None:
    """Add to `width` vectors of outputs, from `k` on."""
    size, sums = item_bytes(kind), _zeros()
    for r in range(u.rank):
        row = u.weights + r * u.stride * size
        _prefetch(row + k * size + _B_AHEAD, width * LANES * size)
        inputs = splat(x[0][r]), splat(x[1][r]), splat(x[2][r]), splat(x[3][r])
        sums = (
            _add_products(inputs, load_weights(kind, row, k, end), sums[0]),
            _add_products(inputs, load_weights(kind, row, k + LANES, end), sums[1]),
            _add_products(inputs, load_weights(kind, row, k + 2 * LANES, end), sums[2]),
            _add_products(inputs, load_weights(kind, row, k + 3 * LANES, end), sums[3]),
        )
    for i in range(height):
        for j in range(width):
            if i < count:
                at = k + j * LANES
                store(out[i], at, end, load(out[i], at, end, 0.0) + sums[j][i])


@always_inlined
def _prefetch(address: int, size: int) -> None:
    for offset in range(0, size, LINE_BYTES):
        prefetch_line(address + offset)


@always_inlined
def _zeros() -> Any:
    column = splat(0.0), splat(0.0), splat(0.0), splat(0.0)
    return column, column, column, column


@always_inlined
def _add_products(x: Any, w: Any, sums: Any) -> Any:
    return (
        fma(x[0], w, sums[0]),
        fma(x[1], w, sums[1]),
        fma(x[2], w, sums[2]),
        fma(x[3], w, sums[3]),
    )
