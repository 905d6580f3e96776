"""Phi-3 and Phi-4: a Llama with fused projections, and optionally a window and LongRoPE."""

from typing import Any

from llmkit.checkpoint.family import Family, SpecChanges, sliding_windows
from llmkit.checkpoint.fields import Fields, Positions, Share, Window
from llmkit.checkpoint.spec import ModelSpec
from llmkit.checkpoint.sublayers import DenseMLP, LayerSpec, SelfAttention


class Phi3Config(Fields, kw_only=True):
    max_position_embeddings: Positions = 4096
    original_max_position_embeddings: Positions | None = 4096
    rms_norm_eps: Share = 1e-5
    sliding_window: Window | None = None


def rewrite_config(document: dict[str, Any]) -> dict[str, Any]:
    """The first checkpoints call LongRoPE "su" or "yarn"."""
    return document | {
        key: rope | {"rope_type": "longrope"}
        for key in ("rope_scaling", "rope_parameters")
        if isinstance(rope := document.get(key), dict)
        and rope.get("rope_type", rope.get("type")) in ("su", "yarn")
    }


def read_config(config: Phi3Config) -> SpecChanges:
    return sliding_windows(config, config.sliding_window)


def layer(spec: ModelSpec, index: int) -> LayerSpec:
    return LayerSpec(SelfAttention(fused=True), DenseMLP(fused=True))


FAMILY = Family(
    name="phi3",
    architectures=("Phi3ForCausalLM",),
    falls_back=True,
    config=Phi3Config,
    rewrite_config=rewrite_config,
    partial_rope=True,
    read_config=read_config,
    layer=layer,
)
