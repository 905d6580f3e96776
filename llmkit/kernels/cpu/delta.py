"""The convolution and the recurrence of a gated delta net, computed one token at a time."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from llmkit.kernels.cpu.native import (
    Call,
    FloatPointer,
    IntPointer,
    ceil_div,
    float32,
    helper,
    kernel,
)
from llmkit.kernels.cpu.vector import (
    LANES,
    advance,
    floats_at,
    fma,
    lane_sum,
    load,
    sigmoid,
    splat,
    store,
)
from llmkit.kernels.operands import Batch, States

_TASK_CHANNELS = 1024


class _Convolve(NamedTuple):
    x: FloatPointer
    taps: FloatPointer
    recent: FloatPointer
    out: FloatPointer
    slots: IntPointer
    positions: IntPointer
    kept: int
    channels: int
    rows: int


def convolve(x: Tensor, taps: Tensor, batch: Batch, states: States, out: Tensor) -> Call:
    rows, channels = x.shape
    tensors = (x, taps, states.recent, out, batch.slots, batch.positions)
    arguments = _Convolve(*tensors, len(taps) - 1, channels, rows)
    return _convolve.call(arguments, ceil_div(channels, _TASK_CHANNELS))


@kernel(_Convolve, common=False)
def _convolve(call: Any, task: int, scratch: int) -> None:
    a = call[0]
    end = min((task + 1) * _TASK_CHANNELS, a.channels)
    for row in range(a.rows):
        position, ring = a.positions[row], advance(a.recent, a.slots[row] * a.kept * a.channels)
        for i in range(task * _TASK_CHANNELS, end, LANES):
            x = load(advance(a.x, row * a.channels), i, end, 0.0)
            total = x * load(advance(a.taps, a.kept * a.channels), i, end, 0.0)
            for back in range(1, min(a.kept, position) + 1):
                earlier = load(advance(ring, (position - back) % a.kept * a.channels), i, end, 0.0)
                tap = load(advance(a.taps, (a.kept - back) * a.channels), i, end, 0.0)
                total = fma(earlier, tap, total)
            store(advance(ring, position % a.kept * a.channels), i, end, x)
            store(advance(a.out, row * a.channels), i, end, total * sigmoid(total))


class _Delta(NamedTuple):
    qkv: FloatPointer
    rates: FloatPointer
    decays: FloatPointer
    memories: FloatPointer
    out: FloatPointer
    slots: IntPointer
    positions: IntPointer
    bounds: IntPointer
    width: int
    heads: int
    key_dim: int
    value_dim: int


def delta_rule(
    qkv: Tensor, rates: Tensor, decays: Tensor, batch: Batch, states: States, out: Tensor
) -> Call:
    heads, key_dim, value_dim = states.memories.shape[1:]
    tensors = (qkv, rates, decays, states.memories, out, batch.slots, batch.positions, batch.bounds)
    arguments = _Delta(*tensors, qkv.shape[1], heads, key_dim, value_dim)
    return _delta_rule.call(arguments, (len(batch.bounds) - 1) * heads, 2 * key_dim)


@kernel(_Delta, common=False)
def _delta_rule(call: Any, task: int, scratch: int) -> None:
    a = call[0]
    span, head = divmod(task, a.heads)
    key_width, size = (a.width - a.heads * a.value_dim) // 2, a.key_dim * a.value_dim
    key_head = head * key_width // (a.heads * a.key_dim)
    query, key = floats_at(scratch), advance(floats_at(scratch), a.key_dim)
    for row in range(a.bounds[span], a.bounds[span + 1]):
        memory = advance(a.memories, (a.slots[row] * a.heads + head) * size)
        if a.positions[row] == 0:
            for i in range(size):
                memory[i] = 0.0
        given = advance(a.qkv, row * a.width + key_head * a.key_dim)
        _scale_to_norm(given, a.key_dim, 1 / math.sqrt(a.key_dim), query)
        _scale_to_norm(advance(given, key_width), a.key_dim, 1.0, key)

        rates = advance(a.rates, 2 * row * a.heads + head)
        step = rates[a.heads] + a.decays[a.heads + head]
        softplus = max(step, 0.0) + math.log1p(math.exp(-abs(step)))
        decay, strength = (
            float32(math.exp(-a.decays[head] * softplus)),
            1 / (1 + math.exp(-rates[0])),
        )
        value = advance(a.qkv, row * a.width + 2 * key_width + head * a.value_dim)
        out = advance(a.out, (row * a.heads + head) * a.value_dim)
        _update(a, memory, query, key, value, decay, float32(strength), out)


@helper
def _scale_to_norm(x: Any, count: int, length: float, out: Any) -> None:
    """Write `x`, rescaled so that its L2 norm is `length`."""
    squares = splat(0.0)
    for i in range(0, count, LANES):
        squares = fma(load(x, i, count, 0.0), load(x, i, count, 0.0), squares)
    scale = splat(length / math.sqrt(lane_sum(squares) + 1e-6))
    for i in range(0, count, LANES):
        store(out, i, count, load(x, i, count, 0.0) * scale)


@helper
def _update(
    a: _Delta, memory: Any, query: Any, key: Any, value: Any, decay: Any, strength: Any, out: Any
) -> None:
    """Update one head's state for one token, and write its output.

    It takes two vectors of columns at a time, which fills a cache line and gives two independent
    sums.
    """
    end = a.value_dim
    for i in range(0, end, 2 * LANES):
        j = i + LANES
        low, high = splat(0.0), splat(0.0)
        for k in range(a.key_dim):
            line, weight = advance(memory, k * end), splat(key[k])
            low = fma(load(line, i, end, 0.0), weight, low)
            high = fma(load(line, j, end, 0.0), weight, high)
        low_change = (load(value, i, end, 0.0) - low * splat(decay)) * splat(strength)
        high_change = (load(value, j, end, 0.0) - high * splat(decay)) * splat(strength)
        low, high = splat(0.0), splat(0.0)
        for k in range(a.key_dim):
            line, weight = advance(memory, k * end), splat(key[k])
            new_low = fma(low_change, weight, load(line, i, end, 0.0) * splat(decay))
            new_high = fma(high_change, weight, load(line, j, end, 0.0) * splat(decay))
            store(line, i, end, new_low)
            store(line, j, end, new_high)
            low, high = fma(new_low, splat(query[k]), low), fma(new_high, splat(query[k]), high)
        store(out, i, end, low)
        store(out, j, end, high)
