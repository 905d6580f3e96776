"""The layers that most families share."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from llmkit.checkpoint.sharding import Axis, Shard
from llmkit.checkpoint.spec import ModelSpec
from llmkit.checkpoint.sublayers import DenseMLP, SelfAttention
from llmkit.kernels.operands import HeadNorms, KVCache
from llmkit.models.context import ForwardContext
from llmkit.models.layers.linear import Linear
from llmkit.models.loader.catalog import WeightLoader
from llmkit.models.loader.formats import OutputRows


@dataclasses.dataclass(frozen=True)
class WeightScope:
    """A module's name prefix in the checkpoint, with the means to load this rank's part of it.

    `scope / "mlp"` gives the scope of a submodule.
    """

    weights: WeightLoader
    spec: ModelSpec
    shard: Shard
    name: str
    norm_offset: float = 0.0  # what a family adds to the stored weights of its norms

    def __truediv__(self, part: str) -> "WeightScope":
        return dataclasses.replace(self, name=f"{self.name}.{part}")

    @property
    def hidden(self) -> Axis:
        return Axis.whole(self.spec.hidden_size)

    def rows(self, layer: str, axis: Axis) -> OutputRows:
        return OutputRows(f"{self.name}.{layer}", axis)

    def fused_rows(self, layer: str, *axes: Axis) -> list[OutputRows]:
        """The parts of a layer whose outputs are those of several, one after another."""
        return [self.rows(layer, axis) for axis in Axis.joined(*axes)]

    def norm_weight(self, size: int) -> Tensor:
        return self.weights.floats(f"{self.name}.weight", Axis.whole(size)) + self.norm_offset


class RMSNorm:
    """An RMS norm that is fused with the residual addition before it."""

    def __init__(self, scope: WeightScope) -> None:
        self.weight, self.eps = scope.norm_weight(scope.spec.hidden_size), scope.spec.norm_eps

    def __call__(
        self,
        ctx: ForwardContext,
        residual: Tensor,
        update: Tensor | None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Add the previous sublayer's `update` to the residual stream, and normalise the sum."""
        if out is None:
            out = ctx.buffer("normed", len(self.weight))
        if update is None:
            ctx.kernels.rms_norm(residual, self.weight, self.eps, out)
        else:
            ctx.kernels.add_rms_norm(residual, update, self.weight, self.eps, out)
        return out


class Attention:
    """Grouped-query attention with RoPE, over this rank's heads of the paged KV cache."""

    def __init__(self, scope: WeightScope, kind: SelfAttention, index: int) -> None:
        spec, weights, size = scope.spec, scope.weights, scope.spec.head_dim
        query, kv = scope.shard.heads.times(size), scope.shard.kv_heads.times(size)
        bias = spec.attention_bias or spec.qkv_bias

        queries, self.gate = [scope.rows("q_proj", query)], None
        if spec.attention_gate:  # in `q_proj`, each head's gate follows its query
            halves = [
                scope.rows("q_proj", Axis.one(2 * spec.num_heads, half).times(size))
                for half in scope.shard.heads.times(2).kept
            ]
            queries, self.gate = halves[::2], Linear(weights, halves[1::2], scope.hidden, bias)
        parts = [*queries, scope.rows("k_proj", kv), scope.rows("v_proj", kv)]
        if kind.fused:
            parts = scope.fused_rows("qkv_proj", query, kv, kv)
        self.qkv = Linear(weights, parts, scope.hidden, bias)
        self.output = Linear(
            weights, [scope.rows("o_proj", scope.hidden)], query, spec.attention_bias
        )
        self._width = len(query.kept)
        self._rope_index = int(bool(spec.window_rope) and index in spec.windowed_layers)
        self._settings: dict[str, Any] = {}  # the fields of `KVCache` that this layer sets
        if spec.fp8_cache:
            self._settings["scales"] = _cache_scale(scope, "k"), _cache_scale(scope, "v")
        if spec.attention_scale:
            self._settings["attention_scale"] = spec.attention_scale
        if spec.attention_sinks:
            self._settings["sinks"] = weights.floats(f"{scope.name}.sinks", scope.shard.heads)
        self.norms = None
        if spec.qk_norm:
            both = [(scope / name).norm_weight(size) for name in ("q_norm", "k_norm")]
            self.norms = HeadNorms(torch.stack(both), spec.norm_eps)

    def __call__(self, ctx: ForwardContext, x: Tensor, cache: KVCache) -> Tensor:
        qkv = self.qkv(ctx, x, "qkv")
        mixed = ctx.buffer("mixed", self._width)
        batch = ctx.batches[cache.group]
        if self._settings:
            cache = dataclasses.replace(cache, **self._settings)
        ctx.kernels.rope_and_cache(qkv, ctx.rope_tables[self._rope_index], batch, cache, self.norms)
        ctx.kernels.attention(qkv, batch, cache, mixed)
        if self.gate:
            ctx.kernels.sigmoid_mul(self.gate(ctx, x, "gate"), mixed)
        return self.output(ctx, mixed, "update")


def _cache_scale(scope: WeightScope, part: str) -> float:
    """The checkpoint's scale for FP8 keys or values, under any tool's name for it, or else 1."""
    own = f"{part}_scale"
    names = (
        own,
        f"{part}_proj.{own}",
        f"qkv_proj.{own}",
        f"attn.{own}",
        "kv_scale",
        f"{part}_proj.output_scale",
        f"{part}_cache.scale",
    )
    return scope.weights.scale([f"{scope.name}.{name}" for name in names])


class GatedMLP:
    """A gated MLP, over this rank's part of the intermediate dimension."""

    def __init__(self, scope: WeightScope, kind: DenseMLP, inner: Axis) -> None:
        bias, self._activation = scope.spec.mlp_bias, kind.activation
        parts = [scope.rows("gate_proj", inner), scope.rows("up_proj", inner)]
        if kind.fused:
            parts = scope.fused_rows("gate_up_proj", inner, inner)
        self.gate_up = Linear(scope.weights, parts, scope.hidden, bias)
        self.down = Linear(scope.weights, [scope.rows("down_proj", scope.hidden)], inner, bias)

    def __call__(self, ctx: ForwardContext, x: Tensor, buffer: str = "update") -> Tensor:
        return self.down(ctx, self.gate_up.gated(ctx, x, self._activation), buffer)
