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
from llmkit.checkpoint.spec import DTYPE_BYTES, DeltaSpec, ModelSpec, MoeSpec

Gating = Literal["silu", "gelu_tanh"]


class LinearShape(NamedTuple):
    """The size of a whole linear module."""

    inputs: int
    outputs: int


class Sublayer(ABC):
    """One half of a decoder layer: the token mixer or the MLP."""

    @abstractmethod
    def weight_rows(self, spec: ModelSpec, shard: Shard, active: bool) -> Iterator[tuple[str, int]]:
        """Yield each module's name, and the size of a rank's part of its matrices.

        Sizes count vectors of the hidden size. With `active`, only the weights that one token
        uses are counted.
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

    def weight_rows(self, spec: ModelSpec, shard: Shard, active: bool) -> Iterator[tuple[str, int]]:
        # A query head has rows in q_proj and o_proj, and perhaps a gate.
        heads = (2 + spec.attention_gate) * len(shard.heads.kept) + 2 * len(shard.kv_heads.kept)
        yield "self_attn", heads * spec.head_dim

    def linears(self, spec: ModelSpec) -> dict[str, LinearShape]:
        hidden, queries = spec.hidden_size, spec.num_heads * spec.head_dim
        keys = spec.num_kv_heads * spec.head_dim
        widths = {"q": (1 + spec.attention_gate) * queries, "k": keys, "v": keys}
        if self.fused:
            widths = {"qkv": sum(widths.values())}
        modules = {f"self_attn.{name}_proj": LinearShape(hidden, n) for name, n in widths.items()}
        return modules | {"self_attn.o_proj": LinearShape(queries, hidden)}

    def quantizable_modules(self) -> dict[str, tuple[str, ...]]:
        return {"self_attn": (".o_proj",)}

    def most_ranks(self, spec: ModelSpec) -> int:
        return spec.num_heads

    def cache_spec(self, spec: ModelSpec, shard: Shard, index: int) -> PagedSpec:
        window = spec.window if index in spec.windowed_layers else 0
        return PagedSpec(
            len(shard.kv_heads.kept), spec.head_dim, spec.dtype, window, spec.fp8_cache
        )


@dataclass(frozen=True)
class LinearAttention(TokenMixer):
    """A gated delta net, which keeps a float32 state for each request and has no KV cache."""

    delta: DeltaSpec

    def weight_rows(self, spec: ModelSpec, shard: Shard, active: bool) -> Iterator[tuple[str, int]]:
        value_heads = self._value_heads(shard)
        yield "linear_attn", self._conv_channels(shard) + 2 * value_heads * self.delta.value_dim
        yield "linear_attn.in_proj_a", 2 * value_heads  # and in_proj_b; neither is quantized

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
        return RecurrentSpec((conv_inputs, matrices), qkv_bytes + rates_bytes)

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

    def weight_rows(self, spec: ModelSpec, shard: Shard, active: bool) -> Iterator[tuple[str, int]]:
        yield "mlp", 3 * len(shard.intermediate.kept)

    def linears(self, spec: ModelSpec) -> dict[str, LinearShape]:
        hidden, inner = spec.hidden_size, spec.intermediate_size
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
    """A router, SwiGLU experts, and optionally a shared expert that every token uses."""

    moe: MoeSpec
    shared_name: str = "shared_expert"  # the shared expert's name in the checkpoint
    # Whether stacked experts are stored as gpt-oss's: transposed, with alternating gates and ups.
    interleaved: bool = False

    def weight_rows(self, spec: ModelSpec, shard: Shard, active: bool) -> Iterator[tuple[str, int]]:
        moe = self.moe
        experts = min(moe.per_token, len(shard.experts)) if active else len(shard.experts)
        yield "mlp.gate", moe.experts + moe.shared_gate
        yield "mlp.experts", 3 * experts * moe.intermediate_size
        yield "mlp.shared_expert", 3 * len(shard.shared.kept)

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


class LayerSpec(NamedTuple):
    """A pre-norm decoder layer: `x += mixer(rms_norm(x))`, then `x += mlp(rms_norm(x))`."""

    mixer: SelfAttention | LinearAttention
    mlp: DenseMLP | SparseMoE


def _gated_linears(mlp: str, hidden: int, inner: int) -> dict[str, LinearShape]:
    return {
        f"{mlp}.gate_proj": LinearShape(hidden, inner),
        f"{mlp}.up_proj": LinearShape(hidden, inner),
        f"{mlp}.down_proj": LinearShape(inner, hidden),
    }
