"""Sampling and checksums of logits, entirely on the device. Each program handles one row."""

from collections.abc import Callable

import torch
import triton.language as tl
from torch import Tensor

from llmkit.kernels import noise
from llmkit.kernels.operands import SamplingMetadata
from llmkit.kernels.triton.elementwise import row_options
from llmkit.kernels.triton.launch import Call, await_inputs, call, jit

_SPLITMIX_STEP = tl.constexpr(noise.SPLITMIX_STEP)
_SPLITMIX_FIRST, _SPLITMIX_SECOND = map(tl.constexpr, noise.SPLITMIX_FACTORS)
_MURMUR_FIRST, _MURMUR_SECOND = map(tl.constexpr, noise.MURMUR_FACTORS)
_LARGEST_SCORE = tl.constexpr(noise.LARGEST_SCORE)
_IN_PROMPT = tl.constexpr(2**30)  # a bit above any count
_BITS_OF_ONE = tl.constexpr(0x3F800000)


def checksum(logits: Tensor, out: Tensor) -> Call:
    rows, vocab = logits.shape
    return call(_checksum, (rows,), logits, out, vocab, **row_options(vocab))


@jit
def _checksum(logits: tl.tensor, out: tl.tensor, vocab: tl.tensor, BLOCK: tl.constexpr) -> None:
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    total = tl.zeros((BLOCK,), tl.int64)
    for start in range(0, vocab, BLOCK):
        i = start + tl.arange(0, BLOCK)
        bits = tl.load(logits + row * vocab + i, i < vocab, 0.0).to(tl.uint32, bitcast=True)
        total += bits.to(tl.int64) * (2 * i + 1)
    tl.store(out + row, tl.sum(total, 0))


def sample(
    logits: Tensor, metadata: SamplingMetadata, out: Tensor, scratch: Callable[[int], Tensor]
) -> Call:
    rows, vocab = logits.shape
    buffer = scratch(2 * rows * vocab)
    return call(
        _sample,
        (rows,),
        logits,
        out,
        buffer,
        buffer.view(torch.int32),
        vocab,
        metadata.history.stride(0),
        **vars(metadata),
        **row_options(vocab),
    )


