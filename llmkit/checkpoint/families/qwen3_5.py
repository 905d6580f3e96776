"""Qwen3.5: gated delta nets, with gated full attention in every nth layer."""

from typing import Annotated

from msgspec import Meta

from llmkit.checkpoint.families import qwen3_vl
from llmkit.checkpoint.family import (
    Family,
    GgufArchitecture,
    MtpNames,
    SpecChanges,
    layers_of_type,
)
from llmkit.checkpoint.fields import Fields, Positions, Share, Size
from llmkit.checkpoint.spec import DeltaSpec, ModelSpec
from llmkit.checkpoint.sublayers import (
    DenseMLP,
    LayerSpec,
    LinearAttention,
    SelfAttention,
)


class Qwen3_5Config(Fields, kw_only=True):
    max_position_embeddings: Positions = 32768
    head_dim: Size | None = 256
    partial_rotary_factor: Share | None = 0.25
    attn_output_gate: bool = True
    full_attention_interval: Size = 4
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_conv_kernel_dim: Annotated[int, Meta(ge=2, le=16)] = 4


def read_config(config: Qwen3_5Config) -> SpecChanges:
    count, interval = config.num_hidden_layers, config.full_attention_interval
    default = [index for index in range(count) if (index + 1) % interval]
    layers = layers_of_type(config, "linear_attention", default)
    if len(layers) == count:
        raise ValueError("no layer has full attention")
    if config.linear_num_value_heads % config.linear_num_key_heads:
        raise ValueError("linear_num_value_heads is no multiple of linear_num_key_heads")
    delta = DeltaSpec(
        layers=layers,
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        conv_width=config.linear_conv_kernel_dim,
    )
    return {
        "qk_norm": True,
        "attention_gate": config.attn_output_gate,
        "delta": delta if layers else None,
    }


def layer(spec: ModelSpec, index: int) -> LayerSpec:
    delta = spec.delta_at(index)
    return LayerSpec(LinearAttention(delta) if delta else SelfAttention(), DenseMLP())


FAMILY = Family(
    name="qwen3_5",
    architectures=("Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM"),
    config=Qwen3_5Config,
    partial_rope=True,
    read_config=read_config,
    layer=layer,
    norm_offset=1.0,  # the norms multiply by 1 + weight
    tensor_renames={**qwen3_vl.FAMILY.tensor_renames, r"^model\.mtp\.": "mtp."},
    unused_tensors=lambda spec: [r"^mtp\."],
    read_vision=qwen3_vl.FAMILY.read_vision,
    mtp=MtpNames(
        count_key="mtp_num_hidden_layers",
        layer="mtp.layers.0",
        projection="mtp.fc",
        embedding_norm="mtp.pre_fc_norm_embedding",
        hidden_norm="mtp.pre_fc_norm_hidden",
        final_norm="mtp.norm",
    ),
    gguf=GgufArchitecture("qwen35"),
)
