"""Mixture-of-experts routing and the weighted sum of experts. Their matmuls are in `linear`."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from llmkit.kernels.cpu.elementwise import Split, rows_of
from llmkit.kernels.cpu.native import Call, FloatPointer, IntPointer, float32, helper, kernel
from llmkit.kernels.cpu.vector import (
    LANES,
    advance,
    exponentiate,
    floats_at,
    fma,
    ints_at,
    largest,
    load,
    splat,
    store,
)
from llmkit.kernels.operands import MoERouter, Routes


class _Route(NamedTuple):
    logits: FloatPointer
    bias: FloatPointer
    scales: FloatPointer
    experts: IntPointer
    weights: FloatPointer
    order: IntPointer
    bounds: IntPointer
    width: int
    total: int  # the number of experts on all ranks
    per_token: int
    biased: int
    has_scales: int
    groups: int
    kept_groups: int
    normalised: int
    scale: float
    first_own: int
    own: int
    rows: int
    per_task: int


def route(logits: Tensor, router: MoERouter, out: Routes) -> list[Call]:
    moe, split, biased = router.moe, Split.of(logits), router.bias is not None
    arguments = _Route(
        logits,
        router.bias if biased else logits,
        logits if router.scales is None else router.scales,
        out.experts,
        out.weights,
        out.order,
        out.bounds,
        logits.shape[1],
        moe.experts,
        moe.per_token,
        biased,
        router.scales is not None,
        moe.groups,
        moe.kept_groups,
        moe.normalised,
        moe.scale,
        router.own.start,
        len(router.own),
        *split,
    )
    return [
        _choose.call(arguments, split.tasks, 3 * moe.experts),
        _sort.call(arguments, 1, moe.experts),
    ]


@kernel(_Route, common=False)
def _choose(call: Any, task: int, scratch: int) -> None:
    a = call[0]
    scores, priorities = floats_at(scratch), advance(floats_at(scratch), a.total)
    for row in rows_of(task, a.rows, a.per_task):
        logits, whole = advance(a.logits, row * a.width), float32(1)
        if not a.biased:
            whole = exponentiate(logits, scores, a.total, largest(logits, a.total), float32(1))
        for i in range(a.total):
            if a.biased:
                scores[i] = 1 / (1 + math.exp(-logits[i]))
            priorities[i] = scores[i] + a.bias[i] if a.biased else logits[i]
        if a.kept_groups < a.groups:
            _drop_groups(a, priorities, advance(priorities, a.total))

        first, total = row * a.per_token, float32(1e-20)
        for choice in range(first, first + a.per_token):
            best = _best(priorities, a.total)
            priorities[best] = -math.inf
            a.experts[choice] = best - a.first_own if 0 <= best - a.first_own < a.own else -1
            a.weights[choice] = scores[best] / whole
            total += a.weights[choice]
            if a.has_scales:
                a.weights[choice] *= a.scales[best]
        for choice in range(first, first + a.per_token):
            a.weights[choice] *= a.scale / total if a.normalised else a.scale


@helper
def _best(values: Any, count: int) -> int:
    """The lowest index of the largest value. The index is valid even if the values are NaN."""
    best = 0
    for i in range(1, count):
        if values[i] > values[best]:
            best = i
    return best


@helper
def _drop_groups(a: _Route, priorities: Any, sums: Any) -> None:
    size = a.total // a.groups
    for group in range(a.groups):
        members = advance(priorities, group * size)
        best = _best(members, size)
        first, members[best] = members[best], -math.inf
        sums[group] = first + members[_best(members, size)]
        members[best] = first
    for _ in range(a.kept_groups):
        sums[_best(sums, a.groups)] = -math.inf
    for i in range(a.total):
        if sums[i // size] != -math.inf:
            priorities[i] = -math.inf


@kernel(_Route, common=False)
def _sort(call: Any, task: int, scratch: int) -> None:
    a = call[0]
    places = ints_at(scratch)
    for expert in range(a.own + 1):
        a.bounds[expert] = 0
    for choice in range(a.rows * a.per_token):
        if a.experts[choice] >= 0:
            a.bounds[a.experts[choice] + 1] += 1
    for expert in range(a.own):
        places[expert] = a.bounds[expert]
        a.bounds[expert + 1] += a.bounds[expert]
    for choice in range(a.rows * a.per_token):
        if a.experts[choice] >= 0:
            place = advance(places, a.experts[choice])
            a.order[place[0]] = choice
            place[0] += 1


class _Mix(NamedTuple):
    outputs: FloatPointer
    experts: IntPointer
    weights: FloatPointer
    shared: FloatPointer
    gates: FloatPointer
    out: FloatPointer
    has_shared: int
    gate_width: int  # 0 if there is no gate
    per_token: int
    width: int
    rows: int
    per_task: int


def mix_experts(
    outputs: Tensor, routes: Routes, shared: Tensor | None, gates: Tensor | None, out: Tensor
) -> Call:
    split = Split.of(out)
    arguments = _Mix(
        outputs,
        routes.experts,
        routes.weights,
        out if shared is None else shared,
        out if gates is None else gates,
        out,
        shared is not None,
        0 if gates is None else gates.shape[1],
        routes.experts.shape[1],
        out.shape[1],
        *split,
    )
    return _mix_experts.call(arguments, split.tasks)


@kernel(_Mix, common=False)
def _mix_experts(call: Any, task: int, scratch: int) -> None:
    a = call[0]
    for row in rows_of(task, a.rows, a.per_task):
        out = advance(a.out, row * a.width)
        for i in range(a.width):
            out[i] = 0.0
        for choice in range(row * a.per_token, (row + 1) * a.per_token):
            if a.experts[choice] >= 0:
                _add(advance(a.outputs, choice * a.width), a.weights[choice], a.width, out)
        if a.has_shared:
            gate = (
                1 / (1 + math.exp(-a.gates[(row + 1) * a.gate_width - 1])) if a.gate_width else 1.0
            )
            _add(advance(a.shared, row * a.width), float32(gate), a.width, out)


@helper
def _add(x: Any, weight: Any, width: int, out: Any) -> None:
    for i in range(0, width, LANES):
        store(out, i, width, fma(load(x, i, width, 0.0), splat(weight), load(out, i, width, 0.0)))
