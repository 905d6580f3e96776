"""Attention over the paged KV cache, for any mix of prefills and decodes.

Each segment of absolute positions gets its own softmax, and `_merge` combines the segments from
first to last. A large step does both in one program. A small step would leave most of the device
idle, so it spreads the segments over programs (split-KV), and `_join` merges them. One compiled
kernel serves both cases, and merging involves no reduction, so the bits are the same.
"""

import math
from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from llmkit.kernels.operands import Batch, KVCache
from llmkit.kernels.triton.launch import Call, call, jit

SEGMENT = tl.constexpr(256)
SCRATCH_FLOATS = 2**26

_QUERIES = 64  # in a tile: tokens times the query heads of one KV head
_KEY_BYTES = 2**14  # of the keys in one product
_BUSY_PROGRAMS = 512
_MOST_SPLIT_ROWS = 64
_SPANS_AT_ONCE = tl.constexpr(512)
_NO_PEAK = tl.constexpr(-1e30)  # finite, so that a segment that a query cannot see changes nothing


def attention(
    qkv: Tensor, batch: Batch, cache: KVCache, out: Tensor, scratch: Callable[[int], Tensor]
) -> list[Call]:
    rows, heads = len(qkv), out.shape[1] // cache.head_dim
    group, span_count = heads // cache.kv_heads, len(batch.bounds) - 1
    queries = max(_QUERIES, triton.next_power_of_2(group))
    dims = max(triton.next_power_of_2(cache.head_dim), 16)
    segments = triton.cdiv(batch.history.shape[1], SEGMENT.value)

    parts = rows * heads * segments
    split = rows <= _MOST_SPLIT_ROWS and parts * (dims + 2) <= SCRATCH_FLOATS
    ways = min(segments, triton.cdiv(_BUSY_PROGRAMS, rows * cache.kv_heads)) if split else 1
    partial = scratch(SCRATCH_FLOATS)
    shape = {"HEADS": heads, "HEAD_DIM": cache.head_dim, "DIMS": dims, "WINDOW": cache.window}
    attend = call(
        _attend,
        (rows // (queries // group) + span_count, cache.kv_heads, ways),
        qkv,
        cache.keys,
        cache.values,
        out,
        partial,
        batch.bounds,
        batch.positions,
        batch.tables,
        batch.blocks,
        span_count,
        int(split),
        segments,
        math.log2(math.e) * cache.head_dim**-0.5,
        GROUP=group,
        BLOCK_SIZE=cache.block_size,
        QUERIES=queries,
        KEYS=max(min(_KEY_BYTES // (dims * cache.keys.element_size()), 64), 16),
        num_warps=8 if dims > 128 else 4,
        num_stages=2,
        **shape,
    )
    if not split:
        return [attend]
    arguments = (partial, out, batch.positions, segments)
    return [attend, call(_join, (rows, heads), *arguments, num_warps=1, **shape)]


@jit
def _attend(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    partial: tl.tensor,
    bounds: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    blocks: tl.tensor,
    span_count: tl.tensor,
    split: tl.tensor,
    segments: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    WINDOW: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    TOKENS: tl.constexpr = QUERIES // GROUP
    KV_HEADS: tl.constexpr = HEADS // GROUP
    # Later rows have longer contexts, and go first, so that the programs finish together.
    top, bottom = _rows_of_tile(
        tl.num_programs(0) - 1 - tl.program_id(0), bounds, span_count, TOKENS
    )
    if top >= bottom:
        return
    kv_head, table, first = (
        tl.program_id(1),
        blocks + tl.load(tables + top),
        tl.load(positions + top),
    )
    end = first + bottom - top

    q, d = tl.arange(0, QUERIES), tl.arange(0, DIMS)[None, :]
    row, head = (top + q // GROUP).to(tl.int64), kv_head * GROUP + q % GROUP
    position, real = (first + q // GROUP)[:, None], q < (bottom - top) * GROUP
    wanted = real[:, None] & (d < HEAD_DIM)
    place = (row * (HEADS + 2 * KV_HEADS) + head)[:, None] * HEAD_DIM + d
    queries = tl.load(qkv + place, wanted, 0.0)

    all_mixed, all_peak, all_total = _empty_softmax(QUERIES, DIMS)
    begin = _first_seen(first, WINDOW)
    for segment in range(
        begin // SEGMENT + tl.program_id(2), tl.cdiv(end, SEGMENT), tl.num_programs(2)
    ):
        mixed, peak, total = _empty_softmax(QUERIES, DIMS)
        for start in range(segment * SEGMENT, tl.minimum((segment + 1) * SEGMENT, end), KEYS):
            at = start + tl.arange(0, KEYS)
            # Entries outside this range may be stale, and a NaN would survive a weight of zero.
            known = (at >= begin) & (at < end)
            block = tl.load(table + at // BLOCK_SIZE, known, 0).to(tl.int64)
            entry = ((block * BLOCK_SIZE + at % BLOCK_SIZE) * KV_HEADS + kv_head)[
                :, None
            ] * HEAD_DIM
            k = tl.load(keys + entry + d, known[:, None] & (d < HEAD_DIM), 0.0)
            v = tl.load(values + entry + d, known[:, None] & (d < HEAD_DIM), 0.0)

            seen = (at[None, :] <= position) & (at[None, :] >= _first_seen(position, WINDOW))
            scores = tl.dot(queries, tl.trans(k), input_precision="ieee") * scale
            scores = tl.where(seen, scores, -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            rescale, weights = tl.exp2(peak - higher), tl.exp2(scores - higher[:, None])
            peak, total = higher, total * rescale + tl.sum(weights, 1)
            mixed = tl.dot(weights.to(v.dtype), v, mixed * rescale[:, None], input_precision="ieee")
        if split != 0:
            part = partial + ((row * HEADS + head) * segments + segment) * (DIMS + 2)
            tl.store(part[:, None] + d, mixed, real[:, None])
            tl.store(part + DIMS, peak, real)
            tl.store(part + DIMS + 1, total, real)
        all_mixed, all_peak, all_total = _merge(all_mixed, all_peak, all_total, mixed, peak, total)
    if split == 0:
        result = tl.div_rn(all_mixed, tl.broadcast_to(all_total[:, None], (QUERIES, DIMS)))
        tl.store(out + (row * HEADS + head)[:, None] * HEAD_DIM + d, result, wanted)


@jit
def _join(
    partial: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    segments: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    query = tl.program_id(0).to(tl.int64) * HEADS + tl.program_id(1)
    position = tl.load(positions + tl.program_id(0))
    one, d = tl.arange(0, 1), tl.arange(0, DIMS)[None, :]
    mixed, peak, total = _empty_softmax(1, DIMS)
    first = _first_seen(position, WINDOW) // SEGMENT
    for segment in tl.range(first, position // SEGMENT + 1, loop_unroll_factor=4):
        part = partial + (query * segments + segment) * (DIMS + 2)
        more = tl.load(part + d)
        its_peak, its_total = tl.load(part + DIMS + one), tl.load(part + DIMS + 1 + one)
        mixed, peak, total = _merge(mixed, peak, total, more, its_peak, its_total)
    result = tl.div_rn(mixed, tl.broadcast_to(total[:, None], (1, DIMS)))
    tl.store(out + query * HEAD_DIM + d, result, d < HEAD_DIM)


@jit
def _rows_of_tile(
    tile: tl.tensor, bounds: tl.tensor, span_count: tl.tensor, TOKENS: tl.constexpr
) -> tl.tensor:
    """The rows of a tile. Span i's tiles start at bounds[i] // TOKENS + i, which leaves enough."""
    span = -1
    for start in range(0, span_count, _SPANS_AT_ONCE):
        i = start + tl.arange(0, _SPANS_AT_ONCE)
        first_tiles = tl.load(bounds + i, i < span_count, 0) // TOKENS + i
        span += tl.sum(((first_tiles <= tile) & (i < span_count)).to(tl.int32), 0)
    span_top = tl.load(bounds + span)
    top = span_top + (tile - span_top // TOKENS - span) * TOKENS
    return top, tl.minimum(top + TOKENS, tl.load(bounds + span + 1))


@jit
def _first_seen(position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    return tl.maximum(position + 1 - WINDOW, 0) if WINDOW > 0 else position * 0


@jit
def _empty_softmax(QUERIES: tl.constexpr, DIMS: tl.constexpr) -> tl.tensor:
    peak = tl.full((QUERIES,), _NO_PEAK, tl.float32)
    return tl.zeros((QUERIES, DIMS), tl.float32), peak, tl.zeros((QUERIES,), tl.float32)


@jit
def _merge(
    mixed: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    more: tl.tensor,
    its_peak: tl.tensor,
    its_total: tl.tensor,
) -> tl.tensor:
    higher = tl.maximum(peak, its_peak)
    rescale, its_rescale = tl.exp2(peak - higher), tl.exp2(its_peak - higher)
    mixed = mixed * rescale[:, None] + more * its_rescale[:, None]
    return mixed, higher, total * rescale + its_total * its_rescale
