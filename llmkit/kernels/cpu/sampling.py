"""Sampling and checksums of logits. Each task handles one row."""

import math
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from llmkit.kernels.cpu.native import (
    Call,
    FloatPointer,
    IntPointer,
    LongPointer,
    float32,
    helper,
    int64,
    kernel,
)
from llmkit.kernels.cpu.vector import (
    LANES,
    advance,
    copy,
    exponentiate,
    floats_at,
    ints_at,
    lane_sum,
    largest,
    load,
    splat,
    where_at_least,
)
from llmkit.kernels.noise import LARGEST_SCORE, MURMUR_FACTORS, SPLITMIX_FACTORS, SPLITMIX_STEP
from llmkit.kernels.operands import SamplingMetadata

_SPLITMIX = tuple(np.uint64(value) for value in (SPLITMIX_STEP, *SPLITMIX_FACTORS))
_LOW_32 = 2**32 - 1
_BITS_OF_ONE = 0x3F800000
_CHUNK = 128  # tokens that can be ruled out together, without computing a logarithm


class _Checksum(NamedTuple):
    bits: IntPointer
    out: LongPointer
    vocab: int


def checksum(logits: Tensor, out: Tensor) -> Call:
    return _checksum.call(_Checksum(logits, out, logits.shape[1]), len(logits))


@kernel(_Checksum)
def _checksum(call: Any, row: int, scratch: int) -> None:
    a = call[0]
    bits, total = advance(a.bits, row * a.vocab), np.uint64(0)
    for i in range(a.vocab):
        total += np.uint64(bits[i] & _LOW_32) * np.uint64((2 * i + 1) & _LOW_32)
    a.out[row] = total


class _Sample(NamedTuple):
    logits: FloatPointer
    out: IntPointer
    vocab: int
    history_stride: int
    spans: IntPointer
    positions: IntPointer
    samples: IntPointer
    history: IntPointer
    slots: IntPointer
    prompt_lens: IntPointer
    seeds: LongPointer
    temperatures: FloatPointer
    top_ks: IntPointer
    top_ps: FloatPointer
    min_ps: FloatPointer
    repetition_penalties: FloatPointer
    presence_penalties: FloatPointer
    frequency_penalties: FloatPointer
    bias_ends: IntPointer
    bias_ids: IntPointer
    bias_values: FloatPointer
    mask_starts: IntPointer
    masks: IntPointer


def sample(logits: Tensor, metadata: SamplingMetadata, out: Tensor) -> Call:
    rows, vocab = logits.shape
    arguments = _Sample(logits, out, vocab, metadata.history.stride(0), **vars(metadata))
    return _sample.call(arguments, rows, 2 * vocab + 1)


@kernel(_Sample)
def _sample(call: Any, row: int, scratch: int) -> None:
    a = call[0]
    span, position = a.spans[row], a.positions[row]
    history = advance(a.history, a.slots[span] * a.history_stride)
    if a.samples[row]:
        scores, spare = floats_at(scratch), scratch + 4 * a.vocab
        copy(advance(a.logits, row * a.vocab), scores, a.vocab)
        if a.mask_starts[row] >= 0:
            _apply_mask(scores, advance(a.masks, a.mask_starts[row]), a.vocab)
        for i in range(a.bias_ends[span], a.bias_ends[span + 1]):
            scores[a.bias_ids[i]] += a.bias_values[i]
        _penalize(a, span, scores, history, position + 1, ints_at(spare))
        history[position + 1] = _choose(a, span, position, scores, spare)
    a.out[row] = history[position + 1]


