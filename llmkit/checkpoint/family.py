"""The declaration of a model family, and the config rules that several families share.

Every module in `families/` is found by its `FAMILY`, so there is no registry to edit.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from llmkit.checkpoint import vision
from llmkit.checkpoint.fields import Fields
from llmkit.checkpoint.spec import ModelSpec, MoeSpec
from llmkit.checkpoint.sublayers import LayerSpec

ConfigT = TypeVar("ConfigT", bound=Fields)

SpecChanges = dict[str, Any]  # the fields of `ModelSpec` that differ from a Llama's


@dataclass(frozen=True)
class GgufArchitecture:
    """How llama.cpp's converter stores a family."""

    architecture: str
    # Whether the rows of q_proj and k_proj are reordered, so that RoPE rotates neighbours.
    interleaves_rope: bool = False
    # Keys of config.json that llama.cpp takes to have these values, unless the metadata has them.
    defaults: Mapping[str, object] = field(default_factory=dict)
    # The metadata keys that this family adds to the shared ones, and their names in config.json.
    keys: Mapping[str, str] = field(default_factory=dict)
    # The vectors that are stored as tensors and belong in config.json, and their names there.
    config_tensors: Mapping[str, str] = field(default_factory=dict)
    # Gives the keys that follow from the translated ones. It may raise ValueError.
    derive_config: Callable[[Mapping[str, Any]], dict[str, Any]] = lambda document: {}
    # The tensors of a layer that are not what their names mean in a Llama, and their modules.
    # A key may also be a tensor's whole name, such as "ffn_down_exps.scale".
    layer_names: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class MtpNames:
    """The modules of a family's multi-token prediction (MTP) head."""

    count_key: str  # in config.json
    layer: str  # `{n}` stands for the model's number of layers, and below, `{layer}` for this name
    projection: str
    embedding_norm: str
    hidden_norm: str
    final_norm: str


SOFTMAX_GATING, SIGMOID_GATING = 1, 2  # GGUF's values of `expert_gating_func`


@dataclass(frozen=True, kw_only=True)
class Family(Generic[ConfigT]):
    """Everything that llmkit knows about one family. Each module of `families/` declares one."""

    # The `model_type` in config.json, without any "_text" suffix. Dumps store it.
    name: str
    architectures: tuple[str, ...]
    # Whether `model_type` selects this family even if `architectures` names another native one.
    model_type_decides: bool = False
    # Whether other keys of config.json select this family, whatever its architecture is.
    recognises: Callable[[Mapping[str, Any]], bool] = lambda document: False
    # Whether transformers runs the variants that this declaration refuses.
    falls_back: bool = False

    # The keys of config.json, with their types and defaults.
    config: type[ConfigT]
    # Maps the family's own spelling of a key to its name in `config`.
    config_key_aliases: Mapping[str, str] = field(default_factory=dict)
    # Restates config.json in the shared keys where an alias cannot. It may raise ValueError.
    rewrite_config: Callable[[dict[str, Any]], dict[str, Any]] = lambda document: document
    # Keys that are refused unless they are absent or have one of the listed values.
    supported_values: Mapping[str, tuple[object, ...]] = field(default_factory=dict)
    # The values that `hidden_act` may have.
    activations: tuple[str, ...] = ("silu", "swish")
    # Whether `partial_rotary_factor` may restrict RoPE to a part of each head.
    partial_rope: bool = False
    # Says how the model differs from a Llama. It raises ValueError for an invalid config.
    read_config: Callable[[ConfigT], SpecChanges] = lambda config: {}

    # Describes the layer at an index. It is None for an encoder, whose layers are all BERT's.
    layer: Callable[[ModelSpec, int], LayerSpec] | None
    # The linear layers of a sequence classification head. A tanh follows all but the last.
    classifier: tuple[str, ...] = ("score",)
    # Added to the stored weights of the RMS norms, except the one inside a delta net.
    norm_offset: float = 0.0
    # Whether each sublayer's output is normalised too, before it is added to the residual stream.
    post_norms: bool = False
    # The only values of `quant_method` that it loads, if it does not load all the usual ones.
    quant_methods: tuple[str, ...] = ()

    # Regular expressions and their replacements, which turn stored tensor names into Llama's.
    tensor_renames: Mapping[str, str] = field(default_factory=dict)
    # Regular expressions for the renamed tensors that a checkpoint has and llmkit does not use.
    unused_tensors: Callable[[ModelSpec], list[str]] = lambda spec: []
    gguf: GgufArchitecture | None = None
    mtp: MtpNames | None = None
    # Describes the vision encoder, whose tensors `tensor_renames` must begin with "vision.".
    read_vision: vision.Reader | None = None


