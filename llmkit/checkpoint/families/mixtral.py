"""Mixtral: Mistral's attention, and softmax-routed experts in every layer."""

from collections.abc import Mapping
from typing import Any

from llmkit.checkpoint.family import (
    EXPERT_COUNT_KEYS,
    NO_BIASES,
    SOFTMAX_GATING,
    Family,
    GgufArchitecture,
    SpecChanges,
    read_moe,
    refuse_gguf_routing,
    window_in_every_layer,
)
from llmkit.checkpoint.fields import Fields, Positions, Positive, Share, Size, Window
from llmkit.checkpoint.spec import ModelSpec
from llmkit.checkpoint.sublayers import LayerSpec, SelfAttention, SparseMoE


class MixtralConfig(Fields, kw_only=True):
    max_position_embeddings: Positions = 131072
    num_key_value_heads: Size | None = 8
    rms_norm_eps: Share = 1e-5
    rope_theta: Positive | None = 1e6
    sliding_window: Window | None = None
    num_experts: Size = 8
    num_experts_per_tok: Size = 2
    moe_intermediate_size: Size | None = None


def read_config(config: MixtralConfig) -> SpecChanges:
    moe = read_moe(config, range(config.num_hidden_layers))
    return {"moe": moe, **NO_BIASES, **window_in_every_layer(config, config.sliding_window)}


def layer(spec: ModelSpec, index: int) -> LayerSpec:
    assert spec.moe
    return LayerSpec(SelfAttention(), SparseMoE(spec.moe))


def derive_gguf_config(document: Mapping[str, Any]) -> dict[str, Any]:
    refuse_gguf_routing(document)
    return {}


FAMILY = Family(
    name="mixtral",
    architectures=("MixtralForCausalLM",),
    falls_back=True,
    config=MixtralConfig,
    config_key_aliases={**EXPERT_COUNT_KEYS, "intermediate_size": "moe_intermediate_size"},
    read_config=read_config,
    layer=layer,
    tensor_renames={
        r"\.block_sparse_moe\.": ".mlp.",
        r"\.w1\.": ".gate_proj.",
        r"\.w2\.": ".down_proj.",
        r"\.w3\.": ".up_proj.",
    },
    gguf=GgufArchitecture(
        "llama",
        interleaves_rope=True,
        defaults={"expert_gating_func": SOFTMAX_GATING},
        derive_config=derive_gguf_config,
    ),
)
