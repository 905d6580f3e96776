"""The recurrence of a gated delta net, in chunks of 16 absolute positions, on tensor cores.

A request's memory is stored as it was at the start of its current chunk, with the inputs since. So
a decode step repeats its chunk with one more row, by the same arithmetic as a prefill. A row never
depends on the rows after it, so it has the same bits however the chunk was cut.

This is the WY representation of the delta rule. With S the memory at a chunk's start, and Q, K
and V its rows as they are given:

    U = T @ (V - a * (K @ S))     what each row writes to the memory
    O = b * (Q @ S) + P @ U
    S = c * S + K.T @ (d * U)

`_factor` computes T, P, a, b, c and d for all chunks at once, and `_scan` runs the three lines.
"""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from llmkit.checkpoint.cache_specs import DELTA_CHUNK
from llmkit.kernels.operands import Batch, States
from llmkit.kernels.triton.launch import Call, await_inputs, call, jit

_CHUNK = tl.constexpr(DELTA_CHUNK)
_SPANS_AT_ONCE = tl.constexpr(512)
_SAVED_AT_ONCE = 2048
_COLUMNS = 64  # of a head's memory, which one program keeps in registers
_STAGES = 3


def delta_rule(
    qkv: Tensor,
    rates: Tensor,
    decays: Tensor,
    batch: Batch,
    states: States,
    out: Tensor,
    scratch: Callable[[int], Tensor],
) -> list[Call]:
    heads, key_dim, value_dim = states.memories.shape[1:]
    key_heads, span_count = (qkv.shape[1] - out.shape[1]) // (2 * key_dim), len(batch.bounds) - 1
    old_qkv, old_rates = states.pending_inputs(qkv, rates)
    chunks = len(qkv) // DELTA_CHUNK + 2 * span_count
    vector_floats = chunks * heads * 4 * DELTA_CHUNK
    matrix_floats = chunks * heads * 2 * DELTA_CHUNK**2 * qkv.element_size() // 4
    memory = scratch(vector_floats + matrix_floats)
    factors = (memory, memory[vector_floats:].view(qkv.dtype))
    inputs = (qkv, old_qkv, qkv.shape[1], old_qkv.stride(1))
    all_rates = (rates, old_rates, old_rates.stride(1))
    rows = (batch.slots, batch.positions, batch.bounds)
    shape = {
        "HEADS": heads,
        "KEY_HEADS": key_heads,
        "KEY_DIM": key_dim,
        "DIMS": max(triton.next_power_of_2(key_dim), 16),
    }
    return [
        call(
            _factor,
            (chunks, key_heads),
            *factors,
            *inputs,
            *all_rates,
            *rows,
            decays,
            span_count,
            key_dim**-0.5,
            **shape,
            num_warps=1,
        ),
        call(
            _scan,
            (span_count * heads * triton.cdiv(value_dim, _COLUMNS),),
            *factors,
            *inputs,
            *rows,
            states.memories,
            out,
            **shape,
            VALUE_DIM=value_dim,
            COLUMNS=_COLUMNS,
            num_warps=_COLUMNS // 16,
            num_stages=_STAGES,
        ),
        call(
            _save_pending,
            (span_count, triton.cdiv(qkv.shape[1], _SAVED_AT_ONCE)),
            *inputs,
            *all_rates,
            *rows,
            HEADS=heads,
            BLOCK=_SAVED_AT_ONCE,
        ),
    ]


