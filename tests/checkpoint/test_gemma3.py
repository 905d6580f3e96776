"""Gemma 3's config, in the multimodal form that leaves out most defaults."""

import json

import pytest
from msgspec.structs import replace

from llmkit.checkpoint.config_json import read_spec
from llmkit.checkpoint.shapes import SHAPES
from llmkit.checkpoint.spec import RopeSpec
from llmkit.config.engine import ModelConfig
from llmkit.errors import ModelError

GEMMA_27B = {
    "model_type": "gemma3_text",
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_hidden_layers": 62,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "query_pre_attn_scalar": 168,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "sliding_window": 1024,
}


def read(folder, **changes):
    outer = {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3"}
    document = outer | {"torch_dtype": "float16", "text_config": GEMMA_27B | changes}
    (folder / "config.json").write_text(json.dumps(document))
    return read_spec(folder, ModelConfig(model="", model_impl="llmkit"))


def test_only_global_layers_are_scaled_and_float16_is_never_chosen(tmp_path):
    rope = RopeSpec(theta=1e6, scaling="linear", factor=8)
    assert read(tmp_path) == replace(SHAPES["gemma-3-27b"], rope=rope)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"hidden_activation": "gelu"}, "activation 'gelu'"),
        ({"rope_parameters": {"rope_theta": 1e4}}, "an object for each layer type"),
        ({"rope_parameters": {"sliding_attention": 3}}, "an object for each layer type"),
        ({"rope_parameters": {"full_attention": 3}}, "rope_parameters"),
        ({"rope_parameters": {"sliding_attention": {"rope_theta": -1}}}, "rope_local_base_freq"),
        ({"layer_types": ["chunked_attention"] * 62}, "chunked_attention"),
    ],
)
def test_a_variant_is_refused_by_name(tmp_path, changes, cause):
    with pytest.raises(ModelError, match=cause):
        read(tmp_path, **changes)
