"""The encoder that BERT and its relatives run as: three embeddings, and post-norm layers."""

import copy
from collections.abc import Iterator
from typing import Self

from torch import Tensor

from llmkit.checkpoint.cache_specs import CacheSpec
from llmkit.checkpoint.families import family_of
from llmkit.checkpoint.sharding import Axis, Shard
from llmkit.checkpoint.spec import Activation, ModelSpec
from llmkit.models.context import ForwardContext
from llmkit.models.layers.common import LayerNorm, WeightScope
from llmkit.models.layers.linear import Linear, lora_sites_in
from llmkit.models.layers.pooling import load_pooling_layers
from llmkit.models.loader.catalog import WeightLoader
from llmkit.models.lora import LoraSite
from llmkit.util.progress_board import NO_LAYER


def _layer_norm(scope: WeightScope) -> LayerNorm:
    return LayerNorm(scope / "LayerNorm", scope.spec.hidden_size, scope.spec.norm_eps)


class EncoderLayer:
    """`x = norm(x + attention(x))`, then `x = norm(x + mlp(x))`."""

    def __init__(self, scope: WeightScope, activation: Activation) -> None:
        hidden, inner = scope.hidden, Axis.whole(scope.spec.intermediate_size)

        def linear(inputs: Axis, outputs: Axis, *names: str) -> Linear:
            parts = [scope.rows(name, outputs) for name in names]
            return Linear(scope.weights, parts, inputs, bias=True)

        self.heads, self.activation = scope.spec.num_heads, activation
        projections = (f"attention.self.{name}" for name in ("query", "key", "value"))
        self.qkv = linear(hidden, hidden, *projections)
        self.output = linear(hidden, hidden, "attention.output.dense")
        self.attention_norm = _layer_norm(scope / "attention.output")
        self.up = linear(hidden, inner, "intermediate.dense")
        self.down = linear(inner, hidden, "output.dense")
        self.mlp_norm = _layer_norm(scope / "output")

    def __call__(self, ctx: ForwardContext, x: Tensor) -> None:
        mixed = ctx.buffer("mixed", x.shape[1])
        ctx.kernels.encoder_attention(self.qkv(ctx, x, "qkv"), ctx.batch, self.heads, mixed)
        self.attention_norm(ctx.kernels, x, self.output(ctx, mixed, "update"))
        ctx.kernels.activate(inner := self.up(ctx, x, "inner"), self.activation)
        self.mlp_norm(ctx.kernels, x, self.down(ctx, inner, "update"))


class Encoder:
    """A whole encoder. It has one rank, and keeps nothing between steps."""

    invariant = True

    def __init__(self, weights: WeightLoader, spec: ModelSpec, shard: Shard) -> None:
        assert spec.encoder
        self.spec, self.shard, encoder = spec, shard, spec.encoder
        self.cache_specs: list[CacheSpec] = []
        scope = WeightScope(weights, spec, shard, "embeddings")

        def table(name: str, rows: int) -> Tensor:
            return weights.floats(f"embeddings.{name}.weight", Axis.whole(rows), scope.hidden)

        self.words = weights.matrix([scope.rows("word_embeddings", shard.vocab)], scope.hidden)
        self.token_types = table("token_type_embeddings", encoder.token_types)
        self.positions = table("position_embeddings", encoder.first_position + spec.max_positions)
        self.norm = _layer_norm(scope)
        layers = WeightScope(weights, spec, shard, "encoder.layer")
        self.layers = [
            EncoderLayer(layers / str(index), encoder.activation)
            for index in range(spec.num_layers)
        ]
        self.pooling_layers = load_pooling_layers(weights, spec)
        weights.finish(family_of(spec).unused_tensors(spec))
        self.catalog = weights.catalog

    def rope_tables(self, positions: int) -> list[Tensor]:
        return []

    def lora_sites(self) -> Iterator[LoraSite]:
        for layer in self.layers:
            yield from lora_sites_in(layer)

    def one_layer_of_each_kind(self) -> Self:
        """Return a shallow model that still calls every kernel, with the same shapes."""
        short = copy.copy(self)
        short.layers = self.layers[:1]
        return short

    def __call__(self, ctx: ForwardContext, out: Tensor) -> None:
        """Write each token's final hidden state to `out`."""
        assert ctx.embedding_ids
        ctx.kernels.embed(self.words, 0, ctx.batch, out)
        ctx.kernels.add_rows(self.token_types, ctx.embedding_ids.token_types, out)
        ctx.kernels.add_rows(self.positions, ctx.embedding_ids.positions, out)
        self.norm(ctx.kernels, out)
        for index, layer in enumerate(self.layers):
            ctx.kernels.enter_layer(index)
            layer(ctx, out)
        ctx.kernels.enter_layer(NO_LAYER)
