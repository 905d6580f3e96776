"""Sampling, log probabilities and checksums of logits."""

from collections.abc import Callable

import torch
from torch import Tensor

from llmkit.kernels.noise import LARGEST_SCORE, MURMUR_FACTORS, SPLITMIX_FACTORS, SPLITMIX_STEP
from llmkit.kernels.operands import SamplingMetadata, Scores

_LOW_32, _LOW_64 = 2**32 - 1, 2**64 - 1


def checksum(logits: Tensor, out: Tensor) -> None:
    bits = logits.float().view(torch.int32).long() & _LOW_32
    out.copy_((bits * (2 * torch.arange(logits.shape[1], device=logits.device) + 1)).sum(dim=-1))


def score(logits: Tensor, tokens: Tensor, out: Scores) -> None:
    logprobs = logits.float().log_softmax(dim=-1)
    order = logits.argsort(dim=-1, descending=True, stable=True)
    out.logprobs.copy_(logprobs.gather(1, tokens[:, None].long())[:, 0])
    out.ranks.copy_((order == tokens[:, None]).int().argmax(dim=-1) + 1)
    top = order[:, : out.top_ids.shape[1]]
    out.top_ids.copy_(top)
    out.top_logprobs.copy_(logprobs.gather(1, top))


def sample(
    logits: Tensor, metadata: SamplingMetadata, out: Tensor, advance: Callable[[], None]
) -> None:
    rows = zip(
        metadata.spans.tolist(), metadata.positions.tolist(), metadata.samples.tolist(), strict=True
    )
    for row, (span, position, samples) in enumerate(rows):
        history = metadata.history[metadata.slots[span]]
        if samples:
            scores = _adjust(logits[row].float().clone(), history[: position + 1], metadata, row)
            history[position + 1] = _choose(scores, metadata, span, position)
        out[row] = history[position + 1]
        advance()


def _adjust(scores: Tensor, history: Tensor, metadata: SamplingMetadata, row: int) -> Tensor:
    span = int(metadata.spans[row])
    if (start := int(metadata.mask_starts[row])) >= 0:
        tokens = torch.arange(len(scores), device=scores.device)
        scores[(metadata.masks[start + tokens // 32] >> tokens % 32) & 1 == 0] = -torch.inf
    biased = slice(int(metadata.bias_ends[span]), int(metadata.bias_ends[span + 1]))
    scores[metadata.bias_ids[biased]] += metadata.bias_values[biased]

    seen = history.unique()
    seen = seen[scores[seen] != -torch.inf]
    penalty = metadata.repetition_penalties[span]
    counts = history[int(metadata.prompt_lens[span]) :].bincount(minlength=len(scores))[seen]
    penalized = torch.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
    penalized -= counts * metadata.frequency_penalties[span]
    penalized -= (counts > 0) * metadata.presence_penalties[span]
    scores[seen] = penalized.clamp(-LARGEST_SCORE, LARGEST_SCORE)
    return scores


def _choose(scores: Tensor, metadata: SamplingMetadata, span: int, position: int) -> Tensor:
    if metadata.temperatures[span] == 0:
        return scores.argmax()
    scores = (scores - scores.max()) / metadata.temperatures[span]
    weights = scores.exp()
    floor = metadata.min_ps[span]
    ranked = weights.sort(descending=True).values
    if top_k := int(metadata.top_ks[span]):
        floor = floor.maximum(ranked[top_k - 1])
    if metadata.top_ps[span] < 1:
        mass = (ranked * (ranked >= floor)).double().cumsum(dim=0)
        floor = floor.maximum(ranked[(mass < metadata.top_ps[span] * mass[-1]).sum()])
    noise = gumbel_noise(int(metadata.seeds[span]), position, len(scores)).to(scores.device)
    return torch.where(weights >= floor, scores + noise, -torch.inf).argmax()


def gumbel_noise(seed: int, position: int, vocab_size: int) -> Tensor:
    key = _splitmix(_splitmix(seed) + position)
    bits = _murmur(_murmur(torch.arange(vocab_size) ^ (key & _LOW_32)) + (key >> 32))
    return -(-((bits.double() + 0.5) / 2**32).log()).log()


def _splitmix(value: int) -> int:
    value = (value + SPLITMIX_STEP) & _LOW_64
    value = ((value ^ value >> 30) * SPLITMIX_FACTORS[0]) & _LOW_64
    value = ((value ^ value >> 27) * SPLITMIX_FACTORS[1]) & _LOW_64
    return value ^ value >> 31


def _murmur(bits: Tensor) -> Tensor:
    bits = bits & _LOW_32
    bits = ((bits ^ bits >> 16) * MURMUR_FACTORS[0]) & _LOW_32
    bits = ((bits ^ bits >> 13) * MURMUR_FACTORS[1]) & _LOW_32
    return bits ^ bits >> 16
