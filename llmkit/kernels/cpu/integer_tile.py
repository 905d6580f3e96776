"""The tiles of integer products: y = start + rounded x @ a panel of integer weights.

Within a block, a group's sum is an exact integer, and these sums are added in order. So a row's
result does not depend on the batch. One row reads the packed weights, and more rows share the work
of unpacking them.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, product
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from llmkit.kernels.codes import FORMATS
from llmkit.kernels.cpu import codes, dot_products
from llmkit.kernels.cpu.dot_products import BYTES, WORDS, DotProducts
from llmkit.kernels.cpu.matmul_inputs import (
    BLOCK_FLOATS,
    SCALE_AT,
    STARTS_AT,
    SUM_AT,
    groups_in_block,
)
from llmkit.kernels.cpu.native import intrinsic
from llmkit.kernels.cpu.panels import PANEL
from llmkit.kernels.cpu.quads import BLOCK, QUAD, QUADS, TYPES, BlockReader, level_bits
from llmkit.kernels.cpu.tile import Tile, dispatch_tiles
from llmkit.kernels.cpu.vector import (
    F32,
    I32,
    I64,
    LANES,
    REGISTERS,
    broadcast,
    call_llvm,
    prefetch,
)

# Each row has two sums. The weights, the inputs and a product take the other registers.
INTEGER_ROWS = 6 if REGISTERS == 16 else 7
# An unpacked block has its levels, and two pairs of float vectors: the scales of each group, and
# then any offsets.
LEVEL_BYTES, FACTOR_BYTES = BLOCK * PANEL, 4 * 4 * LANES

_FLOATS = ir.VectorType(F32, LANES)
_OCTETS = BYTES.element.as_pointer()
_STREAM_AHEAD = 2**12  # bytes


class _Arithmetic(NamedTuple):
    """What tells types apart once they are unpacked."""

    bits: int
    has_offsets: bool  # weights are `(level - middle) * scale + offset`

    @classmethod
    def of(cls, name: str) -> "_Arithmetic":
        bits = max(level_bits(name), 5)  # 4-bit levels are summed as 5-bit ones are
        return cls(bits, bool(FORMATS[name].zeros or FORMATS[name].mins))


_ARITHMETICS = sorted({_Arithmetic.of(name) for name in TYPES})
ARITHMETIC_OF_KIND = [_ARITHMETICS.index(_Arithmetic.of(name)) for name in TYPES]


class UnpackedPanel(NamedTuple):
    """The addresses of a panel's unpacked blocks, and the bytes to prefetch while they are read."""

    levels: int
    factors: int
    ahead: int
    ahead_step: int  # for each block


