"""Mixture-of-experts routing and the weighted sum of experts. Their matmuls are in `linear`."""

import triton
import triton.language as tl
from torch import Tensor

from llmkit.kernels.operands import MoERouter, Routes
from llmkit.kernels.triton.launch import Call, await_inputs, call, jit

_BLOCK = 1024


def route(logits: Tensor, router: MoERouter, out: Routes) -> list[Call]:
    moe, own = router.moe, len(router.own)
    choose = call(
        _choose,
        (len(logits),),
        logits,
        router.bias,
        router.scales,
        out.experts,
        out.weights,
        logits.shape[1],
        router.own.start,
        own,
        moe.scale,
        COUNT=moe.experts,
        PER_TOKEN=moe.per_token,
        GROUPS=moe.groups,
        KEPT_GROUPS=moe.kept_groups,
        NORMALISED=moe.normalised,
        BLOCK=triton.next_power_of_2(moe.experts),
        num_warps=1,
    )
    arguments = (out.experts, out.order, out.bounds, len(out.order))
    return [choose, call(_sort, (own,), *arguments, BLOCK=_BLOCK)]


@jit
def _choose(
    logits: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    width: tl.tensor,
    first_own: tl.tensor,
    own: tl.tensor,
    scale: tl.tensor,
    COUNT: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    NORMALISED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    row, i = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    priorities = tl.load(logits + row * width + i, i < COUNT, -float("inf"))
    if bias is None:
        scores = tl.exp(priorities - tl.max(priorities, 0))
        scores /= tl.sum(scores, 0)
    else:
        scores = 1 / (1 + tl.exp(-priorities))
        priorities = scores + tl.load(bias + i, i < COUNT, -float("inf"))
    if KEPT_GROUPS < GROUPS:
        priorities = _drop_groups(priorities, i, COUNT // GROUPS, GROUPS, KEPT_GROUPS)

    # Lane k collects the kth choice.
    chosen, shares = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.float32)
    for choice in range(PER_TOKEN):
        _, best = _best(priorities, i, COUNT)
        priorities = tl.where(i == best, -float("inf"), priorities)
        chosen = tl.where(i == choice, best - first_own, chosen)
        shares = tl.where(i == choice, tl.sum(tl.where(i == best, scores, 0.0), 0), shares)
    if NORMALISED:
        shares /= tl.sum(shares, 0) + 1e-20
    if scales is not None:
        shares *= tl.load(scales + first_own + chosen, i < PER_TOKEN, 0.0)
    place = row * PER_TOKEN + i
    tl.store(experts + place, tl.where((chosen >= 0) & (chosen < own), chosen, -1), i < PER_TOKEN)
    tl.store(weights + place, shares * scale, i < PER_TOKEN)


@jit
def _best(values: tl.tensor, i: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """The largest value and its lowest index. The index is valid even if the values are NaN."""
    peak = tl.max(values, 0)
    return peak, tl.min(tl.where((values == peak) & (i < COUNT), i, COUNT - 1), 0)


@jit
def _drop_groups(
    priorities: tl.tensor,
    i: tl.tensor,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT: tl.constexpr,
) -> tl.tensor:
    sums = tl.full(priorities.shape, -float("inf"), tl.float32)
    for group in range(GROUPS):
        members = tl.where(i // SIZE == group, priorities, -float("inf"))
        first, best = _best(members, i, SIZE * GROUPS)
        second = tl.max(tl.where(i == best, -float("inf"), members), 0)
        sums = tl.where(i == group, first + second, sums)
    kept = tl.full(priorities.shape, -float("inf"), tl.float32)
    for _ in range(KEPT):
        _peak, winner = _best(sums, i, GROUPS)
        sums = tl.where(i == winner, -float("inf"), sums)
        kept = tl.where(i // SIZE == winner, priorities, kept)
    return kept


@jit
def _sort(
    experts: tl.tensor, order: tl.tensor, bounds: tl.tensor, rows: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Sort the choices by expert. Each program places one expert's choices, with no atomics."""
    await_inputs()
    expert, place = tl.program_id(0), 0
    for start in range(0, rows, BLOCK):
        i = start + tl.arange(0, BLOCK)
        chosen = tl.load(experts + i, i < rows, -1)
        place += tl.sum(((chosen >= 0) & (chosen < expert)).to(tl.int32), 0)
    if expert == 0:
        tl.store(bounds, 0)
    for start in range(0, rows, BLOCK):
        i = start + tl.arange(0, BLOCK)
        mine = tl.load(experts + i, i < rows, -1) == expert
        tl.store(order + place + tl.cumsum(mine.to(tl.int32), 0) - 1, i, mine)
        place += tl.sum(mine.to(tl.int32), 0)
    tl.store(bounds + expert + 1, place)


def mix_experts(
    outputs: Tensor, routes: Routes, shared: Tensor | None, gates: Tensor | None, out: Tensor
) -> Call:
    rows, width = out.shape
    return call(
        _mix_experts,
        (rows, triton.cdiv(width, _BLOCK)),
        outputs,
        routes.experts,
        routes.weights,
        shared,
        gates,
        out,
        width,
        0 if gates is None else gates.shape[1],
        PER_TOKEN=routes.experts.shape[1],
        BLOCK=_BLOCK,
    )


@jit
def _mix_experts(
    outputs: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    gate_width: tl.tensor,
    PER_TOKEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for k in tl.static_range(PER_TOKEN):
        choice = row * PER_TOKEN + k
        if tl.load(experts + choice) >= 0:
            term = tl.load(outputs + choice * width + i, i < width, 0.0).to(tl.float32)
            total += term * tl.load(weights + choice)
    if shared is not None:
        own = tl.load(shared + row * width + i, i < width, 0.0).to(tl.float32)
        if gates is not None:
            own /= 1 + tl.exp(-tl.load(gates + (row + 1) * gate_width - 1))
        total += own
    tl.store(out + row * width + i, total, i < width)
