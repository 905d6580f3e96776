"""Qwen2: a Llama with biases on queries, keys and values, and optional windows in later layers."""

from llmkit.checkpoint.family import Family, GgufArchitecture, SpecChanges, sliding_windows
from llmkit.checkpoint.fields import Fields, Positions, SizeOrZero, Window
from llmkit.checkpoint.spec import ModelSpec
from llmkit.checkpoint.sublayers import DenseMLP, LayerSpec, SelfAttention


class Qwen2Config(Fields, kw_only=True):
    max_position_embeddings: Positions = 32768
    use_sliding_window: bool = False
    sliding_window: Window | None = 4096
    max_window_layers: SizeOrZero = 28  # despite its name, the first layer that has a window


def read_config(config: Qwen2Config) -> SpecChanges:
    window = config.sliding_window if config.use_sliding_window else None
    return {"qkv_bias": True, **sliding_windows(config, window, config.max_window_layers)}


def layer(spec: ModelSpec, index: int) -> LayerSpec:
    return LayerSpec(SelfAttention(), DenseMLP())


FAMILY = Family(
    name="qwen2",
    architectures=("Qwen2ForCausalLM",),
    config=Qwen2Config,
    read_config=read_config,
    layer=layer,
    gguf=GgufArchitecture("qwen2", defaults={"attention_bias": False}),
)
