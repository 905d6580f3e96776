"""Mistral: a Llama whose attention has a sliding window. GGUF stores it as a Llama."""

from llmkit.checkpoint.family import Family, SpecChanges, sliding_windows
from llmkit.checkpoint.fields import Fields, Positions, Size, Window
from llmkit.checkpoint.spec import ModelSpec
from llmkit.checkpoint.sublayers import DenseMLP, LayerSpec, SelfAttention


class MistralConfig(Fields, kw_only=True):
    max_position_embeddings: Positions = 131072
    num_key_value_heads: Size | None = 8
    sliding_window: Window | None = 4096


def read_config(config: MistralConfig) -> SpecChanges:
    return sliding_windows(config, config.sliding_window)


def layer(spec: ModelSpec, index: int) -> LayerSpec:
    return LayerSpec(SelfAttention(), DenseMLP())


FAMILY = Family(
    name="mistral",
    architectures=("MistralForCausalLM",),
    config=MistralConfig,
    read_config=read_config,
    layer=layer,
)
