"""Draft heads: one layer that predicts a request's next token from its last one and a feature.

A feature is derived from the target model's hidden states at the position before that token. When
the head drafts several tokens, its own output is the next feature.

A head's cache entry is stored at its token's position. So it depends on no later token, and can be
in the target's blocks and prefix cache. Position 0 has no feature, and attention skips it.
"""

import dataclasses
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from llmkit.checkpoint.cache_specs import CacheSpec
from llmkit.checkpoint.families import family_of, layers_of
from llmkit.checkpoint.lora.spec import EMBEDDING, HEAD
from llmkit.checkpoint.sharding import Axis, Shard, split_range
from llmkit.checkpoint.spec import HeadSpec, ModelSpec
from llmkit.checkpoint.sublayers import DenseMLP, SelfAttention
from llmkit.errors import ModelError
from llmkit.kernels.interface import Kernels
from llmkit.kernels.operands import KVCache, Matrix
from llmkit.models.context import ForwardContext
from llmkit.models.decoder import Decoder
from llmkit.models.layer import Layer
from llmkit.models.layers.attention import Attention
from llmkit.models.layers.common import GatedMLP, RMSNorm, WeightScope
from llmkit.models.layers.latent import MultiHeadLatentAttention
from llmkit.models.layers.linear import Linear
from llmkit.models.layers.rope import rope_table
from llmkit.models.loader.catalog import WeightLoader
from llmkit.models.loader.formats import OutputRows


class DraftHead(ABC):
    """A rank's part of a draft head. As a `GeneratingModel`, it drafts one token for each row."""

    invariant = True
    embedding: Matrix
    head: Matrix
    token_ids: Tensor | None = None
    features: Tensor  # a row for each row of a pass, which replaces them with the next ones

    def __init__(self, weights: WeightLoader, spec: ModelSpec, shard: Shard, own: HeadSpec) -> None:
        self.spec, self.shard, self.catalog, self._own = spec, shard, weights.catalog, own
        self._first_token = shard.vocab.kept.start
        self.cache_specs: list[CacheSpec] = [layers_of(spec)[0].mixer.cache_spec(spec, shard, 0)]
        self._scope = WeightScope(weights, spec, shard, own.layer, family_of(spec).norm_offset)

    def tie(self, target: Decoder) -> None:
        """Use the target's embedding and LM head, where this head has none."""
        if not self._own.has_embedding:
            self.embedding = target.embedding
        if not self._own.vocab_size:
            self.head = target.head

    def rope_tables(self, positions: int) -> list[Tensor]:
        return [rope_table(*rope, positions) for rope in self.spec.ropes]

    def adjust_logits(self, kernels: Kernels, logits: Tensor) -> None:  # noqa: B027
        pass

    def layer_inputs(self, ctx: ForwardContext) -> Sequence[tuple[int, Tensor]]:
        """What the target's pass must copy for `extract`. See `ForwardContext.layer_inputs`."""
        return ()

    def extract(self, ctx: ForwardContext, hidden: Tensor, out: Tensor) -> None:
        """Write the features of the rows of a target's pass, whose final states are `hidden`."""
        ctx.kernels.add(hidden, None, out)

    @abstractmethod
    def write_cache(self, ctx: ForwardContext, features: Tensor) -> None:
        """Store the rows' keys and values. The rest of the layer only matters for drafting."""

    @abstractmethod
    def __call__(self, ctx: ForwardContext, out: Tensor) -> None: ...

    def _norm(self, name: str, size: int = 0) -> RMSNorm:
        scope = dataclasses.replace(self._scope, name=name)
        return RMSNorm(scope.norm_weight(size or self.spec.hidden_size), self.spec.norm_eps)

    def _embed_beside(self, ctx: ForwardContext, norm: RMSNorm, normed_features: Tensor) -> Tensor:
        """Return each row's normalised embedding, followed by its feature."""
        size = self.spec.hidden_size
        embedded, both = ctx.buffer("embedded", size), ctx.buffer("embedded and feature", 2 * size)
        ctx.kernels.add(normed_features, None, both[:, size:])
        ctx.kernels.embed(self.embedding, self._first_token, ctx.batch, embedded)
        ctx.kernels.all_reduce(embedded)
        ctx.kernels.add(norm(ctx, embedded, None), None, both[:, :size])
        return both

    def _cache(self, ctx: ForwardContext) -> KVCache:
        return dataclasses.replace(cast(KVCache, ctx.caches[0]), first_position=1)


