"""The convolution and the recurrence of a gated delta net, computed one token at a time."""

import triton
import triton.language as tl
from torch import Tensor

from llmkit.kernels.operands import Batch, States
from llmkit.kernels.triton.launch import Call, call, jit

_CHANNELS = 1024
_COLUMNS = 16  # of a head's memory, which one program keeps in registers


def convolve(x: Tensor, taps: Tensor, batch: Batch, states: States, out: Tensor) -> list[Call]:
    rows, channels = x.shape
    grid, options = (
        (rows, triton.cdiv(channels, _CHANNELS)),
        {"KEPT": len(taps) - 1, "BLOCK": _CHANNELS},
    )
    shared = (x, states.recent, batch.slots, batch.positions, channels)
    return [
        call(_convolve, grid, *shared, taps, out, **options),
        call(
            _save_recent, grid, *shared, rows, **options
        ),  # after every row has read the ring buffer
    ]


@jit
def _convolve(
    x: tl.tensor,
    recent: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    channels: tl.tensor,
    taps: tl.tensor,
    out: tl.tensor,
    KEPT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot, position = tl.load(slots + row), tl.load(positions + row)
    total = tl.zeros((BLOCK,), tl.float32)
    for back in tl.static_range(KEPT + 1):
        if position >= back:
            if tl.load(slots + row - back, row >= back, -1) == slot:
                value = tl.load(x + (row - back) * channels + i, i < channels, 0.0).to(tl.float32)
            else:
                line = slot.to(tl.int64) * KEPT + (position - back) % KEPT
                value = tl.load(recent + line * channels + i, i < channels, 0.0)
            total += value * tl.load(taps + (KEPT - back) * channels + i, i < channels, 0.0)
    tl.store(out + row * channels + i, total / (1 + tl.exp(-total)), i < channels)


@jit
def _save_recent(
    x: tl.tensor,
    recent: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    channels: tl.tensor,
    rows: tl.tensor,
    KEPT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots + row)
    if tl.load(slots + row + KEPT, row + KEPT < rows, -1) != slot:
        line = slot.to(tl.int64) * KEPT + tl.load(positions + row) % KEPT
        value = tl.load(x + row * channels + i, i < channels)
        tl.store(recent + line * channels + i, value.to(tl.float32), i < channels)


def delta_rule(
    qkv: Tensor, rates: Tensor, decays: Tensor, batch: Batch, states: States, out: Tensor
) -> Call:
    heads, key_dim, value_dim = states.memories.shape[1:]
    return call(
        _delta_rule,
        (len(batch.bounds) - 1, heads, triton.cdiv(value_dim, _COLUMNS)),
        qkv,
        rates,
        decays,
        states.memories,
        out,
        batch.slots,
        batch.positions,
        batch.bounds,
        key_dim**-0.5,
        HEADS=heads,
        KEY_HEADS=(qkv.shape[1] - out.shape[1]) // (2 * key_dim),
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        LINES=triton.next_power_of_2(key_dim),
        COLUMNS=_COLUMNS,
        num_warps=1,  # so that no sum needs shared memory or a barrier
    )


@jit
def _delta_rule(
    qkv: tl.tensor,
    rates: tl.tensor,
    decays: tl.tensor,
    memories: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    bounds: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    top, bottom = tl.load(bounds + tl.program_id(0)), tl.load(bounds + tl.program_id(0) + 1)
    if top >= bottom:
        return
    head, k = tl.program_id(1), tl.arange(0, LINES)
    v = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    first = (tl.load(slots + top).to(tl.int64) * HEADS + head) * KEY_DIM
    places = memories + (first + k[:, None]) * VALUE_DIM + v[None, :]
    inside = (k[:, None] < KEY_DIM) & (v[None, :] < VALUE_DIM)
    memory = tl.where(tl.load(positions + top) > 0, tl.load(places, inside, 0.0), 0.0)
    speed, offset = tl.load(decays + head), tl.load(decays + HEADS + head)

    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY_DIM
    WIDTH: tl.constexpr = 2 * KEY_WIDTH + HEADS * VALUE_DIM
    given, own_rates = qkv + top.to(tl.int64) * WIDTH, rates + top * 2 * HEADS + head
    result = out + (top.to(tl.int64) * HEADS + head) * VALUE_DIM + v
    query_at = head // (HEADS // KEY_HEADS) * KEY_DIM + k
    for _ in range(top, bottom):
        query = tl.load(given + query_at, k < KEY_DIM, 0.0).to(tl.float32)
        key = tl.load(given + KEY_WIDTH + query_at, k < KEY_DIM, 0.0).to(tl.float32)
        value = tl.load(given + 2 * KEY_WIDTH + head * VALUE_DIM + v, v < VALUE_DIM, 0.0)
        query *= tl.rsqrt(tl.sum(query * query, 0) + 1e-6) * scale
        key *= tl.rsqrt(tl.sum(key * key, 0) + 1e-6)
        step = tl.load(own_rates + HEADS) + offset
        memory *= tl.exp(-speed * (tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))))
        change = value.to(tl.float32) - tl.sum(memory * key[:, None], 0)
        memory += key[:, None] * (change / (1 + tl.exp(-tl.load(own_rates))))[None, :]
        tl.store(result, tl.sum(memory * query[:, None], 0), v < VALUE_DIM)
        given += WIDTH
        own_rates += 2 * HEADS
        result += HEADS * VALUE_DIM
    tl.store(places, memory, inside)
