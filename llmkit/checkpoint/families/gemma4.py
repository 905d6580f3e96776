"""Gemma 4: Gemma 3's layers, with wider heads in the global ones.

The small models give each layer an embedding of its own, and their last layers read the KV cache of
earlier ones. The one with experts runs them beside a dense MLP.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec

from llmkit.checkpoint.families import gemma3
from llmkit.checkpoint.family import (
    SOFTMAX_GATING,
    Family,
    GgufArchitecture,
    SpecChanges,
    layers_of_type,
    read_moe,
    refuse_gguf_routing,
)
from llmkit.checkpoint.fields import Fields, Positions, Positive, Size, SizeOrZero, Window
from llmkit.checkpoint.spec import GlobalHeads, ModelSpec, RopeSpec
from llmkit.checkpoint.sublayers import DenseMLP, LayerSpec, PerLayerInput, SelfAttention, SparseMoE
from llmkit.checkpoint.vision import read_gemma4

_GLOBAL_EVERY = 6
_DEFAULT_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
_GLOBAL_KEYS = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
_UNROTATED = 1e20  # GGUF divides the frequencies that RoPE leaves out by 1e30


class Gemma4Config(Fields, kw_only=True):
    vocab_size: Size = 262144
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    hidden_act: str = "gelu_pytorch_tanh"
    max_position_embeddings: Positions = 131072
    tie_word_embeddings: bool = True
    rope_local_base_freq: Positive = 1e4
    sliding_window: Window = 512
    final_logit_softcapping: Positive | None = None
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: SizeOrZero = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: SizeOrZero | None = 256
    vocab_size_per_layer_input: Size = 262144
    enable_moe_block: bool = False
    num_experts: SizeOrZero = 0
    num_experts_per_tok: Size = 1
    moe_intermediate_size: Size | None = None

    allows_proportional_rope: ClassVar[bool] = True


def rewrite_config(document: dict[str, Any]) -> dict[str, Any]:
    """Drop the keys that are null in a model without experts, and restate the global heads."""
    document = {key: value for key, value in document.items() if value is not None}
    document.setdefault("rope_parameters", {"full_attention": _DEFAULT_ROPE})
    if "unified" in str(document.get("model_type")):
        document["hidden_size_per_layer_input"] = 0
    if not document.get("attention_k_eq_v"):  # transformers then ignores this key
        document.pop("num_global_key_value_heads", None)
    if (by_layer := document.get("per_layer_config")) is not None:
        document |= _global_keys(document, by_layer)
    return gemma3.rewrite_config(document)


def _global_keys(document: dict[str, Any], by_layer: object) -> dict[str, Any]:
    """Turn transformers' settings for each global layer into the published keys."""
    if not isinstance(types := document.get("layer_types", []), list):
        raise ValueError("layer_types must be a list")
    layers = {str(index) for index, kind in enumerate(types) if kind == "full_attention"}
    if not isinstance(by_layer, dict) or (
        by_layer and {key.lstrip("0") or "0" for key in by_layer} != layers
    ):
        raise ValueError("per_layer_config must have an object for each layer of full_attention")
    first, *others = by_layer.values() or [{}]
    if (
        not isinstance(first, dict)
        or first.keys() - _GLOBAL_KEYS
        or others.count(first) < len(others)
    ):
        raise ValueError("per_layer_config may only give all global layers the same heads")
    own = {_GLOBAL_KEYS[key]: value for key, value in first.items()}
    return {"global_head_dim": document.get("head_dim", 256)} | own


def read_config(config: Gemma4Config) -> SpecChanges:
    count, per_layer_size = config.num_hidden_layers, config.hidden_size_per_layer_input or 0
    default = (index for index in range(count) if (index + 1) % _GLOBAL_EVERY)
    # As in transformers, the last layer is always global.
    windowed = tuple(
        i for i in layers_of_type(config, "sliding_attention", default) if i < count - 1
    )
    kinds = [index in windowed for index in range(count)]
    if set(kinds) != set(kinds[: max(count - config.num_kv_shared_layers, 0)]):
        raise ValueError("num_kv_shared_layers leaves a layer type with no layer that has a cache")
    if per_layer_size and config.vocab_size_per_layer_input != config.vocab_size:
        raise ValueError("llmkit's Gemma 4 needs vocab_size_per_layer_input to equal vocab_size")
    if config.enable_moe_block and not config.num_experts:
        raise ValueError("enable_moe_block needs num_experts")
    return {
        "max_positions": config.max_position_embeddings,
        "qk_norm": True,
        "mlp_bias": False,
        "window": config.sliding_window,
        "windowed_layers": windowed,
        "window_rope": RopeSpec(theta=config.rope_local_base_freq),
        "global_heads": _global_heads(config),
        "shared_kv_layers": config.num_kv_shared_layers,
        "shared_kv_mlp_factor": 1 + config.use_double_wide_mlp,
        "per_layer_size": per_layer_size,
        "attention_scale": 1.0,
        "embedding_scale": config.hidden_size**0.5,
        "logit_cap": config.final_logit_softcapping,
        "moe": read_moe(config, range(count) if config.enable_moe_block else ()),
    }