@jit
def _sample(
    logits: tl.tensor,
    out: tl.tensor,
    float_scratch: tl.tensor,
    int_scratch: tl.tensor,
    vocab: tl.tensor,
    history_stride: tl.tensor,
    spans: tl.tensor,
    positions: tl.tensor,
    samples: tl.tensor,
    history: tl.tensor,
    slots: tl.tensor,
    prompt_lens: tl.tensor,
    seeds: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    repetition_penalties: tl.tensor,
    presence_penalties: tl.tensor,
    frequency_penalties: tl.tensor,
    bias_ends: tl.tensor,
    bias_ids: tl.tensor,
    bias_values: tl.tensor,
    mask_starts: tl.tensor,
    masks: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    span, position = tl.load(spans + row), tl.load(positions + row)
    tokens = history + tl.load(slots + span).to(tl.int64) * history_stride
    if tl.load(samples + row) == 0:
        tl.store(out + row, tl.load(tokens + position + 1))
        return

    scores, counts = float_scratch + 2 * row * vocab, int_scratch + (2 * row + 1) * vocab
    _copy_allowed(logits + row * vocab, scores, masks, tl.load(mask_starts + row), vocab, BLOCK)
    first, end = tl.load(bias_ends + span), tl.load(bias_ends + span + 1)
    _add_bias(scores, bias_ids + first, bias_values + first, end - first, BLOCK)
    repetition = tl.load(repetition_penalties + span)
    presence, frequency = tl.load(presence_penalties + span), tl.load(frequency_penalties + span)
    if (repetition != 1) | (presence != 0) | (frequency != 0):
        _count(tokens, tl.load(prompt_lens + span), position + 1, counts, vocab, BLOCK)
        _penalize(scores, counts, repetition, presence, frequency, vocab, BLOCK)

    peak, winner = largest(scores, vocab, float("inf"), -1, BLOCK)
    temperature = tl.load(temperatures + span)
    if temperature != 0:
        _exponentiate(scores, peak, temperature, vocab, BLOCK)
        floor, top_k, top_p = tl.load(min_ps + span), tl.load(top_ks + span), tl.load(top_ps + span)
        if top_k != 0:
            floor = tl.maximum(floor, _highest_floor(scores, top_k, False, vocab, BLOCK))
        if top_p < 1:
            mass, _, _ = _part_at(scores, floor.to(tl.int32, bitcast=True), True, vocab, BLOCK)
            floor = tl.maximum(floor, _highest_floor(scores, top_p * mass, True, vocab, BLOCK))
        key = _splitmix(_splitmix(tl.load(seeds + span).to(tl.uint64)) + position.to(tl.uint64))
        winner = _gumbel_max(scores, floor, key, vocab, BLOCK)
    tl.store(tokens + position + 1, winner)
    tl.store(out + row, winner)


# Each pass that writes ends in a barrier, since the next may read an entry from another thread.


@jit
def _copy_allowed(
    logits: tl.tensor,
    scores: tl.tensor,
    masks: tl.tensor,
    mask_start: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    for start in range(0, vocab, BLOCK):
        i = start + tl.arange(0, BLOCK)
        words = tl.load(masks + mask_start + i // 32, i < tl.where(mask_start >= 0, vocab, 0), -1)
        values = tl.load(logits + i, i < vocab)
        tl.store(
            scores + i, tl.where((words >> (i % 32)) & 1 != 0, values, -float("inf")), i < vocab
        )
    tl.debug_barrier()


@jit
def _add_bias(
    scores: tl.tensor, ids: tl.tensor, values: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    for start in range(0, count, BLOCK):
        i = start + tl.arange(0, BLOCK)
        places = scores + tl.load(ids + i, i < count, 0)
        biased = tl.load(places, i < count) + tl.load(values + i, i < count)
        tl.store(places, biased, i < count)
    tl.debug_barrier()


@jit
def _count(
    tokens: tl.tensor,
    prompt_len: tl.tensor,
    length: tl.tensor,
    counts: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Count each token's occurrences. Integer atomics give the same result in any order."""
    for start in range(0, vocab, BLOCK):
        i = start + tl.arange(0, BLOCK)
        tl.store(counts + i, 0, i < vocab)
    tl.debug_barrier()
    for start in range(0, length, BLOCK):
        i = start + tl.arange(0, BLOCK)
        places = counts + tl.load(tokens + i, i < length, 0)
        tl.atomic_or(places, _IN_PROMPT, (i < length) & (i < prompt_len), sem="relaxed")
        tl.atomic_add(places, 1, (i < length) & (i >= prompt_len), sem="relaxed")
    tl.debug_barrier()


@jit
def _penalize(
    scores: tl.tensor,
    counts: tl.tensor,
    repetition: tl.tensor,
    presence: tl.tensor,
    frequency: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    for start in range(0, vocab, BLOCK):
        i = start + tl.arange(0, BLOCK)
        seen = tl.load(counts + i, i < vocab, 0, cache_modifier=".cg")  # atomics bypass the L1
        score, count = tl.load(scores + i, i < vocab, 0.0), seen & (_IN_PROMPT - 1)
        less = tl.where(score > 0, score / repetition, score * repetition)
        less = less - count.to(tl.float32) * frequency - tl.where(count > 0, presence, 0.0)
        less = tl.minimum(tl.maximum(less, -_LARGEST_SCORE), _LARGEST_SCORE)
        tl.store(scores + i, less, (seen != 0) & (score != -float("inf")))
    tl.debug_barrier()


@jit
def largest(
    values: tl.tensor, count: tl.tensor, below: tl.tensor, after: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Find the next value and its index after (`below`, `after`), in descending order.

    Ties go to the lowest index. The index is valid even if the values are NaN.
    """
    best, index = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, count, BLOCK):
        i = start + tl.arange(0, BLOCK)
        value = tl.load(values + i, i < count, -float("inf"))
        better = ((value < below) | ((value == below) & (i > after))) & (value > best)
        best, index = tl.where(better, value, best), tl.where(better, i, index)
    return _first_of_best(best, index, count)


@jit
def _first_of_best(best: tl.tensor, index: tl.tensor, count: tl.tensor) -> tl.tensor:
    peak = tl.max(best, 0)
    return peak, tl.min(tl.where(best == peak, index, count - 1), 0)


@jit
def _exponentiate(
    scores: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    for start in range(0, vocab, BLOCK):
        i = start + tl.arange(0, BLOCK)
        weights = tl.exp((tl.load(scores + i, i < vocab, 0.0) - peak) / temperature)
        tl.store(scores + i, tl.where(weights <= 1, weights, 0.0), i < vocab)
    tl.debug_barrier()


@jit
def _part_at(
    weights: tl.tensor,
    floor: tl.tensor,
    BY_MASS: tl.constexpr,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Sum or count the weights of at least `floor`, and find the nearest weight on either side.

    `floor` and the two nearest weights are float bit patterns, which are ordered like the floats.
    """
    amount = tl.zeros((BLOCK,), tl.float32)
    above, under = tl.full((BLOCK,), _BITS_OF_ONE, tl.int32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, vocab, BLOCK):
        i = start + tl.arange(0, BLOCK)
        weight = tl.load(weights + i, i < vocab, 0.0)
        bits = weight.to(tl.int32, bitcast=True)
        reaches = (bits >= floor) & (i < vocab)
        amount += tl.where(reaches, weight if BY_MASS else 1.0, 0.0)
        above = tl.where(reaches, tl.minimum(above, bits), above)
        under = tl.where(reaches, under, tl.maximum(under, bits))
    return tl.sum(amount, 0), tl.min(above, 0), tl.max(under, 0)


@jit
def _highest_floor(
    weights: tl.tensor,
    wanted: tl.tensor,
    BY_MASS: tl.constexpr,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Find the highest threshold that keeps at least `wanted` weights, or that much mass.

    It bisects instead of sorting. Each bound moves to an actual weight, which saves most passes.
    """
    low, high = tl.full((), 0, tl.int32), tl.full((), _BITS_OF_ONE, tl.int32)
    while low < high:
        amount, above, under = _part_at(weights, (low + high + 1) // 2, BY_MASS, vocab, BLOCK)
        low, high = tl.where(amount >= wanted, above, low), tl.where(amount >= wanted, high, under)
    return low.to(tl.float32, bitcast=True)


@jit
def _gumbel_max(
    weights: tl.tensor, floor: tl.tensor, key: tl.tensor, vocab: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Sample by the Gumbel-max trick, exponentiated: the largest weight / -log(uniform) wins."""
    best, index = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, vocab, BLOCK):
        i = start + tl.arange(0, BLOCK)
        bits = _murmur(_murmur(i.to(tl.uint32) ^ key.to(tl.uint32)) + (key >> 32).to(tl.uint32))
        # A winner's uniform is near 1, where float32 is precise only for the distance from 1.
        gap = ((bits ^ tl.full((), 2**32 - 1, tl.uint32)).to(tl.float32) + 0.5) * 2.0**-32
        series = gap * (1 + gap * (1 / 2 + gap * (1 / 3 + gap * (1 / 4 + gap / 5))))
        wait = tl.where(gap < 1 / 32, series, -tl.log((bits.to(tl.float32) + 0.5) * 2.0**-32))
        weight = tl.load(weights + i, i < vocab, 0.0)
        better = (weight >= floor) & (weight / wait > best)
        best, index = tl.where(better, weight / wait, best), tl.where(better, i, index)
    _, winner = _first_of_best(best, index, vocab)
    return winner


@jit
def _splitmix(value: tl.tensor) -> tl.tensor:
    value += tl.full((), _SPLITMIX_STEP, tl.uint64)
    value = (value ^ (value >> 30)) * tl.full((), _SPLITMIX_FIRST, tl.uint64)
    value = (value ^ (value >> 27)) * tl.full((), _SPLITMIX_SECOND, tl.uint64)
    return value ^ (value >> 31)


@jit
def _murmur(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * tl.full((), _MURMUR_FIRST, tl.uint32)
    bits = (bits ^ (bits >> 13)) * tl.full((), _MURMUR_SECOND, tl.uint32)
    return bits ^ (bits >> 16)
