"""Attention over the paged KV cache, for any mix of prefills and decodes.

Each segment of absolute positions gets its own softmax, and `merge` combines the segments from
first to last. `_attend_tiles` does both in one program. A span with few rows would leave most of
the device idle, so `_attend_segments` spreads its segments over programs (split-KV), and `_join`
merges them. Both ways run the same `add_keys` and `merge`, so the bits are the same.

`HEAD_DIM` is the size of a value and of an output. In a latent cache, `KEY_DIM` is larger.
"""

import math
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from llmkit.kernels.operands import Batch, KVCache
from llmkit.kernels.triton.attention_plan import (
    FIELDS,
    SEGMENT,
    Division,
    Plan,
    first_seen,
    make_plan,
    splits_every_span,
)
from llmkit.kernels.triton.launch import INTERPRETING, Call, Hardware, await_inputs, call, jit
from llmkit.kernels.triton.softmax import (
    NO_PEAK,
    add_keys,
    empty_softmax,
    finish,
    first_softmax,
    load_queries,
    merge,
)

SCRATCH_FLOATS = 2**26

_KEY_BYTES = 2**14  # of the keys in one product
_JOINED_HEADS = 4  # in one program
_JOINED_AT_ONCE = tl.constexpr(8)  # segments whose loads are in flight together
_BUFFERS = 3  # for keys and values, in shared memory
_PROGRAMS = 4  # for each multiprocessor, that take the segments in turn


class _Sizes(NamedTuple):
    """The largest products whose sums fit in the registers. A tile has two running softmaxes.

    Queries are rows times the query heads of one KV head. Each warp must have whole rows of scores,
    or its sums would depend on the number of warps. For `mma.sync`, Triton arranges that only if
    there is one warp, or at least as many queries as dimensions.
    """

    tile_queries: int
    segment_queries: int
    keys: int
    tile_dims: int  # of the values; a wider head takes several programs
    segment_dims: int


_SIZES = {9: _Sizes(64, 64, 64, 128, 256), 10: _Sizes(128, 128, 32, 64, 128)}  # by major capability
_OTHER_SIZES = _Sizes(128, 16, 32, 128, 128)
# With `mma.sync` the queries are in registers too, so wider heads than this need smaller tiles.
_WIDE_DIMS, _OTHER_WIDE_SIZES = 256, _Sizes(64, 16, 16, 64, 128)


