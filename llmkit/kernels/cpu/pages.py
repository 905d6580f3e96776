"""The layout of the paged KV cache, and the kernel that applies RoPE and writes new tokens.

A page holds 16 tokens as panel rows, so that both of attention's products can use the same tile as
weight matrices. A row of keys holds two dimensions for a vector of tokens. A row of values holds
two vectors of dimensions for one token.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from llmkit.kernels.codes import LARGEST_FP8
from llmkit.kernels.cpu import panels
from llmkit.kernels.cpu.elementwise import normalise, rows_of
from llmkit.kernels.cpu.native import (
    Address,
    Call,
    FloatPointer,
    IntPointer,
    ceil_div,
    float32,
    helper,
    kernel,
)
from llmkit.kernels.cpu.panels import PANEL
from llmkit.kernels.cpu.tile import PAGE
from llmkit.kernels.cpu.vector import LANES, advance, load, splat, store
from llmkit.kernels.operands import Batch, HeadNorms, KVCache

_TASK_TOKENS = 2 * PAGE  # at most


def cache_shapes(
    num_blocks: int, block_size: int, kv_heads: int, head_dim: int
) -> list[tuple[int, ...]]:
    pages = (kv_heads, num_blocks, block_size // PAGE)
    return [
        (*pages, ceil_div(head_dim, 2), PAGE // LANES, PANEL),
        (*pages, ceil_div(head_dim, PANEL), PAGE, PANEL),
    ]


def cache_positions(block_size: int, dtype: torch.dtype) -> list[Tensor]:
    tokens, columns = torch.arange(block_size), torch.arange(PANEL)
    lanes = columns // 2 if dtype in panels.INTERLEAVED else columns % LANES
    return [tokens[::LANES].view(-1, 1, PAGE // LANES, 1) + lanes, tokens.view(-1, 1, PAGE, 1)]


def unpack_cache(cache: KVCache, blocks: Tensor) -> tuple[Tensor, Tensor]:
    def unpack(stored: Tensor, *order: int) -> Tensor:
        by_token = panels.as_columns(stored[:, blocks]).permute(*order)
        shape = (len(blocks), cache.block_size, cache.kv_heads, -1)
        return by_token.reshape(shape)[..., : cache.head_dim]

    values = unpack(cache.values, 1, 2, 4, 0, 3, 5, 6)
    return values if cache.latent_dim else unpack(cache.keys, 1, 2, 4, 6, 0, 3, 5), values


class PageStrides(NamedTuple):
    """Where the pages of keys or of values are. Strides are in bytes."""

    base: Address
    head: int
    block: int
    page: int

    @classmethod
    def of(cls, stored: Tensor) -> "PageStrides":
        return cls(stored, *(stride * stored.itemsize for stride in stored.stride()[:3]))


class PagedRows(NamedTuple):
    """What a kernel needs to locate the cache pages of each row."""

    positions: IntPointer
    tables: IntPointer
    blocks: IntPointer
    keys: PageStrides
    values: PageStrides
    kind: int
    block_pages: int
    clipped: IntPointer  # only for FP8

    @classmethod
    def of(cls, batch: Batch, cache: KVCache) -> "PagedRows":
        return cls(
            batch.positions,
            batch.tables,
            batch.blocks,
            PageStrides.of(cache.keys),
            PageStrides.of(cache.values),
            panels.KINDS[cache.keys.dtype],
            cache.block_size // PAGE,
            0 if cache.clipped is None else cache.clipped,
        )


@helper
def page_address(strides: PageStrides, head: int, block: int, page: int) -> Any:
    return strides.base + head * strides.head + block * strides.block + page * strides.page


@helper
def _own_page(cache: PagedRows, strides: PageStrides, row: int, head: int) -> Any:
    index, page = divmod(cache.positions[row] // PAGE, cache.block_pages)
    return page_address(strides, head, cache.blocks[cache.tables[row] + index], page)


@helper
def _note_clipping(cache: PagedRows, x: Any, size: int, factor: float) -> None:
    if cache.kind == panels.FP8:
        for d in range(size):
            if abs(x[d]) * factor > LARGEST_FP8:
                cache.clipped[0] = 1


@helper
def _write_key(cache: PagedRows, row: int, head: int, key: Any, size: int, factor: float) -> None:
    _note_clipping(cache, key, size, factor)
    token, row_bytes = cache.positions[row] % PAGE, PANEL * panels.item_bytes(cache.kind)
    first = _own_page(cache, cache.keys, row, head) + token // LANES * row_bytes
    for d in range(0, size, 2):
        second = key[d + 1] * factor if d + 1 < size else float32(0)
        line = first + d // 2 * (PAGE // LANES) * row_bytes
        panels.write_lane(cache.kind, line, token % LANES, key[d] * factor, second)


@helper
def write_value(cache: PagedRows, row: int, head: int, x: Any, size: int, factor: float) -> None:
    """Store `x * factor` as the value of one of a row's heads."""
    _note_clipping(cache, x, size, factor)
    token, row_bytes = cache.positions[row] % PAGE, PANEL * panels.item_bytes(cache.kind)
    first = _own_page(cache, cache.values, row, head) + token * row_bytes
    for d in range(0, size, PANEL):
        low, high = load(x, d, size, 0.0), load(x, d + LANES, size, 0.0)
        line = first + d // PANEL * PAGE * row_bytes
        panels.write_row(cache.kind, line, low * splat(factor), high * splat(factor))


