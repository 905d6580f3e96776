"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases."""

from typing import Any

from llmkit.checkpoint.family import (
    EXPERT_COUNT_KEYS,
    Family,
    SpecChanges,
    layers_of_type,
    read_moe,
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
    return LayerSpec(SelfAttention(), SparseMoE(spec.moe, interleaved=True))


FAMILY = Family(
    name="gpt_oss",
    architectures=("GptOssForCausalLM",),
    config=GptOssConfig,
    config_key_aliases={**EXPERT_COUNT_KEYS, "intermediate_size": "moe_intermediate_size"},
    rewrite_config=rewrite_config,
    read_config=read_config,
    layer=layer,
    quant_methods=("mxfp4",),
    tensor_renames={r"\.mlp\.router\.": ".mlp.gate."},
)
