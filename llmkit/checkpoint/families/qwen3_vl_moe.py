"""Qwen3-VL MoE: Qwen3-MoE with the vision encoder of Qwen3-VL."""

import dataclasses

from llmkit.checkpoint.families import qwen3_moe, qwen3_vl
from llmkit.checkpoint.spec import ModelSpec
from llmkit.checkpoint.sublayers import DenseMLP, LayerSpec, SelfAttention, SparseMoE


class Qwen3VLMoeConfig(qwen3_moe.Qwen3MoeConfig, kw_only=True):
    norm_topk_prob: bool = True


def layer(spec: ModelSpec, index: int) -> LayerSpec:
    moe = spec.moe_at(index)
    return LayerSpec(SelfAttention(), SparseMoE(moe, transposed=True) if moe else DenseMLP())


FAMILY = dataclasses.replace(
    qwen3_moe.FAMILY,
    name="qwen3_vl_moe",
    architectures=("Qwen3VLMoeForConditionalGeneration",),
    config=Qwen3VLMoeConfig,
    supported_values={"norm_topk_prob": (True,)},
    layer=layer,
    tensor_renames=qwen3_vl.FAMILY.tensor_renames,
    read_vision=qwen3_vl.FAMILY.read_vision,
    gguf=None,
)
