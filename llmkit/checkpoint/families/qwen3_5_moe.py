"""Qwen3.5 MoE: Qwen3.5 with routed experts and a gated shared expert in place of every MLP."""

from llmkit.checkpoint.families import qwen3_5
from llmkit.checkpoint.family import (
    EXPERT_COUNT_KEYS,
    SOFTMAX_GATING,
    Family,
    GgufArchitecture,
    SpecChanges,
    read_moe,
)
from llmkit.checkpoint.fields import Size, SizeOrZero
from llmkit.checkpoint.spec import ModelSpec
from llmkit.checkpoint.sublayers import (
    DenseMLP,
    LayerSpec,
    LinearAttention,
    SelfAttention,
    SparseMoE,
)


class Qwen3_5MoeConfig(qwen3_5.Qwen3_5Config, kw_only=True):
    intermediate_size: Size = 1  # the model has no dense MLP, so config.json gives no size for one
    num_experts: SizeOrZero = 256
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size | None = None
    shared_expert_intermediate_size: SizeOrZero = 512


def read_config(config: Qwen3_5MoeConfig) -> SpecChanges:
    shared = config.shared_expert_intermediate_size
    layers = range(config.num_hidden_layers)
    moe = read_moe(config, layers, shared_size=shared, shared_gate=shared > 0)
    return {**qwen3_5.read_config(config), "moe": moe}


def layer(spec: ModelSpec, index: int) -> LayerSpec:
    delta, moe = spec.delta_at(index), spec.moe_at(index)
    mixer = LinearAttention(delta) if delta else SelfAttention()
    return LayerSpec(mixer, SparseMoE(moe) if moe else DenseMLP())


FAMILY = Family(
    name="qwen3_5_moe",
    architectures=("Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM"),
    config=Qwen3_5MoeConfig,
    config_key_aliases=EXPERT_COUNT_KEYS,
    supported_values={"norm_topk_prob": (True,)},
    partial_rope=True,
    read_config=read_config,
    layer=layer,
    norm_offset=qwen3_5.FAMILY.norm_offset,
    tensor_renames=qwen3_5.FAMILY.tensor_renames,
    unused_tensors=qwen3_5.FAMILY.unused_tensors,
    read_vision=qwen3_5.FAMILY.read_vision,
    mtp=qwen3_5.FAMILY.mtp,
    gguf=GgufArchitecture("qwen35moe", defaults={"expert_gating_func": SOFTMAX_GATING}),
)
