"""Granite 3: a Llama that scales its embeddings, attention scores, sublayers and logits."""

from llmkit.checkpoint.family import Family, SpecChanges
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


FAMILY = Family(
    name="granite",
    architectures=("GraniteForCausalLM",),
    falls_back=True,
    config=GraniteConfig,
    read_config=read_config,
    layer=layer,
)
