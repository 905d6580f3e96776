"""The register tile behind every matrix product: y = start + x @ panels.

Each output is one chain of fused multiply-adds along K, in order, whatever the tile's shape and
wherever the chain is cut and resumed. That is why a row's result does not depend on the batch.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from llmkit.kernels.cpu import codes, panels
from llmkit.kernels.cpu.native import helper, intrinsic
from llmkit.kernels.cpu.panels import PANEL
from llmkit.kernels.cpu.vector import F32, I32, I64, LANES, REGISTERS, broadcast, call_llvm

# Six rows of a panel are twelve sums, and two columns, a broadcast and a mask make sixteen
# registers. With more, a tile grows wider: more rows could all fall in one set of the L1 cache.
MAX_ROWS = 6
TALL_PANELS = REGISTERS // 16
MAX_PANELS = 4
MAX_DEPTH = 768  # of a slice of K that several tiles share
WIDENING_ROWS = 4  # the least of a tile that widens codes for others; more would spill its scales
NEAR = 512  # bytes ahead to prefetch, where a panel is read only once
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
    ahead_step: int  # for each step along K


class CodedPanels(NamedTuple):
    """Panels of codes. A tile that is the first of several leaves their weights for the others."""

    panels: Panels
    scales: int  # the addresses of the first panel's, in the first group
    zeros: int
    group_stride: int  # in columns
    group: int
    lead: int  # steps of the first group that lie before the first row
    widened: int  # the address of a float32 panel
    widened_step: int


class Pages(NamedTuple):
    """The addresses of cache pages, and of those to prefetch. Each is read from `offset` on."""

    table: Any
    ahead: Any
    offset: int


class _Tile:
    """Emits the code of one shape."""

    def __init__(self, builder: Any, kind: int, rows: int, count: int) -> None:
        self.builder, self.kind, self.count = builder, kind, count
        self.floats = ir.VectorType(F32, LANES)
        self.row_bytes = PANEL * (4 if kind == panels.FLOAT32 else 2)
        self.sums = [
            [cgutils.alloca_once(builder, self.floats) for _ in range(2 * count)]
            for _ in range(rows)
        ]

    def cells(self, rows: Any) -> list[tuple[Any, Any]]:
        """Each sum, with its place in `rows`."""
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

    def prefetch(self, address: Any) -> None:
        call_llvm(self.builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))

    def accumulate(self, x: Any, k: Any, panel_rows: list[Any]) -> None:
        b, kind = self.builder, self.kind
        columns = [panels.emit_widen(b, kind, at, half) for at in panel_rows for half in (0, 1)]
        self.multiply_add(x, k, columns)

    def multiply_add(self, x: Any, k: Any, columns: list[Any]) -> None:
        b = self.builder
        for row, sums in enumerate(self.sums):
            value = broadcast(b, b.load(b.gep(self.row_of(x, row), [k])))
            for total, column in zip(sums, columns, strict=True):
                name = f"llvm.fma.v{LANES}f32"
                b.store(call_llvm(b, name, self.floats, value, column, b.load(total)), total)

    def walk_panels(self, x: Any, source: Any, depth: Any) -> None:
        b = self.builder
        address, stride, ahead, ahead_step = cgutils.unpack_tuple(b, source)
        address, ahead = b.inttoptr(address, _BYTES), b.inttoptr(ahead, _BYTES)
        with cgutils.for_range(b, depth) as loop:
            first, wanted = (
                self.at(address, loop.index, I64(self.row_bytes)),
                self.at(ahead, loop.index, ahead_step),
            )
            for panel in range(self.count):
                self.prefetch(self.at(wanted, I64(panel), stride))
            self.accumulate(
                x, loop.index, [self.at(first, I64(p), stride) for p in range(self.count)]
            )

    def walk_codes(self, x: Any, source: Any, depth: Any) -> None:
        b, kind, vectors = self.builder, self.kind, range(2 * self.count)
        coded, scales, zeros, stride, group, lead, *_ = cgutils.unpack_tuple(b, source)
        scales, zeros = b.inttoptr(scales, _BYTES), b.inttoptr(zeros, _BYTES)
        with cgutils.for_range_slice(b, b.neg(lead), depth, group) as (start, index):
            column, size = b.mul(index, stride), codes.scale_bytes(kind)
            own_scales, own_zeros = self.at(scales, column, I64(size)), b.gep(zeros, [column])
            factors = [codes.emit_factors(b, kind, own_scales, own_zeros, v) for v in vectors]
            for panel in range(self.count, 2 * self.count):  # the next tile's
                self.prefetch(b.gep(own_scales, [I64(panel * PANEL * size)]))
            if kind == codes.INT4:
                self.prefetch(b.gep(own_zeros, [I64(self.count * PANEL)]))
            first = call_llvm(b, "llvm.smax.i64", I64, start, I64(0))
            end = call_llvm(b, "llvm.smin.i64", I64, b.add(start, group), depth)
            with cgutils.for_range(b, end, start=first) as loop:
                columns = self.decode(coded, loop.index, factors)
                if len(self.sums) >= WIDENING_ROWS:
                    self.keep(source, loop.index, columns)
                self.multiply_add(x, loop.index, columns)

    def decode(self, source: Any, k: Any, factors: list[Any]) -> list[Any]:
        b = self.builder
        address, stride, ahead, ahead_step = cgutils.unpack_tuple(b, source)
        # The next panels lie end to end, and memory serves one stream better than several.
        self.prefetch(self.at(b.inttoptr(ahead, _BYTES), b.mul(k, I64(self.count)), ahead_step))
        first = self.at(b.inttoptr(address, _BYTES), k, I64(codes.ROW_BYTES[self.kind]))
        if self.count > 1:  # nothing has asked for a task's first panels
            turn = b.and_(k, I64(3 if self.count > 2 else 1))  # a cache line lasts several steps
            self.prefetch(b.gep(self.at(first, turn, stride), [I64(NEAR)]))
        return [
            codes.emit_decode(b, self.kind, self.at(first, I64(v // 2), stride), v % 2, own)
            for v, own in enumerate(factors)
        ]

    def keep(self, source: Any, k: Any, columns: list[Any]) -> None:
        b = self.builder
        *_, widened, step = cgutils.unpack_tuple(b, source)
        row = b.bitcast(self.at(b.inttoptr(widened, _BYTES), k, step), self.floats.as_pointer())
        for index, column in enumerate(columns):
            b.store(column, b.gep(row, [I32(index // 2 * 2 * MAX_DEPTH + index % 2)]), align=4)

    def page(self, table: Any, index: Any, offset: Any) -> Any:
        b = self.builder
        return b.inttoptr(b.add(b.load(b.gep(table, [index])), offset), _BYTES)

    def walk_keys(self, x: Any, source: Any, depth: Any) -> None:
        """The columns are tokens, and a panel row has two steps along K."""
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
        with cgutils.for_range(b, b.lshr(b.add(depth, I64(1)), I64(1))) as loop:
            for first in ahead[::per_page]:
                for line in range(0, step.constant, 64):
                    self.prefetch(b.gep(self.at(first, loop.index, step), [I64(line)]))
            rows = [self.at(first, loop.index, step) for first in own]
            for half in (0, 1):
                columns = [panels.emit_widen(b, self.kind, row, half) for row in rows]
                self.multiply_add(x, b.add(b.shl(loop.index, I64(1)), I64(half)), columns)
                # Has the rows loaded again, since no register is free to keep them in.
                b.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)

    def walk_values(self, x: Any, source: Any, depth: Any) -> None:
        b, offsets = self.builder, [I64(p * PAGE * self.row_bytes) for p in range(self.count)]
        *tables, offset = cgutils.unpack_tuple(b, source)
        with cgutils.for_range_slice(b, I64(0), depth, I64(PAGE)) as (done, index):
            pages = [self.page(table, index, offset) for table in tables]
            tokens = call_llvm(b, "llvm.smin.i64", I64, b.sub(depth, done), I64(PAGE))
            with cgutils.for_range(b, tokens) as loop:
                row, ahead = (self.at(page, loop.index, I64(self.row_bytes)) for page in pages)
                for each in offsets:
                    self.prefetch(b.gep(ahead, [each]))
                self.accumulate(x, b.add(done, loop.index), [b.gep(row, [at]) for at in offsets])


def _tiles(kinds: Collection[int], shapes: list[tuple[int, int]], walk: Callable[..., None]) -> Any:
    """A function that switches to the tile of a kind, a number of rows and a number of panels."""

    def generate(context: Any, b: Any, signature: Any, values: Any) -> Any:
        kind, rows, count, x, source, depth, start, y = values
        end = b.append_basic_block("tile.end")
        switch = b.switch(b.add(b.add(b.mul(kind, I64(64)), b.mul(rows, I64(8))), count), end)
        for each_kind in kinds:
            for each_rows, each_count in shapes:
                block = b.append_basic_block("tile")
                switch.add_case(I64(each_kind * 64 + each_rows * 8 + each_count), block)
                b.position_at_end(block)
                tile = _Tile(b, each_kind, each_rows, each_count)
                for total, place in tile.cells(start):
                    b.store(b.load(place, align=4), total)
                walk(tile, x, source, depth)
                for total, place in tile.cells(y):
                    b.store(b.load(total), place, align=4)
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


_TALL = [(rows, count) for rows in range(1, MAX_ROWS + 1) for count in range(1, TALL_PANELS + 1)]
_SHAPES = sorted({*_TALL, (1, 2), (1, 3), (1, 4), (2, 2)})
_WIDEST = [(rows, count) for rows, count in _TALL if count == TALL_PANELS]
multiply_panels = _tiles(panels.KINDS.values(), _SHAPES, _Tile.walk_panels)
multiply_codes = _tiles(codes.KINDS.values(), _SHAPES, _Tile.walk_codes)
multiply_keys = _tiles(panels.KINDS.values(), _WIDEST, _Tile.walk_keys)
multiply_values = _tiles(panels.KINDS.values(), _TALL, _Tile.walk_values)


@helper
def panels_at_once(rows: int) -> int:
    """Few rows take more panels, since it needs eight independent sums to hide an FMA's latency."""
    return MAX_PANELS if rows == 1 else 2 if rows == 2 else TALL_PANELS


@helper
def tile_height(rows: int) -> int:
    """The height of the next tile, so that the last one is no sliver: 8 rows are 4 + 4."""
    tiles = (rows + MAX_ROWS - 1) // MAX_ROWS
    return (rows + tiles - 1) // tiles
