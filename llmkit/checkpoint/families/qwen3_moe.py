"""Qwen3-MoE: Qwen3's attention, and softmax-routed experts in place of some or all MLPs."""

from llmkit.checkpoint.family import (
    EXPERT_COUNT_KEYS,
    SOFTMAX_GATING,
    Family,
    GgufArchitecture,
    SpecChanges,
    read_moe,
    sliding_windows,
)
from llmkit.checkpoint.fields import Fields, Positions, Size, SizeOrZero, Window
from llmkit.checkpoint.spec import ModelSpec
from llmkit.checkpoint.sublayers import DenseMLP, LayerSpec, SelfAttention, SparseMoE


class Qwen3MoeConfig(Fields, kw_only=True):
    max_position_embeddings: Positions = 32768
    use_sliding_window: bool = False
    sliding_window: Window | None = 4096
    num_experts: SizeOrZero = 128
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size | None = None
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1  # every nth layer has experts
    mlp_only_layers: list[int] | None = None


def read_config(config: Qwen3MoeConfig) -> SpecChanges:
    """Return the fields of `ModelSpec` that differ from a Llama's."""
    step, dense = config.decoder_sparse_step, config.mlp_only_layers or ()
    sparse = [i for i in range(step - 1, config.num_hidden_layers, step) if i not in dense]
    moe = read_moe(config, sparse, normalised=config.norm_topk_prob)
    window = config.sliding_window if config.use_sliding_window else None
    return {"qk_norm": True, "moe": moe, **sliding_windows(config, window)}


def layer(spec: ModelSpec, index: int) -> LayerSpec:
    moe = spec.moe_at(index)
    return LayerSpec(SelfAttention(), SparseMoE(moe) if moe else DenseMLP())


FAMILY = Family(
    name="qwen3_moe",
    architectures=("Qwen3MoeForCausalLM",),
    config=Qwen3MoeConfig,
    config_key_aliases=EXPERT_COUNT_KEYS,
    read_config=read_config,
    layer=layer,
    gguf=GgufArchitecture(
        "qwen3moe", defaults={"norm_topk_prob": True, "expert_gating_func": SOFTMAX_GATING}
    ),
)
