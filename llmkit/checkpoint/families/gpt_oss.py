"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases."""

from collections.abc import Mapping
from typing import Any

from llmkit.checkpoint.family import (
    EXPERT_COUNT_KEYS,
    Family,
    GgufArchitecture,
    SpecChanges,
    layers_of_type,
    read_moe,
    refuse_gguf_routing,
)
from llmkit.checkpoint.fields import Fields, Positions, Positive, Share, Size, Window
from llmkit.checkpoint.spec import ModelSpec
from llmkit.checkpoint.sublayers import LayerSpec, SelfAttention, SparseMoE

_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}
_SOFTMAX_OF_CHOSEN = 3  # GGUF's `expert_gating_func` for a softmax over the chosen experts only


class GptOssConfig(Fields, kw_only=True):
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 64
    max_position_embeddings: Positions = 131072
    rms_norm_eps: Share = 1e-5
    rope_theta: Positive | None = 150_000.0
    attention_bias: bool = True
    sliding_window: Window = 128
    num_experts: Size = 128
    num_experts_per_tok: Size = 4
    moe_intermediate_size: Size | None = None
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0


def rewrite_config(document: dict[str, Any]) -> dict[str, Any]:
    has_rope = document.get("rope_parameters") or document.get("rope_scaling")
    return document if has_rope else document | {"rope_parameters": _DEFAULT_ROPE}


def read_config(config: GptOssConfig) -> SpecChanges:
    layers, clamp = range(config.num_hidden_layers), (config.swiglu_alpha, config.swiglu_limit)
    return {
        "attention_sinks": True,
        "window": config.sliding_window,
        "windowed_layers": layers_of_type(config, "sliding_attention", layers[::2]),
        "moe": read_moe(config, layers, biases=True, clamp=clamp),
    }


def layer(spec: ModelSpec, index: int) -> LayerSpec:
    assert spec.moe
    return LayerSpec(SelfAttention(), SparseMoE(spec.moe, transposed=True, interleaved=True))


def derive_gguf_config(document: Mapping[str, Any]) -> dict[str, Any]:
    refuse_gguf_routing(document)
    if document.get("window_rope_theta") not in (None, document["rope_theta"]):
        raise ValueError("llmkit's gpt-oss needs rope.freq_base_swa to equal rope.freq_base")
    # llama.cpp rounds YaRN's bounds, and published files have no key for that. The model was
    # trained without rounding. A file with no scaling must not get `_DEFAULT_ROPE`.
    rope = {"truncate": False} | (document["rope_scaling"] or {"rope_type": "default"})
    width = document.get("moe_intermediate_size") or document.get("intermediate_size")
    return {
        "intermediate_size": width,  # config.json's name for the size of an expert
        "rope_scaling": rope,
        "layer_types": _gguf_layer_types(document),
        "dtype": "bfloat16",  # the checkpoint's, also if the converter wrote F16
    }


def _gguf_layer_types(document: Mapping[str, Any]) -> list[str]:
    """The pattern is a flag for each layer, or a period whose last layer is global (0: none is)."""
    pattern, layers = document["sliding_window_pattern"], range(document["num_hidden_layers"])
    if isinstance(pattern, int) and pattern >= 0:
        pattern = [not pattern or (index + 1) % pattern for index in layers]
    if not isinstance(pattern, list) or len(pattern) < len(layers):
        raise ValueError("attention.sliding_window_pattern is no period, nor a flag for each layer")
    return ["sliding_attention" if each else "full_attention" for each in pattern]


FAMILY = Family(
    name="gpt_oss",
    architectures=("GptOssForCausalLM",),
    config=GptOssConfig,
    config_key_aliases={**EXPERT_COUNT_KEYS, "intermediate_size": "moe_intermediate_size"},
    rewrite_config=rewrite_config,
    read_config=read_config,
    layer=layer,
    quant_methods=("mxfp4", "gguf"),
    tensor_renames={r"\.mlp\.router\.": ".mlp.gate."},
    gguf=GgufArchitecture(
        "gpt-oss",
        defaults={"expert_gating_func": _SOFTMAX_OF_CHOSEN, "sliding_window_pattern": 2},
        keys={
            "attention.sliding_window": "sliding_window",
            "attention.sliding_window_pattern": "sliding_window_pattern",
            "rope.freq_base_swa": "window_rope_theta",
        },
        derive_config=derive_gguf_config,
    ),
)
