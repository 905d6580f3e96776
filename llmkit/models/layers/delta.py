"""The gated delta net: a short convolution, then a recurrence over one matrix for each head."""

import torch
from torch import Tensor

from llmkit.checkpoint.sharding import Axis
from llmkit.checkpoint.spec import DeltaSpec
from llmkit.kernels.operands import States
from llmkit.models.context import ForwardContext
from llmkit.models.layers.common import WeightScope
from llmkit.models.layers.linear import Linear


class GatedDeltaNet:
    """Linear attention by the gated delta rule, over this rank's heads."""

    def __init__(self, scope: WeightScope, delta: DeltaSpec) -> None:
        weights, heads = scope.weights, scope.shard.delta_heads
        value_heads = heads.times(delta.value_heads // delta.key_heads)
        keys, values = heads.times(delta.key_dim), value_heads.times(delta.value_dim)
        channels = Axis.joined(keys, keys, values)
        self._eps = scope.spec.norm_eps

        self.qkv = Linear(
            weights, [scope.rows("in_proj_qkv", part) for part in channels], scope.hidden
        )
        self.gate = Linear(weights, [scope.rows("in_proj_z", values)], scope.hidden)
        rates = [scope.rows(name, value_heads) for name in ("in_proj_b", "in_proj_a")]
        self.rates = Linear(weights, rates, scope.hidden)
        self.output = Linear(weights, [scope.rows("out_proj", scope.hidden)], values)

        tap_axes = Axis.whole(1), Axis.whole(delta.conv_width)
        taps = [weights.floats(f"{scope.name}.conv1d.weight", part, *tap_axes) for part in channels]
        self.taps = torch.cat(taps)[:, 0].T.contiguous()
        a_log, dt_bias = (
            weights.floats(f"{scope.name}.{n}", value_heads) for n in ("A_log", "dt_bias")
        )
        self.decays = torch.stack([a_log.exp(), dt_bias])
        self.norm = weights.floats(f"{scope.name}.norm.weight", Axis.whole(delta.value_dim))

    def __call__(self, ctx: ForwardContext, x: Tensor, states: States) -> Tensor:
        kernels = ctx.kernels
        qkv, mixed = (
            ctx.buffer("convolved", self.qkv.outputs),
            ctx.buffer("mixed", self.gate.outputs),
        )
        kernels.convolve(self.qkv(ctx, x, "qkv"), self.taps, ctx.batch, states, qkv)
        rates = self.rates(ctx, x, "rates", torch.float32)
        kernels.delta_rule(qkv, rates, self.decays, ctx.batch, states, mixed)
        kernels.gated_norm(self.gate(ctx, x, "gate"), self.norm, self._eps, mixed)
        return self.output(ctx, mixed, "update")
