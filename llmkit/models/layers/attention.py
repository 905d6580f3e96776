"""Grouped-query attention."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from llmkit.checkpoint.sharding import Axis
from llmkit.checkpoint.spec import RopeSpec
from llmkit.checkpoint.sublayers import SelfAttention
from llmkit.kernels.operands import HeadNorms, KVCache
from llmkit.models.context import ForwardContext
from llmkit.models.layers.common import WeightScope
from llmkit.models.layers.linear import Linear
from llmkit.models.loader.formats import OutputRows


class Attention:
    """Grouped-query attention with RoPE, over this rank's heads of the paged KV cache."""

    def __init__(
        self, scope: WeightScope, kind: SelfAttention, index: int, inputs: Axis | None = None
    ) -> None:
        """`inputs` are those of the projections, if they are not a hidden state."""
        spec, weights, own = scope.spec, scope.weights, kind.heads(scope.spec)
        (heads, kv_heads), size = scope.shard.heads_for(own.kv_heads), own.head_dim
        self._rope_index = int(bool(spec.window_rope) and index in spec.windowed_layers)
        order = _rotated_first(spec.ropes[self._rope_index][0], size)
        query, kv = heads.times(size), kv_heads.times(size)
        bias, inputs = spec.attention_bias or spec.qkv_bias, inputs or scope.hidden

        parts, self.gate = reordered_heads(scope, "q_proj", heads, order), None
        if spec.attention_gate:  # in `q_proj`, each head's gate follows its query
            parts, gates = (
                [scope.rows("q_proj", axis) for axis in heads.within_each(2 * size, half)]
                for half in (range(size), range(size, 2 * size))
            )
            self.gate = Linear(weights, gates, inputs, bias)
        if kind.fused:
            parts = scope.fused_rows("qkv_proj", query, kv, kv)
        elif kind.cache_of is None:
            parts += reordered_heads(scope, "k_proj", kv_heads, order)
            parts.append(scope.rows("k_proj" if own.values_from_keys else "v_proj", kv))
        self.qkv = Linear(weights, parts, inputs, bias)
        self.output = Linear(
            weights, [scope.rows("o_proj", scope.hidden)], query, spec.attention_bias
        )
        self._width = len(query.kept)
        self._settings = _cache_settings(scope, kind, index)
        self.norms = _head_norms(scope, kind, order) if spec.qk_norm else None

    def __call__(self, ctx: ForwardContext, x: Tensor, cache: KVCache) -> Tensor:
        qkv, mixed = self.write_cache(ctx, x, cache), ctx.buffer("mixed", self._width)
        ctx.kernels.attention(qkv, ctx.batches[cache.group], self._own(cache), mixed)
        if self.gate:
            ctx.kernels.sigmoid_mul(self.gate(ctx, x, "gate"), mixed)
        return self.output(ctx, mixed, "update")

    def write_cache(self, ctx: ForwardContext, x: Tensor, cache: KVCache) -> Tensor:
        """Store the rows' keys and values, and return the rotated projections."""
        qkv, table = self.qkv(ctx, x, "qkv"), ctx.rope_tables[self._rope_index]
        batch = ctx.batches[cache.group]
        ctx.kernels.rope_and_cache(qkv, table, batch, self._own(cache), self.norms)
        return qkv

    def _own(self, cache: KVCache) -> KVCache:
        return dataclasses.replace(cache, **self._settings) if self._settings else cache


def _rotated_first(rope: RopeSpec, size: int) -> list[range]:
    """The order in which to load a head's dimensions, so that RoPE rotates the leading ones.

    Proportional RoPE rotates the start of each half. Queries and keys get the same order.
    """
    half, pairs = size // 2, int(size * rope.share) // 2
    if rope.scaling != "proportional" or pairs == half:
        return [range(size)]
    return [range(pairs), range(half, half + pairs), range(pairs, half), range(half + pairs, size)]


def reordered_heads(
    scope: WeightScope, layer: str, heads: Axis, order: list[range]
) -> list[OutputRows]:
    size = sum(map(len, order))
    if len(order) == 1:
        return [scope.rows(layer, heads.times(size))]
    by_head = zip(*(heads.within_each(size, part) for part in order), strict=True)
    return [scope.rows(layer, axis) for parts in by_head for axis in parts]


def _head_norms(scope: WeightScope, kind: SelfAttention, order: list[range]) -> HeadNorms:
    dims = [dim for part in order for dim in part]
    names = ("q_norm", "k_norm") if kind.cache_of is None else ("q_norm",)
    weights = [(scope / name).norm_weight(len(dims))[dims] for name in names]
    if kind.value_norm and kind.cache_of is None:
        weights.append(torch.ones_like(weights[0]))
    return HeadNorms(torch.stack(weights), scope.spec.norm_eps)


def _cache_settings(scope: WeightScope, kind: SelfAttention, index: int) -> dict[str, Any]:
    """The fields of `KVCache` that the layer sets."""
    spec, settings = scope.spec, dict[str, Any]()
    if spec.fp8_cache:
        writer = scope
        if kind.cache_of is not None:
            name = scope.name.replace(f".{index}.", f".{kind.cache_of}.")
            writer = dataclasses.replace(scope, name=name)
        settings["scales"] = cache_scale(writer, "k"), cache_scale(writer, "v")
    if spec.attention_scale:
        settings["attention_scale"] = spec.attention_scale
    if vision := spec.vision:
        kinds = ("all", "windowed") if index in spec.windowed_layers else ("all",)
        settings["bidirectional"] = vision.bidirectional in kinds
    if spec.attention_sinks:
        settings["sinks"] = scope.weights.floats(f"{scope.name}.sinks", scope.shard.heads)
    return settings


def cache_scale(scope: WeightScope, part: str) -> float:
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
