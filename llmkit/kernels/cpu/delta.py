"""The convolution and the recurrence of a gated delta net, computed one token at a time."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from llmkit.kernels.cpu.native import (
    Call,
    FloatPointer,
    IntPointer,
    ceil_div,
    helper,
    kernel,
)
from llmkit.kernels.cpu.vector import (
    LANES,
    address_of,
    advance,
    copy,
    floats_at,
    fma,
    ints_at,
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
    earlier: int  # the taps before the current one
    kept: int
    channels: int
    rows: int


def convolve(x: Tensor, taps: Tensor, batch: Batch, states: States, out: Tensor) -> Call:
    rows, channels = x.shape
    tensors = (x, taps, states.recent, out, batch.slots, batch.positions)
    arguments = _Convolve(*tensors, len(taps) - 1, states.recent.shape[1], channels, rows)
    return _convolve.call(arguments, ceil_div(channels, _TASK_CHANNELS))


@kernel(_Convolve, common=False)
def _convolve(call: Any, task: int, scratch: int) -> None:
    a = call[0]
    end = min((task + 1) * _TASK_CHANNELS, a.channels)
    for row in range(a.rows):
        position, ring = a.positions[row], advance(a.recent, a.slots[row] * a.kept * a.channels)
        for i in range(task * _TASK_CHANNELS, end, LANES):
            x = load(advance(a.x, row * a.channels), i, end, 0.0)
            total = x * load(advance(a.taps, a.earlier * a.channels), i, end, 0.0)
            for back in range(1, min(a.earlier, position) + 1):
                earlier = load(advance(ring, (position - back) % a.kept * a.channels), i, end, 0.0)
                tap = load(advance(a.taps, (a.earlier - back) * a.channels), i, end, 0.0)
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
    deferred: FloatPointer = 0
    deferred_words: int = 0  # of one head
    most_deferred: int = 0


def delta_rule(
    qkv: Tensor, rates: Tensor, decays: Tensor, batch: Batch, states: States, out: Tensor
) -> Call:
    heads, key_dim, value_dim = states.memories.shape[1:]
    tensors = (qkv, rates, decays, states.memories, out, batch.slots, batch.positions, batch.bounds)
    arguments = _Delta(*tensors, qkv.shape[1], heads, key_dim, value_dim)
    scratch = 2 * key_dim + value_dim + 2
    if (deferred := states.deferred) is not None:
        words, scratch = deferred.shape[2], scratch + key_dim * value_dim
        most = words // (key_dim + value_dim + 2)
        arguments = arguments._replace(deferred=deferred, deferred_words=words, most_deferred=most)
    return _delta_rule.call(arguments, (len(batch.bounds) - 1) * heads, scratch)


@kernel(_Delta, common=False)
def _delta_rule(call: Any, task: int, scratch: int) -> None:
    a = call[0]
    span, head = divmod(task, a.heads)
    top, bottom = a.bounds[span], a.bounds[span + 1]
    if top == bottom:
        return
    own, size, step = a.slots[top] * a.heads + head, a.key_dim * a.value_dim, _update_size(a)
    memory, query = advance(a.memories, own * size), floats_at(scratch)
    update, first_deferred = advance(query, a.key_dim), max(top + 1, bottom - a.most_deferred)
    deferred = advance(a.deferred, own * a.deferred_words + 1)
    if a.positions[top] == 0:
        for i in range(size):
            memory[i] = 0.0
    if a.most_deferred:
        start = ints_at(address_of(deferred) - 4)
        # The bound also holds for a damaged snapshot, which is used before it is verified.
        accepted = min(a.positions[top] - start[0], a.most_deferred) if a.positions[top] else 0
        for i in range(accepted):  # only the state matters, so the query and output are dummies
            _update(a, memory, deferred, advance(deferred, i * step), update)
        start[0] = a.positions[top] + first_deferred - top
    for row in range(top, bottom):
        if row == first_deferred:  # the rest may be rejected, so they change only a copy
            copy(memory, advance(update, step), size)
            memory = advance(update, step)
        if row >= first_deferred:
            update = advance(deferred, (row - first_deferred) * step)
        _read_row(a, row, head, query, update)
        _update(a, memory, query, update, advance(a.out, (row * a.heads + head) * a.value_dim))


@helper
def _update_size(a: _Delta) -> int:
    return a.key_dim + a.value_dim + 2


@helper
def _read_row(a: _Delta, row: int, head: int, query: Any, update: Any) -> None:
    """Write a head's query, and its update: the key, the value, the decay and the strength."""
    key_width = (a.width - a.heads * a.value_dim) // 2
    key_head, qkv = head * key_width // (a.heads * a.key_dim), advance(a.qkv, row * a.width)
    _scale_to_norm(advance(qkv, key_head * a.key_dim), a.key_dim, 1 / math.sqrt(a.key_dim), query)
    _scale_to_norm(advance(qkv, key_width + key_head * a.key_dim), a.key_dim, 1.0, update)
    copy(advance(qkv, 2 * key_width + head * a.value_dim), advance(update, a.key_dim), a.value_dim)
    rates = advance(a.rates, 2 * row * a.heads + head)
    step = rates[a.heads] + a.decays[a.heads + head]
    softplus = max(step, 0.0) + math.log1p(math.exp(-abs(step)))
    update[a.key_dim + a.value_dim] = math.exp(-a.decays[head] * softplus)
    update[a.key_dim + a.value_dim + 1] = 1 / (1 + math.exp(-rates[0]))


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
def _update(a: _Delta, memory: Any, query: Any, update: Any, out: Any) -> None:
    """Update one head's state for one token, and write its output.

    It takes two vectors of columns at a time, which fills a cache line and gives two independent
    sums.
    """
    end, key, value = a.value_dim, update, advance(update, a.key_dim)
    decay, strength = value[end], value[end + 1]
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
