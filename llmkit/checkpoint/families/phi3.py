"""Phi-3 and Phi-4: a Llama with fused projections, and optionally a window and LongRoPE."""

from collections.abc import Mapping
from typing import Any

from llmkit.checkpoint.family import (
    NO_BIASES,
    Family,
    GgufArchitecture,
    SpecChanges,
    window_in_every_layer,
)
from llmkit.checkpoint.fields import Fields, Positions, Share, Window
from llmkit.checkpoint.spec import ModelSpec
from llmkit.checkpoint.sublayers import DenseMLP, LayerSpec, SelfAttention


class Phi3Config(Fields, kw_only=True):
    max_position_embeddings: Positions = 4096
    original_max_position_embeddings: Positions | None = 4096
    rms_norm_eps: Share = 1e-5
    sliding_window: Window | None = None


def rewrite_config(document: dict[str, Any]) -> dict[str, Any]:
    """The first checkpoints call LongRoPE "su" or "yarn"."""
    return document | {
        key: rope | {"rope_type": "longrope"}
        for key in ("rope_scaling", "rope_parameters")
        if isinstance(rope := document.get(key), dict)
        and rope.get("rope_type", rope.get("type")) in ("su", "yarn")
    }


def read_config(config: Phi3Config) -> SpecChanges:
    return NO_BIASES | window_in_every_layer(config, config.sliding_window)


def layer(spec: ModelSpec, index: int) -> LayerSpec:
    return LayerSpec(SelfAttention(fused=True), DenseMLP(fused=True))


def derive_gguf_config(document: Mapping[str, Any]) -> dict[str, Any]:
    # llama.cpp turns the window off. The models were trained with it, so llmkit keeps it.
    derived = {"sliding_window": document.get("sliding_window") or None}
    factors = {key: document[key] for key in ("short_factor", "long_factor") if key in document}
    magnitude = document.get("attention_factor", 1.0)
    if not factors:
        if magnitude != 1:
            raise ValueError("rope.scaling.attn_factor needs the tensors of LongRoPE's factors")
        return derived
    if document["rope_scaling"]:
        raise ValueError("rope.scaling.factor cannot be combined with LongRoPE's factors")
    rope = {"rope_type": "longrope", "attention_factor": magnitude, **factors}
    return derived | {"rope_scaling": rope}


FAMILY = Family(
    name="phi3",
    architectures=("Phi3ForCausalLM",),
    falls_back=True,
    config=Phi3Config,
    rewrite_config=rewrite_config,
    partial_rope=True,
    read_config=read_config,
    layer=layer,
    gguf=GgufArchitecture(
        "phi3",
        defaults={"original_max_position_embeddings": None},
        keys={
            "attention.sliding_window": "sliding_window",
            "rope.scaling.original_context_length": "original_max_position_embeddings",
            "rope.scaling.attn_factor": "attention_factor",
        },
        config_tensors={
            "rope_factors_short.weight": "short_factor",
            "rope_factors_long.weight": "long_factor",
        },
        derive_config=derive_gguf_config,
        layer_names={"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    ),
)
