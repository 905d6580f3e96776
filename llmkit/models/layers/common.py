"""The layers that most families share."""

import dataclasses

import torch
from torch import Tensor

from llmkit.checkpoint.sharding import Axis, Shard
from llmkit.checkpoint.spec import ModelSpec
from llmkit.kernels.interface import HeadNorms, Kernels, KVCache, Matrix
from llmkit.models.context import CacheSizes, ForwardContext
from llmkit.models.loader.weights import OutputRows, Weights


@dataclasses.dataclass(frozen=True)
class WeightScope:
    """Where a layer is built: its name in the checkpoint, and this rank's share of the model."""

    weights: Weights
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

    def norm_weight(self, size: int) -> Tensor:
        return self.weights.floats(f"{self.name}.weight", Axis.whole(size)) + self.norm_offset


def project(
    run: ForwardContext, x: Tensor, matrix: Matrix, buffer: str, dtype: torch.dtype | None = None
) -> Tensor:
    out = run.buffer(buffer, matrix.outputs, dtype)
    run.kernels.linear(x, matrix, out)
    return out


class RMSNorm:
    def __init__(self, site: WeightScope) -> None:
        self.weight, self.eps = site.norm_weight(site.spec.hidden_size), site.spec.norm_eps

    def __call__(
        self,
        run: ForwardContext,
        residual: Tensor,
        update: Tensor | None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Add the previous block's `update` to the residual stream, and normalise the sum."""
        if out is None:
            out = run.buffer("normed", len(self.weight))
        if update is None:
            run.kernels.rms_norm(residual, self.weight, self.eps, out)
        else:
            run.kernels.add_rms_norm(residual, update, self.weight, self.eps, out)
        return out


class Attention:
    def __init__(self, site: WeightScope, index: int) -> None:
        spec, weights, size = site.spec, site.weights, site.spec.head_dim
        self._spec, self._kv_heads = spec, len(site.shard.kv_heads.kept)
        self._window = spec.window if index in spec.windowed_layers else 0
        query, kv = site.shard.heads.times(size), site.shard.kv_heads.times(size)
        bias = spec.attention_bias or spec.qkv_bias

        queries, self.gate = [site.rows("q_proj", query)], None
        if spec.attention_gate:  # in `q_proj`, each head's gate follows its query
            halves = [
                site.rows("q_proj", Axis.one(2 * spec.num_heads, half).times(size))
                for half in site.shard.heads.times(2).kept
            ]
            queries, self.gate = halves[::2], weights.matrix(halves[1::2], site.hidden, bias=bias)
        parts = [*queries, site.rows("k_proj", kv), site.rows("v_proj", kv)]
        self.qkv = weights.matrix(parts, site.hidden, bias=bias)
        self.output = weights.matrix(
            [site.rows("o_proj", site.hidden)], query, bias=spec.attention_bias
        )
        self.norms = None
        if spec.qk_norm:
            both = [(site / name).norm_weight(size) for name in ("q_norm", "k_norm")]
            self.norms = HeadNorms(torch.stack(both), spec.norm_eps)

    def new_cache(self, kernels: Kernels, sizes: CacheSizes) -> KVCache:
        shape = (sizes.blocks, sizes.block_size, self._kv_heads, self._spec.head_dim)
        cache = kernels.new_cache(*shape, getattr(torch, self._spec.dtype))
        return dataclasses.replace(cache, window=self._window)

    def __call__(self, run: ForwardContext, x: Tensor, cache: KVCache) -> Tensor:
        qkv = project(run, x, self.qkv, "qkv")
        mixed = run.buffer("mixed", self.output.inputs)
        run.kernels.rope_and_cache(qkv, run.rope, run.batch, cache, self.norms)
        run.kernels.attention(qkv, run.batch, cache, mixed)
        if self.gate:
            run.kernels.sigmoid_mul(project(run, x, self.gate, "gate"), mixed)
        return project(run, mixed, self.output, "update")


class GatedMLP:
    def __init__(self, site: WeightScope, inner: Axis | None = None) -> None:
        inner, bias = inner or site.shard.intermediate, site.spec.mlp_bias
        parts = [site.rows("gate_proj", inner), site.rows("up_proj", inner)]
        self.gate_up = site.weights.matrix(parts, site.hidden, bias=bias)
        self.down = site.weights.matrix([site.rows("down_proj", site.hidden)], inner, bias=bias)

    def __call__(self, run: ForwardContext, x: Tensor, buffer: str = "update") -> Tensor:
        gated = run.buffer("gated", self.down.inputs)
        run.kernels.silu_mul(project(run, x, self.gate_up, "gate_up"), gated)
        return project(run, gated, self.down, buffer)
