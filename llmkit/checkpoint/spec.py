"""What the engine knows about a model without loading it. Dumps store these structs."""

import re
from pathlib import Path
from typing import Literal

import msgspec

from llmkit.checkpoint.gguf.names import is_gguf, split_hub_name
from llmkit.checkpoint.vision_spec import VisionSpec

DType = Literal["bfloat16", "float16", "float32"]
DTYPE_BYTES: dict[DType, int] = {"bfloat16": 2, "float16": 2, "float32": 4}
CodeType = Literal["int4", "int8", "fp8", "fp4"]
Activation = Literal["gelu", "gelu_tanh", "relu", "tanh"]
PoolingMethod = Literal["cls", "mean", "last", "max"]
OutputActivation = Literal["none", "normalize", "sigmoid", "softmax"]


class RopeSpec(msgspec.Struct, frozen=True, kw_only=True):
    """The rotary position embedding, and its scaling to longer contexts."""

    theta: float = 10_000.0
    # LongRoPE has two sets of divisors. A server uses one for all requests: see `read_rope`.
    # "proportional" rotates the highest frequencies of a whole head, as far as `share` goes.
    scaling: Literal[
        "default", "linear", "llama3", "yarn", "longrope_short", "longrope_long", "proportional"
    ] = "default"
    factor: float = 1.0
    original_max_positions: int = 8192
    # Llama 3 and YaRN count each frequency's full rotations over the original length. They scale
    # those below the low factor, keep those above the high factor, and interpolate in between.
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    whole_bounds: bool = True  # YaRN rounds both bounds to whole dimensions
    magnitude: float = 1.0  # multiplies the cosines and sines
    share: float = 1.0  # the fraction of each head's dimensions that is rotated
    divisors: tuple[float, ...] = ()  # LongRoPE's, one for each frequency


class MoeSpec(msgspec.Struct, frozen=True, kw_only=True):
    """The layers that have a mixture of experts, and how tokens are routed in them."""

    layers: tuple[int, ...]  # the other layers have a dense MLP
    experts: int
    per_token: int
    intermediate_size: int
    normalised: bool = True  # a token's routing weights sum to 1
    scale: float = 1.0
    # If set, the router scores with a sigmoid, adds a bias when it selects experts, and selects
    # only from the best `kept_groups`. Otherwise it scores with a softmax.
    biased_sigmoid: bool = False
    groups: int = 1
    kept_groups: int = 1
    shared_size: int = 0  # the intermediate size of the shared expert, which every token uses
    shared_gate: bool = False
    biases: bool = False  # in the router and in every expert
    clamp: tuple[float, float] | None = None  # alpha and the limit of gpt-oss's clamped SwiGLU


class DeltaSpec(msgspec.Struct, frozen=True, kw_only=True):
    """The layers that have a gated delta net in place of attention."""

    layers: tuple[int, ...]
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int


class LatentSpec(msgspec.Struct, frozen=True, kw_only=True):
    """Multi-head latent attention. A head's key has `plain_dim` and then `rotary_dim` values."""

    query_rank: int  # 0 if the queries are projected in one step
    latent_dim: int
    plain_dim: int
    rotary_dim: int
    value_dim: int
    interleaved_rope: bool = True


class GlobalHeads(msgspec.Struct, frozen=True, kw_only=True):
    """The heads of the layers that have no window, where they differ from the other layers'."""

    kv_heads: int
    head_dim: int
    values_from_keys: bool = False  # these layers have no `v_proj`, and use `k_proj` for both


class HeadSpec(msgspec.Struct, frozen=True, kw_only=True):
    """A draft head: one layer that predicts a token from a target model's hidden states."""

    method: Literal["mtp", "eagle3"]
    target_size: int  # the target model's hidden size
    layer: str = "model.layers.0"  # the layer's name in the checkpoint
    # The target's layers whose inputs it reads. With none, it reads the final hidden state.
    target_layers: tuple[int, ...] = ()
    default_layers: bool = False  # the config names none, so they follow from the target's depth
    vocab_size: int = 0  # of its own LM head; 0 if it uses the target's
    has_embedding: bool = False  # if not, it uses the target's
    # EAGLE3's options, under their names in config.json.
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_before_residual: bool = False
    norm_output: bool = False


