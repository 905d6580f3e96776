"""Granite 3: a Llama that scales its embeddings, attention scores, sublayers and logits."""

from collections.abc import Mapping
from typing import Any

from llmkit.checkpoint.family import Family, GgufArchitecture, SpecChanges
from llmkit.checkpoint.fields import Fields, Positive
from llmkit.checkpoint.spec import ModelSpec
from llmkit.checkpoint.sublayers import DenseMLP, LayerSpec, SelfAttention


class GraniteConfig(Fields, kw_only=True):
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0  # a divisor


def read_config(config: GraniteConfig) -> SpecChanges:
    return {
        "embedding_scale": config.embedding_multiplier,
        "attention_scale": config.attention_multiplier,
        "residual_scale": config.residual_multiplier,
        "logit_scale": 1 / config.logits_scaling,
    }


def layer(spec: ModelSpec, index: int) -> LayerSpec:
    return LayerSpec(SelfAttention(), DenseMLP())


def derive_gguf_config(document: Mapping[str, Any]) -> dict[str, Any]:
    """GGUF also stores a dense Granite 4 as this family, with some keys of the hybrid models."""
    if not document.get("uses_rope", True):
        raise ValueError("llmkit's Granite needs RoPE, which rope.scaling.finetuned turns off")
    derived = {
        "attention_multiplier": document.get("attention_multiplier") or document["head_dim"] ** -0.5
    }
    if size := document.get("shared_expert_intermediate_size"):
        derived["intermediate_size"] = size
    if isinstance(heads := document.get("num_key_value_heads"), list):
        if len(set(heads)) != 1:
            raise ValueError("llmkit's Granite needs one attention.head_count_kv in every layer")
        derived["num_key_value_heads"] = heads[0]
    return derived


FAMILY = Family(
    name="granite",
    architectures=("GraniteForCausalLM",),
    falls_back=True,
    config=GraniteConfig,
    read_config=read_config,
    layer=layer,
    gguf=GgufArchitecture(
        "granite",
        interleaves_rope=True,
        keys={
            "embedding_scale": "embedding_multiplier",
            "attention.scale": "attention_multiplier",
            "residual_scale": "residual_multiplier",
            "logit_scale": "logits_scaling",
            "rope.scaling.finetuned": "uses_rope",
        },
        derive_config=derive_gguf_config,
    ),
)
