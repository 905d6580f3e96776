"""Gemma 4's language model: Gemma 3's layers, with wider heads in the global ones.

The small models give each layer an embedding of its own, and their last layers read the KV cache of
earlier ones. The one with experts runs them beside a dense MLP.
"""

from typing import Any, ClassVar

from llmkit.checkpoint.families import gemma3
from llmkit.checkpoint.family import Family, SpecChanges, layers_of_type, read_moe
from llmkit.checkpoint.fields import Fields, Positions, Positive, Size, SizeOrZero, Window
from llmkit.checkpoint.spec import GlobalHeads, ModelSpec, RopeSpec
from llmkit.checkpoint.sublayers import DenseMLP, LayerSpec, PerLayerInput, SelfAttention, SparseMoE

_GLOBAL_EVERY = 6
_DEFAULT_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
_GLOBAL_KEYS = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}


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
    types = enumerate(document.get("layer_types") or ())
    layers = {index for index, kind in types if kind == "full_attention"}
    if not isinstance(by_layer, dict) or (by_layer and set(map(int, by_layer)) != layers):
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
    """The vision and audio layers, and the key and value weights of layers that share a cache."""
    shared = "|".join(map(str, range(spec.num_layers - spec.shared_kv_layers, spec.num_layers)))
    return [
        r"^(model\.)?((vision|audio)_(tower|embedder)|embed_(vision|audio))\.",
        rf"^model\.layers\.({shared})\.self_attn\.[kv]_(proj|norm)\.",
    ]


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
        r"(?<=\d)\.(moe\.)?experts\.": ".mlp.experts.",
        r"\.router\.(proj\.)?": ".mlp.gate.",
    },
    unused_tensors=unused_tensors,
)
