"""EXAONE 3 and 3.5: a Llama with other names for its config keys and tensors."""

from llmkit.checkpoint.family import Family, GgufArchitecture
from llmkit.checkpoint.fields import Fields, Positive, Share
from llmkit.checkpoint.spec import ModelSpec
from llmkit.checkpoint.sublayers import DenseMLP, LayerSpec, SelfAttention


class ExaoneConfig(Fields, kw_only=True):
    rms_norm_eps: Share = 1e-5
    rope_theta: Positive | None = 500_000.0


def layer(spec: ModelSpec, index: int) -> LayerSpec:
    return LayerSpec(SelfAttention(), DenseMLP())


FAMILY = Family(
    name="exaone",
    architectures=("ExaoneForCausalLM",),
    # transformers runs EXAONE as a Llama, and saves it under that architecture.
    model_type_decides=True,
    config=ExaoneConfig,
    config_key_aliases={
        "num_layers": "num_hidden_layers",
        "layer_norm_epsilon": "rms_norm_eps",
        "activation_function": "hidden_act",
    },
    layer=layer,
    tensor_renames={
        r"^transformer\.wte": "model.embed_tokens",
        r"^transformer\.ln_f": "model.norm",
        r"^transformer\.h\.": "model.layers.",
        r"attn\.attention": "self_attn",
        r"\.out_proj": ".o_proj",
        r"\.ln_1": ".input_layernorm",
        r"\.ln_2": ".post_attention_layernorm",
        r"\.c_fc_0": ".gate_proj",
        r"\.c_fc_1": ".up_proj",
        r"\.c_proj": ".down_proj",
    },
    gguf=GgufArchitecture("exaone"),
)
