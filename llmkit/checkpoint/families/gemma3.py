"""Gemma 3: windowed and global layers, each kind with its own RoPE.

Its MLP gates with GELU, and each sublayer has a norm after it as well as before it.
"""

from collections.abc import Mapping
from typing import Any

from llmkit.checkpoint.family import Family, GgufArchitecture, SpecChanges, layers_of_type
from llmkit.checkpoint.fields import Fields, Positions, Positive, Size, Window
from llmkit.checkpoint.spec import ModelSpec, RopeSpec
from llmkit.checkpoint.sublayers import DenseMLP, LayerSpec, SelfAttention
from llmkit.checkpoint.vision import read_gemma3

_LAYERS_OF_27B = 62


class Gemma3Config(Fields, kw_only=True):
    # The multimodal checkpoints leave out every key that has its default value.
    vocab_size: Size = 262208
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    hidden_act: str = "gelu_pytorch_tanh"
    max_position_embeddings: Positions = 131072
    tie_word_embeddings: bool = True
    rope_theta: Positive | None = 1e6
    rope_local_base_freq: Positive = 1e4
    sliding_window: Window = 4096
    sliding_window_pattern: Size = 6  # every nth layer is global
    query_pre_attn_scalar: Positive = 256
    final_logit_softcapping: Positive | None = None


def rewrite_config(document: dict[str, Any]) -> dict[str, Any]:
    """Turn transformers 5's RoPE settings for each layer type into the published keys."""
    by_type = document.get("rope_parameters")
    if not isinstance(by_type, dict):
        return document
    local = by_type.get("sliding_attention") or {}
    if by_type.keys() - {"full_attention", "sliding_attention"} or not isinstance(local, dict):
        raise ValueError("rope_parameters must have an object for each layer type")
    if local.get("rope_type", local.get("type", "default")) != "default":
        raise ValueError("llmkit's Gemma does not scale the RoPE of sliding_attention")
    theta = {"rope_local_base_freq": local["rope_theta"]} if "rope_theta" in local else {}
    return document | {"rope_parameters": by_type.get("full_attention")} | theta


def read_config(config: Gemma3Config) -> SpecChanges:
    layers = range(config.num_hidden_layers)
    windowed = (index for index in layers if (index + 1) % config.sliding_window_pattern)
    return {
        "max_positions": config.max_position_embeddings,  # it already counts the RoPE factor
        "qk_norm": True,
        "mlp_bias": False,
        "window": config.sliding_window,
        "windowed_layers": layers_of_type(config, "sliding_attention", windowed),
        "window_rope": RopeSpec(theta=config.rope_local_base_freq),
        "attention_scale": config.query_pre_attn_scalar**-0.5,
        "embedding_scale": config.hidden_size**0.5,
        "logit_cap": config.final_logit_softcapping,
    }


def layer(spec: ModelSpec, index: int) -> LayerSpec:
    return LayerSpec(SelfAttention(), DenseMLP(activation="gelu_tanh"))


def derive_gguf_config(document: Mapping[str, Any]) -> dict[str, Any]:
    # GGUF has no key for the query scale, so llama.cpp recognises the one size that differs.
    is_27b = document["num_hidden_layers"] == _LAYERS_OF_27B
    width = document["hidden_size"] // document["num_attention_heads"]
    derived = {
        "query_pre_attn_scalar": width if is_27b else document["head_dim"],
        "final_logit_softcapping": document.get("final_logit_softcapping") or None,
    }
    if not document.get("sliding_window"):  # every layer is global, and the size has no effect
        return derived | {"sliding_window": 1, "sliding_window_pattern": 1}
    if isinstance(pattern := document.get("sliding_window_pattern"), list):
        types = ["sliding_attention" if each else "full_attention" for each in pattern]
        return derived | {"layer_types": types, "sliding_window_pattern": 1}
    return derived


FAMILY = Family(
    name="gemma3",
    architectures=("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"),
    falls_back=True,
    config=Gemma3Config,
    config_key_aliases={"hidden_activation": "hidden_act"},
    rewrite_config=rewrite_config,
    supported_values={"attn_logit_softcapping": (None,)},
    activations=("gelu_pytorch_tanh",),
    read_config=read_config,
    layer=layer,
    norm_offset=1.0,
    post_norms=True,
    tensor_renames={
        r"^(language_model\.model|model\.language_model)\.": "model.",
        r"^language_model\.lm_head\.": "lm_head.",
        r"^(model\.)?vision_tower\.(vision_model\.)?": "vision.",
        r"^(model\.)?multi_modal_projector\.": "vision.",
    },
    unused_tensors=lambda spec: [r"^vision\.head\."],
    read_vision=read_gemma3,
    gguf=GgufArchitecture(
        "gemma3",
        keys={
            "attention.sliding_window": "sliding_window",
            "attention.sliding_window_pattern": "sliding_window_pattern",
            "rope.freq_base_swa": "rope_local_base_freq",
            "final_logit_softcapping": "final_logit_softcapping",
        },
        derive_config=derive_gguf_config,
        layer_names={
            "ffn_norm": "pre_feedforward_layernorm",
            "post_ffw_norm": "post_feedforward_layernorm",
        },
    ),
)
