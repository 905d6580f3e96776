"""Gemma 3's language model: windowed and global layers, each kind with its own RoPE.

Its MLP gates with GELU, and each sublayer has a norm after it as well as before it.
"""

from typing import Any

from llmkit.checkpoint.family import Family, SpecChanges, layers_of_type
from llmkit.checkpoint.fields import Fields, Positions, Positive, Size, Window
from llmkit.checkpoint.spec import ModelSpec, RopeSpec
from llmkit.checkpoint.sublayers import DenseMLP, LayerSpec, SelfAttention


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
        raise ValueError("llmkit's Gemma 3 does not scale the RoPE of sliding_attention")
    theta = {"rope_local_base_freq": local["rope_theta"]} if "rope_theta" in local else {}
    return document | {"rope_parameters": by_type.get("full_attention")} | theta


def read_config(config: Gemma3Config) -> SpecChanges:
    layers = range(config.num_hidden_layers)
    windowed = (index for index in layers if (index + 1) % config.sliding_window_pattern)
    return {
        "max_positions": config.max_position_embeddings,  # it already counts the RoPE factor
        "qk_norm": True,
        "window": config.sliding_window,
        "windowed_layers": layers_of_type(config, "sliding_attention", windowed),
        "window_rope": RopeSpec(theta=config.rope_local_base_freq),
        "attention_scale": config.query_pre_attn_scalar**-0.5,
        "embedding_scale": config.hidden_size**0.5,
        "logit_cap": config.final_logit_softcapping,
    }


def layer(spec: ModelSpec, index: int) -> LayerSpec:
    return LayerSpec(SelfAttention(), DenseMLP(activation="gelu_tanh"))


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
    },
    unused_tensors=lambda spec: [r"^(model\.)?(vision_tower|multi_modal_projector)\."],
)
