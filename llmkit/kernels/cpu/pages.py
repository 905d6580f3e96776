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
    kernel,
)
from llmkit.kernels.cpu.panels import PANEL
from llmkit.kernels.cpu.tile import PAGE
from llmkit.kernels.cpu.vector import LANES, advance, load, splat, store
from llmkit.kernels.operands import Batch, HeadNorms, KVCache, entries_of

_TASK_TOKENS = 2 * PAGE  # at most


def cache_shapes(
    num_blocks: int, block_size: int, kv_heads: int, head_dim: int
) -> list[tuple[int, ...]]:
    pages = num_blocks * block_size // PAGE
    return [
        (kv_heads, pages, ceil_div(head_dim, 2), PAGE // LANES, PANEL),
        (kv_heads, pages, ceil_div(head_dim, PANEL), PAGE, PANEL),
    ]


def cache_positions(block_size: int, dtype: torch.dtype) -> list[Tensor]:
    tokens, columns = torch.arange(block_size), torch.arange(PANEL)
    lanes = columns // 2 if dtype in panels.INTERLEAVED else columns % LANES
    return [tokens[::LANES].view(-1, 1, PAGE // LANES, 1) + lanes, tokens.view(-1, 1, PAGE, 1)]


def unpack_cache(cache: KVCache, blocks: Tensor) -> tuple[Tensor, Tensor]:
    pages = entries_of(blocks, cache.block_size // PAGE)
    keys = panels.as_columns(cache.keys[:, pages]).permute(1, 3, 5, 0, 2, 4).flatten(0, 2)
    values = panels.as_columns(cache.values[:, pages]).permute(1, 3, 0, 2, 4, 5).flatten(0, 1)
    return keys.flatten(2)[..., : cache.head_dim], values.flatten(2)[..., : cache.head_dim]


def layout(qkv: Tensor, batch: Batch, cache: KVCache) -> dict[str, Any]:
    """The arguments that a kernel needs to locate a row's heads and cache pages."""
    return {
        "qkv": qkv,
        "positions": batch.positions,
        "tables": batch.tables,
        "blocks": batch.blocks,
        "keys": cache.keys,
        "values": cache.values,
        "kind": panels.KINDS[cache.keys.dtype],
        "block_pages": cache.block_size // PAGE,
        "pages": cache.keys.shape[1],
        "key_page_bytes": cache.keys.stride(1) * cache.keys.itemsize,
        "value_page_bytes": cache.values.stride(1) * cache.values.itemsize,
        "heads": qkv.shape[1] // cache.head_dim - 2 * cache.kv_heads,
        "kv_heads": cache.kv_heads,
        "head_dim": cache.head_dim,
        "rows": len(qkv),
        "width": qkv.shape[1],
    }


class _Write(NamedTuple):
    qkv: FloatPointer
    positions: IntPointer
    tables: IntPointer
    blocks: IntPointer
    keys: Address
    values: Address
    kind: int
    block_pages: int
    pages: int
    key_page_bytes: int
    value_page_bytes: int
    heads: int
    kv_heads: int
    head_dim: int
    rows: int
    width: int
    per_task: int
    rotations: FloatPointer
    rotary_dim: int
    norm_weights: FloatPointer
    has_norms: int
    eps: float
    key_factor: float
    value_factor: float
    clipped: IntPointer


def rope_and_cache(
    qkv: Tensor, table: Tensor, batch: Batch, cache: KVCache, norms: HeadNorms | None, threads: int
) -> Call:
    arguments = _Write(
        **layout(qkv, batch, cache),
        per_task=min(ceil_div(len(qkv), threads), _TASK_TOKENS),
        rotations=table,
        rotary_dim=table.shape[1],
        norm_weights=norms.weights if norms else table,
        has_norms=norms is not None,
        eps=norms.eps if norms else 0.0,
        key_factor=1 / cache.scales[0],
        value_factor=1 / cache.scales[1],
        clipped=batch.positions if cache.clipped is None else cache.clipped,
    )
    return _rope_and_cache.call(arguments, ceil_div(len(qkv), arguments.per_task))


@kernel(_Write)
def _rope_and_cache(call: Any, task: int, scratch: int) -> None:
    a = call[0]
    half, row_bytes = a.rotary_dim // 2, PANEL * panels.item_bytes(a.kind)
    for row in rows_of(task, a.rows, a.per_task):
        position, heads = a.positions[row], advance(a.qkv, row * a.width)
        cosines = advance(a.rotations, position * a.rotary_dim)
        for head in range(a.heads + a.kv_heads):
            lows = advance(heads, head * a.head_dim)
            highs = advance(lows, half)
            if a.has_norms:
                weight = advance(a.norm_weights, (head >= a.heads) * a.head_dim)
                normalise(lows, weight, a.eps, a.head_dim, lows)
            for i in range(0, half, LANES):
                cos, sin = load(cosines, i, half, 0.0), load(advance(cosines, half), i, half, 0.0)
                low, high = load(lows, i, half, 0.0), load(highs, i, half, 0.0)
                store(lows, i, half, low * cos - high * sin)
                store(highs, i, half, high * cos + low * sin)

        token = position % PAGE
        block, page = divmod(position // PAGE, a.block_pages)
        page += a.blocks[a.tables[row] + block] * a.block_pages
        for head in range(a.kv_heads):
            key = advance(heads, (a.heads + head) * a.head_dim)
            value = advance(key, a.kv_heads * a.head_dim)
            keys = a.keys + (head * a.pages + page) * a.key_page_bytes + token // LANES * row_bytes
            values = a.values + (head * a.pages + page) * a.value_page_bytes + token * row_bytes
            key_factor, value_factor = float32(a.key_factor), float32(a.value_factor)
            if a.kind == panels.FP8:
                for d in range(a.head_dim):
                    if max(abs(key[d]) * key_factor, abs(value[d]) * value_factor) > LARGEST_FP8:
                        a.clipped[0] = 1
            for d in range(0, a.head_dim, 2):
                second = key[d + 1] * key_factor if d + 1 < a.head_dim else float32(0)
                line = keys + d // 2 * (PAGE // LANES) * row_bytes
                panels.write_lane(a.kind, line, token % LANES, key[d] * key_factor, second)
            for d in range(0, a.head_dim, PANEL):
                low, high = load(value, d, a.head_dim, 0.0), load(value, d + LANES, a.head_dim, 0.0)
                line, factor = values + d // PANEL * PAGE * row_bytes, splat(value_factor)
                panels.write_row(a.kind, line, low * factor, high * factor)