@jit
def _factor(
    vectors: tl.tensor,
    matrices: tl.tensor,
    qkv: tl.tensor,
    old_qkv: tl.tensor,
    width: tl.tensor,
    old_width: tl.tensor,
    rates: tl.tensor,
    old_rates: tl.tensor,
    old_rates_width: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    bounds: tl.tensor,
    decays: tl.tensor,
    span_count: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    await_inputs()
    chunk, key_head, index = tl.program_id(0), tl.program_id(1), -1
    for done in range(0, span_count, _SPANS_AT_ONCE):
        each = done + tl.arange(0, _SPANS_AT_ONCE)
        begun = _first_chunk(tl.load(bounds + each, each < span_count, 0), each) <= chunk
        index += tl.sum((begun & (each < span_count)).to(tl.int32), 0)
    span = _read_span(slots, positions, bounds, index)
    top, _, first, end = span
    start = (first // _CHUNK + chunk - _first_chunk(top, index)) * _CHUNK
    if start >= end:
        return
    n, k = tl.arange(0, _CHUNK), tl.arange(0, DIMS)[None, :]
    i, j, known = n[:, None], n[None, :], start + n < end
    given = (
        _rows_of_chunk(qkv, old_qkv, width, old_width, span, start)[:, None]
        + key_head * KEY_DIM
        + k
    )
    queries = tl.load(given, known[:, None] & (k < KEY_DIM), 0.0)
    keys = tl.load(given + KEY_HEADS * KEY_DIM, known[:, None] & (k < KEY_DIM), 0.0)
    query_scales, key_scales = _inverse_lengths(queries) * scale, _inverse_lengths(keys)
    key_products = tl.dot(keys, tl.trans(keys), input_precision="ieee")
    key_products *= key_scales[:, None] * key_scales[None, :]
    query_products = tl.dot(queries, tl.trans(keys), input_precision="ieee")
    query_products *= query_scales[:, None] * key_scales[None, :]

    own_rates = _rows_of_chunk(rates, old_rates, 2 * HEADS, old_rates_width, span, start)
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    for head in range(key_head * GROUP, (key_head + 1) * GROUP):
        strengths = 1 / (1 + tl.exp(-tl.load(own_rates + head, known, 0.0)))
        steps = tl.load(own_rates + HEADS + head, known, 0.0) + tl.load(decays + HEADS + head)
        softplus = tl.maximum(steps, 0.0) + tl.log(1 + tl.exp(-tl.abs(steps)))
        logs = tl.cumsum(-tl.load(decays + head) * softplus, 0)  # of the decay since the start
        between = tl.exp(tl.where(j <= i, logs[:, None] - logs[None, :], -float("inf")))
        overlaps = tl.where(j < i, key_products * between * strengths[:, None], 0.0)
        inverse = _invert(overlaps, "ieee" if tl.float32 == keys.dtype else "tf32")

        place = chunk.to(tl.int64) * HEADS + head
        own = matrices + place * 2 * _CHUNK * _CHUNK + i * _CHUNK + j
        tl.store(own, inverse * strengths[None, :])
        tl.store(own + _CHUNK * _CHUNK, tl.where(j <= i, query_products * between, 0.0))
        last, is_whole = tl.sum(tl.where(n == _CHUNK - 1, logs, 0.0), 0), start + _CHUNK <= end
        own_vectors = vectors + place * 4 * _CHUNK + n
        tl.store(own_vectors, tl.exp(logs) * key_scales)
        tl.store(own_vectors + _CHUNK, tl.exp(logs) * query_scales)
        # A chunk that is not whole yet leaves the memory as it is.
        tl.store(own_vectors + 2 * _CHUNK, tl.where(is_whole, tl.exp(last), 1.0))
        tl.store(
            own_vectors + 3 * _CHUNK, tl.where(is_whole, tl.exp(last - logs) * key_scales, 0.0)
        )


@jit
def _scan(
    vectors: tl.tensor,
    matrices: tl.tensor,
    qkv: tl.tensor,
    old_qkv: tl.tensor,
    width: tl.tensor,
    old_width: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    bounds: tl.tensor,
    memories: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each product is transposed, so that its left operand is the last result, in registers."""
    await_inputs()
    SLICES: tl.constexpr = (VALUE_DIM + COLUMNS - 1) // COLUMNS
    index, head = tl.program_id(0) // (HEADS * SLICES), tl.program_id(0) // SLICES % HEADS
    span = _read_span(slots, positions, bounds, index)
    top, slot, first, end = span
    if first >= end:
        return
    n, k = tl.arange(0, _CHUNK), tl.arange(0, DIMS)[None, :]
    v = tl.program_id(0) % SLICES * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    saved = memories + ((slot * HEADS + head) * KEY_DIM + k) * VALUE_DIM + v
    inside = (k < KEY_DIM) & (v < VALUE_DIM)
    memory = tl.load(saved, inside & (k < tl.where(first >= _CHUNK, KEY_DIM, 0)), 0.0)

    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY_DIM
    query_at = head // (HEADS // KEY_HEADS) * KEY_DIM + k
    place = _first_chunk(top, index).to(tl.int64) * HEADS + head
    for start in range(first // _CHUNK * _CHUNK, end, _CHUNK):
        given, known = _rows_of_chunk(qkv, old_qkv, width, old_width, span, start), start + n < end
        queries = tl.load(given[:, None] + query_at, known[:, None] & (k < KEY_DIM), 0.0)
        keys = tl.load(given[:, None] + KEY_WIDTH + query_at, known[:, None] & (k < KEY_DIM), 0.0)
        value_at = 2 * KEY_WIDTH + head * VALUE_DIM + v
        values = tl.load(given[None, :] + value_at, known[None, :] & (v < VALUE_DIM), 0.0)
        own = matrices + place * 2 * _CHUNK * _CHUNK + n[:, None] * _CHUNK + n[None, :]
        t, p = tl.load(own), tl.load(own + _CHUNK * _CHUNK)
        own_vectors = vectors + place * 4 * _CHUNK + n[None, :]
        a, b = tl.load(own_vectors), tl.load(own_vectors + _CHUNK)
        c = tl.load(vectors + (place * 4 + 2) * _CHUNK + tl.zeros((COLUMNS, 1), tl.int32))
        d = tl.load(own_vectors + 3 * _CHUNK)

        rounded = memory.to(keys.dtype)
        errors = values - a * tl.dot(rounded, tl.trans(keys), input_precision="ieee")
        result = b * tl.dot(rounded, tl.trans(queries), input_precision="ieee")
        written = tl.dot(errors.to(t.dtype), tl.trans(t), input_precision="ieee")
        memory = tl.dot((d * written).to(keys.dtype), keys, c * memory, input_precision="ieee")
        result = tl.dot(written.to(p.dtype), tl.trans(p), result, input_precision="ieee")
        row = (top + start + n - first).to(tl.int64)[None, :]
        new = (known & (start + n >= first))[None, :] & (v < VALUE_DIM)
        tl.store(out + (row * HEADS + head) * VALUE_DIM + v, result, new)
        place += HEADS
    if end // _CHUNK > first // _CHUNK:
        tl.store(saved, memory, inside)


@jit
def _save_pending(
    qkv: tl.tensor,
    old_qkv: tl.tensor,
    width: tl.tensor,
    old_width: tl.tensor,
    rates: tl.tensor,
    old_rates: tl.tensor,
    old_rates_width: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    bounds: tl.tensor,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    top, slot, first, end = _read_span(slots, positions, bounds, tl.program_id(0))
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start = end // _CHUNK * _CHUNK
    for position in range(tl.maximum(start, first), end):
        row, old_row = (top + position - first).to(tl.int64), slot * _CHUNK + position - start
        tl.store(
            old_qkv + old_row * old_width + i, tl.load(qkv + row * width + i, i < width), i < width
        )
        own = tl.load(rates + row * 2 * HEADS + i, i < 2 * HEADS)
        tl.store(old_rates + old_row * old_rates_width + i, own, i < 2 * HEADS)


@jit
def _read_span(
    slots: tl.tensor, positions: tl.tensor, bounds: tl.tensor, index: tl.tensor
) -> tl.tensor:
    """A span's first row, its slot, and its range of positions."""
    top = tl.load(bounds + index)
    rows = tl.load(bounds + index + 1) - top
    first = tl.load(positions + top, rows > 0, 0)
    return top, tl.load(slots + top, rows > 0, 0).to(tl.int64), first, first + rows


@jit
def _first_chunk(top: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Where a span's factors begin. It has room for a partial chunk at each end."""
    return top // _CHUNK + 2 * index


@jit
def _rows_of_chunk(
    new: tl.tensor,
    old: tl.tensor,
    width: tl.tensor,
    old_width: tl.tensor,
    span: tl.tensor,
    start: tl.tensor,
) -> tl.tensor:
    """Pointers to a chunk's rows: to the pending ones before the span, and to the span's own."""
    top, slot, first, _ = span
    n = tl.arange(0, _CHUNK)
    own = new + (top + start + n - first).to(tl.int64) * width
    return tl.where(start + n < first, old + (slot * _CHUNK + n) * old_width, own)


@jit
def _inverse_lengths(rows: tl.tensor) -> tl.tensor:
    wide = rows.to(tl.float32)
    return tl.rsqrt(tl.sum(wide * wide, 1) + 1e-6)


@jit
def _invert(lower: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Invert the identity plus `lower`, in diagonal blocks that double in size.

    A power series would need no more products, but its terms grow large if keys repeat.
    """
    i, j = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where(i ^ j == 1, -lower, 0.0))
    for level in tl.static_range(1, 4):
        corners = tl.where((i ^ j) >> level == 1, lower, 0.0)
        product = tl.dot(inverse, corners, input_precision=PRECISION)
        inverse -= tl.dot(product, inverse, input_precision=PRECISION)
    return inverse
