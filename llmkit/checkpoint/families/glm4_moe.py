"""GLM-4.5: attention with partial RoPE, a few dense layers, and then layers with experts.

The router scores experts with a sigmoid, and picks them from the best groups. Every token also goes
through a shared expert.
"""

from llmkit.checkpoint.family import (
    EXPERT_COUNT_KEYS,
    SIGMOID_GATING,
    Family,
    GgufArchitecture,
    MtpNames,
    SpecChanges,
    read_moe,
)
from llmkit.checkpoint.fields import Fields, Positive, Share, Size, SizeOrZero
from llmkit.checkpoint.spec import ModelSpec, MoeSpec
from llmkit.checkpoint.sublayers import DenseMLP, LayerSpec, SelfAttention, SparseMoE


class GroupedExpertsConfig(Fields, kw_only=True):
    """The keys that GLM-4.5 shares with DeepSeek-V3."""

    first_k_dense_replace: SizeOrZero = 1  # the number of dense layers at the start
    num_experts: SizeOrZero = 128
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size | None = None
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.0
    n_group: Size = 1
    topk_group: Size = 1
    n_shared_experts: SizeOrZero = 1


class Glm4MoeConfig(GroupedExpertsConfig, kw_only=True):
    rms_norm_eps: Share = 1e-5
    partial_rotary_factor: Share | None = 0.5
    use_qk_norm: bool = False


def read_grouped_experts(config: GroupedExpertsConfig) -> MoeSpec | None:
    return read_moe(
        config,
        range(config.first_k_dense_replace, config.num_hidden_layers),
        normalised=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
        biased_sigmoid=True,
        groups=config.n_group,
        kept_groups=config.topk_group,
        shared_size=(config.moe_intermediate_size or 0) * config.n_shared_experts,
    )


def read_config(config: Glm4MoeConfig) -> SpecChanges:
    return {
        "attention_bias": False,  # the output projection never has a bias
        "qkv_bias": config.attention_bias,
        "qk_norm": config.use_qk_norm,
        "moe": read_grouped_experts(config),
    }


def layer(spec: ModelSpec, index: int) -> LayerSpec:
    moe = spec.moe_at(index)
    mlp = SparseMoE(moe, shared_name="shared_experts") if moe else DenseMLP()
    return LayerSpec(SelfAttention(), mlp)


FAMILY = Family(
    name="glm4_moe",
    architectures=("Glm4MoeForCausalLM",),
    config=Glm4MoeConfig,
    config_key_aliases=EXPERT_COUNT_KEYS,
    partial_rope=True,
    read_config=read_config,
    layer=layer,
    # Checkpoints end with an extra layer for multi-token prediction.
    unused_tensors=lambda spec: [rf"^model\.layers\.{spec.num_layers}\."],
    mtp=MtpNames(
        count_key="num_nextn_predict_layers",
        layer="model.layers.{n}",
        projection="{layer}.eh_proj",
        embedding_norm="{layer}.enorm",
        hidden_norm="{layer}.hnorm",
        final_norm="{layer}.shared_head.norm",
    ),
    gguf=GgufArchitecture(
        "glm4moe",
        defaults={
            "norm_topk_prob": False,
            "first_k_dense_replace": 0,
            "expert_gating_func": SIGMOID_GATING,
        },
    ),
)