def _global_heads(config: Gemma4Config) -> GlobalHeads:
    heads, rope, size = config.num_attention_heads, config.rope, config.global_head_dim
    kv_heads = config.num_global_key_value_heads or config.num_key_value_heads or heads
    if heads % kv_heads:
        raise ValueError(
            f"num_attention_heads {heads} is no multiple of {kv_heads} global KV heads"
        )
    share = rope.partial_rotary_factor or config.partial_rotary_factor or 1
    if share != 1 and (rope.rope_type or rope.type) != "proportional":
        raise ValueError("only proportional RoPE may have a partial_rotary_factor")
    if size % 2 or int(size * share) % 2 or not int(size * share):
        raise ValueError(f"RoPE cannot pair the dimensions of global_head_dim {size}")
    return GlobalHeads(kv_heads=kv_heads, head_dim=size, values_from_keys=config.attention_k_eq_v)


def layer(spec: ModelSpec, index: int) -> LayerSpec:
    is_windowed, writers = index in spec.windowed_layers, spec.num_layers - spec.shared_kv_layers
    cache_of, factor = None, 1
    if index >= writers:
        cache_of = max(i for i in range(writers) if (i in spec.windowed_layers) == is_windowed)
        factor = spec.shared_kv_mlp_factor
    own_heads, moe = None if is_windowed else spec.global_heads, spec.moe_at(index)
    return LayerSpec(
        SelfAttention(own_heads=own_heads, value_norm=True, cache_of=cache_of),
        DenseMLP(activation="gelu_tanh", factor=factor),
        parallel_experts=SparseMoE(moe, activation="gelu_tanh", expert_scales=True)
        if moe
        else None,
        per_layer_input=PerLayerInput() if spec.per_layer_size else None,
        has_scalar=True,
    )


def unused_tensors(spec: ModelSpec) -> list[str]:
    """The audio layers, and the key and value weights of layers that share a cache."""
    shared = "|".join(map(str, range(spec.num_layers - spec.shared_kv_layers, spec.num_layers)))
    return [
        r"^(model\.)?(audio_(tower|embedder)|embed_audio)\.",
        rf"^model\.layers\.({shared})\.self_attn\.[kv]_(proj|norm)\.",
    ]


class _GgufLayers(msgspec.Struct):
    """What a GGUF file says about its layers. A list has an entry for each of them."""

    sliding_window_pattern: list[bool]
    key_length_swa: Size
    rope_freqs: list[float]
    intermediate_size: Size | list[Size]
    num_key_value_heads: Size | list[Size]
    num_kv_shared_layers: SizeOrZero
    dimension_count_swa: Size | None = None


