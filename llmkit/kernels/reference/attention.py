"""Rotary embedding, the cache write, and attention over the paged cache."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from llmkit.kernels.codes import LARGEST_FP8, to_fp8
from llmkit.kernels.operands import Batch, HeadNorms, KVCache, LatentInputs
from llmkit.kernels.reference.elementwise import rms_norm

_QUERIES_AT_ONCE = 128  # keeps the scores' memory linear in the context length


def rope_and_cache(
    qkv: Tensor, table: Tensor, batch: Batch, cache: KVCache, norms: HeadNorms | None
) -> None:
    heads = qkv.unflatten(1, (-1, cache.head_dim))
    wide = heads.float()
    queries, keys, values = _split_heads(wide, cache)
    if norms:
        for part, weight in zip((queries, keys, values), norms.weights, strict=False):
            rms_norm(part, weight, norms.eps, part)
    for part in (queries, keys):
        low, high = part[..., : table.shape[1]].chunk(2, dim=-1)
        _rotate(low, high, table[batch.rotations])
    heads.copy_(wide)
    write_cache(qkv, batch, cache)


def write_cache(qkv: Tensor, batch: Batch, cache: KVCache) -> None:
    """Store the keys and values of rows that are already rotated."""
    if cache.new_heads:
        _, keys, values = _split_heads(qkv.unflatten(1, (-1, cache.head_dim)), cache)
        _store(keys, cache.keys, cache.scales[0], batch, cache)
        _store(values, cache.values, cache.scales[1], batch, cache)


def cache_latent(
    inputs: LatentInputs, table: Tensor, batch: Batch, cache: KVCache, queries: Tensor
) -> None:
    size, rotary_dim = cache.latent_dim, table.shape[1]
    parts = inputs.absorbed.unflatten(1, (-1, size)), inputs.rotary.unflatten(1, (-1, rotary_dim))
    heads = torch.cat([torch.cat(parts, dim=2), inputs.key[:, None]], dim=1).float()
    latent, rotary = heads[:, -1, :size], heads[..., size:]
    rms_norm(latent, inputs.norm, inputs.eps, latent)
    pairs = (rotary[..., ::2], rotary[..., 1::2]) if inputs.interleaved else rotary.chunk(2, dim=-1)
    _rotate(pairs[0], pairs[1], table[batch.positions])
    queries.copy_(heads[:, :-1].flatten(1))
    _store(heads[:, -1:].to(queries.dtype), cache.keys, cache.scales[0], batch, cache)


def _split_heads(heads: Tensor, cache: KVCache) -> Sequence[Tensor]:
    new = cache.new_heads
    return heads.split_with_sizes([heads.shape[1] - 2 * new, new, new], dim=1)


def _rotate(low: Tensor, high: Tensor, angles: Tensor) -> None:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    low[:], high[:] = low * cos - high * sin, high * cos + low * sin


def _store(given: Tensor, stored: Tensor, scale: float, batch: Batch, cache: KVCache) -> None:
    places = places_of(batch, cache, batch.tables, batch.positions)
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
    queries = _split_heads(qkv.unflatten(1, (-1, cache.head_dim)), cache)[0]
    queries = queries.unflatten(1, (cache.kv_heads, -1)).float()
    window = cache.window or batch.history.shape[1]
    for top, bottom in itertools.pairwise(batch.bounds.tolist()):
        for start in range(top, bottom, _QUERIES_AT_ONCE):
            rows = torch.arange(start, min(start + _QUERIES_AT_ONCE, bottom), device=qkv.device)
            last_seen = batch.last_seen_in(cache)[rows]
            first, last = int(batch.positions[start]), int(last_seen[-1])
            context = torch.arange(max(first + 1 - window, 0), last + 1, device=qkv.device)
            places = places_of(batch, cache, batch.tables[rows[0]], context)
            keys, values = map(
                _read_cache, (cache.keys[places], cache.values[places]), cache.scales
            )
            scores = torch.einsum("qhgd,khd->hgqk", queries[rows], keys) * cache.softmax_scale
            behind = batch.positions[rows, None] - context
            unseen = (context > last_seen[:, None]) | (context < cache.first_position)
            scores.masked_fill_(unseen | (behind >= window), -torch.inf)
            if cache.sinks is not None:
                sinks = cache.sinks.view(cache.kv_heads, -1, 1, 1).expand(-1, -1, len(rows), 1)
                scores = torch.cat([scores, sinks], dim=-1)
            weights = scores.softmax(dim=-1)[..., : len(values)]
            mixed = torch.einsum("hgqk,khd->qhgd", weights, values[..., : cache.value_dim])
            out[rows] = mixed.flatten(1).to(out.dtype)
            advance()


def places_of(
    batch: Batch, cache: KVCache, tables: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    """The block of each position, and its index in that block."""
    return batch.blocks[tables + positions // cache.block_size], positions % cache.block_size
