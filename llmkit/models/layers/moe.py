"""A mixture of experts. Each rank keeps some whole experts, and a part of the shared expert."""

import dataclasses

import torch
from torch import Tensor

from llmkit.checkpoint.sharding import Axis
from llmkit.checkpoint.sublayers import DenseMLP, SparseMoE
from llmkit.kernels.operands import MoERouter, Routes
from llmkit.models.context import ForwardContext
from llmkit.models.layers.common import GatedMLP, WeightScope
from llmkit.models.layers.linear import ExpertLinear, Linear
from llmkit.models.loader.formats import OutputRows

_ExpertRows = tuple[list[OutputRows], list[OutputRows]]  # of `gate_up_proj`, and of `down_proj`


class MixtureOfExperts:
    """Routes each token, and sums the outputs of those of its experts that this rank keeps."""

    def __init__(self, scope: WeightScope, kind: SparseMoE) -> None:
        weights, local_experts, moe = scope.weights, scope.shard.experts, kind.moe
        self._kind, all_experts = kind, Axis.whole(moe.experts)
        gates = [scope.rows("gate", all_experts)]
        if moe.shared_gate:
            gates.append(scope.rows("shared_expert_gate", Axis.whole(1)))
        self.gates = Linear(weights, gates, scope.hidden, moe.biases)
        bias_name = f"{scope.name}.gate.e_score_correction_bias"
        scales_name = f"{scope.name}.gate.per_expert_scale"
        self.router = MoERouter(
            moe,
            local_experts,
            weights.floats(bias_name, all_experts) if moe.biased_sigmoid else None,
            weights.floats(scales_name, all_experts) if kind.expert_scales else None,
        )

        name, inner = f"{scope.name}.experts", Axis.whole(moe.intermediate_size)
        is_stacked = any(weights.has(f"{name}.gate_up_proj{end}") for end in ("", "_blocks"))
        if kind.transposed and not kind.interleaved and _is_stored_upright(scope, kind):
            kind = dataclasses.replace(kind, transposed=False)
        rows_of = _stacked_rows if is_stacked else _separate_rows
        gate_up, down = zip(*(rows_of(scope, kind, index) for index in local_experts), strict=True)
        for index in all_experts.kept:
            if index not in local_experts:
                weights.skip(f"{name}.{index}")
        bias = moe.biases
        self.gate_up = ExpertLinear(weights, f"{name}.gate_up_proj", gate_up, scope.hidden, bias)
        self.down = ExpertLinear(weights, f"{name}.down_proj", down, inner, bias)
        self.shared = None
        if moe.shared_size:
            self.shared = GatedMLP(scope / kind.shared_name, DenseMLP(), scope.shard.shared)

    def __call__(self, ctx: ForwardContext, x: Tensor, routed_by: Tensor | None = None) -> Tensor:
        """`routed_by` is the router's input, if that is not `x`."""
        kernels, moe, hidden = ctx.kernels, self._kind.moe, x.shape[1]

        routes = Routes(
            experts=ctx.buffer("experts", moe.per_token, torch.int32),
            weights=ctx.buffer("expert weights", moe.per_token, torch.float32),
            order=ctx.buffer("expert order", moe.per_token, torch.int32).view(-1),
            bounds=ctx.workspace.get("expert bounds", 1, len(self.router.own) + 1, torch.int32)[0],
        )
        logits = self.gates(ctx, x if routed_by is None else routed_by, "gates", torch.float32)
        kernels.route(logits, self.router, routes)
        gated = self.gate_up.gated(ctx, x, routes, self._kind)
        outputs = self.down(ctx, gated, routes, "expert outputs")

        shared = self.shared(ctx, x, "shared") if self.shared else None
        update = ctx.buffer("update", hidden)
        kernels.mix_experts(outputs, routes, shared, logits if moe.shared_gate else None, update)
        return update


def _is_stored_upright(scope: WeightScope, kind: SparseMoE) -> bool:
    """Whether stacked experts are [experts, outputs, inputs], as transformers 5 saves them."""
    count, inner, hidden = kind.moe.experts, kind.moe.intermediate_size, scope.hidden.size
    shapes = {"gate_up_proj": (count, 2 * inner, hidden), "down_proj": (count, hidden, inner)}
    return all(scope.weights.has(f"{scope.name}.experts.{n}", s) for n, s in shapes.items())


def _separate_rows(scope: WeightScope, kind: SparseMoE, index: int) -> _ExpertRows:
    own, inner = scope / f"experts.{index}", Axis.whole(kind.moe.intermediate_size)
    gate_up = [own.rows("gate_proj", inner), own.rows("up_proj", inner)]
    return gate_up, [own.rows("down_proj", scope.hidden)]


def _stacked_rows(scope: WeightScope, kind: SparseMoE, index: int) -> _ExpertRows:
    def rows(layer: str, axis: Axis) -> OutputRows:
        expert = Axis.one(kind.moe.experts, index)
        return OutputRows(f"{scope.name}.experts.{layer}", axis, expert, kind.transposed)

    both = range(2 * kind.moe.intermediate_size)
    parts = [both[::2], both[1::2]] if kind.interleaved else [both]
    gate_up = [rows("gate_up_proj", Axis(len(both), part)) for part in parts]
    return gate_up, [rows("down_proj", scope.hidden)]
