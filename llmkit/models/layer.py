"""One layer of a decoder, built from its family's description."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from llmkit.checkpoint.families import family_of
from llmkit.checkpoint.sharding import Axis
from llmkit.checkpoint.sublayers import (
    DenseMLP,
    LatentAttention,
    LayerSpec,
    LinearAttention,
    SelfAttention,
    SparseMoE,
)
from llmkit.models.caches import Cache
from llmkit.models.context import ForwardContext
from llmkit.models.layers.attention import Attention
from llmkit.models.layers.common import GatedMLP, RMSNorm, WeightScope
from llmkit.models.layers.delta import GatedDeltaNet
from llmkit.models.layers.gemma4 import ParallelExperts, PerLayerGate
from llmkit.models.layers.latent import MultiHeadLatentAttention
from llmkit.models.layers.moe import MixtureOfExperts


class Mixer(Protocol):
    """The sublayer that mixes information across positions: attention or a delta net.

    Like an MLP, it returns this rank's partial output, which the layer then all-reduces.
    """

    def __call__(self, ctx: ForwardContext, x: Tensor, cache: Any, /) -> Tensor: ...


class Layer:
    """A pre-norm decoder layer. It leaves its last addition to the next layer's norm."""

    def __init__(self, scope: WeightScope, layer: LayerSpec, index: int) -> None:
        self.cache_spec = layer.mixer.cache_spec(scope.spec, scope.shard, index)
        self.mixer = _build_mixer(scope, layer, index)
        self.mlp = _build_mlp(scope, layer)
        self.mixer_norm = scope.norm("input_layernorm")
        self.mlp_norm = scope.norm("post_attention_layernorm")
        self.mixer_post_norm = self.mlp_post_norm = None
        if family_of(scope.spec).post_norms:
            # In these families, `post_attention_layernorm` normalises the mixer's output.
            self.mixer_post_norm = self.mlp_norm
            self.mlp_norm = scope.norm("pre_feedforward_layernorm")
            self.mlp_post_norm = scope.norm("post_feedforward_layernorm")
        self.experts = layer.parallel_experts and ParallelExperts(scope, layer.parallel_experts)
        self.per_layer_gate = layer.per_layer_input and PerLayerGate(scope, index)
        self._update_scale, self._scalar = scope.spec.residual_scale, 1.0
        if layer.has_scalar and scope.weights.has(name := f"{scope.name}.layer_scalar"):
            self._scalar = scope.weights.floats(name, Axis.whole(1)).item()

    def __call__(
        self, ctx: ForwardContext, residual: Tensor, update: Tensor | None, cache: Cache
    ) -> Tensor:
        kernels = ctx.kernels
        kernels.all_reduce(update := self.mixer(ctx, self.mixer_norm(ctx, residual, update), cache))
        update = self._finish(ctx, update, self.mixer_post_norm)
        kernels.all_reduce(update := self.mlp(ctx, self.mlp_norm(ctx, residual, update)))
        if self.experts:
            update = self.experts(ctx, residual, update)
        update = self._finish(ctx, update, self.mlp_post_norm)
        if self.per_layer_gate:
            update = self.per_layer_gate(ctx, residual, update)
        if self._scalar != 1:
            kernels.scale(residual, self._scalar)
            kernels.scale(update, self._scalar)
        return update

    def _finish(self, ctx: ForwardContext, update: Tensor, post_norm: RMSNorm | None) -> Tensor:
        """Turn a sublayer's output into what the residual stream gains."""
        if post_norm:
            update = post_norm(ctx, update, None, ctx.buffer("post normed", update.shape[1]))
        if self._update_scale != 1:
            ctx.kernels.scale(update, self._update_scale)
        return update


def _build_mixer(scope: WeightScope, layer: LayerSpec, index: int) -> Mixer:
    match layer.mixer:
        case SelfAttention():
            return Attention(scope / "self_attn", layer.mixer, index)
        case LatentAttention(latent):
            return MultiHeadLatentAttention(scope / "self_attn", latent)
        case LinearAttention(delta):
            return GatedDeltaNet(scope / "linear_attn", delta)


def _build_mlp(scope: WeightScope, layer: LayerSpec) -> Callable[[ForwardContext, Tensor], Tensor]:
    match layer.mlp:
        case DenseMLP():
            return GatedMLP(scope / "mlp", layer.mlp, scope.shard.intermediate)
        case SparseMoE():
            return MixtureOfExperts(scope / "mlp", layer.mlp)
