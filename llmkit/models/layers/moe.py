"""A mixture of experts. Each rank keeps some whole experts, and a part of the shared expert."""

import torch
from torch import Tensor

from llmkit.checkpoint.sharding import Axis
from llmkit.checkpoint.sublayers import DenseMLP, SparseMoE
from llmkit.kernels.operands import MoERouter, Routes
from llmkit.models.context import ForwardContext
from llmkit.models.layers.common import GatedMLP, WeightScope
from llmkit.models.layers.linear import ExpertLinear, Linear
from llmkit.models.loader.formats import OutputRows


class MixtureOfExperts:
    """Routes each token, and sums the outputs of those of its experts that this rank keeps."""

    def __init__(self, scope: WeightScope, kind: SparseMoE) -> None:
        weights, local_experts, moe = scope.weights, scope.shard.experts, kind.moe
        self._moe, all_experts = moe, Axis.whole(moe.experts)
        gates = [scope.rows("gate", all_experts)]
        if moe.shared_gate:
            gates.append(scope.rows("shared_expert_gate", Axis.whole(1)))
        self.gates = Linear(weights, gates, scope.hidden, moe.biases)
        bias_name = f"{scope.name}.gate.e_score_correction_bias"
        self.router = MoERouter(
            moe,
            local_experts,
            weights.floats(bias_name, all_experts) if moe.biased_sigmoid else None,
        )

        name, inner = f"{scope.name}.experts", Axis.whole(moe.intermediate_size)
        if weights.has(f"{name}.gate_up_proj") or weights.has(f"{name}.gate_up_proj_blocks"):
            experts, both = (
                [Axis.one(moe.experts, index) for index in local_experts],
                inner.times(2),
            )
            axes, is_transposed = [both], kind.interleaved
            if kind.interleaved:
                axes = [Axis(both.size, both.kept[first::2]) for first in (0, 1)]
            gate_up = [
                [OutputRows(f"{name}.gate_up_proj", axis, each, is_transposed) for axis in axes]
                for each in experts
            ]
            down = [
                [OutputRows(f"{name}.down_proj", scope.hidden, each, is_transposed)]
                for each in experts
            ]
        else:
            names = [f"{name}.{index}" for index in local_experts]
            gate_up = [
                [OutputRows(f"{n}.gate_proj", inner), OutputRows(f"{n}.up_proj", inner)]
                for n in names
            ]
            down = [[OutputRows(f"{n}.down_proj", scope.hidden)] for n in names]
            for index in all_experts.kept:
                if index not in local_experts:
                    weights.skip(f"{name}.{index}")
        self.gate_up = ExpertLinear(
            weights, f"{name}.gate_up_proj", gate_up, scope.hidden, moe.biases
        )
        self.down = ExpertLinear(weights, f"{name}.down_proj", down, inner, moe.biases)
        self.shared = None
        if moe.shared_size:
            self.shared = GatedMLP(scope / kind.shared_name, DenseMLP(), scope.shard.shared)

    def __call__(self, ctx: ForwardContext, x: Tensor) -> Tensor:
        kernels, moe, hidden = ctx.kernels, self._moe, x.shape[1]

        routes = Routes(
            experts=ctx.buffer("experts", moe.per_token, torch.int32),
            weights=ctx.buffer("expert weights", moe.per_token, torch.float32),
            order=ctx.buffer("expert order", moe.per_token, torch.int32).view(-1),
            bounds=ctx.workspace.get("expert bounds", 1, len(self.router.own) + 1, torch.int32)[0],
        )
        logits = self.gates(ctx, x, "gates", torch.float32)
        kernels.route(logits, self.router, routes)
        gated = self.gate_up.gated(ctx, x, routes, moe.clamp)
        outputs = self.down(ctx, gated, routes, "expert outputs")

        shared = self.shared(ctx, x, "shared") if self.shared else None
        update = ctx.buffer("update", hidden)
        kernels.mix_experts(outputs, routes, shared, logits if moe.shared_gate else None, update)
        return update