class QuantSpec(msgspec.Struct, frozen=True, kw_only=True):
    """How weights are quantized: as the checkpoint stores them, or while they load."""

    scheme: Literal[
        "awq",
        "gptq",
        "gptq_v2",
        "compressed-tensors",
        "fp8",
        "modelopt",
        "mxfp4",
        "gguf",
        "int8",
        "int4",
        "online-fp8",
    ]
    group: int  # inputs that share a scale; 0 means a whole row
    block_rows: int = 1  # outputs that share a scale in the checkpoint
    symmetric: bool = False  # the zero point is the middle code, whatever the checkpoint stores
    # GPTQ's exceptions to `symmetric`. The first pattern that matches a module's name decides.
    symmetric_rules: tuple[tuple[str, bool], ...] = ()
    unquantized: tuple[str, ...] = ()  # modules that the config excludes, such as "layers.0.mlp"
    codes: CodeType | None = None  # if they are not the scheme's usual ones
    reordered: bool = False  # `g_idx` gives each input's group, as with GPTQ's `desc_act`
    average_bits: float = 0.0  # of a weight in memory. Only for GGUF, whose tensors differ in type.
    fp4_share: float = 0.0  # of a GGUF model's weights. Every back end keeps these packed.

    @property
    def code_type(self) -> CodeType:
        return self.codes or (self.scheme if self.scheme in ("fp8", "int8") else "int4")

    @property
    def is_online(self) -> bool:
        """Whether llmkit quantizes the weights itself, while they load."""
        return self.scheme in ("int8", "int4", "online-fp8")


class EncoderSpec(msgspec.Struct, frozen=True, kw_only=True):
    """A post-norm encoder, such as BERT. Each token sees its whole input, and nothing is cached."""

    activation: Activation
    token_types: int
    # If set, positions count from the one after this id, and skip this token, as RoBERTa's do.
    padding_token: int | None = None

    @property
    def first_position(self) -> int:
        return 0 if self.padding_token is None else self.padding_token + 1


class DenseSpec(msgspec.Struct, frozen=True, kw_only=True):
    """A linear layer that follows the pooling."""

    name: str  # of its module in the checkpoint
    outputs: int
    bias: bool
    activation: Activation | None = None
    file: str = ""  # a Dense module of sentence-transformers has its weights in its own file


class PoolingSpec(msgspec.Struct, frozen=True, kw_only=True):
    """How a model turns a text into one vector, if it does so in place of generating.

    A worker pools, and applies any dense layers or classification head. The host does the rest.
    """

    task: Literal["embed", "classify"]  # a classifier with one label is a reranker
    method: PoolingMethod
    size: int  # of the vector that a worker returns
    # What the host applies by default: "normalize" to an embedding, the others to logits.
    activation: OutputActivation
    labels: tuple[str, ...] = ()
    lower_case: bool = False  # sentence-transformers' `do_lower_case`
    # The widths that `dimensions` may ask for. None allows no change, and () allows any.
    matryoshka_sizes: tuple[int, ...] | None = None
    max_length: int | None = None  # the longest input by default, if not all of the positions
    dense: tuple[DenseSpec, ...] = ()
    # If any, the outputs are the LM head's logits of these tokens.
    label_tokens: tuple[int, ...] = ()
    contrasts_tokens: bool = False  # the one output is the second of those minus the first
    is_qwen3_reranker: bool = False  # vLLM's `is_original_qwen3_reranker`
    can_generate: bool = False  # whether --runner generate accepts the model

    @property
    def files(self) -> list[str]:
        """The weight files of the Dense modules."""
        return [layer.file for layer in self.dense if layer.file]

    def activation_for(self, use_activation: bool | None) -> OutputActivation:
        """The activation to apply. True gives the usual one to a model that has none."""
        if use_activation is False:
            return "none"
        if use_activation is None or self.activation != "none":
            return self.activation
        if self.task == "embed":
            return "normalize"
        return "sigmoid" if self.size == 1 else "softmax"