class MtpHead(DraftHead):
    """Projects the embedding and the feature together, and runs a layer of the model's own kind."""

    def __init__(self, weights: WeightLoader, spec: ModelSpec, shard: Shard, own: HeadSpec) -> None:
        super().__init__(weights, spec, shard, own)
        names, hidden = family_of(spec).mtp, self._scope.hidden
        assert names
        self.embedding_norm, self.feature_norm, self.norm = (
            self._norm(name.format(layer=own.layer))
            for name in (names.embedding_norm, names.hidden_norm, names.final_norm)
        )
        projection = OutputRows(names.projection.format(layer=own.layer), hidden)
        self.projection = Linear(weights, [projection], Axis.whole(2 * hidden.size))
        self.layer = Layer(self._scope, layers_of(spec)[0], 0)
        # The layer may have copies of the model's embedding and LM head.
        weights.finish([rf"^(?!{re.escape(own.layer)}\.)", r"\.(embed_tokens|shared_head\.head)\."])

    def write_cache(self, ctx: ForwardContext, features: Tensor) -> None:
        normed = self.layer.mixer_norm(ctx, self._project(ctx, features), None)
        attention = cast(Attention | MultiHeadLatentAttention, self.layer.mixer)
        attention.write_cache(ctx, normed, self._cache(ctx))

    def __call__(self, ctx: ForwardContext, out: Tensor) -> None:
        residual = self._project(ctx, features := self.features[: len(out)])
        self.norm(ctx, residual, self.layer(ctx, residual, None, self._cache(ctx)), out)
        ctx.kernels.add(out, None, features)

    def _project(self, ctx: ForwardContext, features: Tensor) -> Tensor:
        both = self._embed_beside(ctx, self.embedding_norm, self.feature_norm(ctx, features, None))
        return self.projection(ctx, both, "residual")


class Eagle3Head(DraftHead):
    """A Llama layer whose attention reads the embedding and the feature side by side.

    Its LM head may have only the most frequent tokens.
    """

    def __init__(self, weights: WeightLoader, spec: ModelSpec, shard: Shard, own: HeadSpec) -> None:
        super().__init__(weights, spec, shard, own)
        scope, count = self._scope, len(own.target_layers)
        self._width = count * own.target_size
        self.norm_of_all = (
            self._norm("input_norm", self._width) if own.norm_before_fc and count else None
        )
        self.norms_of_each = [
            self._norm(f"fc_norm.{index}", own.target_size) for index in range(count * own.fc_norm)
        ]
        if count:
            self.projection = Linear(
                weights, [OutputRows("fc", scope.hidden)], Axis.whole(self._width)
            )
        self.embedding_norm, self.feature_norm, self.mlp_norm = map(
            scope.norm, ("input_layernorm", "hidden_norm", "post_attention_layernorm")
        )
        both = Axis.whole(2 * spec.hidden_size)
        self.attention = Attention(scope / "self_attn", SelfAttention(), 0, both)
        self.mlp = GatedMLP(scope / "mlp", DenseMLP(), shard.intermediate)
        self.norm = self._norm("model.norm")
        if own.has_embedding:
            self.embedding = weights.matrix([OutputRows(EMBEDDING, shard.vocab)], scope.hidden)
        if own.vocab_size:
            self._load_lm_head(weights, own.vocab_size)
        weights.finish([*family_of(spec).unused_tensors(spec), r"^fc\."])

    def _load_lm_head(self, weights: WeightLoader, size: int) -> None:
        ranks, vocab = len(self.shard.vocab_widths), self.shard.split(size)
        widths = tuple(len(split_range(size, ranks, rank)) for rank in range(ranks))
        self.shard = self.shard._replace(vocab=vocab, vocab_widths=widths)
        self.head = weights.matrix([OutputRows(HEAD, vocab)], self._scope.hidden)
        if size < self.spec.vocab_size:
            offsets = weights.floats("d2t", Axis.whole(size))
            ids = offsets + torch.arange(size, device=offsets.device)
            if not ((ids >= 0) & (ids < self.spec.vocab_size)).all():
                raise ModelError("The draft head's d2t names tokens that the model does not have.")
            self.token_ids = ids.int()

    def layer_inputs(self, ctx: ForwardContext) -> Sequence[tuple[int, Tensor]]:
        if not (layers := self._own.target_layers):
            return ()
        columns = ctx.buffer("layer inputs", self._width).chunk(len(layers), dim=1)
        return list(zip(layers, columns, strict=True))

    def extract(self, ctx: ForwardContext, hidden: Tensor, out: Tensor) -> None:
        if not self._width:
            return super().extract(ctx, hidden, out)
        inputs = ctx.buffer("layer inputs", self._width)
        if self.norm_of_all:
            inputs = self.norm_of_all(ctx, inputs, None)
        for norm, columns in zip(
            self.norms_of_each, inputs.split(hidden.shape[1], 1), strict=False
        ):
            ctx.kernels.add(columns, None, one := ctx.buffer("layer input", hidden.shape[1]))
            ctx.kernels.add(norm(ctx, one, None), None, columns)
        ctx.kernels.add(self.projection(ctx, inputs, "update"), None, out)

    def write_cache(self, ctx: ForwardContext, features: Tensor) -> None:
        both = self._embed_beside(ctx, self.embedding_norm, self.feature_norm(ctx, features, None))
        self.attention.write_cache(ctx, both, self._cache(ctx))

    def __call__(self, ctx: ForwardContext, out: Tensor) -> None:
        kernels, residual = ctx.kernels, self.features[: len(out)]
        normed = self.feature_norm(ctx, residual, None)
        if self._own.norm_before_residual:
            kernels.add(normed, None, residual)
        both = self._embed_beside(ctx, self.embedding_norm, normed)
        kernels.all_reduce(update := self.attention(ctx, both, self._cache(ctx)))
        kernels.all_reduce(update := self.mlp(ctx, self.mlp_norm(ctx, residual, update)))
        self.norm(ctx, residual, update, out)
        if self._own.norm_output:
            kernels.add(out, None, residual)
