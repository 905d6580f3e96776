"""The decoder that most native families run as: an embedding, layers, a norm and a head."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from llmkit.checkpoint.cache_specs import CacheSpec
from llmkit.checkpoint.families import family_of, layers_of
from llmkit.checkpoint.lora.spec import EMBEDDING, HEAD
from llmkit.checkpoint.sharding import Axis, Shard
from llmkit.checkpoint.spec import ModelSpec
from llmkit.checkpoint.sublayers import (
    DenseMLP,
    LayerSpec,
    LinearAttention,
    SelfAttention,
    SparseMoE,
)
from llmkit.kernels.interface import Kernels
from llmkit.models.caches import Cache
from llmkit.models.context import ForwardContext
from llmkit.models.layers.common import Attention, GatedMLP, RMSNorm, WeightScope
from llmkit.models.layers.delta import GatedDeltaNet
from llmkit.models.layers.linear import lora_sites_in
from llmkit.models.layers.moe import MixtureOfExperts
from llmkit.models.layers.pooling import load_pooling_layers
from llmkit.models.layers.rope import rope_table
from llmkit.models.loader.catalog import WeightLoader
from llmkit.models.loader.formats import OutputRows
from llmkit.models.lora import LoraSite
from llmkit.util.progress_board import NO_LAYER

_ROPE_DIVISORS = "rope_freqs.weight"  # how GGUF stores Llama 3's scaling: one for each frequency


class Mixer(Protocol):
    """The sublayer that mixes information across positions: attention or a delta net.

    Like an MLP, it returns this rank's partial output, which the layer then all-reduces.
    """

    def __call__(self, ctx: ForwardContext, x: Tensor, cache: Any, /) -> Tensor: ...


class Layer:
    """A pre-norm decoder layer, built from the family's description of it."""

    def __init__(self, scope: WeightScope, layer: LayerSpec, index: int) -> None:
        self.cache_spec = layer.mixer.cache_spec(scope.spec, scope.shard, index)
        self.mixer = _build_mixer(scope, layer, index)
        self.mlp = _build_mlp(scope, layer)
        self.mixer_norm = RMSNorm(scope / "input_layernorm")
        self.mlp_norm = RMSNorm(scope / "post_attention_layernorm")
        self.mixer_post_norm = self.mlp_post_norm = None
        if family_of(scope.spec).post_norms:
            # In these families, `post_attention_layernorm` normalises the mixer's output.
            self.mixer_post_norm = self.mlp_norm
            self.mlp_norm = RMSNorm(scope / "pre_feedforward_layernorm")
            self.mlp_post_norm = RMSNorm(scope / "post_feedforward_layernorm")
        self._scale = scope.spec.residual_scale

    def __call__(
        self, ctx: ForwardContext, residual: Tensor, update: Tensor | None, cache: Cache
    ) -> Tensor:
        update = self.mixer(ctx, self.mixer_norm(ctx, residual, update), cache)
        update = self._finish(ctx, update, self.mixer_post_norm)
        update = self.mlp(ctx, self.mlp_norm(ctx, residual, update))
        return self._finish(ctx, update, self.mlp_post_norm)

    def _finish(self, ctx: ForwardContext, update: Tensor, post_norm: RMSNorm | None) -> Tensor:
        """Turn this rank's partial output of a sublayer into what the residual stream gains."""
        ctx.kernels.all_reduce(update)
        if post_norm:
            update = post_norm(ctx, update, None, ctx.buffer("post normed", update.shape[1]))
        if self._scale != 1:
            ctx.kernels.scale(update, self._scale)
        return update


