"""The norm, rotary embedding and cache write of multi-head latent attention, in one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from llmkit.kernels.codes import LARGEST_FP8
from llmkit.kernels.operands import Batch, KVCache, LatentInputs
from llmkit.kernels.triton.codes import to_fp8
from llmkit.kernels.triton.launch import Call, await_inputs, call, jit

_LARGEST_FP8 = tl.constexpr(LARGEST_FP8)


def cache_latent(
    inputs: LatentInputs, table: Tensor, batch: Batch, cache: KVCache, queries: Tensor
) -> Call:
    heads = queries.shape[1] // cache.head_dim
    return call(
        _cache_latent,
        (len(queries), heads + 1),
        inputs.absorbed,
        inputs.rotary,
        inputs.key,
        inputs.norm,
        inputs.eps,
        table,
        queries,
        batch.positions,
        batch.tables,
        batch.blocks,
        cache.keys,
        cache.clipped,
        batch.bounds,
        len(batch.bounds) - 1,
        1 / cache.scales[0],
        HEADS=heads,
        LATENT_DIM=cache.latent_dim,
        HALF=table.shape[1] // 2,
        INTERLEAVED=inputs.interleaved,
        BLOCK_SIZE=cache.block_size,
        BLOCK_STRIDE=cache.keys.stride(0),
        DIMS=triton.next_power_of_2(cache.latent_dim),
        ROTARY_DIMS=triton.next_power_of_2(table.shape[1]),
        num_warps=2,
    )


@jit
def _cache_latent(
    absorbed: tl.tensor,
    rotary: tl.tensor,
    key: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    rope: tl.tensor,
    queries: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    blocks: tl.tensor,
    cache: tl.tensor,
    clipped: tl.tensor,
    bounds: tl.tensor,
    span_count: tl.tensor,
    factor: tl.tensor,
    HEADS: tl.constexpr,
    LATENT_DIM: tl.constexpr,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    DIMS: tl.constexpr,
    ROTARY_DIMS: tl.constexpr,
) -> None:
    """A program takes one query of a row, and the row's last program takes its key."""
    await_inputs()
    SIZE: tl.constexpr = LATENT_DIM + 2 * HALF
    row, d, r = tl.program_id(0).to(tl.int64), tl.arange(0, DIMS), tl.arange(0, ROTARY_DIMS)
    position = tl.load(positions + row)
    angles = rope + position.to(tl.int64) * 2 * HALF
    if tl.program_id(1) < HEADS:
        head = row * HEADS + tl.program_id(1)
        copied = tl.load(absorbed + head * LATENT_DIM + d, d < LATENT_DIM)
        tl.store(queries + head * SIZE + d, copied, d < LATENT_DIM)
        turned = _rotated(rotary + head * 2 * HALF, angles, r, HALF, INTERLEAVED)
        tl.store(queries + head * SIZE + LATENT_DIM + r, turned, r < 2 * HALF)
    else:
        wide = tl.load(key + row * SIZE + d, d < LATENT_DIM, 0.0).to(tl.float32)
        wide *= tl.rsqrt(tl.sum(wide * wide, 0) / LATENT_DIM + eps)
        latent = (wide * tl.load(norm + d, d < LATENT_DIM, 0.0)).to(key.dtype.element_ty)
        rest = _rotated(key + row * SIZE + LATENT_DIM, angles, r, HALF, INTERLEAVED)
        block = tl.load(blocks + tl.load(tables + row) + position // BLOCK_SIZE).to(tl.int64)
        entry = cache + block * BLOCK_STRIDE + position % BLOCK_SIZE * SIZE
        is_real = row < tl.load(bounds + span_count)
        _store(entry + d, latent, d < LATENT_DIM, factor, clipped, is_real)
        _store(entry + LATENT_DIM + r, rest, r < 2 * HALF, factor, clipped, is_real)


@jit
def _rotated(
    x: tl.tensor, angles: tl.tensor, r: tl.tensor, HALF: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tl.tensor:
    if INTERLEAVED:
        pair, is_low, partner = r // 2, r % 2 == 0, r ^ 1
    else:
        pair, is_low, partner = r % HALF, r < HALF, (r + HALF) % (2 * HALF)
    inside = r < 2 * HALF
    own, other = tl.load(x + r, inside, 0.0), tl.load(x + partner, inside, 0.0).to(tl.float32)
    cos, sin = tl.load(angles + pair, inside, 0.0), tl.load(angles + HALF + pair, inside, 0.0)
    return (own.to(tl.float32) * cos + other * tl.where(is_low, -sin, sin)).to(own.dtype)


@jit
def _store(
    places: tl.tensor,
    values: tl.tensor,
    inside: tl.tensor,
    factor: tl.tensor,
    clipped: tl.tensor,
    is_real: tl.tensor,
) -> None:
    if clipped is not None:
        scaled = values.to(tl.float32) * factor
        if is_real & (tl.max(tl.abs(scaled), 0) > _LARGEST_FP8):
            tl.store(clipped, 1)
        values = to_fp8(scaled)
    tl.store(places, values, inside)
