"""DeepSeek-V3, R1 and Kimi-K2: multi-head latent attention, with experts like GLM-4.5's."""

from collections.abc import Mapping
from typing import Any

import msgspec

from llmkit.checkpoint.families import glm4_moe
from llmkit.checkpoint.family import (
    EXPERT_COUNT_KEYS,
    SIGMOID_GATING,
    Family,
    GgufArchitecture,
    SpecChanges,
)
from llmkit.checkpoint.fields import Positions, Positive, Share, Size, SizeOrZero
from llmkit.checkpoint.rope import yarn_magnitude
from llmkit.checkpoint.spec import LatentSpec, ModelSpec
from llmkit.checkpoint.sublayers import LatentAttention, LayerSpec
from llmkit.errors import ModelError


class DeepseekV3Config(glm4_moe.GroupedExpertsConfig, kw_only=True):
    max_position_embeddings: Positions = 4096
    rms_norm_eps: Share = 1e-6
    first_k_dense_replace: SizeOrZero = 3
    num_experts: SizeOrZero = 256
    moe_intermediate_size: Size | None = 2048
    routed_scaling_factor: Positive = 2.5
    n_group: Size = 8
    topk_group: Size = 4
    q_lora_rank: Size | None = 1536
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128
    rope_interleave: bool = True


def rewrite_config(document: dict[str, Any]) -> dict[str, Any]:
    """All heads share one cached vector, and RoPE sees only the rotary part of each."""
    return document | {"num_key_value_heads": 1, "head_dim": document.get("qk_rope_head_dim", 64)}


def read_config(config: DeepseekV3Config) -> SpecChanges:
    head_dim, rope = config.qk_nope_head_dim + config.qk_rope_head_dim, config.rope
    scale = head_dim**-0.5
    if rope.mscale_all_dim and (rope.rope_type or rope.type or "default") != "default":
        scale *= yarn_magnitude(rope.factor or 1, rope.mscale_all_dim) ** 2
    latent = LatentSpec(
        query_rank=config.q_lora_rank or 0,
        latent_dim=config.kv_lora_rank,
        plain_dim=config.qk_nope_head_dim,
        rotary_dim=config.qk_rope_head_dim,
        value_dim=config.v_head_dim,
        interleaved_rope=config.rope_interleave,
    )
    return {
        "head_dim": head_dim,
        "latent": latent,
        "attention_scale": scale,
        "mlp_bias": False,
        "moe": glm4_moe.read_grouped_experts(config),
    }


def layer(spec: ModelSpec, index: int) -> LayerSpec:
    assert spec.latent
    return LayerSpec(LatentAttention(spec.latent), glm4_moe.layer(spec, index).mlp)


class _GgufAttention(msgspec.Struct):
    """The keys of a GGUF file from which those of config.json are computed."""

    key_length: Size
    qk_rope_head_dim: Size
    yarn_log_multiplier: float = 0.0


def derive_gguf_config(document: Mapping[str, Any]) -> dict[str, Any]:
    if document.get("scoring_func") != SIGMOID_GATING:  # without the key, llama.cpp uses softmax
        raise ModelError(
            "llmkit does not support DeepSeek-V2's routing, which this GGUF file asks for: "
            f"choose a model with expert_gating_func {SIGMOID_GATING}, such as DeepSeek-V3."
        )
    try:
        stored = msgspec.convert(document, _GgufAttention)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None
    rope = document["rope_scaling"]
    if rope and stored.yarn_log_multiplier:
        # The file has a tenth of `mscale_all_dim`, and llama.cpp takes `mscale` to equal that key.
        weight = round(10 * stored.yarn_log_multiplier, 6)
        rope = rope | {"mscale": weight, "mscale_all_dim": weight}
    return {
        "scoring_func": "sigmoid",
        "qk_nope_head_dim": stored.key_length - stored.qk_rope_head_dim,
        "q_lora_rank": document.get("q_lora_rank") or None,
        "partial_rotary_factor": 1.0,
        "rope_scaling": rope,
    }


_GGUF = GgufArchitecture(
    "deepseek2",
    defaults={
        "norm_topk_prob": False,
        "first_k_dense_replace": 0,
        "routed_scaling_factor": 1.0,
        "n_group": 1,
        "topk_group": 1,
    },
    keys={
        "expert_gating_func": "scoring_func",
        "attention.q_lora_rank": "q_lora_rank",
        "attention.kv_lora_rank": "kv_lora_rank",
        # A file that has the `_mla` keys gives the size of the latent in the two before them.
        "attention.key_length": "key_length",
        "attention.value_length": "v_head_dim",
        "attention.key_length_mla": "key_length",
        "attention.value_length_mla": "v_head_dim",
        "rope.dimension_count": "qk_rope_head_dim",
        "rope.scaling.yarn_log_multiplier": "yarn_log_multiplier",
    },
    derive_config=derive_gguf_config,
    layer_names={
        **{f"attn_{x}": f"self_attn.{x}_proj" for x in ("q_a", "q_b", "kv_b", "k_b", "v_b")},
        **{f"attn_{x}_norm": f"self_attn.{x}_layernorm" for x in ("q_a", "kv_a")},
        "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    },
)

FAMILY = Family(
    name="deepseek_v3",
    architectures=("DeepseekV3ForCausalLM", "KimiK25ForConditionalGeneration"),
    config=DeepseekV3Config,
    config_key_aliases=EXPERT_COUNT_KEYS,
    rewrite_config=rewrite_config,
    supported_values={
        "scoring_func": ("sigmoid",),
        "topk_method": ("noaux_tc",),
        "moe_layer_freq": (1,),
        "index_topk": (None,),  # V3.2's sparse attention
    },
    read_config=read_config,
    layer=layer,
    mtp=glm4_moe.FAMILY.mtp,
    tensor_renames={
        r"^(language_model\.model|model\.language_model)\.": "model.",
        r"^language_model\.lm_head\.": "lm_head.",
    },
    unused_tensors=lambda spec: [
        *glm4_moe.FAMILY.unused_tensors(spec),
        r"^(model\.)?(vision_tower|mm_projector)\.",
    ],
    gguf=_GGUF,
)
