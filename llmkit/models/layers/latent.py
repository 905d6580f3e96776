"""Multi-head latent attention (MLA), which caches one compressed vector for all heads.

`kv_b_proj` would expand that latent into each head's key and value. Its key half is applied to the
queries instead, and its value half to the outputs, so attention runs on the latent itself. Other
servers expand the latent for a prefill, which takes fewer operations but rounds differently.
"""

import dataclasses

from torch import Tensor

from llmkit.checkpoint.sharding import Axis
from llmkit.checkpoint.spec import LatentSpec
from llmkit.kernels.operands import Experts, KVCache, LatentInputs
from llmkit.models.context import ForwardContext
from llmkit.models.layers.attention import cache_scale
from llmkit.models.layers.common import RMSNorm, WeightScope
from llmkit.models.layers.linear import Linear
from llmkit.models.loader.formats import OutputRows

_EPS = 1e-6  # of the two inner norms, whatever `rms_norm_eps` is


class MultiHeadLatentAttention:
    """Latent attention over this rank's heads."""

    def __init__(self, scope: WeightScope, mla: LatentSpec) -> None:
        weights, heads, bias = scope.weights, scope.shard.heads, scope.spec.attention_bias
        self._mla, self._heads = mla, len(heads.kept)

        def split_heads(layer: str, first: int, second: int) -> list[list[OutputRows]]:
            size = first + second
            parts = (heads.within_each(size, part) for part in (range(first), range(first, size)))
            return [[scope.rows(layer, axis) for axis in axes] for axes in parts]

        self.compress, source, name = None, scope.hidden, "q_proj"
        if mla.query_rank:
            source, name = Axis.whole(mla.query_rank), "q_b_proj"
            self.compress = Linear(weights, [scope.rows("q_a_proj", source)], scope.hidden, bias)
            self.query_norm = RMSNorm((scope / "q_a_layernorm").norm_weight(source.size), _EPS)
        self.plain, self.rotary = (
            Linear(weights, rows, source)
            for rows in split_heads(name, mla.plain_dim, mla.rotary_dim)
        )
        key = scope.rows("kv_a_proj_with_mqa", Axis.whole(mla.latent_dim + mla.rotary_dim))
        self.key = Linear(weights, [key], scope.hidden, bias)
        self.latent_norm = (scope / "kv_a_layernorm").norm_weight(mla.latent_dim)

        latent = Axis.whole(mla.latent_dim)
        if weights.has(f"{scope.name}.k_b_proj.weight"):  # GGUF's halves, with the keys transposed
            keys, values = (
                [scope.rows(layer, axis) for axis in heads.within_each(size, range(size))]
                for layer, size in (("k_b_proj", latent.size), ("v_b_proj", mla.value_dim))
            )
            self.absorb = weights.head_matrices(keys, Axis.whole(mla.plain_dim), transposed=False)
        else:
            keys, values = split_heads("kv_b_proj", mla.plain_dim, mla.value_dim)
            self.absorb = weights.head_matrices(keys, latent, transposed=True)
        self.expand = weights.head_matrices(values, latent, transposed=False)
        mixed = heads.times(mla.value_dim)
        self.output = Linear(weights, [scope.rows("o_proj", scope.hidden)], mixed, bias)
        # A latent is both a key and a value, so it has one scale.
        self._scale = cache_scale(scope, "k") if scope.spec.fp8_cache else 1.0
        self._attention_scale = scope.spec.attention_scale

    def __call__(self, ctx: ForwardContext, x: Tensor, cache: KVCache) -> Tensor:
        queries, cache = self.write_cache(ctx, x, cache), self._own(cache)
        latents = ctx.buffer("head latents", self._heads * self._mla.latent_dim)
        ctx.kernels.attention(queries, ctx.batches[cache.group], cache, latents)
        return self.output(ctx, self._by_head(ctx, latents, self.expand, "mixed"), "update")

    def write_cache(self, ctx: ForwardContext, x: Tensor, cache: KVCache) -> Tensor:
        """Store the rows' latents, and return the queries that multiply them."""
        source = x
        if self.compress:
            compressed = self.compress(ctx, x, "compressed")
            source = self.query_norm(
                ctx, compressed, None, ctx.buffer("query", self.compress.outputs)
            )
        inputs = LatentInputs(
            absorbed=self._by_head(
                ctx, self.plain(ctx, source, "qkv"), self.absorb, "head latents"
            ),
            rotary=self.rotary(ctx, source, "rotary"),
            key=self.key(ctx, x, "latent"),
            norm=self.latent_norm,
            eps=_EPS,
            interleaved=self._mla.interleaved_rope,
        )
        queries = ctx.buffer("latent queries", self._heads * cache.head_dim)
        batch = ctx.batches[cache.group]
        ctx.kernels.cache_latent(inputs, ctx.rope_tables[0], batch, self._own(cache), queries)
        return queries

    def _own(self, cache: KVCache) -> KVCache:
        scales = self._scale, self._scale
        return dataclasses.replace(cache, scales=scales, attention_scale=self._attention_scale)

    def _by_head(self, ctx: ForwardContext, x: Tensor, matrices: Experts, buffer: str) -> Tensor:
        """Multiply each head of `x` by its own matrix, as if it were routed to an expert."""
        out, count = ctx.buffer(buffer, self._heads * matrices.outputs), len(x) * self._heads
        routes = ctx.routes_to_all(self._heads)
        ctx.kernels.expert_linear(x.view(count, -1), matrices, routes, out.view(count, -1))
        return out
