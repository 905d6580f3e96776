"""Attention over the paged KV cache.

The softmax is computed in segments of absolute positions. A query's partial result for one segment
does not depend on the others, and the partial results are always merged from first to last. So a
small batch can split its segments among threads, and still get the same bits as a long prefill.

kernels/reference/attention.py is the specification, and kernels/triton/ has the GPU version.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from llmkit.kernels.cpu import latent, panels
from llmkit.kernels.cpu.native import (
    Call,
    FloatPointer,
    IntPointer,
    ceil_div,
    float32,
    helper,
    inlined,
    int64,
    kernel,
)
from llmkit.kernels.cpu.pages import PagedRows, PageStrides, page_address
from llmkit.kernels.cpu.panels import PANEL
from llmkit.kernels.cpu.tile import (
    MAX_ROWS,
    PAGE,
    TALL_PANELS,
    Pages,
    Rows,
    multiply_keys,
    multiply_values,
    tile_height,
)
from llmkit.kernels.cpu.vector import (
    LANES,
    address_of,
    advance,
    copy,
    exp,
    exponentiate,
    floats_at,
    fma,
    largest,
    load,
    longs_at,
    splat,
    store,
)
from llmkit.kernels.memory.host import lazy_zeros
from llmkit.kernels.operands import Batch, KVCache

SEGMENT = 16 * PAGE
_TASK_TOKENS = 32  # at most; a task's tokens reuse each segment while it is in the CPU's cache
_TASK_QUERIES = 512  # at most, so that they and their results stay in that cache too
_FEW_ROWS = 16
_TASKS_PER_THREAD = 4
_TABLE_BYTES = 8 * SEGMENT // PAGE  # the addresses of a segment's pages
_TILE_WIDTH = TALL_PANELS * PANEL

# A partial result ("part") is the weighted sum of values, padded to whole panels, followed by one
# vector that begins with the sum of the softmax weights and the largest unscaled score.
_EXP_SUM, _MAX_SCORE = 0, 1

_ZEROS = torch.zeros(_TILE_WIDTH)


class _Attend(NamedTuple):
    qkv: FloatPointer
    cache: PagedRows
    is_latent: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    rows: int
    width: int
    slots: IntPointer
    last_seen: IntPointer
    out: FloatPointer
    window: int
    first_position: int
    group: int  # the query heads of one KV head
    padded: int  # `value_dim`, in whole panels
    query_size: int  # the room for a query
    scale: float
    value_scale: float
    has_sinks: int
    sinks: FloatPointer
    per_task: int
    splits: int  # how many tasks split the segments of the same rows
    parts: FloatPointer = _ZEROS  # [segments, kv_heads, rows, group], used if splits > 1
    zeros: FloatPointer = _ZEROS


class SharedBuffer:
    """A buffer that outlasts a task, shared by calls that never run at the same time."""

    def __init__(self) -> None:
        self._floats = torch.empty(0)

    def floats(self, count: int) -> Tensor:
        if count > len(self._floats):  # recorded calls keep the old buffer alive
            self._floats = lazy_zeros((count,), torch.float32)
        return self._floats

    def rows(self, count: int, width: int) -> Tensor:
        return self.floats(count * width)[: count * width].view(count, width)


def attention(
    qkv: Tensor, batch: Batch, cache: KVCache, out: Tensor, threads: int, buffer: SharedBuffer
) -> list[Call]:
    """Plan the tasks and return their calls. A task is one KV head, some rows and one split."""
    rows, heads, longest = len(qkv), out.shape[1] // cache.value_dim, batch.history.shape[1]
    group, padded_key = heads // cache.kv_heads, ceil_div(cache.head_dim, PANEL) * PANEL
    wanted = ceil_div(_TASKS_PER_THREAD * threads, cache.kv_heads)  # tasks for each KV head
    factor = 1 if cache.clipped is None else panels.FP8_FACTOR
    key_scale, value_scale = (scale * factor for scale in cache.scales)
    few, most_rows = rows <= _FEW_ROWS, min(ceil_div(_TASK_QUERIES, group), _TASK_TOKENS)
    a = _Attend(
        qkv=qkv,
        cache=PagedRows.of(batch, cache),
        is_latent=bool(cache.latent_dim),
        heads=heads,
        kv_heads=cache.kv_heads,
        head_dim=cache.head_dim,
        value_dim=cache.value_dim,
        rows=rows,
        width=qkv.shape[1],
        slots=batch.slots,
        last_seen=batch.last_seen_in(cache),
        out=out,
        window=cache.window or longest,
        first_position=cache.first_position,
        group=group,
        padded=ceil_div(cache.value_dim, PANEL) * PANEL,
        query_size=padded_key + LANES,
        scale=cache.softmax_scale * key_scale,
        value_scale=value_scale,
        has_sinks=cache.sinks is not None,
        sinks=_ZEROS if cache.sinks is None else cache.sinks,
        per_task=min(rows if few else ceil_div(rows, wanted), most_rows),
        splits=min(wanted, threads) if few else 1,
    )
    tasks, part = ceil_div(rows, a.per_task) * a.splits * a.kv_heads, a.padded + LANES
    scratch = _TABLE_BYTES + MAX_ROWS * (SEGMENT + part) + a.is_latent * SEGMENT * padded_key
    scratch += a.per_task * group * (a.query_size + part)
    if a.splits == 1:
        return [_attention.call(a, tasks, scratch)]
    a = a._replace(parts=buffer.floats(ceil_div(longest, SEGMENT) * _FEW_ROWS * heads * part))
    return [_attention.call(a, tasks, scratch), _merge_splits.call(a, a.kv_heads, part)]


class _Scratch(NamedTuple):
    key_pages: Any
    value_pages: Any
    next_pages: Any  # the key pages of the segment that the task reads next
    scores: Any  # [MAX_ROWS, SEGMENT]
    parts: Any  # the partial results of one tile
    queries: Any
    merged: Any  # with the same stride as `parts`
    transposed: Any  # the address of room for a segment's keys, if the cache is latent


@kernel(_Attend)
def _attention(call: Any, task: int, scratch: int) -> None:
    a = call[0]
    size = a.padded + LANES
    scores = floats_at(scratch + 4 * _TABLE_BYTES)
    parts = advance(scores, MAX_ROWS * SEGMENT)
    queries = advance(parts, MAX_ROWS * size)
    merged = advance(queries, a.per_task * a.group * a.query_size)
    s = _Scratch(
        longs_at(scratch),
        longs_at(scratch + _TABLE_BYTES),
        longs_at(scratch + 2 * _TABLE_BYTES),
        scores,
        parts,
        queries,
        merged,
        address_of(advance(merged, a.per_task * a.group * size)),
    )
    turn, kv_head = divmod(task, a.kv_heads)
    chunk, split = divmod(turn, a.splits)
    # Later rows have longer contexts, and go first, so that the threads finish together.
    row = ((a.rows - 1) // a.per_task - chunk) * a.per_task
    end = min(row + a.per_task, a.rows)
    while row < end:
        span_end = row + 1
        while span_end < end and a.slots[span_end] == a.slots[row]:
            span_end += 1
        _attend_span(a, s, row, span_end, end, kv_head, split)
        row = span_end


@inlined
def _attend_span(
    a: _Attend, s: _Scratch, row: int, span_end: int, end: int, kv_head: int, split: int
) -> None:
    """Attend from the rows of one request, with the query heads of one KV head."""
    size, count = a.padded + LANES, (span_end - row) * a.group
    for q in range(count):
        head = (row + q // a.group) * a.width + (kv_head * a.group + q % a.group) * a.head_dim
        query = advance(s.queries, q * a.query_size)
        if a.is_latent:
            latent.copy_query(a.cache.kind, advance(a.qkv, head), a.head_dim, query)
        else:
            copy(advance(a.qkv, head), query, a.head_dim)
            query[a.head_dim] = 0.0  # the tile reads dimensions in pairs
        _begin(a, advance(s.merged, q * size), kv_head, q)

    last, step = a.last_seen[span_end - 1], a.splits * SEGMENT
    for segment in range(_first_segment(a, row, split), last + 1, step):
        rows = (row, span_end - 1)
        _list_pages(a, rows, kv_head, segment, a.cache.keys, s.key_pages)
        _list_pages(a, rows, kv_head, segment, a.cache.values, s.value_pages)
        if a.is_latent:
            _transpose_keys(a, s, last + 1 - segment)
        next_segment = segment + step
        if next_segment > last and span_end < end:
            rows, next_segment = (span_end, span_end), _first_segment(a, span_end, split)
        _list_pages(a, rows, kv_head, next_segment, a.cache.keys, s.next_pages)
        q = int64(0)
        while a.last_seen[row + q // a.group] < segment:  # this row sees none of the segment
            q += a.group
        while q < count:
            height, parts = tile_height(count - q), s.parts
            if a.splits > 1:
                parts = _shared_part(a, segment, kv_head, row * a.group + q)
            _attend_tile(a, s, q, height, row, segment, parts)
            if a.splits == 1:
                for i in range(height):
                    _merge(a, advance(parts, i * size), advance(s.merged, (q + i) * size))
            q += height

    if a.splits == 1:
        for q in range(count):
            _write_out(a, advance(s.merged, q * size), kv_head, row * a.group + q)


@helper
def _first_segment(a: _Attend, row: int, split: int) -> int:
    """Where a split starts. It rotates with the row, or short contexts would all go to split 0."""
    return (
        max(a.cache.positions[row] + 1 - a.window, 0) // SEGMENT + (split + row) % a.splits
    ) * SEGMENT


@helper
def _list_pages(
    a: _Attend, rows: Any, kv_head: int, segment: int, strides: PageStrides, out: Any
) -> None:
    """Write the addresses of a segment's pages, for a request's first and last row.

    A page that none of those rows sees may have no block, so the nearest one replaces it.
    """
    lowest = max(a.cache.positions[rows[0]] + 1 - a.window, 0) // PAGE
    last, start = a.last_seen[rows[1]] // PAGE, segment // PAGE
    block, within = divmod(min(max(start, lowest), last), a.cache.block_pages)
    for i in range(SEGMENT // PAGE):
        own = a.cache.blocks[a.cache.tables[rows[0]] + block]
        out[i] = page_address(strides, kv_head, own, within)
        within += lowest <= start + i < last
        if within == a.cache.block_pages:
            block, within = block + 1, 0


@helper
def _transpose_keys(a: _Attend, s: _Scratch, count: int) -> None:
    """Replace the listed pages of a segment's first `count` latents with pages of keys."""
    for i in range(SEGMENT // PAGE):
        if i * PAGE < count:
            keys = s.transposed + i * a.cache.keys.page
            latent.transpose_page(a.cache.kind, s.key_pages[i], a.head_dim, keys)
            s.key_pages[i] = keys


@helper
def _shared_part(a: _Attend, segment: int, kv_head: int, query: int) -> Any:
    index = (segment // SEGMENT * a.kv_heads + kv_head) * a.rows * a.group + query
    return advance(a.parts, index * (a.padded + LANES))


@inlined
def _attend_tile(
    a: _Attend, s: _Scratch, first: int, height: int, row: int, segment: int, parts: Any
) -> None:
    """Write the partial results of `height` queries for one segment.

    `row` is the span's first row. The values are prefetched while the keys are
    multiplied, and the next keys while the values are.
    """
    size, none, stride = a.padded + LANES, int64(0), int64(SEGMENT)
    dims = a.query_size - LANES if a.is_latent else a.head_dim
    window_start = a.cache.positions[row] + 1 - a.window - segment  # of the span's first row
    depth = min(a.last_seen[row + (first + height - 1) // a.group] + 1 - segment, SEGMENT)
    queries = Rows(advance(s.queries, first * a.query_size), a.query_size)
    zeros = Rows(a.zeros, none)
    # Pages behind the window would get no weight, so leaving them out changes no bit.
    first_key = min(max(window_start + first // a.group, 0), depth - 1) // PAGE * PAGE
    for key in range(first_key // _TILE_WIDTH * _TILE_WIDTH, depth, _TILE_WIDTH):
        keys = Pages(advance(s.key_pages, key // PAGE), advance(s.value_pages, key // PAGE), none)
        scores = Rows(advance(s.scores, key), stride)
        multiply_keys(a.cache.kind, height, TALL_PANELS, queries, keys, dims, zeros, scores)

    for i in range(height):
        # Cache entries past the last that a query sees may be stale, so they get no weight.
        seen = min(a.last_seen[row + (first + i) // a.group] + 1 - segment, SEGMENT)
        behind = max(window_start + (first + i) // a.group, a.first_position - segment)
        weights = advance(s.scores, i * SEGMENT)
        if behind >= seen:  # the whole segment lies behind this query's window
            seen = 0
        for key in range(min(behind, seen)):
            weights[key] = -math.inf
        tail = advance(parts, i * size + a.padded)
        tail[_MAX_SCORE] = peak = largest(weights, seen)
        tail[_EXP_SUM] = exponentiate(weights, weights, seen, peak, float32(a.scale))
        for key in range(seen, depth):
            weights[key] = 0.0

    weight_rows, value_pages = (
        Rows(advance(s.scores, first_key), stride),
        advance(s.value_pages, first_key // PAGE),
    )
    for d in range(0, a.padded, _TILE_WIDTH):
        values = Pages(value_pages, s.next_pages, d * PAGE * panels.item_bytes(a.cache.kind))
        count, sums = min(a.padded - d, _TILE_WIDTH) // PANEL, Rows(advance(parts, d), size)
        multiply_values(
            a.cache.kind, height, count, weight_rows, values, depth - first_key, zeros, sums
        )


@kernel(_Attend)
def _merge_splits(call: Any, kv_head: int, scratch: int) -> None:
    a, merged = call[0], floats_at(scratch)
    for query in range(a.rows * a.group):
        position = a.cache.positions[query // a.group]
        _begin(a, merged, kv_head, query)
        first = max(position + 1 - a.window, 0) // SEGMENT * SEGMENT
        for segment in range(first, a.last_seen[query // a.group] + 1, SEGMENT):
            _merge(a, _shared_part(a, segment, kv_head, query), merged)
        _write_out(a, merged, kv_head, query)


@helper
def _begin(a: _Attend, merged: Any, kv_head: int, query: int) -> None:
    """Write the result before the first segment: empty, or that of the head's sink alone."""
    for i in range(0, a.padded + LANES, LANES):
        store(merged, i, i + LANES, splat(0.0))
    merged[a.padded + _MAX_SCORE] = -math.inf
    if a.has_sinks:
        merged[a.padded + _EXP_SUM] = 1.0
        merged[a.padded + _MAX_SCORE] = a.sinks[kv_head * a.group + query % a.group] / a.scale


@helper
def _merge(a: _Attend, part: Any, merged: Any) -> None:
    if part[a.padded + _EXP_SUM] == 0:  # the segment is outside the sliding window
        return
    ours, theirs = merged[a.padded + _MAX_SCORE], part[a.padded + _MAX_SCORE]
    peak, scale, end = max(ours, theirs), splat(a.scale), a.padded + _EXP_SUM + 1
    kept, added = exp(splat(ours - peak) * scale), exp(splat(theirs - peak) * scale)
    for i in range(0, end, LANES):
        store(merged, i, end, fma(load(part, i, end, 0.0), added, load(merged, i, end, 0.0) * kept))
    merged[a.padded + _MAX_SCORE] = peak


@helper
def _write_out(a: _Attend, merged: Any, kv_head: int, query: int) -> None:
    row, head = divmod(query, a.group)
    out = advance(a.out, (row * a.heads + kv_head * a.group + head) * a.value_dim)
    total, scale = splat(merged[a.padded + _EXP_SUM]), splat(a.value_scale)
    for i in range(0, a.value_dim, LANES):
        store(out, i, a.value_dim, load(merged, i, a.value_dim, 0.0) / total * scale)
