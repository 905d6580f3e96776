"""Bidirectional attention within each span of a step, with no cache.

Tiles of queries and of keys are counted from a span's first row, and have one size for any batch.
So a row's sums have the same order wherever its span lies.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from llmkit.kernels.operands import Batch
from llmkit.kernels.triton.launch import Call, await_inputs, call, jit

_TILE_BYTES = 2**14  # of a tile of keys, so that two stages fit any GPU's shared memory


def encoder_attention(qkv: Tensor, batch: Batch, heads: int, out: Tensor) -> Call:
    head_dim, spans = out.shape[1] // heads, len(batch.bounds) - 1
    dim = max(triton.next_power_of_2(head_dim), 16)
    tile = min(max(_TILE_BYTES // (dim * qkv.element_size()), 16), 64)
    return call(
        _encoder_attention,
        (len(qkv) // tile + spans, heads),
        qkv,
        batch.bounds,
        out,
        spans,
        head_dim**-0.5 * math.log2(math.e),
        WIDTH=out.shape[1],
        HEAD_DIM=head_dim,
        DIM=dim,
        TILE=tile,
        num_stages=2,
    )


@jit
def _encoder_attention(
    qkv: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    span_count: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    await_inputs()
    # Span s has the programs from bounds[s] // TILE + s on, which leaves enough for each span.
    program = tl.program_id(0)
    span, end = program * 0, span_count
    while end - span > 1:
        middle = (span + end) // 2
        has_begun = tl.load(bounds + middle) // TILE + middle <= program
        span, end = tl.where(has_begun, middle, span), tl.where(has_begun, end, middle)
    first = tl.load(bounds + span)
    length = tl.load(bounds + span + 1) - first
    top = (program - first // TILE - span) * TILE
    if top < length:
        n, d = tl.arange(0, TILE), tl.arange(0, DIM)[None, :]
        columns = tl.program_id(1) * HEAD_DIM + d
        source = qkv + (first + n[:, None]).to(tl.int64) * (3 * WIDTH) + columns
        is_query = (top + n[:, None] < length) & (d < HEAD_DIM)
        queries = tl.load(source + top.to(tl.int64) * (3 * WIDTH), is_query, 0.0)
        peak = tl.full((TILE,), -float("inf"), tl.float32)
        total, mixed = tl.zeros((TILE,), tl.float32), tl.zeros((TILE, DIM), tl.float32)
        for start in range(0, length, TILE):
            is_key = (start + n[:, None] < length) & (d < HEAD_DIM)
            keys = tl.load(source + WIDTH, is_key, 0.0)
            values = tl.load(source + 2 * WIDTH, is_key, 0.0)
            source += TILE * 3 * WIDTH
            scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
            scores = tl.where(start + n[None, :] < length, scores, -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            rescale, weights = tl.exp2(peak - higher), tl.exp2(scores - higher[:, None])
            total, peak = total * rescale + tl.sum(weights, 1), higher
            mixed *= rescale[:, None]
            mixed = tl.dot(weights.to(values.dtype), values, mixed, input_precision="ieee")
        target = out + (first + top + n[:, None]).to(tl.int64) * WIDTH + columns
        tl.store(target, mixed / total[:, None], is_query)
