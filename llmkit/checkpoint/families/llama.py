"""Llama: grouped-query attention with RoPE, and a SwiGLU MLP, in every layer.

The other families are declared by how they differ from this one.
"""

from llmkit.checkpoint.family import Family, GgufArchitecture, SpecChanges, layers_of_type
from llmkit.checkpoint.fields import Fields
from llmkit.checkpoint.spec import ModelSpec
from llmkit.checkpoint.sublayers import DenseMLP, LayerSpec, SelfAttention


def read_config(config: Fields) -> SpecChanges:
    # vLLM gives such a layer a window and transformers does not, so the file is ambiguous.
    if layers_of_type(config, "sliding_attention", default=()):
        raise ValueError("this family has no layer type 'sliding_attention'")
    return {}


def layer(spec: ModelSpec, index: int) -> LayerSpec:
    return LayerSpec(SelfAttention(), DenseMLP())


FAMILY = Family(
    name="llama",
    architectures=("LlamaForCausalLM",),
    config=Fields,
    read_config=read_config,
    layer=layer,
    gguf=GgufArchitecture("llama", interleaves_rope=True),
)
