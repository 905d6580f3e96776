"""The decoder that most native families run as: an embedding, layers, a norm and a head."""

import copy
from collections.abc import Iterator
from typing import Self

import torch
from torch import Tensor

from llmkit.checkpoint.cache_specs import CacheSpec
from llmkit.checkpoint.families import family_of, layers_of, unused_tensors
from llmkit.checkpoint.lora.spec import EMBEDDING, HEAD
from llmkit.checkpoint.sharding import Axis, Shard
from llmkit.checkpoint.spec import ModelSpec
from llmkit.kernels.interface import Kernels
from llmkit.models.context import ForwardContext
from llmkit.models.layer import Layer
from llmkit.models.layers.common import WeightScope
from llmkit.models.layers.gemma4 import PerLayerEmbedding
from llmkit.models.layers.linear import lora_sites_in
from llmkit.models.layers.pooling import load_pooling_layers
from llmkit.models.layers.rope import rope_table
from llmkit.models.loader.catalog import WeightLoader
from llmkit.models.loader.formats import OutputRows
from llmkit.models.lora import LoraSite
from llmkit.models.vision import load_vision_encoder
from llmkit.util.progress_board import NO_LAYER

_ROPE_DIVISORS = "rope_freqs.weight"  # how GGUF stores Llama 3's scaling: one for each frequency


class Decoder:
    """A rank's part of one pipeline stage of a model. Without a pipeline, it has every layer."""

    invariant = True
    token_ids: Tensor | None = None

    def __init__(self, weights: WeightLoader, spec: ModelSpec, shard: Shard) -> None:
        self.spec, self.shard, family = spec, shard, family_of(spec)
        scope = WeightScope(weights, spec, shard, "model", family.norm_offset)
        if shard.is_first or (shard.is_last and spec.tied_embeddings and not spec.pooling):
            table = _embedding_name(weights, spec)
            self.embedding = weights.matrix([OutputRows(table, shard.vocab)], scope.hidden)
        self.per_layer_embedding = PerLayerEmbedding(scope) if spec.per_layer_size else None
        self.layers = [
            Layer(scope / f"layers.{index}", layer, index)
            for index, layer in layers_of(spec, shard.layers.kept).items()
        ]
        self.cache_specs: list[CacheSpec] = [layer.cache_spec for layer in self.layers]
        if shard.is_last:
            self.norm = scope.norm("norm")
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
        self.vision = load_vision_encoder(weights, spec) if spec.vision and shard.is_first else None
        weights.finish([*unused_tensors(spec), *_not_read_by_stage(spec, shard)])
        self.catalog = weights.catalog

    def rope_tables(self, positions: int) -> list[Tensor]:
        return [rope_table(*rope, positions, self._rope_divisors) for rope in self.spec.ropes]

    def lora_sites(self) -> Iterator[LoraSite]:
        if self.shard.is_first:
            yield self._embedding_site
        if self.per_layer_embedding:
            yield self.per_layer_embedding.projection.site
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
            if images := ctx.images:
                ctx.kernels.gather_rows(images.embeddings, images.sources, residual)
            if self.per_layer_embedding:
                self.per_layer_embedding(ctx, residual)
        else:
            # The residual and the update are sent separately, so that the sum is rounded exactly
            # as it is without a pipeline.
            update = ctx.buffer("update", self.spec.hidden_size)
            ctx.kernels.receive(ctx.batch, residual, update)
        layers = zip(self.layers, ctx.caches, strict=True)
        for index, (layer, cache) in enumerate(layers, self.shard.layers.kept.start):
            ctx.kernels.enter_layer(index)
            _copy_layer_input(ctx, index, residual, update)
            update = layer(ctx, residual, update, cache)
            if ctx.images and index < len(ctx.images.deepstack):
                ctx.kernels.add_rows(ctx.images.deepstack[index], ctx.images.sources, residual)
        ctx.kernels.enter_layer(NO_LAYER)
        _copy_layer_input(ctx, self.spec.num_layers, residual, update)
        if self.shard.is_last:
            self.norm(ctx, residual, update, out)
        else:
            assert update is not None, "every stage has a layer"
            ctx.kernels.send(residual, update)


def _copy_layer_input(
    ctx: ForwardContext, index: int, residual: Tensor, update: Tensor | None
) -> None:
    for layer, out in ctx.layer_inputs:
        if layer == index:
            ctx.kernels.add(residual, update, out)


def _embedding_name(weights: WeightLoader, spec: ModelSpec) -> str:
    """safetensors' `save_model` keeps one name of a tied pair, and that may be the head's."""
    is_head = spec.tied_embeddings and weights.has(f"{HEAD}.weight")
    return HEAD if is_head and not weights.has(f"{EMBEDDING}.weight") else EMBEDDING


def _not_read_by_stage(spec: ModelSpec, shard: Shard) -> Iterator[str]:
    """Patterns of the weights that other stages read, and of the heads that are not used."""
    if layers := [str(i) for i in range(spec.num_layers) if i not in shard.layers.kept]:
        yield rf"^model\.layers\.({'|'.join(layers)})\."
    if not shard.is_first:
        yield r"^(model\.embed_tokens|vision)\."
    if not shard.is_last:
        yield r"^model\.norm\."
    if spec.tied_embeddings or spec.pooling or not shard.is_last:
        yield r"^lm_head\."
    if spec.pooling:
        yield r"^score\.weight" if shard.is_last else r"^(score|dense_modules)\."