class ModelSpec(msgspec.Struct, frozen=True, kw_only=True):
    """A model's sizes and features, in the same terms for every family."""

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
    qkv_bias: bool = False  # in the query, key and value projections only
    mlp_bias: bool = False
    qk_norm: bool = False
    attention_gate: bool = False
    attention_sinks: bool = False
    parameters: int = 0  # set only if transformers runs the model, whose layers are not described
    window: int = 0
    windowed_layers: tuple[int, ...] = ()
    window_rope: RopeSpec | None = None  # if the windowed layers have their own
    global_heads: GlobalHeads | None = None
    shared_kv_layers: int = 0  # this many last layers read the KV cache of earlier ones
    shared_kv_mlp_factor: int = 1  # how many times wider the MLPs of those layers are
    per_layer_size: int = 0  # of the extra embedding that each layer gets of its token
    latent: LatentSpec | None = None
    attention_scale: float | None = None  # if it is not head_dim ** -0.5
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies each sublayer's output
    logit_scale: float = 1.0
    logit_cap: float | None = None  # a soft cap, which follows the scale
    moe: MoeSpec | None = None
    delta: DeltaSpec | None = None
    quantization: QuantSpec | None = None
    fp8_cache: bool = False  # keys and values are kept as E4M3 codes
    pooling: PoolingSpec | None = None
    encoder: EncoderSpec | None = None  # an encoder always has `pooling`
    vision: VisionSpec | None = None
    head: HeadSpec | None = None  # set if this describes a draft head, and not a model

    @property
    def default_length(self) -> int:
        """The longest request, unless --max-model-len says otherwise."""
        return (self.pooling and self.pooling.max_length) or self.max_positions

    @property
    def needs_whole_prompts(self) -> bool:
        """Whether a result needs all of a prompt's hidden states in one step."""
        return bool(self.encoder or (self.pooling and self.pooling.method != "last"))

    @property
    def precision(self) -> str:
        """The types of the weights and the cache, for a message."""
        weights: str = self.quantization.code_type if self.quantization else self.dtype
        if self.quantization and self.quantization.average_bits:
            weights = f"GGUF of {self.quantization.average_bits:.1f} bits"
        return weights + " with an FP8 KV cache" * self.fp8_cache

    @property
    def ropes(self) -> list[tuple[RopeSpec, int]]:
        """Each RoPE with the size of its heads: the usual one, and any of the windowed layers."""
        head_dim = self.latent.rotary_dim if self.latent else (self.global_heads or self).head_dim
        own = [(self.window_rope, self.head_dim)] if self.window_rope else []
        return [(self.rope, head_dim), *own]

    def moe_at(self, index: int) -> MoeSpec | None:
        """The experts of the layer at `index`, or None if it has a dense MLP."""
        return self.moe if self.moe and index in self.moe.layers else None

    def delta_at(self, index: int) -> DeltaSpec | None:
        """The gated delta net of the layer at `index`, or None if it has attention."""
        return self.delta if self.delta and index in self.delta.layers else None


class Checkpoint(msgspec.Struct, frozen=True, kw_only=True):
    """A model on the local disk, checked to be complete and supported."""

    folder: str  # absolute
    spec: ModelSpec
    weights: dict[str, str]  # file name -> SHA-256; empty with dummy weights
    eos_token_ids: tuple[int, ...]  # from both config.json and generation_config.json
    draft: "Checkpoint | None" = None  # the draft model or draft head for speculative decoding

    @property
    def draft_head(self) -> HeadSpec | None:
        return self.draft.spec.head if self.draft else None

    @property
    def has_draft_model(self) -> bool:
        return bool(self.draft and not self.draft_head)

    @property
    def location(self) -> Path:
        """The path that opens this model: its folder, or its first GGUF file."""
        first = min(self.weights, default="")
        return Path(self.folder, first if is_gguf(first) else "")

    def hub_commit(self, name: str) -> str | None:
        """The model's commit, if `name` is the hub id that it was opened by.

        The hub cache names each snapshot folder after its commit. A GGUF file may be deeper in it.
        """
        folder, is_hub_gguf = Path(self.folder), split_hub_name(name)
        if not (is_hub_gguf or re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)):
            return None
        names = reversed(folder.parts) if is_hub_gguf else [folder.name]
        return next((each for each in names if re.fullmatch("[0-9a-f]{40}", each)), None)
