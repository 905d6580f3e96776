"""A mixture of experts. Each rank keeps some whole experts, and a part of the shared expert."""

import torch
from torch import Tensor

from llmkit.checkpoint.sharding import Axis
from llmkit.checkpoint.spec import MoeSpec
from llmkit.checkpoint.sublayers import DenseMLP
from llmkit.kernels.operands import MoERouter, Routes
from llmkit.models.context import ForwardContext
from llmkit.models.layers.common import GatedMLP, WeightScope
from llmkit.models.layers.linear import ExpertLinear, Linear
from llmkit.models.loader.formats import OutputRows


class MixtureOfExperts:
    """Routes each token, and sums the outputs of those of its experts that this rank keeps."""

    def __init__(self, scope: WeightScope, moe: MoeSpec, shared_name: str) -> None:
        weights, local_experts = scope.weights, scope.shard.experts
        self._moe, all_experts = moe, Axis.whole(moe.experts)
        gates = [scope.rows("gate", all_experts)]
        if moe.shared_gate:
            gates.append(scope.rows("shared_expert_gate", Axis.whole(1)))
        self.gates = Linear(weights, gates, scope.hidden)
        bias_name = f"{scope.name}.gate.e_score_correction_bias"
        self.router = MoERouter(
            moe,
            local_experts,
            weights.floats(bias_name, all_experts) if moe.biased_sigmoid else None,
        )

        name, inner = f"{scope.name}.experts", Axis.whole(moe.intermediate_size)
        if weights.has(f"{name}.gate_up_proj"):
            experts = [Axis.one(moe.experts, index) for index in local_experts]
            gate_up = [
                [OutputRows(f"{name}.gate_up_proj", inner.times(2), each)] for each in experts
            ]
            down = [[OutputRows(f"{name}.down_proj", scope.hidden, each)] for each in experts]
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
        self.gate_up = ExpertLinear(weights, f"{name}.gate_up_proj", gate_up, scope.hidden)
        self.down = ExpertLinear(weights, f"{name}.down_proj", down, inner)
        self.shared = None
        if moe.shared_size:
            self.shared = GatedMLP(scope / shared_name, DenseMLP(), scope.shard.shared)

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
        gated = self.gate_up.gated(ctx, x, routes)
        outputs = self.down(ctx, gated, routes, "expert outputs")

        shared = self.shared(ctx, x, "shared") if self.shared else None
        update = ctx.buffer("update", hidden)
        kernels.mix_experts(outputs, routes, shared, logits if moe.shared_gate else None, update)
        return update
