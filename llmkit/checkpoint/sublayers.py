"""The kinds of sublayer that a family builds its layers from, and the sizes of each kind.

These are descriptions with no tensors, so the host can size a model without importing torch.
A worker builds the matching modules of `llmkit.models.layers` from them.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from llmkit.checkpoint.cache_specs import CacheSpec, PagedSpec, RecurrentSpec
from llmkit.checkpoint.sharding import Shard
from llmkit.checkpoint.spec import (
    DTYPE_BYTES,
    DeltaSpec,
    GlobalHeads,
    LatentSpec,
    ModelSpec,
    MoeSpec,
)

Gating = Literal["silu", "gelu_tanh"]


class LinearShape(NamedTuple):
    """The size of a whole linear module."""

    inputs: int
    outputs: int
    parts: int = 1  # how many layers a worker divides its outputs among


class Sublayer(ABC):
    """A part of a decoder layer, such as the token mixer or the MLP."""

    @abstractmethod
    def weights(self, spec: ModelSpec, shard: Shard, active: bool) -> Iterator[tuple[str, int]]:
        """Yield each module's name, and the number of weights in a rank's part of its matrices.

        With `active`, only the weights that one token uses are counted.
        """

    @abstractmethod
    def linears(self, spec: ModelSpec) -> dict[str, LinearShape]:
        """The linear modules that adapters may change."""

    @abstractmethod
    def quantizable_modules(self) -> dict[str, tuple[str, ...]]:
        """The modules that a checkpoint quantizes or excludes as a whole.

        Each name maps to the suffixes that may turn it into the name of the module's last matrix.
        """

    @abstractmethod
    def most_ranks(self, spec: ModelSpec) -> int:
        """The largest tensor-parallel size that leaves every rank a part of this sublayer."""


class TokenMixer(Sublayer):
    """A sublayer that mixes information across positions, and so needs a cache."""

    @abstractmethod
    def cache_spec(self, spec: ModelSpec, shard: Shard, index: int) -> CacheSpec:
        """What a rank keeps between steps for the layer at `index`."""


@dataclass(frozen=True)
class SelfAttention(TokenMixer):
    """Grouped-query attention with RoPE. `ModelSpec` sets its biases, norms, gate and window."""

    fused: bool = False  # the checkpoint has one `qkv_proj`
    own_heads: GlobalHeads | None = None  # in place of those of `ModelSpec`
    value_norm: bool = False  # values have an RMS norm, without a weight
    cache_of: int | None = None  # the layer whose keys and values it reads, if it has none

    def heads(self, spec: ModelSpec) -> GlobalHeads:
        return self.own_heads or GlobalHeads(kv_heads=spec.num_kv_heads, head_dim=spec.head_dim)

    def weights(self, spec: ModelSpec, shard: Shard, active: bool) -> Iterator[tuple[str, int]]:
        own = self.heads(spec)
        queries, keys = shard.heads_for(own.kv_heads)
        # A query head has rows in q_proj and o_proj, and perhaps a gate.
        heads = (2 + spec.attention_gate) * len(queries.kept)
        heads += 2 * len(keys.kept) * (self.cache_of is None)
        yield "self_attn", heads * own.head_dim * spec.hidden_size

    def linears(self, spec: ModelSpec) -> dict[str, LinearShape]:
        hidden, own = spec.hidden_size, self.heads(spec)
        queries, keys = spec.num_heads * own.head_dim, own.kv_heads * own.head_dim
        widths = {"q": (1 + spec.attention_gate) * queries}
        if self.cache_of is None:
            widths |= dict.fromkeys("k" if own.values_from_keys else "kv", keys)
        if self.fused:
            widths = {"qkv": sum(widths.values())}
        modules = {f"self_attn.{name}_proj": LinearShape(hidden, n) for name, n in widths.items()}
        return modules | {"self_attn.o_proj": LinearShape(queries, hidden)}

    def quantizable_modules(self) -> dict[str, tuple[str, ...]]:
        return {"self_attn": (".o_proj",)}

    def most_ranks(self, spec: ModelSpec) -> int:
        return spec.num_heads

    def cache_spec(self, spec: ModelSpec, shard: Shard, index: int) -> PagedSpec:
        own, window = self.heads(spec), spec.window if index in spec.windowed_layers else 0
        kv_heads, is_shared = len(shard.heads_for(own.kv_heads)[1].kept), self.cache_of is not None
        return PagedSpec(
            kv_heads, own.head_dim, spec.dtype, window, spec.fp8_cache, is_shared=is_shared
        )


@dataclass(frozen=True)
class LatentAttention(TokenMixer):
    """Multi-head latent attention (MLA). Every rank caches the latent that all heads share."""

    latent: LatentSpec

    def weights(self, spec: ModelSpec, shard: Shard, active: bool) -> Iterator[tuple[str, int]]:
        mla, hidden, heads = self.latent, spec.hidden_size, len(shard.heads.kept)
        down = hidden * (mla.query_rank + mla.latent_dim + mla.rotary_dim)
        query = (mla.query_rank or hidden) * (mla.plain_dim + mla.rotary_dim)
        yield "self_attn", down + heads * (query + mla.value_dim * hidden)
        yield "self_attn.kv_b_proj", heads * (mla.plain_dim + mla.value_dim) * mla.latent_dim

    def linears(self, spec: ModelSpec) -> dict[str, LinearShape]:
        """`kv_b_proj` is not among them, because it is never applied as a linear layer."""
        mla, hidden = self.latent, spec.hidden_size
        queries = spec.num_heads * (mla.plain_dim + mla.rotary_dim)
        modules = {"q_proj": LinearShape(hidden, queries, parts=2)}
        if rank := mla.query_rank:
            modules = {
                "q_a_proj": LinearShape(hidden, rank),
                "q_b_proj": LinearShape(rank, queries, parts=2),
            }
        modules["kv_a_proj_with_mqa"] = LinearShape(hidden, mla.latent_dim + mla.rotary_dim)
        modules["o_proj"] = LinearShape(spec.num_heads * mla.value_dim, hidden)
        return {f"self_attn.{name}": shape for name, shape in modules.items()}

    def quantizable_modules(self) -> dict[str, tuple[str, ...]]:
        return {"self_attn": (".o_proj",)}

    def most_ranks(self, spec: ModelSpec) -> int:
        return spec.num_heads

    def cache_spec(self, spec: ModelSpec, shard: Shard, index: int) -> PagedSpec:
        size, rotary = self.latent.latent_dim, self.latent.rotary_dim
        return PagedSpec(1, size + rotary, spec.dtype, fp8=spec.fp8_cache, latent_dim=size)


@dataclass(frozen=True)
class LinearAttention(TokenMixer):
    """A gated delta net, which keeps a float32 state for each request and has no KV cache."""

    delta: DeltaSpec

    def weights(self, spec: ModelSpec, shard: Shard, active: bool) -> Iterator[tuple[str, int]]:
        heads, hidden = self._value_heads(shard), spec.hidden_size
        yield (
            "linear_attn",
            (self._conv_channels(shard) + 2 * heads * self.delta.value_dim) * hidden,
        )
        yield "linear_attn.in_proj_a", 2 * heads * hidden  # and in_proj_b; neither is quantized

    def linears(self, spec: ModelSpec) -> dict[str, LinearShape]:
        hidden, delta = spec.hidden_size, self.delta
        keys, values = delta.key_heads * delta.key_dim, delta.value_heads * delta.value_dim
        return {
            "linear_attn.in_proj_qkv": LinearShape(hidden, 2 * keys + values),
            "linear_attn.in_proj_z": LinearShape(hidden, values),
            "linear_attn.in_proj_b": LinearShape(hidden, delta.value_heads),
            "linear_attn.in_proj_a": LinearShape(hidden, delta.value_heads),
            "linear_attn.out_proj": LinearShape(values, hidden),
        }

    def quantizable_modules(self) -> dict[str, tuple[str, ...]]:
        return {"linear_attn": (".out_proj",)}

    def most_ranks(self, spec: ModelSpec) -> int:
        return self.delta.key_heads

    def cache_spec(self, spec: ModelSpec, shard: Shard, index: int) -> RecurrentSpec:
        conv_inputs = (self.delta.conv_width - 1, self._conv_channels(shard))
        matrices = (self._value_heads(shard), self.delta.key_dim, self.delta.value_dim)
        qkv_bytes = self._conv_channels(shard) * DTYPE_BYTES[spec.dtype]
        rates_bytes = 2 * self._value_heads(shard) * DTYPE_BYTES["float32"]
        return RecurrentSpec(conv_inputs, matrices, qkv_bytes + rates_bytes)

    def _value_heads(self, shard: Shard) -> int:
        return len(shard.delta_heads.kept) * self.delta.value_heads // self.delta.key_heads

    def _conv_channels(self, shard: Shard) -> int:
        queries_and_keys = 2 * len(shard.delta_heads.kept) * self.delta.key_dim
        return queries_and_keys + self._value_heads(shard) * self.delta.value_dim


@dataclass(frozen=True)
class DenseMLP(Sublayer):
    """A gated MLP: `down_proj(activation(gate_proj(x)) * up_proj(x))`."""

    activation: Gating = "silu"
    fused: bool = False  # the checkpoint has one `gate_up_proj`
    factor: int = 1  # multiplies the intermediate size

    def weights(self, spec: ModelSpec, shard: Shard, active: bool) -> Iterator[tuple[str, int]]:
        yield "mlp", 3 * self.factor * len(shard.intermediate.kept) * spec.hidden_size

    def linears(self, spec: ModelSpec) -> dict[str, LinearShape]:
        hidden, inner = spec.hidden_size, self.factor * spec.intermediate_size
        if not self.fused:
            return _gated_linears("mlp", hidden, inner)
        return {
            "mlp.gate_up_proj": LinearShape(hidden, 2 * inner),
            "mlp.down_proj": LinearShape(inner, hidden),
        }

    def quantizable_modules(self) -> dict[str, tuple[str, ...]]:
        return {"mlp": (".down_proj",)}

    def most_ranks(self, spec: ModelSpec) -> int:
        return spec.intermediate_size


@dataclass(frozen=True)
class SparseMoE(Sublayer):
    """A router, gated experts, and optionally a shared expert that every token uses."""

    moe: MoeSpec
    shared_name: str = "shared_expert"  # the shared expert's name in the checkpoint
    transposed: bool = False  # stacked experts are stored as [experts, inputs, outputs]
    interleaved: bool = False  # and their gates alternate with their ups
    activation: Gating = "silu"
    expert_scales: bool = False  # the router has a learned factor for each expert's weight

    def weights(self, spec: ModelSpec, shard: Shard, active: bool) -> Iterator[tuple[str, int]]:
        moe, hidden = self.moe, spec.hidden_size
        experts = min(moe.per_token, len(shard.experts)) if active else len(shard.experts)
        yield "mlp.gate", (moe.experts + moe.shared_gate) * hidden
        yield "mlp.experts", 3 * experts * moe.intermediate_size * hidden
        yield "mlp.shared_expert", 3 * len(shard.shared.kept) * hidden

    def linears(self, spec: ModelSpec) -> dict[str, LinearShape]:
        moe, hidden = self.moe, spec.hidden_size
        modules = {"mlp.gate": LinearShape(hidden, moe.experts)}
        if moe.shared_gate:
            modules["mlp.shared_expert_gate"] = LinearShape(hidden, 1)
        if moe.shared_size:
            modules |= _gated_linears(f"mlp.{self.shared_name}", hidden, moe.shared_size)
        return modules

    def quantizable_modules(self) -> dict[str, tuple[str, ...]]:
        modules: dict[str, tuple[str, ...]] = {"mlp.experts": (".0.down_proj",)}
        if self.moe.shared_size:
            modules["mlp.shared_expert"] = (".down_proj", "s.down_proj")
        return modules

    def most_ranks(self, spec: ModelSpec) -> int:
        return min(self.moe.experts, self.moe.shared_size or self.moe.experts)


@dataclass(frozen=True)
class PerLayerInput(Sublayer):
    """Gates the layer's own embedding of the token by the hidden state. No rank splits it."""

    def weights(self, spec: ModelSpec, shard: Shard, active: bool) -> Iterator[tuple[str, int]]:
        # The layer's two matrices, and its parts of the model's projection and table.
        yield "per_layer_input", 3 * spec.per_layer_size * spec.hidden_size
        yield "per_layer_embedding", 0 if active else len(shard.vocab.kept) * spec.per_layer_size

    def linears(self, spec: ModelSpec) -> dict[str, LinearShape]:
        return {
            "per_layer_input_gate": LinearShape(spec.hidden_size, spec.per_layer_size),
            "per_layer_projection": LinearShape(spec.per_layer_size, spec.hidden_size),
        }

    def quantizable_modules(self) -> dict[str, tuple[str, ...]]:
        return {}

    def most_ranks(self, spec: ModelSpec) -> int:
        return spec.vocab_size


class LayerSpec(NamedTuple):
    """A pre-norm decoder layer: `x += mixer(rms_norm(x))`, then `x += mlp(rms_norm(x))`."""

    mixer: SelfAttention | LatentAttention | LinearAttention
    mlp: DenseMLP | SparseMoE
    parallel_experts: SparseMoE | None = None  # their output is added to the MLP's
    per_layer_input: PerLayerInput | None = None  # it follows the MLP
    has_scalar: bool = False  # a stored number multiplies the residual stream at the layer's end

    @property
    def sublayers(self) -> list[Sublayer]:
        return [each for each in self if isinstance(each, Sublayer)]


def _gated_linears(mlp: str, hidden: int, inner: int) -> dict[str, LinearShape]:
    return {
        f"{mlp}.gate_proj": LinearShape(hidden, inner),
        f"{mlp}.up_proj": LinearShape(hidden, inner),
        f"{mlp}.down_proj": LinearShape(inner, hidden),
    }
