"""What the engine knows of a model without loading it."""

from typing import Literal

import msgspec

DType = Literal["bfloat16", "float16", "float32"]
DTYPE_BYTES: dict[DType, int] = {"bfloat16": 2, "float16": 2, "float32": 4}
CodeType = Literal["int4", "int8", "fp8"]


class RopeSpec(msgspec.Struct, frozen=True, kw_only=True):
    theta: float = 10_000.0
    scaling: Literal["default", "linear", "llama3", "yarn"] = "default"
    factor: float = 1.0
    original_max_positions: int = 8192
    # Llama 3 and YaRN stretch the rotations that turn less often than this in the original
    # length, keep those that turn more often than that, and blend the rest.
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    whole_bounds: bool = True  # YaRN rounds both to whole dimensions
    magnitude: float = 1.0  # of the cosines and sines
    share: float = 1.0  # of a head's dimensions that turn


class MoeSpec(msgspec.Struct, frozen=True, kw_only=True):
    layers: tuple[int, ...]  # the others have a plain MLP
    experts: int
    per_token: int
    intermediate_size: int
    normalised: bool = True  # a token's weights sum to 1
    scale: float = 1.0
    # Scores are sigmoids, and the choice adds a bias and keeps to the best groups; else a softmax.
    biased_sigmoid: bool = False
    groups: int = 1
    kept_groups: int = 1
    shared_size: int = 0  # of an expert that every token uses
    shared_gate: bool = False


class DeltaSpec(msgspec.Struct, frozen=True, kw_only=True):
    """The layers that have a gated delta net in place of attention."""

    layers: tuple[int, ...]
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int


class QuantSpec(msgspec.Struct, frozen=True, kw_only=True):
    """How weights are quantized: as the checkpoint stores them, or to int8 while they load."""

    scheme: Literal["awq", "gptq", "gptq_v2", "compressed-tensors", "fp8", "int8"]
    group: int  # inputs that share a scale; 0 is all
    block_rows: int = 1  # outputs that share one in the checkpoint
    symmetric: bool = False  # the zero point of 4-bit codes is 8, whatever the checkpoint stores
    # GPTQ's exceptions to `symmetric`. The first pattern that matches a module's name decides.
    symmetric_rules: tuple[tuple[str, bool], ...] = ()
    unquantized: tuple[str, ...] = ()  # blocks that the config excludes, such as "layers.0.mlp"

    @property
    def code_type(self) -> CodeType:
        return self.scheme if self.scheme in ("fp8", "int8") else "int4"


class ModelSpec(msgspec.Struct, frozen=True, kw_only=True):
    family: str
    dtype: DType  # as run, with --dtype applied
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    norm_eps: float
    rope: RopeSpec = RopeSpec()
    tied_embeddings: bool = False
    attention_bias: bool = False  # in all four projections
    qkv_bias: bool = False  # in the first three only
    mlp_bias: bool = False
    qk_norm: bool = False
    attention_gate: bool = False
    parameters: int = 0  # only of a model that transformers runs, whose layers are not described
    window: int = 0
    windowed_layers: tuple[int, ...] = ()
    moe: MoeSpec | None = None
    delta: DeltaSpec | None = None
    quantization: QuantSpec | None = None

    def moe_at(self, index: int) -> MoeSpec | None:
        """The experts of the layer at `index`, or None if it has a dense MLP."""
        return self.moe if self.moe and index in self.moe.layers else None

    def delta_at(self, index: int) -> DeltaSpec | None:
        """The gated delta net of the layer at `index`, or None if it has attention."""
        return self.delta if self.delta and index in self.delta.layers else None


class Checkpoint(msgspec.Struct, frozen=True, kw_only=True):
    """A model on the local disk, whole and supported."""

    folder: str  # absolute
    spec: ModelSpec
    weights: dict[str, str]  # file name -> SHA-256; empty with dummy weights
    eos_token_ids: tuple[int, ...]  # of config.json and generation_config.json together
    draft: "Checkpoint | None" = None  # the model that guesses for it
