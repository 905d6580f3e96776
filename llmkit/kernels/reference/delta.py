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
    heads, key_dim, _ = states.memories.shape[1:]
    both, values = qkv.float().tensor_split([qkv.shape[1] - out.shape[1]], dim=1)
    both, values = both.unflatten(1, (2, -1, key_dim)), values.unflatten(1, (heads, -1))
    both = both * torch.rsqrt(both.square().sum(dim=-1, keepdim=True) + 1e-6)
    queries, keys = both.repeat_interleave(heads // both.shape[2], dim=2).unbind(1)
    strengths = rates[:, :heads, None].sigmoid()
    decay_factors = torch.exp(-decays[0] * softplus(rates[:, heads:] + decays[1]))
    for rows, slot, first in _spans(batch):
        memory = states.memories[slot] if first else states.memories[slot].zero_()
        for row in range(rows.start, rows.stop):
            memory *= decay_factors[row, :, None, None]
            change = (values[row] - (keys[row, :, :, None] * memory).sum(dim=1)) * strengths[row]
            memory += keys[row, :, :, None] * change[:, None]
            out[row] = (queries[row, :, :, None] * memory).sum(dim=1).flatten() * key_dim**-0.5
            advance()


def _spans(batch: Batch) -> Iterator[tuple[slice, int, int]]:
    """Yield the rows, slot and first position of each span that is not empty."""
    for top, bottom in itertools.pairwise(batch.bounds.tolist()):
        if top < bottom:
            yield slice(top, bottom), int(batch.slots[top]), int(batch.positions[top])
