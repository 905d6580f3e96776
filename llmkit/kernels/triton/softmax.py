"""The running softmax of attention: how a program extends it by some keys, and merges two."""

import math

import triton
import triton.language as tl

from llmkit.kernels.triton.attention_plan import first_seen
from llmkit.kernels.triton.codes import from_fp8
from llmkit.kernels.triton.launch import jit

NO_PEAK = tl.constexpr(-1e30)  # finite, so that a segment that a query cannot see changes nothing
_LOG2_E = tl.constexpr(math.log2(math.e))


@jit
def load_queries(
    qkv: tl.tensor,
    top: tl.tensor,
    rows: tl.tensor,
    kv_head: tl.tensor,
    ROW: tl.constexpr,
    KEY_DIM: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    GROUP: tl.constexpr,
    QUERIES: tl.constexpr,
) -> tl.tensor:
    """The queries' first `HEAD_DIM` dimensions, and the rest, which only a latent cache has."""
    q, d = tl.arange(0, QUERIES)[:, None], tl.arange(0, DIMS)[None, :]
    index = (top + q // GROUP).to(tl.int64) * (ROW // KEY_DIM) + kv_head * GROUP + q % GROUP
    head = qkv + index * KEY_DIM
    main = tl.load(head + d, (q < rows * GROUP) & (d < HEAD_DIM), 0.0)
    if KEY_DIM > HEAD_DIM:
        r = HEAD_DIM + tl.arange(0, _padded(KEY_DIM - HEAD_DIM))[None, :]
        rest = tl.load(head + r, (q < rows * GROUP) & (r < KEY_DIM), 0.0)
    else:
        rest = main
    return main, rest


@triton.constexpr_function  # type: ignore[untyped-decorator]
def _padded(dims: int) -> int:
    return max(1 << (dims - 1).bit_length(), 16)


@jit
def add_keys(
    softmax: tl.tensor,
    both_parts: tl.tensor,
    cache: tl.tensor,
    step: tl.tensor,
    KV_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    FIRST_KEY: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """Extend a running softmax by the keys from `start` on."""
    mixed, peak, total = softmax
    queries, rest = both_parts
    keys, values, table = cache
    first, end, lasts, start, scale, value_dims = step
    n, d = tl.arange(0, KEYS), tl.arange(0, queries.shape[1])[None, :]
    # Entries outside this range may be stale, and a NaN would survive a weight of zero.
    known = n < end - start
    if WINDOW > 0:
        known &= n >= first_seen(first, WINDOW) - start
    if KEYS % BLOCK_SIZE == 0:
        index, within = start // BLOCK_SIZE + n // BLOCK_SIZE, n % BLOCK_SIZE
    else:
        index, within = (start + n) // BLOCK_SIZE, (start + n) % BLOCK_SIZE
    TOKEN: tl.constexpr = KV_HEADS * KEY_DIM
    block = tl.load(table + index, known, 0)
    if BLOCK_STRIDE == BLOCK_SIZE * TOKEN:  # this takes fewer instructions
        entry = (block * BLOCK_SIZE + within).to(tl.int64)[:, None] * TOKEN
    else:
        entry = (block.to(tl.int64) * BLOCK_STRIDE + within * TOKEN)[:, None]
    k = tl.load(keys + entry + d, known[:, None] & (d < HEAD_DIM), 0.0)
    v = tl.load(values + entry + value_dims, known[:, None] & (value_dims < HEAD_DIM), 0.0)
    if k.dtype == tl.uint8:
        k, v = from_fp8(k, queries.dtype), from_fp8(v, queries.dtype)

    scores = tl.dot(queries, tl.trans(k), input_precision="ieee")
    if KEY_DIM > HEAD_DIM:
        r = HEAD_DIM + tl.arange(0, rest.shape[1])[None, :]
        more = tl.load(keys + entry + r, known[:, None] & (r < KEY_DIM), 0.0)
        if more.dtype == tl.uint8:
            more = from_fp8(more, queries.dtype)
        scores = tl.dot(rest, tl.trans(more), scores, input_precision="ieee")
    seen = n[None, :] <= lasts - start
    if WINDOW > 0:
        position = first + tl.arange(0, queries.shape[0])[:, None] // GROUP
        seen &= n[None, :] >= first_seen(position, WINDOW) - start
    if FIRST_KEY > 0:
        seen &= n[None, :] >= FIRST_KEY - start
    scores = tl.where(seen, scores, -float("inf"))
    higher = tl.maximum(peak, tl.max(scores, 1) * scale)
    rescale, weights = tl.exp2(peak - higher), tl.exp2(tl.fma(scores, scale, -higher[:, None]))
    total = tl.fma(total, rescale, tl.sum(weights, 1))
    mixed = tl.dot(weights.to(v.dtype), v, mixed * rescale[:, None], input_precision="ieee")
    return mixed, higher, total


@jit
def empty_softmax(QUERIES: tl.constexpr, DIMS: tl.constexpr) -> tl.tensor:
    """The weighted sum of values, the largest score, and the sum of weights."""
    peak = tl.full((QUERIES,), NO_PEAK, tl.float32)
    return tl.zeros((QUERIES, DIMS), tl.float32), peak, tl.zeros((QUERIES,), tl.float32)


@jit
def first_softmax(
    sinks: tl.tensor, head: tl.tensor, HEADS: tl.constexpr, DIMS: tl.constexpr
) -> tl.tensor:
    """The softmax before the first key: empty, or that of each head's sink alone."""
    mixed, peak, total = empty_softmax(head.shape[0], DIMS)
    if sinks is not None:
        # An FMA, so that the compiler cannot fuse the product with a later sum in only one kernel.
        peak, total = tl.fma(tl.load(sinks + head, head < HEADS, 0.0), _LOG2_E, total), total + 1
    return mixed, peak, total


@jit
def merge(earlier: tl.tensor, later: tl.tensor) -> tl.tensor:
    mixed, peak, total = earlier
    more, its_peak, its_total = later
    higher = tl.maximum(peak, its_peak)
    rescale, its_rescale = tl.exp2(peak - higher), tl.exp2(its_peak - higher)
    mixed = tl.fma(more, its_rescale[:, None], mixed * rescale[:, None])
    return mixed, higher, tl.fma(its_total, its_rescale, total * rescale)


@jit
def finish(softmax: tl.tensor, value_scale: tl.tensor) -> tl.tensor:
    mixed, _, total = softmax
    return mixed * tl.div_rn(tl.full(total.shape, value_scale, tl.float32), total)[:, None]
