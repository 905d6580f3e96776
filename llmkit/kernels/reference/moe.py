"""Mixture-of-experts routing and matrix multiplication."""

from collections.abc import Callable

import torch
from torch import Tensor

from llmkit.kernels.operands import Experts, MoERouter, Routes
from llmkit.kernels.reference.linear import widen

_WIDENED_AT_ONCE = 2**24  # weights


def route(logits: Tensor, router: MoERouter, out: Routes) -> None:
    moe = router.moe
    logits = logits[:, : moe.experts]
    scores, priority = logits.softmax(dim=-1), logits
    if router.bias is not None:
        scores = logits.sigmoid()
        priority = scores + router.bias
    if moe.kept_groups < moe.groups:
        groups = priority.unflatten(1, (moe.groups, -1))
        ranks = _best_first(groups.topk(2).values.sum(dim=-1)).argsort()
        priority = groups.masked_fill(ranks[..., None] >= moe.kept_groups, -torch.inf).flatten(1)
    chosen = _best_first(priority)[:, : moe.per_token]
    weights = scores.gather(1, chosen)
    if moe.normalised:
        weights = weights / (weights.sum(dim=-1, keepdim=True) + 1e-20)
    if router.scales is not None:
        weights = weights * router.scales[chosen]
    out.weights.copy_(weights * moe.scale)

    count, own = len(router.own), chosen - router.own.start
    out.experts.copy_(torch.where((own >= 0) & (own < count), own, -1))
    keys = out.experts.flatten().long() % (count + 1)  # other ranks' experts sort last
    out.order.copy_(keys.argsort(stable=True))
    out.bounds[0], out.bounds[1:] = 0, keys.bincount(minlength=count + 1).cumsum(0)[:count]


def _best_first(values: Tensor) -> Tensor:
    return values.argsort(dim=-1, descending=True, stable=True)


def expert_linear(
    x: Tensor, experts: Experts, routes: Routes, out: Tensor, advance: Callable[[], None]
) -> None:
    """Multiply each choice by a copy of its expert's weights, a bounded number at a time."""
    matrix, within = experts.matrix, torch.arange(experts.outputs, device=x.device)
    chosen = routes.experts.flatten().long()
    at_once = max(_WIDENED_AT_ONCE // (experts.outputs * matrix.inputs), 1)
    for choices in (chosen >= 0).nonzero()[:, 0].split(at_once):
        rows = x[choices // (len(out) // len(x)), :, None].float()
        lines = chosen[choices, None] * experts.stride + within
        copies = widen(matrix, lines.flatten()).view(*lines.shape, matrix.inputs)
        out[choices] = (copies @ rows)[..., 0].to(out.dtype)
        advance()


def mix_experts(
    outputs: Tensor, routes: Routes, shared: Tensor | None, gates: Tensor | None, out: Tensor
) -> None:
    terms = outputs.view(*routes.weights.shape, -1).float() * routes.weights[..., None]
    total = torch.where(routes.experts[..., None] >= 0, terms, 0).sum(dim=1)
    if shared is not None:
        total += shared.float() if gates is None else shared * gates[:, -1:].sigmoid()
    out.copy_(total)
