"""Qwen3: a Llama with RMS norms on queries and keys, and optional windows in later layers."""

from llmkit.checkpoint.family import Family, GgufArchitecture, SpecChanges, sliding_windows
from llmkit.checkpoint.fields import Fields, Positions, Size, SizeOrZero, Window
from llmkit.checkpoint.spec import ModelSpec
from llmkit.checkpoint.sublayers import DenseMLP, LayerSpec, SelfAttention


class Qwen3Config(Fields, kw_only=True):
    max_position_embeddings: Positions = 32768
    head_dim: Size | None = 128
    use_sliding_window: bool = False
    sliding_window: Window | None = 4096
    max_window_layers: SizeOrZero = 28  # despite its name, the first layer that has a window


def read_config(config: Qwen3Config) -> SpecChanges:
    window = config.sliding_window if config.use_sliding_window else None
    return {"qk_norm": True, **sliding_windows(config, window, config.max_window_layers)}


def layer(spec: ModelSpec, index: int) -> LayerSpec:
    return LayerSpec(SelfAttention(), DenseMLP())


FAMILY = Family(
    name="qwen3",
    architectures=("Qwen3ForCausalLM",),
    config=Qwen3Config,
    read_config=read_config,
    layer=layer,
    gguf=GgufArchitecture("qwen3"),
)
