"""A mixture of experts. Each rank keeps some experts whole, and its share of the shared one."""

import torch
from torch import Tensor

from llmkit.checkpoint.sharding import Axis
from llmkit.checkpoint.spec import MoeSpec
from llmkit.kernels.interface import MoERouter, Routes
from llmkit.models.context import ForwardContext
from llmkit.models.layers.common import GatedMLP, WeightScope, project
from llmkit.models.loader.weights import OutputRows


class MixtureOfExperts:
    def __init__(self, site: WeightScope, moe: MoeSpec, shared_name: str) -> None:
        weights, own = site.weights, site.shard.experts
        self._moe, every = moe, Axis.whole(moe.experts)
        gates = [site.rows("gate", every)]
        if moe.shared_gate:
            gates.append(site.rows("shared_expert_gate", Axis.whole(1)))
        self.gates = weights.matrix(gates, site.hidden)
        bias_name = f"{site.name}.gate.e_score_correction_bias"
        self.router = MoERouter(
            moe, own, weights.floats(bias_name, every) if moe.biased_sigmoid else None
        )

        name, inner = f"{site.name}.experts", Axis.whole(moe.intermediate_size)
        if f"{name}.gate_up_proj" in weights.source:
            experts = [Axis.one(moe.experts, index) for index in own]
            gate_up = [
                [OutputRows(f"{name}.gate_up_proj", inner.times(2), each)] for each in experts
            ]
            down = [[OutputRows(f"{name}.down_proj", site.hidden, each)] for each in experts]
        else:
            names = [f"{name}.{index}" for index in own]
            gate_up = [
                [OutputRows(f"{n}.gate_proj", inner), OutputRows(f"{n}.up_proj", inner)]
                for n in names
            ]
            down = [[OutputRows(f"{n}.down_proj", site.hidden)] for n in names]
            for index in every.kept:
                if index not in own:
                    weights.source.skip_name(f"{name}.{index}")
        self.gate_up = weights.experts(f"{name}.gate_up_proj", gate_up, site.hidden)
        self.down = weights.experts(f"{name}.down_proj", down, inner)
        self.shared = GatedMLP(site / shared_name, site.shard.shared) if moe.shared_size else None

    def __call__(self, run: ForwardContext, x: Tensor) -> Tensor:
        kernels, moe, hidden = run.kernels, self._moe, x.shape[1]

        def for_each_choice(name: str, width: int, dtype: torch.dtype | None = None) -> Tensor:
            return run.buffer(name, moe.per_token * width, dtype).view(-1, width)

        routes = Routes(
            experts=run.buffer("experts", moe.per_token, torch.int32),
            weights=run.buffer("expert weights", moe.per_token, torch.float32),
            order=run.buffer("expert order", moe.per_token, torch.int32).view(-1),
            bounds=run.workspace.get("expert bounds", 1, self.down.count + 1, torch.int32)[0],
        )
        logits = project(run, x, self.gates, "gates", torch.float32)
        kernels.route(logits, self.router, routes)
        gate_up = for_each_choice("expert gate_up", self.gate_up.outputs)
        gated = for_each_choice("expert gated", moe.intermediate_size)
        outputs = for_each_choice("expert outputs", hidden)
        kernels.expert_linear(x, self.gate_up, routes, gate_up)
        kernels.silu_mul(gate_up, gated)
        kernels.expert_linear(gated, self.down, routes, outputs)

        shared = self.shared(run, x, "shared") if self.shared else None
        update = run.buffer("update", hidden)
        kernels.mix_experts(outputs, routes, shared, logits if moe.shared_gate else None, update)
        return update