class _Write(NamedTuple):
    qkv: FloatPointer
    cache: PagedRows
    heads: int
    new_heads: int
    head_dim: int
    rows: int
    per_task: int
    rotations: FloatPointer
    rope_rows: IntPointer
    rotary_dim: int
    norm_weights: FloatPointer
    norm_count: int
    eps: float
    key_factor: float
    value_factor: float


def rope_and_cache(
    qkv: Tensor, table: Tensor, batch: Batch, cache: KVCache, norms: HeadNorms | None, threads: int
) -> Call:
    arguments = _Write(
        qkv=qkv,
        cache=PagedRows.of(batch, cache),
        heads=qkv.shape[1] // cache.head_dim - 2 * cache.new_heads,
        new_heads=cache.new_heads,
        head_dim=cache.head_dim,
        rows=len(qkv),
        per_task=min(ceil_div(len(qkv), threads), _TASK_TOKENS),
        rotations=table,
        rope_rows=batch.rotations,
        rotary_dim=table.shape[1],
        norm_weights=norms.weights if norms else table,
        norm_count=len(norms.weights) if norms else 0,
        eps=norms.eps if norms else 0.0,
        key_factor=1 / cache.scales[0],
        value_factor=1 / cache.scales[1],
    )
    return _rope_and_cache.call(arguments, ceil_div(len(qkv), arguments.per_task))


@kernel(_Write)
def _rope_and_cache(call: Any, task: int, scratch: int) -> None:
    a = call[0]
    size, rotated = a.head_dim, a.heads + a.new_heads
    for row in rows_of(task, a.rows, a.per_task):
        cosines = advance(a.rotations, a.rope_rows[row] * a.rotary_dim)
        for head in range(rotated + a.new_heads):
            x = advance(a.qkv, (row * (rotated + a.new_heads) + head) * size)
            part = (head >= a.heads) + (head >= rotated)  # query, key or value
            if part < a.norm_count:
                normalise(x, advance(a.norm_weights, part * size), a.eps, size, x)
            if head >= rotated:
                write_value(a.cache, row, head - rotated, x, size, float32(a.value_factor))
                continue
            rotate_halves(x, cosines, a.rotary_dim // 2)
            if head >= a.heads:
                _write_key(a.cache, row, head - a.heads, x, size, float32(a.key_factor))


@helper
def rotate_halves(lows: Any, cosines: Any, half: int) -> None:
    """Apply RoPE in place, where dimension i pairs with i + `half`."""
    highs = advance(lows, half)
    for i in range(0, half, LANES):
        cos, sin = load(cosines, i, half, 0.0), load(advance(cosines, half), i, half, 0.0)
        low, high = load(lows, i, half, 0.0), load(highs, i, half, 0.0)
        store(lows, i, half, low * cos - high * sin)
        store(highs, i, half, high * cos + low * sin)