@helper
def _apply_mask(scores: Any, mask: Any, count: int) -> None:
    for first in range(0, count, 32):
        word = mask[first // 32]
        for bit in range(min(count - first, 32)):
            scores[first + bit] = scores[first + bit] if word >> bit & 1 else float32(-math.inf)


@helper
def _penalize(a: _Sample, span: int, scores: Any, history: Any, length: int, counts: Any) -> None:
    repetition = a.repetition_penalties[span]
    presence, frequency = a.presence_penalties[span], a.frequency_penalties[span]
    if repetition == 1 and presence == 0 and frequency == 0:
        return
    for i in range(length):
        counts[history[i]] = 0
    for i in range(a.prompt_lens[span], length):
        counts[history[i]] += 1
    for i in range(length):
        token = history[i]
        score, count = scores[token], counts[token]
        if count >= 0 and score != -math.inf:
            score = score / repetition if score > 0 else score * repetition
            score -= float32(count) * frequency
            if count:
                score -= presence
            scores[token] = min(max(score, -LARGEST_SCORE), LARGEST_SCORE)
            counts[token] = -1  # penalize each token only once


@helper
def _choose(a: _Sample, span: int, position: int, scores: Any, spare: int) -> int:
    peak, temperature = largest(scores, a.vocab), a.temperatures[span]
    if temperature == 0:
        for token in range(a.vocab):
            if scores[token] == peak:
                return token
        return 0

    weights, floor = floats_at(spare), a.min_ps[span]
    exponentiate(scores, weights, a.vocab, peak, float32(1) / temperature)
    if a.top_ks[span]:
        floor = max(floor, _highest_floor(spare, a.vocab, False, float32(a.top_ks[span])))
    if a.top_ps[span] < 1:
        wanted = a.top_ps[span] * _amount_above(weights, a.vocab, True, floor)
        floor = max(floor, _highest_floor(spare, a.vocab, True, wanted))

    key = int64(_splitmix(_splitmix(np.uint64(a.seeds[span])) + np.uint64(position)))
    return _gumbel_max(weights, a.vocab, floor, key)


@helper
def _gumbel_max(weights: Any, count: int, floor: Any, key: Any) -> int:
    """Sample by the Gumbel-max trick, exponentiated: the largest weight / -log(uniform) wins."""
    winner, best = 0, 0.0
    for first in range(0, count, _CHUNK):
        # -log(uniform) is greater than 1 - uniform, which bounds each score from above. The first
        # loop has no branch, so it is vectorized.
        chunk, size, candidates = advance(weights, first), min(count - first, _CHUNK), 0
        for i in range(size):
            candidates += (chunk[i] >= floor) & (chunk[i] > best * (1 - _uniform(first + i, key)))
        for i in range(size if candidates else 0):
            weight, uniform = chunk[i], _uniform(first + i, key)
            if weight >= floor and weight > best * (1 - uniform):
                score = weight / -math.log(uniform)
                winner, best = first + i if score > best else winner, max(best, score)
    return winner


@helper
def _uniform(token: int, key: int) -> Any:
    return (_murmur(_murmur(token ^ key) + (key >> 32)) + 0.5) / 2**32


@helper
def _amount_above(weights: Any, count: int, by_mass: bool, floor: Any) -> Any:
    """The sum (if `by_mass`) or the number of the weights that are at least `floor`."""
    total = splat(0.0)
    for i in range(0, count, LANES):
        weight = load(weights, i, count, -1.0)
        total += where_at_least(weight, splat(floor), weight if by_mass else splat(1.0))
    return lane_sum(total)


@helper
def _highest_floor(weights: int, count: int, by_mass: bool, wanted: Any) -> Any:
    """Find the highest threshold that keeps at least `wanted` weights, or that much mass.

    Floats from 0 to 1 are ordered like their bits, so bisecting the bits avoids a sort.
    """
    as_bits, as_float = ints_at(weights + 4 * count), floats_at(weights + 4 * count)
    low, high = 0, _BITS_OF_ONE
    while low < high:
        as_bits[0] = middle = (low + high + 1) // 2
        if _amount_above(floats_at(weights), count, by_mass, as_float[0]) >= wanted:
            low = middle
        else:
            high = middle - 1
    as_bits[0] = low
    return as_float[0]


@helper
def _splitmix(value: Any) -> Any:
    value += _SPLITMIX[0]
    value = (value ^ value >> np.uint64(30)) * _SPLITMIX[1]
    value = (value ^ value >> np.uint64(27)) * _SPLITMIX[2]
    return value ^ value >> np.uint64(31)


@helper
def _murmur(value: Any) -> Any:
    bits = np.uint64(value & _LOW_32)
    bits = (bits ^ bits >> np.uint64(16)) * np.uint64(MURMUR_FACTORS[0]) & np.uint64(_LOW_32)
    bits = (bits ^ bits >> np.uint64(13)) * np.uint64(MURMUR_FACTORS[1]) & np.uint64(_LOW_32)
    return int64(bits ^ bits >> np.uint64(16))