def derive_gguf_config(document: Mapping[str, Any]) -> dict[str, Any]:
    refuse_gguf_routing(document)
    try:
        stored = msgspec.convert(document, _GgufLayers)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None
    windowed, count = stored.sliding_window_pattern, document["num_hidden_layers"]
    if len(windowed) != count or windowed[-1]:
        raise ValueError("attention.sliding_window_pattern must list all layers, and end globally")
    is_partial = stored.dimension_count_swa not in (None, stored.key_length_swa)
    if is_partial or document["partial_rotary_factor"] != 1 or document["rope_scaling"]:
        raise ValueError("Gemma 4 has no rope.scaling, and no partial rope.dimension_count")
    heads = _two_sizes("attention.head_count_kv", stored.num_key_value_heads, windowed)
    writes = [index < count - stored.num_kv_shared_layers for index in range(count)]
    width, shared_width = _two_sizes("feed_forward_length", stored.intermediate_size, writes)
    if shared_width not in (width, 2 * width):
        raise ValueError("feed_forward_length may only double in the layers that share a cache")
    share = _rotated_share(stored.rope_freqs, document["head_dim"])
    rope = {"partial_rotary_factor": share, "rope_theta": document["rope_theta"]}
    return {
        "dtype": "bfloat16",  # as it was trained, also if the file has F16 matrices
        "layer_types": ["sliding_attention" if each else "full_attention" for each in windowed],
        "head_dim": stored.key_length_swa,
        "global_head_dim": document["head_dim"],
        "num_key_value_heads": heads[0],
        "num_global_key_value_heads": heads[1],
        "intermediate_size": width,
        "use_double_wide_mlp": shared_width != width,
        "rope_parameters": {"full_attention": _DEFAULT_ROPE | rope},
        "vocab_size_per_layer_input": document["vocab_size"],
        "enable_moe_block": bool(document.get("num_experts")),
        "final_logit_softcapping": document["final_logit_softcapping"] or None,
    }


def _two_sizes(key: str, sizes: int | list[int], is_first_kind: list[bool]) -> tuple[int, int]:
    """The size that the layers of the first kind have, and the size that the others have."""
    if isinstance(sizes, int):
        return sizes, sizes
    by_kind = dict(zip(is_first_kind, sizes, strict=False))
    if sizes != [by_kind.get(kind) for kind in is_first_kind]:
        raise ValueError(f"{key} must list all layers, with one size for those of each kind")
    return by_kind.get(True, sizes[0]), by_kind.get(False, sizes[0])


def _rotated_share(divisors: list[float], head_dim: int) -> float:
    """llama.cpp has no proportional RoPE, so it divides the unused frequencies down to zero."""
    pairs = divisors.count(1)
    if 2 * len(divisors) != head_dim or not all(each > _UNROTATED for each in divisors[pairs:]):
        raise ValueError("rope_freqs.weight does not describe proportional RoPE")
    return pairs / len(divisors)


_GGUF = GgufArchitecture(
    "gemma4",
    defaults={
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
        "expert_gating_func": SOFTMAX_GATING,
    },
    keys={
        "attention.sliding_window": "sliding_window",
        "attention.sliding_window_pattern": "sliding_window_pattern",
        "attention.shared_kv_layers": "num_kv_shared_layers",
        "attention.key_length_swa": "key_length_swa",
        "attention.value_length_swa": "value_length_swa",  # the tensors' shapes check it
        "rope.dimension_count_swa": "dimension_count_swa",
        "rope.freq_base_swa": "rope_local_base_freq",
        "embedding_length_per_layer_input": "hidden_size_per_layer_input",
        "final_logit_softcapping": "final_logit_softcapping",
    },
    config_tensors={"rope_freqs.weight": "rope_freqs"},
    derive_config=derive_gguf_config,
    layer_names={
        "ffn_norm": "pre_feedforward_layernorm",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        **{f"post_ffw_norm{n}": f"post_feedforward_layernorm{n}" for n in ("", "_1", "_2")},
        "ffn_down_exps.scale": "mlp.gate.per_expert_scale",
        "layer_output_scale.weight": "layer_scalar",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
    },
)

FAMILY = Family(
    name="gemma4",
    architectures=(
        "Gemma4ForCausalLM",
        "Gemma4ForConditionalGeneration",
        "Gemma4UnifiedForCausalLM",
        "Gemma4UnifiedForConditionalGeneration",
    ),
    config=Gemma4Config,
    config_key_aliases={
        "hidden_activation": "hidden_act",
        "top_k_experts": "num_experts_per_tok",
        "expert_intermediate_size": "moe_intermediate_size",
    },
    rewrite_config=rewrite_config,
    supported_values={
        "attn_logit_softcapping": (None,),
        "use_bidirectional_attention": ("vision",),
    },
    activations=("gelu_pytorch_tanh",),
    partial_rope=True,
    read_config=read_config,
    layer=layer,
    post_norms=True,
    tensor_renames={
        **gemma3.FAMILY.tensor_renames,
        r"^(model\.)?(embed_vision|vision_embedder)\.": "vision.",
        r"(?<=\d)\.(moe\.)?experts\.": ".mlp.experts.",
        r"\.router\.(proj\.)?": ".mlp.gate.",
    },
    unused_tensors=unused_tensors,
    read_vision=read_gemma4,
    gguf=_GGUF,
)
