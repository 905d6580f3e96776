"""QK norm, rotary embedding and the KV cache write, fused in one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from llmkit.kernels.codes import LARGEST_FP8
from llmkit.kernels.operands import Batch, HeadNorms, KVCache
from llmkit.kernels.triton.codes import to_fp8
from llmkit.kernels.triton.launch import Call, await_inputs, call, jit

_LARGEST_FP8 = tl.constexpr(LARGEST_FP8)
_HEADS = 8  # in one program


def rope_and_cache(
    qkv: Tensor, rope: Tensor, batch: Batch, cache: KVCache, norms: HeadNorms | None
) -> Call:
    rows, width = qkv.shape
    return call(
        _rope_and_cache,
        (rows, triton.cdiv(width // cache.head_dim, _HEADS)),
        qkv,
        rope,
        norms.weights if norms else None,
        batch.positions,
        batch.rope_rows,
        batch.tables,
        batch.blocks,
        cache.keys,
        cache.values,
        norms.eps if norms else 0.0,
        cache.clipped,
        batch.bounds,
        len(batch.bounds) - 1,
        *(1 / scale for scale in cache.scales),
        QUERY_HEADS=width // cache.head_dim - 2 * cache.new_heads,
        KV_HEADS=cache.new_heads,
        NORMS_VALUES=bool(norms and len(norms.weights) > 2),
        HEAD_DIM=cache.head_dim,
        HALF=rope.shape[1] // 2,
        BLOCK_SIZE=cache.block_size,
        BLOCK_STRIDE=cache.keys.stride(0),
        HEADS=_HEADS,
        DIMS=triton.next_power_of_2(cache.head_dim),
    )


@jit
def _rope_and_cache(
    qkv: tl.tensor,
    rope: tl.tensor,
    norm_weights: tl.tensor,
    positions: tl.tensor,
    rope_rows: tl.tensor,
    tables: tl.tensor,
    blocks: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    eps: tl.tensor,
    clipped: tl.tensor,
    bounds: tl.tensor,
    span_count: tl.tensor,
    key_factor: tl.tensor,
    value_factor: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    NORMS_VALUES: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    head, d = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None], tl.arange(0, DIMS)[None, :]
    inside = (head < QUERY_HEADS + 2 * KV_HEADS) & (d < HEAD_DIM)
    is_key, is_value = head >= QUERY_HEADS, head >= QUERY_HEADS + KV_HEADS
    turns, partner = d < 2 * HALF, tl.where(d < HALF, d + HALF, d - HALF)

    heads = qkv + (row * (QUERY_HEADS + 2 * KV_HEADS) + head) * HEAD_DIM
    given = tl.load(heads + d, inside, 0.0)
    own, other = given.to(tl.float32), tl.load(heads + partner, inside & turns, 0.0).to(tl.float32)
    if norm_weights is not None:
        scale = tl.rsqrt(tl.sum(own * own, 1)[:, None] / HEAD_DIM + eps)
        weights = norm_weights + is_key.to(tl.int32) * HEAD_DIM
        if NORMS_VALUES:
            weights += is_value.to(tl.int32) * HEAD_DIM
        own = own * scale * tl.load(weights + d, inside, 0.0)
        other = other * scale * tl.load(weights + partner, inside & turns, 0.0)

    position = tl.load(positions + row)
    rope_row = position if rope_rows is None else tl.load(rope_rows + row)
    angles = rope + rope_row.to(tl.int64) * 2 * HALF + d % HALF
    cos, sin = tl.load(angles, turns, 1.0), tl.load(angles + HALF, turns, 0.0)
    rotated = (own * cos + other * tl.where(d < HALF, -sin, sin)).to(given.dtype)
    stored = tl.where(is_value, own.to(given.dtype) if NORMS_VALUES else given, rotated)
    tl.debug_barrier()  # another thread may have yet to read what this one overwrites
    tl.store(heads + d, stored, inside if NORMS_VALUES else inside & ~is_value)

    block = tl.load(blocks + tl.load(tables + row) + position // BLOCK_SIZE).to(tl.int64)
    within = position % BLOCK_SIZE * KV_HEADS + head - QUERY_HEADS
    place = block * BLOCK_STRIDE + within * HEAD_DIM
    if clipped is not None:
        scaled = stored.to(tl.float32) * tl.where(is_value, value_factor, key_factor)
        is_real = row < tl.load(bounds + span_count)
        if is_real & (tl.max(tl.where(inside & is_key, tl.abs(scaled), 0.0)) > _LARGEST_FP8):
            tl.store(clipped, 1)
        stored = to_fp8(scaled)
    tl.store(keys + place + d, stored, inside & is_key & ~is_value)
    tl.store(values + place - KV_HEADS * HEAD_DIM + d, stored, inside & is_value)