class Attention:
    """Builds the launches of attention. The layers of a forward pass share a plan."""

    def __init__(self, hardware: Hardware, scratch: Callable[[int], Tensor]) -> None:
        self._hardware, self._scratch = hardware, scratch
        self._plans = weakref.WeakKeyDictionary[Batch, dict[Division, Plan]]()

    def calls(self, qkv: Tensor, batch: Batch, cache: KVCache, out: Tensor) -> Iterator[Call]:
        rows, heads = len(qkv), out.shape[1] // cache.value_dim
        group, dims = heads // cache.kv_heads, max(triton.next_power_of_2(cache.value_dim), 16)
        other = _OTHER_WIDE_SIZES if dims > _WIDE_DIMS else _OTHER_SIZES
        if dims == _WIDE_DIMS and cache.window:  # 32 keys leave no register for its mask
            other = other._replace(keys=16)
        sizes = _SIZES.get(self._hardware.capability // 10, other)
        tile_queries = max(sizes.tile_queries, triton.next_power_of_2(group))
        queries = sizes.segment_queries if group <= sizes.segment_queries else tile_queries
        capacity = SCRATCH_FLOATS // (heads * (dims + 2))
        last_seen = batch.last_seen if cache.bidirectional else None
        heights = tile_queries // group, queries // group
        division = Division(cache.window, *heights, capacity, last_seen is not None)
        plans = self._plans.setdefault(batch, {})
        if division not in plans:
            plans[division], planning = make_plan(batch, division)
            yield planning
        plan, programs = plans[division], _PROGRAMS * self._hardware.multiprocessors

        size, key_dims = qkv.element_size(), dims + cache.head_dim - cache.value_dim
        keys = max(min(_KEY_BYTES // (dims * size), sizes.keys), 16)

        def stages(queries: int, value_dims: int) -> int:
            stage_bytes = keys * (key_dims + value_dims) * size
            query_bytes = queries * key_dims * size
            buffers = min(self._hardware.stages_that_fit(stage_bytes, query_bytes), _BUFFERS)
            return max(2 * buffers - 1, 1)  # the loads of the block table take every other stage

        shape = {"HEADS": heads, "HEAD_DIM": cache.value_dim, "DIMS": dims}
        scale = math.log2(math.e) * cache.softmax_scale * cache.scales[0]
        ends = (out, cache.scales[1], cache.sinks)  # for the kernels that finish a softmax
        operands = (qkv, cache.keys, cache.values, batch.blocks, last_seen, scale)
        options = shape | {
            "KEY_DIM": cache.head_dim,
            "ROW": qkv.shape[1],
            "WINDOW": cache.window,
            "FIRST_KEY": cache.first_position,
            "GROUP": group,
            "BLOCK_SIZE": cache.block_size,
            "BLOCK_STRIDE": cache.keys.stride(0),
            "KEYS": keys,
        }
        if not splits_every_span(batch, division):
            tile_dims = min(dims, sizes.tile_dims)
            # Spans that end within a tile make more tiles than this, and the programs loop.
            expected = (rows // division.tile_rows + 1) * cache.kv_heads
            yield call(
                _attend_tiles,
                (expected, dims // tile_dims),
                plan.tiles,
                *ends,
                *operands,
                **options,
                QUERIES=tile_queries,
                VALUE_DIMS=tile_dims,
                num_warps=tile_queries // 16,
                num_stages=stages(tile_queries, tile_dims),
            )
        partials = (self._scratch(SCRATCH_FLOATS), capacity)
        segment_dims = min(dims, sizes.segment_dims)
        yield call(
            _attend_segments,
            (min((len(plan.tasks) - 1) * cache.kv_heads, programs), dims // segment_dims),
            plan.tasks,
            *partials,
            *operands,
            **options,
            QUERIES=queries,
            VALUE_DIMS=segment_dims,
            num_warps=queries // 16,
            num_stages=stages(queries, segment_dims),
        )
        grid = (min(rows, 2 * self._hardware.multiprocessors), triton.cdiv(heads, _JOINED_HEADS))
        yield call(_join, grid, plan.joins, *partials, *ends, **shape, JOINED=_JOINED_HEADS)


@jit
def _attend_tiles(
    tiles: tl.tensor,
    out: tl.tensor,
    value_scale: tl.tensor,
    sinks: tl.tensor,
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    blocks: tl.tensor,
    last_seen: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    ROW: tl.constexpr,
    WINDOW: tl.constexpr,
    FIRST_KEY: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    KEYS: tl.constexpr,
    QUERIES: tl.constexpr,
    VALUE_DIMS: tl.constexpr,
) -> None:
    await_inputs()
    KV_HEADS: tl.constexpr = HEADS // GROUP
    count, q, d = tl.load(tiles), tl.arange(0, QUERIES), _own_dims(VALUE_DIMS, DIMS)
    # Except on sm_80, hoisting values out of this loop makes the compiler spill registers.
    IN_PLACE: tl.constexpr = not INTERPRETING and cuda_capability_geq(8, 9)
    programs = tl.num_programs(0)
    for work in tl.range(tl.program_id(0), count * KV_HEADS, programs, disable_licm=IN_PLACE):
        # Later rows have longer contexts, and go first, so that the programs finish together.
        entry, kv_head = tiles + (count - work // KV_HEADS) * FIELDS, work % KV_HEADS
        top, rows, first, table = _read_rows(entry)
        end, lasts = _visible(last_seen, top, rows, first, GROUP, QUERIES)
        queries = load_queries(
            qkv, top, rows, kv_head, ROW, KEY_DIM, HEAD_DIM, DIMS, GROUP, QUERIES
        )
        cache = (keys + kv_head * HEAD_DIM, values + kv_head * HEAD_DIM, blocks + table)
        whole = first_softmax(sinks, kv_head * GROUP + q % GROUP, HEADS, VALUE_DIMS)
        segment = empty_softmax(QUERIES, VALUE_DIMS)
        # One loop over all segments, since a new loop would have to wait for its first loads.
        for start in range(first_seen(first, WINDOW) // KEYS * KEYS, end, KEYS):
            if start // SEGMENT * SEGMENT == start:
                whole, segment = merge(whole, segment), empty_softmax(QUERIES, VALUE_DIMS)
            segment = add_keys(
                segment,
                queries,
                cache,
                (first, end, lasts, start, scale, d),
                KV_HEADS,
                KEY_DIM,
                HEAD_DIM,
                WINDOW,
                FIRST_KEY,
                GROUP,
                BLOCK_SIZE,
                BLOCK_STRIDE,
                KEYS,
            )
        query = (top + q // GROUP).to(tl.int64) * HEADS + kv_head * GROUP + q % GROUP
        real = (q < rows * GROUP)[:, None] & (d < HEAD_DIM)
        tl.store(
            out + query[:, None] * HEAD_DIM + d, finish(merge(whole, segment), value_scale), real
        )


@jit
def _attend_segments(
    tasks: tl.tensor,
    partials: tl.tensor,
    capacity: tl.tensor,
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    blocks: tl.tensor,
    last_seen: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    ROW: tl.constexpr,
    WINDOW: tl.constexpr,
    FIRST_KEY: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    KEYS: tl.constexpr,
    QUERIES: tl.constexpr,
    VALUE_DIMS: tl.constexpr,
) -> None:
    await_inputs()
    KV_HEADS: tl.constexpr = HEADS // GROUP
    q, d = tl.arange(0, QUERIES), _own_dims(VALUE_DIMS, DIMS)
    for work in range(tl.program_id(0), tl.load(tasks) * KV_HEADS, tl.num_programs(0)):
        entry, kv_head = tasks + (1 + work // KV_HEADS) * FIELDS, work % KV_HEADS
        top, rows, first, table = _read_rows(entry)
        end, lasts = _visible(last_seen, top, rows, first, GROUP, QUERIES)
        begin, partial, stride = (
            tl.load(entry + 4) * SEGMENT,
            tl.load(entry + 5),
            tl.load(entry + 6),
        )
        queries = load_queries(
            qkv, top, rows, kv_head, ROW, KEY_DIM, HEAD_DIM, DIMS, GROUP, QUERIES
        )
        cache = (keys + kv_head * HEAD_DIM, values + kv_head * HEAD_DIM, blocks + table)
        segment = empty_softmax(QUERIES, VALUE_DIMS)
        for start in range(begin, tl.minimum(begin + SEGMENT, end), KEYS):
            segment = add_keys(
                segment,
                queries,
                cache,
                (first, end, lasts, start, scale, d),
                KV_HEADS,
                KEY_DIM,
                HEAD_DIM,
                WINDOW,
                FIRST_KEY,
                GROUP,
                BLOCK_SIZE,
                BLOCK_STRIDE,
                KEYS,
            )
        mixed, peak, total = segment
        place = (partial + q // GROUP * stride) * HEADS + kv_head * GROUP + q % GROUP
        sums, real = partials + capacity * HEADS * DIMS + 2 * place, q < rows * GROUP
        tl.store(partials + place[:, None] * DIMS + d, mixed, real[:, None])
        tl.store(sums, peak, real)
        tl.store(sums + 1, total, real)


@jit
def _join(
    joins: tl.tensor,
    partials: tl.tensor,
    capacity: tl.tensor,
    out: tl.tensor,
    value_scale: tl.tensor,
    sinks: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    JOINED: tl.constexpr,
) -> None:
    await_inputs()
    head, d = tl.program_id(1) * JOINED + tl.arange(0, JOINED), tl.arange(0, DIMS)[None, :]
    for work in range(tl.program_id(0), tl.load(joins), tl.num_programs(0)):
        entry = joins + (1 + work) * FIELDS
        row, partial, count = tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2)
        whole = first_softmax(sinks, head, HEADS, DIMS)
        for done in range(0, count, _JOINED_AT_ONCE):
            for n in tl.static_range(_JOINED_AT_ONCE):
                place, real = (
                    (partial + done + n) * HEADS + head,
                    head < tl.where(done + n < count, HEADS, 0),
                )
                sums = partials + capacity * HEADS * DIMS + 2 * place
                mixed = tl.load(partials + place[:, None] * DIMS + d, real[:, None], 0.0)
                whole = merge(
                    whole, (mixed, tl.load(sums, real, NO_PEAK), tl.load(sums + 1, real, 0.0))
                )
        inside = (head < HEADS)[:, None] & (d < HEAD_DIM)
        tl.store(
            out + (row * HEADS + head)[:, None] * HEAD_DIM + d, finish(whole, value_scale), inside
        )


@jit
def _own_dims(VALUE_DIMS: tl.constexpr, DIMS: tl.constexpr) -> tl.tensor:
    first = tl.program_id(1) * VALUE_DIMS if VALUE_DIMS < DIMS else 0
    return first + tl.arange(0, VALUE_DIMS)[None, :]


@jit
def _visible(
    last_seen: tl.tensor,
    top: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    GROUP: tl.constexpr,
    QUERIES: tl.constexpr,
) -> tl.tensor:
    """One past the last position that any of the rows sees, and the last that each query sees."""
    row = tl.arange(0, QUERIES)[:, None] // GROUP
    if last_seen is None:
        end, lasts = first + rows, first + row
    else:
        end = tl.load(last_seen + top + rows - 1) + 1
        lasts = tl.load(last_seen + top + tl.minimum(row, rows - 1))
    return end, lasts


@jit
def _read_rows(entry: tl.tensor) -> tl.tensor:
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
