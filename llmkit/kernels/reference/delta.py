"""The convolution and the recurrence of a gated delta net."""

import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from llmkit.kernels.operands import Batch, States


def convolve(x: Tensor, taps: Tensor, batch: Batch, states: States, out: Tensor) -> None:
    kept = len(taps) - 1
    for rows, slot, first in _spans(batch):
        ring, before = states.recent[slot], torch.arange(first - kept, first, device=x.device)
        earlier = torch.where(before[:, None] >= 0, ring[before % kept], 0)
        inputs = torch.cat([earlier, x[rows].float()])
        out[rows] = silu((inputs.unfold(0, kept + 1, 1) * taps.T).sum(dim=-1))
        ring[(before + len(inputs) - kept) % kept] = inputs[-kept:]


def delta_rule(
    qkv: Tensor,
    rates: Tensor,
    decays: Tensor,
    batch: Batch,
    states: States,
    out: Tensor,
    advance: Callable[[], None],
) -> None:
    for rows, slot, first in _spans(batch):
        inputs, chunk = [qkv[rows], rates[rows]], 1
        if states.pending is not None:
            chunk = states.pending.shape[1]
            rings = [ring[slot] for ring in states.pending_inputs(qkv, rates)]
            pairs = zip(rings, inputs, strict=True)
            inputs = [torch.cat([ring[: first % chunk], own]) for ring, own in pairs]
            for ring, whole in zip(rings, inputs, strict=True):
                ring[: len(whole) % chunk] = whole[len(whole) // chunk * chunk :]
        start, saved = first - first % chunk, states.memories[slot]
        memory = saved.clone() if start else torch.zeros_like(saved)
        for position, result in enumerate(_recur(inputs[0], inputs[1], decays, memory), start):
            if position >= first:
                out[rows.start + position - first] = result
            if (position + 1) % chunk == 0:
                saved.copy_(memory)
            advance()


def _recur(qkv: Tensor, rates: Tensor, decays: Tensor, memory: Tensor) -> Iterator[Tensor]:
    """Update `memory` with each row in turn, and yield the row's output."""
    heads, key_dim, value_dim = memory.shape
    both, values = qkv.float().tensor_split([qkv.shape[1] - heads * value_dim], dim=1)
    both, values = both.unflatten(1, (2, -1, key_dim)), values.unflatten(1, (heads, -1))
    both = both * torch.rsqrt(both.square().sum(dim=-1, keepdim=True) + 1e-6)
    queries, keys = both.repeat_interleave(heads // both.shape[2], dim=2).unbind(1)
    strengths = rates[:, :heads, None].sigmoid()
    decay_factors = torch.exp(-decays[0] * softplus(rates[:, heads:] + decays[1]))
    for row in range(len(qkv)):
        memory *= decay_factors[row, :, None, None]
        change = (values[row] - (keys[row, :, :, None] * memory).sum(dim=1)) * strengths[row]
        memory += keys[row, :, :, None] * change[:, None]
        yield (queries[row, :, :, None] * memory).sum(dim=1).flatten() * key_dim**-0.5


def _spans(batch: Batch) -> Iterator[tuple[slice, int, int]]:
    """Yield the rows, slot and first position of each span that is not empty."""
    for top, bottom in itertools.pairwise(batch.bounds.tolist()):
        if top < bottom:
            yield slice(top, bottom), int(batch.slots[top]), int(batch.positions[top])
