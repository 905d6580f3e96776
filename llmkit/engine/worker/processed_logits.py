"""Computes the logits that a token was sampled from, for `--logprobs-mode processed_*`.

The sampling kernels do not keep them, so this repeats their steps in PyTorch. Nothing here waits
for the device, and every sum is of integers, so a row's result does not depend on the batch.
"""

import numpy as np
import torch
from torch import Tensor

from llmkit.engine.masks import mask_words
from llmkit.engine.step import NO_MASK, Ints, Step
from llmkit.engine.worker.staging import to_device
from llmkit.kernels.noise import LARGEST_SCORE

_MASS_UNIT = 2.0**40  # the likeliest token's weight; 2**22 such weights fit an int64


def process_logits(
    logits: Tensor, tokens: Tensor, history: Tensor, step: Step, spans: Ints, positions: Ints
) -> None:
    """Apply mask, bias, penalties, temperature and filters in place. A removed token gets -inf.

    Row i of `logits` belongs to `spans[i]`, and sampled `tokens[i]` at `positions[i]`.
    """
    bias_ends = step.bias_counts.cumsum()
    for row, (span, position) in enumerate(zip(spans.tolist(), positions.tolist(), strict=True)):
        if (start := int(step.mask_starts[span])) != NO_MASK:
            _apply_mask(logits[row], step.masks[start : start + mask_words(logits.shape[1])])
        if count := step.bias_counts[span]:
            own = slice(bias_ends[span] - count, bias_ends[span])
            biases = to_device(step.bias_values[own], logits.device, torch.float32)
            logits[row].index_add_(0, to_device(step.bias_ids[own], logits.device), biases)
        if (
            step.repetition_penalties[span] != 1
            or step.presence_penalties[span]
            or step.frequency_penalties[span]
        ):
            _penalize(logits[row], history[int(step.slots[span]), : position + 1], step, span)

    greedy = step.temperatures[spans] == 0  # these have no temperature and no filter
    temperatures = np.where(greedy, 1, step.temperatures[spans])
    logits /= to_device(temperatures, logits.device, torch.float32)[:, None]
    min_ps = np.where(greedy, 0, step.min_ps[spans])
    top_ks = np.where(greedy, 0, step.top_ks[spans])
    top_ps = np.where(greedy, 1, step.top_ps[spans])
    if min_ps.any() or top_ks.any() or (top_ps < 1).any():
        floors = _filter_floors(
            logits,
            to_device(min_ps, logits.device, torch.float32)[:, None],
            to_device(top_ks, logits.device, torch.int64)[:, None],
            to_device(top_ps, logits.device, torch.float64)[:, None],
        )
        # The kernels round differently, and may have kept a token that is just below the floor.
        floors = floors.minimum(logits.gather(1, tokens[:, None].long()))
        logits.masked_fill_(logits < floors, -torch.inf)


def _apply_mask(logits: Tensor, mask: Ints) -> None:
    bits = torch.arange(32, dtype=torch.int32, device=logits.device)
    allowed = (to_device(mask, logits.device)[:, None] >> bits) & 1
    logits.masked_fill_(allowed.view(-1)[: len(logits)] == 0, -torch.inf)


def _penalize(logits: Tensor, tokens: Tensor, step: Step, span: int) -> None:
    def count(ids: Tensor) -> Tensor:
        return ids.new_zeros(len(logits)).index_add_(0, ids, torch.ones_like(ids))

    counts = count(tokens[int(step.prompt_lens[span]) :])
    repetition = float(step.repetition_penalties[span])
    penalized = torch.where(logits > 0, logits / repetition, logits * repetition)
    penalized -= counts * float(step.frequency_penalties[span])
    penalized -= (counts > 0) * float(step.presence_penalties[span])
    applies = (count(tokens) > 0) & (logits != -torch.inf)
    logits.copy_(torch.where(applies, penalized.clamp(-LARGEST_SCORE, LARGEST_SCORE), logits))


def _filter_floors(logits: Tensor, min_ps: Tensor, top_ks: Tensor, top_ps: Tensor) -> Tensor:
    """Return a column with the lowest logit of each row that min-p, top-k and top-p keep."""
    ranked, last = logits.sort(dim=1, descending=True).values, logits.shape[1] - 1
    peaks = ranked[:, :1]
    by_top_k = ranked.gather(1, torch.where(top_ks > 0, top_ks - 1, last))
    floors = by_top_k.maximum(peaks + min_ps.double().log().float())
    weights = ((ranked - peaks).double().exp() * _MASS_UNIT).long() * (ranked >= floors)
    mass = weights.cumsum(dim=1)
    wanted = (top_ps * mass[:, -1:]).ceil().long()
    cuts = (mass < wanted).sum(dim=1, keepdim=True).clamp(max=last)  # NaN could pass the end
    return torch.where(top_ps < 1, floors.maximum(ranked.gather(1, cuts)), floors)
