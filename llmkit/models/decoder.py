"""What all families have in common: an embedding, layers of two blocks each, a norm and a head."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, Protocol, Self

from torch import Tensor

from llmkit.checkpoint.families import family_of, layers_of
from llmkit.checkpoint.sharding import Shard
from llmkit.checkpoint.spec import ModelSpec
from llmkit.checkpoint.sublayers import (
    DenseMLP,
    LayerSpec,
    LinearAttention,
    SelfAttention,
    SparseMoE,
)
from llmkit.kernels.interface import Kernels
from llmkit.models.context import Cache, CacheSizes, ForwardContext
from llmkit.models.layers.common import Attention, GatedMLP, RMSNorm, WeightScope
from llmkit.models.layers.delta import GatedDeltaNet
from llmkit.models.layers.moe import MixtureOfExperts
from llmkit.models.layers.rope import rope_table
from llmkit.models.loader.weights import OutputRows, Weights
from llmkit.util.progress_board import NO_LAYER


class Mixer(Protocol):
    """The block that looks at other positions. Like an MLP, it gives this rank's term of a sum."""

    def new_cache(self, kernels: Kernels, sizes: CacheSizes) -> Cache: ...

    def __call__(self, run: ForwardContext, x: Tensor, cache: Any, /) -> Tensor: ...


class Layer:
    """A pre-norm decoder layer, built from the family's description of it."""

    def __init__(self, site: WeightScope, layer: LayerSpec, index: int) -> None:
        self.mixer = _build_mixer(site, layer, index)
        self.mlp = _build_mlp(site, layer)
        self.mixer_norm = RMSNorm(site / "input_layernorm")
        self.mlp_norm = RMSNorm(site / "post_attention_layernorm")

    def __call__(
        self, run: ForwardContext, residual: Tensor, update: Tensor | None, cache: Cache
    ) -> Tensor:
        update = self.mixer(run, self.mixer_norm(run, residual, update), cache)
        run.kernels.all_reduce(update)
        update = self.mlp(run, self.mlp_norm(run, residual, update))
        run.kernels.all_reduce(update)
        return update


class Decoder:
    """One stage of a model, which may be the only one."""

    invariant = True

    def __init__(self, weights: Weights, spec: ModelSpec, shard: Shard) -> None:
        self.spec, self.shard, family = spec, shard, family_of(spec)
        site = WeightScope(weights, spec, shard, "model", family.norm_offset)
        if shard.is_first or (shard.is_last and spec.tied_embeddings):
            self.embedding = weights.matrix([site.rows("embed_tokens", shard.vocab)], site.hidden)
        self.layers = [
            Layer(site / f"layers.{index}", layer, index)
            for index, layer in layers_of(spec, shard.layers.kept).items()
        ]
        if shard.is_last:
            self.norm = RMSNorm(site / "norm")
            if spec.tied_embeddings:
                self.head = self.embedding
            else:
                self.head = weights.matrix([OutputRows("lm_head", shard.vocab)], site.hidden)
        for pattern in (*family.unused_tensors(spec), *_left_to_others(spec, shard)):
            weights.source.skip(pattern)
        weights.source.finish()

    def new_caches(self, kernels: Kernels, sizes: CacheSizes) -> list[Cache]:
        return [layer.mixer.new_cache(kernels, sizes) for layer in self.layers]

    def rope_table(self, positions: int) -> Tensor:
        return rope_table(self.spec.rope, self.spec.head_dim, positions)

    def adjust_logits(self, kernels: Kernels, logits: Tensor) -> None:
        """No family does anything after its head."""

    def one_layer_of_each_kind(self) -> Self:
        """A short model that calls every kernel at the same shapes."""
        short = copy.copy(self)
        kinds = {(type(layer.mixer), type(layer.mlp)): layer for layer in self.layers}
        short.layers = list(kinds.values())
        return short

    def __call__(self, run: ForwardContext, out: Tensor) -> None:
        """Write the hidden state of each row, ready for the head; or pass the rows on."""
        residual, update = run.buffer("residual", self.spec.hidden_size), None
        if self.shard.is_first:
            run.kernels.embed(self.embedding, self.shard.vocab.kept.start, run.batch, residual)
            run.kernels.all_reduce(residual)
        else:  # the two travel apart, so that stages round as one would
            update = run.buffer("update", self.spec.hidden_size)
            run.kernels.receive(run.batch, residual, update)
        layers = zip(self.layers, run.caches, strict=True)
        for index, (layer, cache) in enumerate(layers, self.shard.layers.kept.start):
            run.kernels.enter_layer(index)
            update = layer(run, residual, update, cache)
        run.kernels.enter_layer(NO_LAYER)
        if self.shard.is_last:
            self.norm(run, residual, update, out)
        else:
            assert update is not None, "every stage has a layer"
            run.kernels.send(residual, update)


def _build_mixer(site: WeightScope, layer: LayerSpec, index: int) -> Mixer:
    match layer.mixer:
        case SelfAttention():
            return Attention(site / "self_attn", index)
        case LinearAttention(delta):
            return GatedDeltaNet(site / "linear_attn", delta)


def _build_mlp(site: WeightScope, layer: LayerSpec) -> Callable[[ForwardContext, Tensor], Tensor]:
    match layer.mlp:
        case DenseMLP():
            return GatedMLP(site / "mlp")
        case SparseMoE(moe, shared_name):
            return MixtureOfExperts(site / "mlp", moe, shared_name)


def _left_to_others(spec: ModelSpec, shard: Shard) -> Iterator[str]:
    """Patterns of the weights that other stages read, or that a tied head repeats."""
    if layers := [str(i) for i in range(spec.num_layers) if i not in shard.layers.kept]:
        yield rf"^model\.layers\.({'|'.join(layers)})\."
    if not shard.is_first:
        yield r"^model\.embed_tokens\."
    if not shard.is_last:
        yield r"^model\.norm\."
    if spec.tied_embeddings or not shard.is_last:
        yield r"^lm_head\."