def _factors(b: Any, reader: BlockReader) -> list[Any]:
    """The float vectors of an unpacked block."""
    groups, middle = groups_in_block(reader.bits), _FLOATS([2 ** (reader.bits - 1)] * LANES)
    found = [
        reader.affine(group * BLOCK // groups, half) for group in range(groups) for half in (0, 1)
    ]
    offsets = []
    if reader.format.zeros:
        offsets = [b.fmul(b.fsub(middle, each.zero), each.scale) for each in found]
    elif reader.format.mins:
        offsets = [_fma(b, middle, each.scale, b.fneg(each.minimum)) for each in found]
    return [each.scale for each in found] + offsets


def _fma(b: Any, *terms: Any) -> Any:
    return call_llvm(b, f"llvm.fma.v{LANES}f32", _FLOATS, *terms)


class _BlockProduct:
    """Emits the product of one block. Each row has a rounded block, and two vectors to add to."""

    def __init__(self, builder: Any, bits: int, rows: list[Any], outputs: list[list[Any]]) -> None:
        self._b, self._rows, self._outputs = builder, rows, outputs
        self._dots: DotProducts = dot_products.best_dot_products()(builder, bits)
        self.groups = groups_in_block(bits)

    def _word(self, row: Any, index: Any) -> Any:
        b = self._b
        return broadcast(b, b.load(b.bitcast(b.gep(row, [index]), I32.as_pointer())))

    @contextmanager
    def group(self, index: int, factor: Callable[[int], Any], has_offsets: bool) -> Iterator[range]:
        """Yield the group's quads, which the caller adds. `factor` gives one of `_factors`."""
        b, dots = self._b, self._dots
        starts = [dots.start(self._word(row, I64(STARTS_AT + index))) for row in self._rows]
        self._sums = [[cgutils.alloca_once_value(b, start) for _ in (0, 1)] for start in starts]
        yield range(index * QUADS // self.groups, (index + 1) * QUADS // self.groups)
        for row, sums, outputs in zip(self._rows, self._sums, self._outputs, strict=True):
            scale, total = (
                b.bitcast(self._word(row, I64(at)), _FLOATS) for at in (SCALE_AT, SUM_AT)
            )
            for half, output in enumerate(outputs):
                exact = b.sitofp(dots.finish(b.load(sums[half])), _FLOATS)
                term = b.fmul(factor(2 * index + half), scale)
                value = _fma(b, exact, term, b.load(output, align=4))
                if has_offsets:
                    value = _fma(b, factor(2 + half), total, value)
                b.store(value, output, align=4)

    def add(self, quad: Any, levels: list[Any]) -> None:
        b, weights = self._b, [self._dots.prepare(each) for each in levels]
        for row, sums in zip(self._rows, self._sums, strict=True):
            inputs = b.bitcast(self._word(row, quad), BYTES)
            for total, own in zip(sums, weights, strict=True):
                b.store(self._dots.add(b.load(total), own, inputs), total)


def _walk_unpacked(tile: Tile, x: Any, source: Any, blocks: Any) -> None:
    b, (bits, has_offsets) = tile.builder, _ARITHMETICS[tile.kind]
    *addresses, ahead_step = cgutils.unpack_tuple(b, source)
    levels, factors, ahead = (b.inttoptr(each, _OCTETS) for each in addresses)
    with tile.one_chain(), tile.steps(I64(0), blocks) as block:
        tile.prefetch(tile.at(ahead, block, ahead_step), LEVEL_BYTES * bits // 8)
        own_levels = tile.at(levels, block, I64(LEVEL_BYTES))
        own_factors = tile.at(factors, block, I64(FACTOR_BYTES))
        rows = [tile.row_of(x, row) for row in range(len(tile.sums))]
        rows = [tile.at(row, block, I64(BLOCK_FLOATS)) for row in rows]
        sums = _BlockProduct(b, bits, rows, tile.sums)
        for group in range(sums.groups):
            factor = functools.partial(codes.load_vector, b, F32, own_factors)
            with (
                sums.group(group, factor, has_offsets) as quads,
                tile.steps(I64(quads.start), I64(quads.stop)) as quad,
            ):
                both = tile.at(own_levels, quad, I64(2 * BYTES.count))
                sums.add(
                    quad, [b.bitcast(codes.load_vector(b, I32, both, h), BYTES) for h in (0, 1)]
                )


multiply_unpacked = dispatch_tiles(
    _walk_unpacked, product(range(len(_ARITHMETICS)), product(range(1, INTEGER_ROWS + 1), [1]))
)


def _store_vectors(b: Any, vectors: list[Any], address: Any) -> None:
    for index, vector in enumerate(vectors):
        b.store(vector, b.gep(b.inttoptr(address, vector.type.as_pointer()), [I64(index)]), align=4)


def _multiply(b: Any, reader: BlockReader, x: Any, y: Any) -> None:
    outputs = [b.gep(b.inttoptr(y, _FLOATS.as_pointer()), [I64(half)]) for half in (0, 1)]
    sums = _BlockProduct(b, reader.bits, [b.inttoptr(x, F32.as_pointer())], [outputs])
    factors = _factors(b, reader)
    if reader.format.bits < 8:  # 8-bit codes are read in several streams instead
        prefetch(b, b.gep(reader.address, [I64(_STREAM_AHEAD)]), reader.block_bytes)
    for group in range(sums.groups):
        with sums.group(group, factors.__getitem__, len(factors) > 2 * sums.groups) as quads:
            for quad in quads:
                sums.add(I64(quad), [reader.levels(quad, half) for half in (0, 1)])


def _unpack(b: Any, reader: BlockReader, levels: Any, factors: Any) -> None:
    if reader.format.bits < 8:  # 8-bit levels are read where they are
        _store_vectors(b, [reader.levels(*each) for each in product(range(QUADS), (0, 1))], levels)
    _store_vectors(b, _factors(b, reader), factors)


def _dequantize(b: Any, reader: BlockReader, rows: Any, _: Any) -> None:
    for quad in range(QUADS):
        halves = []
        for half in (0, 1):
            scale, zero, minimum = reader.affine(quad // (QUADS // 2) * BLOCK // 2, half)
            zero = _FLOATS([zero] * LANES) if isinstance(zero, int) else zero
            words, weights = b.bitcast(reader.levels(quad, half), WORDS), []
            for place in range(QUAD):
                level = b.and_(b.lshr(words, WORDS([8 * place] * LANES)), WORDS([255] * LANES))
                weight = b.fmul(b.fsub(b.sitofp(level, _FLOATS), zero), scale)
                weights.append(weight if minimum is None else b.fsub(weight, minimum))
            halves.append(weights)
        address = b.add(rows, I64(quad * QUAD * PANEL * 4))
        _store_vectors(b, list(chain(*zip(*halves, strict=True))), address)


def _dispatch_blocks(emit: Callable[[Any, BlockReader, Any, Any], None]) -> Any:
    """Build a function of (kind, packed panel, block, address, address) for one block."""

    def generate(context: Any, b: Any, signature: Any, values: Any) -> Any:
        kind, source, block, *addresses = values
        end = b.append_basic_block("block.end")
        switch = b.switch(kind, end)
        for each in range(len(TYPES)):
            switch.add_case(I64(each), case := b.append_basic_block("block"))
            b.position_at_end(case)
            emit(b, BlockReader(b, each, source, block), *addresses)
            b.branch(end)
        b.position_at_end(end)
        return context.get_dummy_value()

    def declare(typing: Any, kind: Any, source: Any, block: Any, first: Any, second: Any) -> Any:
        return types.void(types.int64, source, *[types.int64] * 3), generate

    return intrinsic(declare)


multiply_block = _dispatch_blocks(_multiply)  # one row's rounded block, added to its outputs
unpack_block = _dispatch_blocks(_unpack)
dequantize_block = _dispatch_blocks(_dequantize)  # to the rows of a float32 panel
