"""The dense models of Granite 4: Granite 3's layers, with a fused MLP under another name.

The same architecture also has Mamba layers, experts, and attention without RoPE. Those are refused.
GGUF stores the dense models as Granite 3.
"""

from llmkit.checkpoint.families import granite
from llmkit.checkpoint.family import Family, SpecChanges
from llmkit.checkpoint.fields import Size, SizeOrZero
from llmkit.checkpoint.spec import ModelSpec
from llmkit.checkpoint.sublayers import DenseMLP, LayerSpec, SelfAttention


class Granite4Config(granite.GraniteConfig, kw_only=True):
    shared_intermediate_size: Size = 1024
    num_local_experts: SizeOrZero = 8
    position_embedding_type: str | None = None


def read_config(config: Granite4Config) -> SpecChanges:
    if others := set(config.layer_types or ["mamba"]) - {"attention", "full_attention"}:
        raise ValueError(f"llmkit's Granite has no layer type {min(others)!r}")
    if config.num_local_experts:
        raise ValueError("llmkit's Granite has no experts, so num_local_experts must be 0")
    if config.position_embedding_type != "rope":
        raise ValueError("llmkit's Granite needs the position_embedding_type 'rope'")
    mlp = {"intermediate_size": config.shared_intermediate_size, "mlp_bias": False}
    return granite.read_config(config) | mlp


def layer(spec: ModelSpec, index: int) -> LayerSpec:
    return LayerSpec(SelfAttention(), DenseMLP(fused=True))


FAMILY = Family(
    name="granitemoehybrid",
    architectures=("GraniteMoeHybridForCausalLM",),
    falls_back=True,
    config=Granite4Config,
    config_key_aliases={"layers_block_type": "layer_types"},
    read_config=read_config,
    layer=layer,
    tensor_renames={
        r"\.shared_mlp\.input_linear\.": ".mlp.gate_up_proj.",
        r"\.shared_mlp\.output_linear\.": ".mlp.down_proj.",
    },
)
