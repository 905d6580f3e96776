"""DeepSeek-V3, R1 and Kimi-K2: multi-head latent attention, with experts like GLM-4.5's."""

from typing import Any

from llmkit.checkpoint.families import glm4_moe
from llmkit.checkpoint.family import EXPERT_COUNT_KEYS, Family, SpecChanges
from llmkit.checkpoint.fields import Positions, Positive, Share, Size, SizeOrZero
from llmkit.checkpoint.rope import yarn_magnitude
from llmkit.checkpoint.spec import LatentSpec, ModelSpec
from llmkit.checkpoint.sublayers import LatentAttention, LayerSpec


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
)
