"""Qwen3-MoE."""

from llmkit.models.decoder import Family, Layer
from llmkit.models.layers.common import Attention, WeightScope
from llmkit.models.layers.moe import experts_or_mlp


def layer(site: WeightScope, index: int) -> Layer:
    return Layer(site, Attention(site / "self_attn", index), experts_or_mlp(site / "mlp", index))


QWEN3_MOE = Family(layer)
