"""Llama, and Mistral, Qwen2 and Qwen3, which add windows, biases or norms to its attention."""

from llmkit.models.decoder import Family, Layer
from llmkit.models.layers.common import Attention, GatedMLP, WeightScope


def layer(site: WeightScope, index: int) -> Layer:
    return Layer(site, Attention(site / "self_attn", index), GatedMLP(site / "mlp"))


LLAMA = Family(layer)
