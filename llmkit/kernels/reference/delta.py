"""The convolution and the recurrence of a gated delta net."""

import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from llmkit.kernels.operands import Batch, States


def convolve(x: Tensor, taps: Tensor, batch: Batch, states: States, out: Tensor) -> None:
    kept = states.recent.shape[1]
    for rows, slot, first in _spans(batch):
        ring, before = (
            states.recent[slot],
            torch.arange(first - len(taps) + 1, first, device=x.device),
        )
        earlier = torch.where(before[:, None] >= 0, ring[before % kept], 0)
        inputs = torch.cat([earlier, x[rows].float()])
        out[rows] = silu((inputs.unfold(0, len(taps), 1) * taps.T).sum(dim=-1))
        ring[batch.positions[rows][-kept:] % kept] = x[rows][-kept:].float()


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
        saved, end = states.memories[slot], first + rows.stop - rows.start
        inputs, saved_at = [qkv[rows], rates[rows]], end
        if states.pending is not None:
            chunk = states.pending.shape[1]
            rings = [ring[slot] for ring in states.pending_inputs(qkv, rates)]
            pairs = zip(rings, inputs, strict=True)
            inputs = [torch.cat([ring[: first % chunk], own]) for ring, own in pairs]
            for ring, whole in zip(rings, inputs, strict=True):
                ring[: end % chunk] = whole[len(whole) - end % chunk :]
            saved_at -= end % chunk
        queries, updates = _read_rows(inputs[0], inputs[1], decays, saved.shape)
        if states.deferred is not None:
            updates, saved_at = _exchange_deferred(states.deferred[slot], updates, first)
        start = end - len(updates)
        memory = saved.clone() if start else torch.zeros_like(saved)
        for position, update in enumerate(updates, start):
            _apply(update, memory)
            if position >= first:
                read = queries[position - end, :, :, None] * memory
                out[rows.start + position - first] = read.sum(dim=1).flatten()
            if position + 1 == saved_at:
                saved.copy_(memory)
            advance()


def _read_rows(
    qkv: Tensor, rates: Tensor, decays: Tensor, shape: torch.Size
) -> tuple[Tensor, Tensor]:
    """Each row's and head's query, and its update: the key, value, decay and strength."""
    heads, key_dim, value_dim = shape
    both, values = qkv.float().tensor_split([qkv.shape[1] - heads * value_dim], dim=1)
    both, values = both.unflatten(1, (2, -1, key_dim)), values.unflatten(1, (heads, -1))
    both = both * torch.rsqrt(both.square().sum(dim=-1, keepdim=True) + 1e-6)
    queries, keys = both.repeat_interleave(heads // both.shape[2], dim=2).unbind(1)
    decay_factors = torch.exp(-decays[0] * softplus(rates[:, heads:] + decays[1]))
    factors = torch.stack([decay_factors, rates[:, :heads].sigmoid()], dim=2)
    return queries * key_dim**-0.5, torch.cat([keys, values, factors], dim=2)


def _apply(update: Tensor, memory: Tensor) -> None:
    key, value, decay, strength = update.split_with_sizes([*memory.shape[1:], 1, 1], dim=1)
    memory *= decay[:, None]
    change = (value - (key[:, :, None] * memory).sum(dim=1)) * strength
    memory += key[:, :, None] * change[:, None]


def _exchange_deferred(deferred: Tensor, updates: Tensor, first: int) -> tuple[Tensor, int]:
    """Defer a span's last updates, and put the accepted earlier ones before its own.

    Also returns the position of the first update that is now deferred.
    """
    starts = deferred[:, 0].view(torch.int32)
    kept = torch.unflatten(deferred[:, 1:], 1, (-1, updates.shape[2])).transpose(0, 1)
    whole = torch.cat([kept[: max(first - int(starts[0]), 0) if first else 0], updates])
    count = min(len(updates) - 1, len(kept))
    kept[:count] = updates[len(updates) - count :]
    starts.fill_(position := first + len(updates) - count)
    return whole, position


def _spans(batch: Batch) -> Iterator[tuple[slice, int, int]]:
    """Yield the rows, slot and first position of each span that is not empty."""
    for top, bottom in itertools.pairwise(batch.bounds.tolist()):
        if top < bottom:
            yield slice(top, bottom), int(batch.slots[top]), int(batch.positions[top])