class MoeConfig(Protocol):
    """The keys that the config of every family with experts has."""

    num_experts: int
    num_experts_per_tok: int
    moe_intermediate_size: int | None


# For a family whose code has no such biases, and so ignores these keys.
NO_BIASES: SpecChanges = {"attention_bias": False, "mlp_bias": False}
EXPERT_COUNT_KEYS = {"num_local_experts": "num_experts", "n_routed_experts": "num_experts"}


def rename_tensor(name: str, renames: Mapping[str, str]) -> str:
    """Apply a family's `tensor_renames`, in order, to a stored name."""
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return name


def layers_of_type(config: Fields, layer_type: str, default: Iterable[int]) -> tuple[int, ...]:
    """The layers that `layer_types` gives this type, or `default` if the key is absent.

    Every other layer must have full attention.
    """
    types = config.layer_types
    if types is None:
        return tuple(default)
    if others := set(types) - {layer_type, "full_attention"}:
        raise ValueError(f"this family has no layer type {min(others)!r}")
    if len(types) < config.num_hidden_layers:
        raise ValueError("layer_types lists fewer than num_hidden_layers")
    return tuple(index for index in range(config.num_hidden_layers) if types[index] == layer_type)


def sliding_windows(config: Fields, window: int | None, first_layer: int = 0) -> SpecChanges:
    """Give a window to the layers that `layer_types` names, or else to all from `first_layer`."""
    default = range(first_layer, config.num_hidden_layers)
    layers = layers_of_type(config, "sliding_attention", default)
    return {"window": window, "windowed_layers": layers} if window and layers else {}


def window_in_every_layer(config: Fields, window: int | None) -> SpecChanges:
    """For a family whose code ignores `layer_types`."""
    layers = tuple(range(config.num_hidden_layers))
    return {"window": window, "windowed_layers": layers} if window else {}


def refuse_gguf_routing(document: Mapping[str, Any]) -> None:
    """Raise ValueError if a GGUF file groups its experts, or scales their weights."""
    routing = {"expert_group_count": "n_group", "expert_weights_scale": "routed_scaling_factor"}
    for key, name in routing.items():
        if document.get(name) not in (None, 0, 1):
            raise ValueError(f"this family has no {key}")


def read_moe(config: MoeConfig, layers: Iterable[int], **routing: Any) -> MoeSpec | None:
    """Describe the experts of `layers`, if any. `routing` sets further fields of `MoeSpec`."""
    layers = tuple(layers)
    if not layers or not config.num_experts:
        return None
    if config.moe_intermediate_size is None:
        raise ValueError("experts need a moe_intermediate_size")
    moe = MoeSpec(
        layers=layers,
        experts=config.num_experts,
        per_token=config.num_experts_per_tok,
        intermediate_size=config.moe_intermediate_size,
        **routing,
    )
    group_size, rest = divmod(moe.experts, moe.groups)
    if rest or moe.kept_groups > moe.groups or (moe.groups > 1 and group_size < 2):
        raise ValueError(f"n_group and topk_group do not fit {moe.experts} experts")
    if moe.per_token > moe.kept_groups * group_size:
        raise ValueError(f"num_experts_per_tok {moe.per_token} is more than there are to choose")
    return moe
