"""Rotary embedding, the cache write, and attention over the paged cache."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from llmkit.kernels.codes import LARGEST_FP8, to_fp8
from llmkit.kernels.operands import Batch, HeadNorms, KVCache
from llmkit.kernels.reference.elementwise import rms_norm

_QUERIES_AT_ONCE = 128  # keeps the scores' memory linear in the context length


def rope_and_cache(
    qkv: Tensor, table: Tensor, batch: Batch, cache: KVCache, norms: HeadNorms | None
) -> None:
    heads = qkv.unflatten(1, (-1, cache.head_dim))
    rotated = heads[:, : -cache.kv_heads]
    wide = rotated.float()
    if norms:
        parts = wide[:, : -cache.kv_heads], wide[:, -cache.kv_heads :]
        for part, weight in zip(parts, norms.weights, strict=True):
            rms_norm(part, weight, norms.eps, part)
    cos, sin = table[batch.positions, None].chunk(2, dim=-1)
    low, high = wide[..., : table.shape[1]].chunk(2, dim=-1)
    still = wide[..., table.shape[1] :]
    rotated.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin, still], dim=-1))

    places = _places(batch, cache, batch.tables, batch.positions)
    write_cache(qkv, cache, places)


def write_cache(qkv: Tensor, cache: KVCache, places: Tensor) -> None:
    """Store the keys and values of rows that are already rotated."""
    keys, values = qkv.unflatten(1, (-1, cache.head_dim))[:, -2 * cache.kv_heads :].chunk(2, dim=1)
    parts = zip((keys, values), (cache.keys, cache.values), cache.scales, strict=True)
    for given, stored, scale in parts:
        if cache.clipped is None:
            stored[places] = given.to(stored.dtype)
        else:
            stored[places] = to_fp8(scaled := given.float() * (1 / scale))
            cache.clipped.bitwise_or_((scaled.abs() > LARGEST_FP8).any())


def _read_cache(stored: Tensor, scale: float) -> Tensor:
    is_fp8 = stored.dtype == torch.uint8
    return stored.view(torch.float8_e4m3fn).float() * scale if is_fp8 else stored.float()


def attention(
    qkv: Tensor, batch: Batch, cache: KVCache, out: Tensor, advance: Callable[[], None]
) -> None:
    queries = qkv[:, : out.shape[1]].unflatten(1, (cache.kv_heads, -1, cache.head_dim)).float()
    window = cache.window or batch.history.shape[1]
    for top, bottom in itertools.pairwise(batch.bounds.tolist()):
        for start in range(top, bottom, _QUERIES_AT_ONCE):
            rows = torch.arange(start, min(start + _QUERIES_AT_ONCE, bottom), device=qkv.device)
            first, last = batch.positions[rows[[0, -1]]].tolist()
            context = torch.arange(max(first + 1 - window, 0), last + 1, device=qkv.device)
            places = _places(batch, cache, batch.tables[rows[0]], context)
            keys, values = map(
                _read_cache, (cache.keys[places], cache.values[places]), cache.scales
            )
            scores = torch.einsum("qhgd,khd->hgqk", queries[rows], keys) * cache.softmax_scale
            behind = batch.positions[rows, None] - context
            scores.masked_fill_((behind < 0) | (behind >= window), -torch.inf)
            if cache.sinks is not None:
                sinks = cache.sinks.view(cache.kv_heads, -1, 1, 1).expand(-1, -1, len(rows), 1)
                scores = torch.cat([scores, sinks], dim=-1)
            weights = scores.softmax(dim=-1)[..., : len(values)]
            mixed = torch.einsum("hgqk,khd->qhgd", weights, values)
            out[rows] = mixed.flatten(1).to(out.dtype)
            advance()


def _places(batch: Batch, cache: KVCache, tables: Tensor, positions: Tensor) -> Tensor:
    blocks = batch.blocks[tables + positions // cache.block_size].long()
    return blocks * cache.block_size + positions % cache.block_size
