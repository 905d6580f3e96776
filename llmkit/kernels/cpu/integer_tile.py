"""The tile of integer products: y = bias + rounded x @ a panel of integer weights.

A block's sum is an exact integer, and the blocks are added in order. So a row's result depends
neither on the batch nor on the instruction that makes the sums.
"""

from itertools import chain
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from llmkit.kernels.cpu import codes, dot_products
from llmkit.kernels.cpu.dot_products import BYTES, WORDS
from llmkit.kernels.cpu.panels import PANEL
from llmkit.kernels.cpu.quads import BLOCK, BLOCK_FLOATS, QUAD, SCALE_AT, SUM_AT
from llmkit.kernels.cpu.tile import Tile, dispatch_tiles
from llmkit.kernels.cpu.vector import F32, I32, I64, LANES, REGISTERS, broadcast

# Each row has two sums. The weights, a mask, the inputs and a product take the other registers.
INTEGER_ROWS = 4 if REGISTERS == 16 else 7
RECIPROCAL_BITS = 40

_OCTETS = ir.IntType(8).as_pointer()
_SCALES_AHEAD = 4 * PANEL  # outputs


class QuadPanel(NamedTuple):
    """A panel of integer weights, and the bytes to prefetch while it is read."""

    address: int
    ahead: int
    ahead_step: int  # for each block
    scales: int  # the addresses of the panel's scales and zero points, in the first group
    zeros: int
    group_stride: int  # in outputs
    lead: int  # blocks of the first group that lie before the first input
    reciprocal: int  # of the blocks in a group, as a fixed-point number


def _walk(tile: Tile, x: Any, source: Any, blocks: Any) -> None:
    b, has_nibbles = tile.builder, tile.kind == codes.INT4
    dots = dot_products.best_dot_products()(b, has_nibbles)
    address, ahead, ahead_step, scales, zeros, stride, lead, reciprocal = cgutils.unpack_tuple(
        b, source
    )
    address, ahead, scales, zeros = (
        b.inttoptr(at, _OCTETS) for at in (address, ahead, scales, zeros)
    )
    quad_bytes, size = BYTES.count * (1 if has_nibbles else 2), codes.scale_bytes(tile.kind)
    block_bytes, outputs = BLOCK // QUAD * quad_bytes, list(chain(*tile.sums))
    sums = [cgutils.alloca_once(b, dots.sum_type) for _ in outputs]

    with tile.one_chain(), tile.steps(I64(0), blocks) as block:
        tile.prefetch(tile.at(ahead, block, ahead_step), block_bytes)
        weights = tile.at(address, block, I64(block_bytes))
        rows = [
            tile.at(tile.row_of(x, row), block, I64(BLOCK_FLOATS)) for row in range(len(tile.sums))
        ]
        for total in sums:
            b.store(dots.sum_type(None), total)
        with tile.steps(I64(0), I64(BLOCK // QUAD)) as quad:
            halves = _load_weights(b, tile.at(weights, quad, I64(quad_bytes)), has_nibbles)
            halves = [dots.prepare(each) for each in halves]
            for index, row in enumerate(rows):
                word = b.load(b.bitcast(b.gep(row, [quad]), I32.as_pointer()))
                inputs = b.bitcast(broadcast(b, word), BYTES)
                for total, half in zip(sums[2 * index :], halves, strict=False):
                    b.store(dots.add(b.load(total), half, inputs), total)

        column = b.mul(b.lshr(b.mul(b.add(lead, block), reciprocal), I64(RECIPROCAL_BITS)), stride)
        own_scales, own_zeros = tile.at(scales, column, I64(size)), b.gep(zeros, [column])
        tile.prefetch(b.gep(own_scales, [I64(_SCALES_AHEAD * size)]), PANEL * size)
        if has_nibbles:
            tile.prefetch(b.gep(own_zeros, [I64(2 * _SCALES_AHEAD)]), PANEL)
        for half in (0, 1):
            scale, zero = _load_factors(tile, own_scales, own_zeros, half, dots.added)
            for row, total, output in zip(rows, sums[half::2], outputs[half::2], strict=True):
                row_scale, row_sum = (
                    broadcast(b, b.load(b.gep(row, [I32(at)]))) for at in (SCALE_AT, SUM_AT)
                )
                exact = b.sitofp(dots.finish(b.load(total)), tile.floats)
                if zero is not None:
                    exact = tile.fma(b.fneg(zero), row_sum, exact)
                b.store(
                    tile.fma(exact, b.fmul(scale, row_scale), b.load(output)),
                    output,
                )


def _load_weights(b: Any, address: Any, has_nibbles: bool) -> list[Any]:
    first = codes.load_vector(b, I32, address, 0)
    if not has_nibbles:
        return [b.bitcast(each, BYTES) for each in (first, codes.load_vector(b, I32, address, 1))]
    halves = (first, b.lshr(first, WORDS([4] * LANES)))
    return [b.bitcast(b.and_(each, WORDS([0x0F0F0F0F] * LANES)), BYTES) for each in halves]


def _load_factors(tile: Tile, scales: Any, zeros: Any, half: int, added: int) -> tuple[Any, Any]:
    """The scales of one vector of outputs, and their zero points unless those are 0."""
    b = tile.builder
    if tile.kind == codes.INT8:
        return codes.load_vector(b, F32, scales, half), tile.floats(
            [added] * LANES
        ) if added else None
    scale = b.fpext(codes.load_vector(b, ir.HalfType(), scales, half), tile.floats)
    return scale, b.uitofp(codes.load_vector(b, ir.IntType(8), zeros, half), tile.floats)


multiply_integers = dispatch_tiles(
    _walk,
    [(kind, (rows, 1)) for kind in (codes.INT4, codes.INT8) for rows in range(1, INTEGER_ROWS + 1)],
)