class Decoder:
    """A rank's part of one pipeline stage of a model. Without a pipeline, it has every layer."""

    invariant = True

    def __init__(self, weights: WeightLoader, spec: ModelSpec, shard: Shard) -> None:
        self.spec, self.shard, family = spec, shard, family_of(spec)
        scope = WeightScope(weights, spec, shard, "model", family.norm_offset)
        if shard.is_first or (shard.is_last and spec.tied_embeddings and not spec.pooling):
            table = _embedding_name(weights, spec)
            self.embedding = weights.matrix([OutputRows(table, shard.vocab)], scope.hidden)
        self.layers = [
            Layer(scope / f"layers.{index}", layer, index)
            for index, layer in layers_of(spec, shard.layers.kept).items()
        ]
        self.cache_specs: list[CacheSpec] = [layer.cache_spec for layer in self.layers]
        if shard.is_last:
            self.norm = RMSNorm(scope / "norm")
            if spec.pooling:
                self.pooling_layers = load_pooling_layers(weights, spec)
            elif spec.tied_embeddings:
                self.head = self.embedding
            else:
                self.head = weights.matrix([OutputRows(HEAD, shard.vocab)], scope.hidden)
        # Tied weights are one matrix, but an adapter changes the embedding and the head separately.
        self._embedding_site = LoraSite([OutputRows(EMBEDDING, scope.hidden)], shard.vocab)
        self.head_site = LoraSite([OutputRows(HEAD, shard.vocab)], scope.hidden)
        # Gemma was trained with its scale rounded to the weights' type.
        dtype = getattr(torch, spec.dtype)
        self._embedding_scale = torch.tensor(spec.embedding_scale, dtype=dtype, device="cpu").item()
        self._rope_divisors = None
        if weights.has(_ROPE_DIVISORS):
            pairs = Axis.whole(int(spec.head_dim * spec.rope.share) // 2)
            self._rope_divisors = weights.floats(_ROPE_DIVISORS, pairs)
        weights.finish([*family.unused_tensors(spec), *_not_read_by_stage(spec, shard)])
        self.catalog = weights.catalog

    def rope_tables(self, positions: int) -> list[Tensor]:
        ropes, head_dim = filter(None, (self.spec.rope, self.spec.window_rope)), self.spec.head_dim
        return [rope_table(rope, head_dim, positions, self._rope_divisors) for rope in ropes]

    def lora_sites(self) -> Iterator[LoraSite]:
        if self.shard.is_first:
            yield self._embedding_site
        for layer in self.layers:
            yield from lora_sites_in(layer)
        if self.shard.is_last and not self.spec.pooling:
            yield self.head_site

    def adjust_logits(self, kernels: Kernels, logits: Tensor) -> None:
        if self.spec.logit_scale != 1 or self.spec.logit_cap:
            kernels.scale(logits, self.spec.logit_scale, self.spec.logit_cap)

    def one_layer_of_each_kind(self) -> Self:
        """Return a shallow model that still calls every kernel, with the same shapes."""
        short = copy.copy(self)
        kinds = {(layer.cache_spec, type(layer.mlp)): layer for layer in self.layers}
        short.layers = list(kinds.values())
        short.cache_specs = [layer.cache_spec for layer in short.layers]
        return short

    def __call__(self, ctx: ForwardContext, out: Tensor) -> None:
        """Write each token's final hidden state to `out`, or send it on to the next stage."""
        residual, update = ctx.buffer("residual", self.spec.hidden_size), None
        if self.shard.is_first:
            ctx.kernels.embed(self.embedding, self.shard.vocab.kept.start, ctx.batch, residual)
            if ctx.lora:
                ctx.lora.add_to_embedding(self._embedding_site, ctx.batch, residual)
            ctx.kernels.all_reduce(residual)
            if self._embedding_scale != 1:
                ctx.kernels.scale(residual, self._embedding_scale)
        else:
            # The residual and the update are sent separately, so that the sum is rounded exactly
            # as it is without a pipeline.
            update = ctx.buffer("update", self.spec.hidden_size)
            ctx.kernels.receive(ctx.batch, residual, update)
        layers = zip(self.layers, ctx.caches, strict=True)
        for index, (layer, cache) in enumerate(layers, self.shard.layers.kept.start):
            ctx.kernels.enter_layer(index)
            update = layer(ctx, residual, update, cache)
        ctx.kernels.enter_layer(NO_LAYER)
        if self.shard.is_last:
            self.norm(ctx, residual, update, out)
        else:
            assert update is not None, "every stage has a layer"
            ctx.kernels.send(residual, update)


def _embedding_name(weights: WeightLoader, spec: ModelSpec) -> str:
    """safetensors' `save_model` keeps one name of a tied pair, and that may be the head's."""
    is_head = spec.tied_embeddings and weights.has(f"{HEAD}.weight")
    return HEAD if is_head and not weights.has(f"{EMBEDDING}.weight") else EMBEDDING


def _build_mixer(scope: WeightScope, layer: LayerSpec, index: int) -> Mixer:
    match layer.mixer:
        case SelfAttention():
            return Attention(scope / "self_attn", layer.mixer, index)
        case LinearAttention(delta):
            return GatedDeltaNet(scope / "linear_attn", delta)


def _build_mlp(scope: WeightScope, layer: LayerSpec) -> Callable[[ForwardContext, Tensor], Tensor]:
    match layer.mlp:
        case DenseMLP():
            return GatedMLP(scope / "mlp", layer.mlp, scope.shard.intermediate)
        case SparseMoE():
            return MixtureOfExperts(scope / "mlp", layer.mlp)


def _not_read_by_stage(spec: ModelSpec, shard: Shard) -> Iterator[str]:
    """Patterns of the weights that other stages read, and of the heads that are not used."""
    if layers := [str(i) for i in range(spec.num_layers) if i not in shard.layers.kept]:
        yield rf"^model\.layers\.({'|'.join(layers)})\."
    if not shard.is_first:
        yield r"^model\.embed_tokens\."
    if not shard.is_last:
        yield r"^model\.norm\."
    if spec.tied_embeddings or spec.pooling or not shard.is_last:
        yield r"^lm_head\."
    if spec.pooling:
        yield r"^score\.weight" if shard.is_last else r"^(score|dense_modules)\."
