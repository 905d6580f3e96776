"""The register tile behind every matrix product: y = start + x @ panels.

Each output is one chain of fused multiply-adds along K, in order, whatever the tile's shape and
wherever the chain is cut and resumed. That is why a row's result does not depend on the batch.
int8 has a chain for each group, and one over the groups' sums.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, cycle, product
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from llmkit.kernels.cpu import codes, packed_bf16, panels
from llmkit.kernels.cpu.native import helper, intrinsic
from llmkit.kernels.cpu.panels import PANEL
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

# Six rows of a panel need 12 registers for sums. Two columns, a broadcast and a mask bring that to
# 16. With more registers a tile grows wider, not taller, because more rows could all map to one set
# of the L1 cache.
MAX_ROWS = 6
TALL_PANELS = REGISTERS // 16
MAX_PANELS = 4
SLICE = 768  # the steps along K that all tiles of a row block finish before the next slice
WIDENING_ROWS = 4  # the fewest rows in a tile that decodes weights for other tiles
# Added to a quantized kind if the tile reads floats that another decoded.
WIDENED = len(codes.KINDS)
# Whether a tile of 12-bit weights also stores them unpacked for other tiles.
ALONE, RESTORING = range(2)
RESTORED_BYTES = 2 * SLICE * PANEL  # the size of each panel that such a tile unpacks
PAGE = 16  # the tokens of a cache page

_BYTES = ir.IntType(8).as_pointer()


class Rows(NamedTuple):
    """Rows of floats. A stride of 0 repeats one row."""

    first: Any
    stride: int


class Panels(NamedTuple):
    """Panels that lie `stride` bytes apart, and the bytes to prefetch while they are read."""

    address: int
    stride: int
    ahead: int
    ahead_stride: int
    ahead_step: int  # for each step along K


class PackedBF16Panels(NamedTuple):
    """Panels of 12-bit weights. The first of several tiles unpacks them for the others."""

    panels: Panels
    base: int
    spilled: int
    restored: int  # the address of the unpacked bfloat16 panels


class CodedPanels(NamedTuple):
    """Panels of quantized weights. The first of several tiles decodes them for the others."""

    panels: Panels
    scales: int  # the addresses of the first panel's scales and zero points, in the first group
    zeros: int
    group_stride: int  # in columns
    group: int
    lead: int  # steps of the first group that lie before the first row
    widened: int  # the address of float32 panels, a slice deep
    widened_step: int


class Pages(NamedTuple):
    """The addresses of cache pages, and of those to prefetch. Each is read from `offset` on."""

    table: Any
    ahead: Any
    offset: int


class Tile:
    """Emits the LLVM IR for one tile shape."""

    def __init__(self, builder: Any, kind: int, rows: int, count: int, start: Any, y: Any) -> None:
        self.builder, self.kind, self.count = builder, kind, count
        self.floats = ir.VectorType(F32, LANES)
        self.row_bytes = PANEL * {panels.FLOAT32: 4, panels.FP8: 1}.get(kind, 2)
        self.start, self.y = start, y
        self.sums = [
            [cgutils.alloca_once(builder, self.floats) for _ in range(2 * count)]
            for _ in range(rows)
        ]

    @contextlib.contextmanager
    def one_chain(self) -> Iterator[None]:
        for total, place in self.cells(self.start):
            self.builder.store(self.builder.load(place, align=4), total)
        yield
        for total, place in self.cells(self.y):
            self.builder.store(self.builder.load(total), place, align=4)

    @contextlib.contextmanager
    def steps(self, first: Any, end: Any) -> Iterator[Any]:
        """Emit a loop that is not unrolled. If it were, LLVM would run out of registers."""
        b, module = self.builder, self.builder.module
        with cgutils.for_range(b, end, start=first) as loop:
            yield loop.index
            latch = b.block
        hints = ir.MDValue(module, [], name=str(len(module.metadata)))
        hints.operands = (hints, module.add_metadata(["llvm.loop.unroll.disable"]))
        latch.terminator.set_metadata("llvm.loop", hints)

    def cells(self, rows: Any) -> list[tuple[Any, Any]]:
        """Pair each accumulator with its address in `rows`."""
        b, found = self.builder, []
        for row, sums in enumerate(self.sums):
            first = b.bitcast(self.row_of(rows, row), self.floats.as_pointer())
            found += [(total, b.gep(first, [I32(at)])) for at, total in enumerate(sums)]
        return found

    def row_of(self, rows: Any, row: int) -> Any:
        first, stride = cgutils.unpack_tuple(self.builder, rows)
        return self.builder.gep(first, [self.builder.mul(stride, I64(row))])

    def at(self, address: Any, index: Any, step: Any) -> Any:
        return self.builder.gep(address, [self.builder.mul(index, step)])

    def prefetch(self, address: Any, size: int) -> None:
        prefetch(self.builder, address, size)

    def accumulate(self, x: Any, k: Any, panel_rows: list[Any]) -> None:
        b, kind = self.builder, self.kind
        columns = [panels.emit_widen(b, kind, at, half) for at in panel_rows for half in (0, 1)]
        self.multiply_add(x, k, columns)

    def multiply_add(self, x: Any, k: Any, columns: list[Any], first: int = 0) -> None:
        """Add x[row, k] * columns to each row's accumulators, from the one at `first` on."""
        b = self.builder
        for row, sums in enumerate(self.sums):
            value = broadcast(b, b.load(b.gep(self.row_of(x, row), [k])))
            for total, column in zip(sums[first : first + len(columns)], columns, strict=True):
                b.store(self.fma(value, column, b.load(total)), total)

    def fma(self, *terms: Any) -> Any:
        return call_llvm(self.builder, f"llvm.fma.v{LANES}f32", self.floats, *terms)

    def panel_rows(self, source: Any, k: Any, row_bytes: int, rows: int = 1) -> list[Any]:
        """Return the address of each panel's row `k`, and prefetch `rows` rows' worth of bytes."""
        b = self.builder
        address, stride, ahead, ahead_stride, ahead_step = cgutils.unpack_tuple(b, source)
        first = self.at(b.inttoptr(address, _BYTES), k, I64(row_bytes))
        wanted = self.at(b.inttoptr(ahead, _BYTES), k, ahead_step)
        for panel in range(self.count):
            self.prefetch(self.at(wanted, I64(panel), ahead_stride), rows * row_bytes)
        return [self.at(first, I64(panel), stride) for panel in range(self.count)]

    def walk_panels(self, x: Any, source: Any, depth: Any) -> None:
        with self.one_chain(), self.steps(I64(0), depth) as k:
            rows = self.panel_rows(source, k, self.row_bytes)
            self.accumulate(x, k, rows)

    def walk_12bit(self, x: Any, source: Any, depth: Any) -> None:
        b, size = self.builder, I64(packed_bf16.QUAD)
        own, base, spilled, restored = cgutils.unpack_tuple(b, source)
        with self.one_chain(), self.steps(I64(0), b.udiv(depth, size)) as index:
            k = b.mul(index, size)
            for panel, quad in enumerate(
                self.panel_rows(own, k, packed_bf16.ROW_BYTES, packed_bf16.QUAD)
            ):
                rows = packed_bf16.emit_read_quad(b, b.ptrtoint(quad, I64), base, spilled)
                if self.kind == RESTORING:
                    kept = b.add(restored, b.mul(k, I64(self.row_bytes)))
                    packed_bf16.emit_write_rows(b, rows, b.add(kept, I64(panel * RESTORED_BYTES)))
                for at, pairs in enumerate(rows):
                    columns = [panels.emit_half(b, pairs, half) for half in (0, 1)]
                    self.multiply_add(x, b.add(k, I64(at)), columns, 2 * panel)

    def walk_codes(self, x: Any, source: Any, depth: Any) -> None:
        """Emit a product with quantized weights.

        Each 4-bit or fp8 code is scaled separately, so the result has the same bits as with
        dequantized weights. With int8, each group is summed separately, and scaled once.
        """
        b, kind, vectors = self.builder, self.kind % WIDENED, range(2 * self.count)
        _, scales, zeros, stride, group, lead, *_ = cgutils.unpack_tuple(b, source)
        scales, zeros = b.inttoptr(scales, _BYTES), b.inttoptr(zeros, _BYTES)
        by_group = kind == codes.INT8
        whole = contextlib.nullcontext() if by_group else self.one_chain()
        with whole, self.groups(group, lead, depth) as (index, first, end):
            column, size, width = b.mul(index, stride), codes.scale_bytes(kind), self.count * PANEL
            own_scales, own_zeros = self.at(scales, column, I64(size)), zeros
            if kind == codes.INT4:
                own_zeros = b.gep(zeros, [column])
            if self.kind < WIDENED:
                self.prefetch(own_scales, 2 * width * size)  # and the next tile's
            if self.kind == codes.INT4:
                self.prefetch(b.gep(own_zeros, [I64(width)]), width)
            factors = [codes.emit_factors(b, kind, own_scales, own_zeros, v) for v in vectors]
            own_chain = self.scaled_chain(first, factors) if by_group else contextlib.nullcontext()
            with own_chain, self.steps(first, end) as k:
                self.add_codes(x, source, k, factors)

    @contextlib.contextmanager
    def scaled_chain(self, first: Any, factors: list[Any]) -> Iterator[None]:
        b = self.builder
        for part in chain(*self.sums):
            b.store(self.floats([0.0] * LANES), part)
        yield
        before = self.cells(b.select(b.icmp_signed("==", first, I64(0)), self.start, self.y))
        for (part, addend), (_, y), (scale, _) in zip(before, self.cells(self.y), cycle(factors)):
            b.store(self.fma(b.load(part), scale, b.load(addend, align=4)), y, align=4)

    @contextlib.contextmanager
    def groups(self, group: Any, lead: Any, depth: Any) -> Iterator[tuple[Any, Any, Any]]:
        """Loops over (group, first, end). A group is also cut wherever a slice of K may end."""
        b, done = self.builder, cgutils.alloca_once_value(self.builder, I64(0))
        body, after = b.append_basic_block("group"), b.append_basic_block("group.end")
        b.branch(body)
        b.position_at_end(body)
        first = b.load(done)
        index, end = b.udiv(b.add(lead, first), group), depth
        for bound in (
            b.sub(b.mul(b.add(index, I64(1)), group), lead),
            b.add(b.sub(first, b.urem(first, I64(SLICE))), I64(SLICE)),
        ):
            end = call_llvm(b, "llvm.smin.i64", I64, end, bound)
        yield index, first, end
        b.store(end, done)
        b.cbranch(b.icmp_signed("<", end, depth), body, after)
        b.position_at_end(after)

    def add_codes(self, x: Any, source: Any, k: Any, factors: list[Any]) -> None:
        b = self.builder
        own, *_, widened, step = cgutils.unpack_tuple(b, source)
        rows = self.panel_rows(own, k, codes.ROW_BYTES[self.kind % WIDENED])
        kept = b.bitcast(self.at(b.inttoptr(widened, _BYTES), k, step), self.floats.as_pointer())
        places = [b.gep(kept, [I64(v // 2 * 2 * SLICE + v % 2)]) for v in range(len(factors))]
        if self.kind >= WIDENED:
            columns = [b.load(place, align=4) for place in places]
        else:
            columns = [
                codes.emit_decode(b, self.kind, rows[v // 2], v % 2, each)
                for v, each in enumerate(factors)
            ]
            if len(self.sums) >= WIDENING_ROWS:
                for column, place in zip(columns, places, strict=True):
                    b.store(column, place, align=4)
        self.multiply_add(x, k, columns)

    def page(self, table: Any, index: Any, offset: Any) -> Any:
        b = self.builder
        return b.inttoptr(b.add(b.load(b.gep(table, [index])), offset), _BYTES)

    def walk_keys(self, x: Any, source: Any, depth: Any) -> None:
        """Emit queries times keys. The columns are tokens, and a panel row has two steps of K."""
        b, per_page = self.builder, PAGE // LANES
        *tables, offset = cgutils.unpack_tuple(b, source)
        own, ahead = (
            [
                b.gep(self.page(table, I64(page), offset), [I64(within * self.row_bytes)])
                for page in range(2 * self.count // per_page)
                for within in range(per_page)
            ]
            for table in tables
        )
        step = I64(per_page * self.row_bytes)
        with self.one_chain(), self.steps(I64(0), b.lshr(b.add(depth, I64(1)), I64(1))) as k:
            for first in ahead[::per_page]:
                self.prefetch(self.at(first, k, step), step.constant)
            rows = [self.at(first, k, step) for first in own]
            for half in (0, 1):
                columns = [panels.emit_widen(b, self.kind, row, half) for row in rows]
                self.multiply_add(x, b.add(b.shl(k, I64(1)), I64(half)), columns)
                # This barrier makes LLVM reload the rows, since no register is free to hold them.
                b.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)

    def walk_values(self, x: Any, source: Any, depth: Any) -> None:
        b, offsets = self.builder, [I64(p * PAGE * self.row_bytes) for p in range(self.count)]
        *tables, offset = cgutils.unpack_tuple(b, source)
        with (
            self.one_chain(),
            cgutils.for_range_slice(b, I64(0), depth, I64(PAGE)) as (done, index),
        ):
            pages = [self.page(table, index, offset) for table in tables]
            tokens = call_llvm(b, "llvm.smin.i64", I64, b.sub(depth, done), I64(PAGE))
            with self.steps(I64(0), tokens) as k:
                row, ahead = (self.at(page, k, I64(self.row_bytes)) for page in pages)
                for each in offsets:
                    self.prefetch(b.gep(ahead, [each]), self.row_bytes)
                self.accumulate(x, b.add(done, k), [b.gep(row, [at]) for at in offsets])


def dispatch_tiles(
    walk: Callable[..., None], cases: Iterable[tuple[int, tuple[int, int]]], tile: type[Tile] = Tile
) -> Any:
    """Build a function that dispatches to a tile by kind, number of rows and number of panels."""
    cases = list(cases)

    def generate(context: Any, b: Any, signature: Any, values: Any) -> Any:
        kind, rows, count, x, source, depth, start, y = values
        end = b.append_basic_block("tile.end")
        switch = b.switch(b.add(b.add(b.mul(kind, I64(64)), b.mul(rows, I64(8))), count), end)
        for each_kind, (each_rows, each_count) in cases:
            block = b.append_basic_block("tile")
            switch.add_case(I64(each_kind * 64 + each_rows * 8 + each_count), block)
            b.position_at_end(block)
            walk(tile(b, each_kind, each_rows, each_count, start, y), x, source, depth)
            b.branch(end)
        b.position_at_end(end)
        return context.get_dummy_value()

    def declare(
        typing: Any,
        kind: Any,
        rows: Any,
        count: Any,
        x: Any,
        source: Any,
        depth: Any,
        start: Any,
        y: Any,
    ) -> Any:
        number = types.int64
        return types.void(number, number, number, x, source, number, start, y), generate

    return intrinsic(declare)


TALL_SHAPES = [
    (rows, count) for rows in range(1, MAX_ROWS + 1) for count in range(1, TALL_PANELS + 1)
]
_SHAPES = sorted({*TALL_SHAPES, (1, 2), (1, 3), (1, 4), (2, 2)})
_WIDEST = [(rows, count) for rows, count in TALL_SHAPES if count == TALL_PANELS]
_CACHE_KINDS = panels.KINDS.values()
_FLOAT_KINDS = [kind for kind in _CACHE_KINDS if kind != panels.FP8]
_PACKED_12BIT = [
    *((ALONE, (rows, 1)) for rows in range(1, MAX_ROWS + 1)),
    *((RESTORING, shape) for shape in TALL_SHAPES if shape[0] >= WIDENING_ROWS),
]
_CODED = [*product(range(WIDENED), _SHAPES), *product(range(WIDENED, 2 * WIDENED), TALL_SHAPES)]
multiply_panels = dispatch_tiles(Tile.walk_panels, product(_FLOAT_KINDS, TALL_SHAPES))
multiply_12bit = dispatch_tiles(Tile.walk_12bit, _PACKED_12BIT)
multiply_codes = dispatch_tiles(Tile.walk_codes, _CODED)
multiply_keys = dispatch_tiles(Tile.walk_keys, product(_CACHE_KINDS, _WIDEST))
multiply_values = dispatch_tiles(Tile.walk_values, product(_CACHE_KINDS, TALL_SHAPES))


@helper
def panels_at_once(rows: int) -> int:
    """How many panels a tile takes. It needs eight independent sums to hide an FMA's latency."""
    return MAX_PANELS if rows == 1 else 2 if rows == 2 else TALL_PANELS


@helper
def tile_height(rows: int) -> int:
    """The height of the next tile, chosen to keep the tiles even: 8 rows are 4 + 4, not 6 + 2."""
    tiles = (rows + MAX_ROWS - 1) // MAX_ROWS
    return (rows + tiles - 1) // tiles
