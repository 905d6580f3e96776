"""What Gemma 4 adds to a decoder: experts beside the MLP, and an embedding for each layer."""

import torch
from torch import Tensor

from llmkit.checkpoint.sharding import Axis
from llmkit.checkpoint.sublayers import SparseMoE
from llmkit.models.context import ForwardContext
from llmkit.models.layers.common import RMSNorm, WeightScope
from llmkit.models.layers.linear import Linear
from llmkit.models.layers.moe import MixtureOfExperts

_INPUTS = "per-layer inputs"  # a buffer that lasts through the pass
_SUM_SCALE = 2**-0.5  # keeps the variance of a sum of two terms


class ParallelExperts:
    """Experts that read the same residual stream as a layer's dense MLP, through other norms."""

    def __init__(self, scope: WeightScope, kind: SparseMoE) -> None:
        self.experts = MixtureOfExperts(scope / "mlp", kind)
        scale = scope.weights.floats(f"{scope.name}.mlp.gate.scale", scope.hidden)
        self.router_norm = RMSNorm(scale * scope.hidden.size**-0.5, scope.spec.norm_eps)
        self.input_norm = scope.norm("pre_feedforward_layernorm_2")
        self.dense_norm = scope.norm("post_feedforward_layernorm_1")
        self.output_norm = scope.norm("post_feedforward_layernorm_2")

    def __call__(self, ctx: ForwardContext, residual: Tensor, dense: Tensor) -> Tensor:
        """Return the sum of both outputs. `dense` is the MLP's, already summed over the ranks."""
        total, other = (ctx.buffer(name, dense.shape[1]) for name in ("both outputs", "routed"))
        self.dense_norm(ctx, dense, None, total)
        routed_by = self.router_norm(ctx, residual, None, other)
        sparse = self.experts(ctx, self.input_norm(ctx, residual, None), routed_by)
        ctx.kernels.all_reduce(sparse)
        ctx.kernels.add(total, self.output_norm(ctx, sparse, None, other), total)
        return total


class PerLayerEmbedding:
    """Gives each token a vector for every layer, from a table and from its usual embedding."""

    def __init__(self, scope: WeightScope) -> None:
        spec, weights, size = scope.spec, scope.weights, scope.spec.per_layer_size
        width, self._first_token = Axis.whole(spec.num_layers * size), scope.shard.vocab.kept.start
        rows = [scope.rows("embed_tokens_per_layer", part) for part in _table_rows(scope)]
        self.table = weights.matrix(rows, width)
        self.projection = Linear(
            weights, [scope.rows("per_layer_model_projection", width)], scope.hidden
        )
        # The model divides the projection by sqrt(hidden_size), which only the norm's eps notices.
        weight = (scope / "per_layer_projection_norm").norm_weight(size)
        self.norm = RMSNorm(weight * _SUM_SCALE, spec.norm_eps * spec.hidden_size)
        rounded = torch.tensor(size**0.5, dtype=getattr(torch, spec.dtype), device="cpu").item()
        self._table_scale = rounded * _SUM_SCALE

    def __call__(self, ctx: ForwardContext, embedded: Tensor) -> None:
        kernels, by_layer = ctx.kernels, (-1, len(self.norm.weight))
        projected = self.projection(ctx, embedded, "per-layer terms")
        inputs = ctx.buffer(_INPUTS, projected.shape[1])
        self.norm(ctx, projected.view(by_layer), None, inputs.view(by_layer))
        kernels.embed(self.table, self._first_token, ctx.batch, looked_up := projected)
        kernels.all_reduce(looked_up)
        kernels.scale(looked_up, self._table_scale)
        kernels.add(inputs, looked_up, inputs)


def _table_rows(scope: WeightScope) -> list[Axis]:
    """This rank's tokens, in which the padding token takes the place of the image token."""
    (size, kept), vision = scope.shard.vocab, scope.spec.vision
    if not (vision and (token := vision.image_token) in kept):
        return [scope.shard.vocab]
    before, after = Axis(size, range(kept.start, token)), Axis(size, range(token + 1, kept.stop))
    return [part for part in (before, Axis.one(size, vision.pad_token), after) if part.kept]


class PerLayerGate:
    """Adds a layer's vector from `PerLayerEmbedding`, gated by the hidden state."""

    def __init__(self, scope: WeightScope, index: int) -> None:
        spec, weights = scope.spec, scope.weights
        inner = Axis.whole(spec.per_layer_size)
        self._columns = Axis.one(spec.num_layers, index).times(inner.size)
        self.gate = Linear(weights, [scope.rows("per_layer_input_gate", inner)], scope.hidden)
        self.output = Linear(weights, [scope.rows("per_layer_projection", scope.hidden)], inner)
        self.norm = scope.norm("post_per_layer_input_norm")

    def __call__(self, ctx: ForwardContext, residual: Tensor, update: Tensor) -> Tensor:
        """Add `update` to the residual stream, and return the next one."""
        ctx.kernels.add(residual, update, residual)
        own = ctx.buffer(_INPUTS, self._columns.size)[:, self._columns.part]
        gated = ctx.buffer("gated", own.shape[1])
        ctx.kernels.gelu_mul(self.gate(ctx, residual, "gate"), own, gated)
        return self.norm(ctx, self.output(ctx, gated, "update"), None, update)
