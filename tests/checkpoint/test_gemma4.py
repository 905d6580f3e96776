"""The configs of the published Gemma 4 models, and the metadata of their GGUF files."""

import json

import numpy as np
import pytest
from msgspec.structs import replace

from llmkit.checkpoint.config_json import read_spec
from llmkit.checkpoint.shapes import SHAPES
from llmkit.checkpoint.spec import GlobalHeads
from llmkit.config.engine import ModelConfig
from llmkit.errors import ModelError
from tests.checkpoint.opening import opened, refusal
from tests.doctor.test_fit import GIB, plan
from tests.support.families import build_family
from tests.support.gguf_files import GgufFile

SHARED = {
    "model_type": "gemma4_text",
    "dtype": "bfloat16",
    "vocab_size": 262144,
    "vocab_size_per_layer_input": 262144,
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "final_logit_softcapping": 30.0,
    "tie_word_embeddings": True,
    "attention_bias": False,
    "enable_moe_block": False,
    "use_double_wide_mlp": False,
    **dict.fromkeys(("num_experts", "top_k_experts", "expert_intermediate_size")),
    "rope_parameters": {
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 1e6,
            "partial_rotary_factor": 0.25,
        },
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
}
SMALL = {"max_position_embeddings": 131072, "sliding_window": 512, "attention_k_eq_v": False}
SMALL |= {"hidden_size_per_layer_input": 256, "use_bidirectional_attention": None}
LARGE = {"max_position_embeddings": 262144, "sliding_window": 1024, "attention_k_eq_v": True}
LARGE |= {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8}
EXPERTS["moe_intermediate_size"] = 704


def sizes(hidden, inner, layers, global_every, heads, kv_heads, global_kv_heads, shared=0):
    period = ["sliding_attention"] * (global_every - 1) + ["full_attention"]
    return SHARED | {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "layer_types": period * (layers // global_every),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "num_global_key_value_heads": global_kv_heads,
        "num_kv_shared_layers": shared,
    }


PUBLISHED = {
    "E2B": sizes(1536, 6144, 35, 5, 8, 1, None, 20) | SMALL | {"use_double_wide_mlp": True},
    "E4B": sizes(2560, 10240, 42, 6, 8, 2, None, 18) | SMALL,
    "12B": sizes(3840, 15360, 48, 6, 16, 8, 1) | LARGE | {"model_type": "gemma4_unified_text"},
    "26B-A4B": sizes(2816, 2112, 30, 6, 16, 8, 2) | LARGE | EXPERTS,
    "31B": sizes(5376, 21504, 60, 6, 32, 16, 4) | LARGE,
}


def write(folder, name, outer=None, **changes):
    kind = PUBLISHED[name]["model_type"].removesuffix("_text")
    architecture = kind.title().replace("_", "") + "ForConditionalGeneration"
    document = {"architectures": [architecture], "model_type": kind} | (outer or {})
    text = {"text_config": PUBLISHED[name] | changes}
    (folder / "config.json").write_text(json.dumps(document | text))
    return folder


def read(folder):
    return read_spec(folder, ModelConfig(model="", model_impl="llmkit"))


def test_the_31b_has_the_shape_that_is_timed(tmp_path):
    shape = SHAPES["gemma-4-31b"]
    assert read(write(tmp_path, "31B")) == replace(shape, rope=replace(shape.rope, theta=1e6))


@pytest.mark.parametrize(("name", "kv_heads", "writers"), [("E2B", 1, 15), ("E4B", 2, 24)])
def test_the_small_models_share_caches(tmp_path, name, kv_heads, writers):
    spec = read(write(tmp_path, name))
    assert spec.global_heads == GlobalHeads(kv_heads=kv_heads, head_dim=512, values_from_keys=False)
    assert (spec.num_layers - spec.shared_kv_layers, spec.per_layer_size) == (writers, 256)


# Google's counts for E2B and E4B, 5.1 and 8 billion, include about 0.45 for vision and audio.
@pytest.mark.parametrize(
    ("name", "billions"),
    [("E2B", 4.65), ("E4B", 7.5), ("12B", 11.95), ("26B-A4B", 25.2), ("31B", 30.7)],
)
def test_the_doctor_counts_the_published_weights(tmp_path, name, billions):
    fit, _ = plan(write(tmp_path, name), 141 * GIB)
    assert fit.fits and fit.weight_bytes == pytest.approx(2e9 * billions, rel=0.01)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"layer_types": -1, "per_layer_config": {}}, "layer_types must be a list"),
        ({"per_layer_config": {"x": {}}}, "an object for each layer of full_attention"),
    ],
)
def test_damaged_settings_by_layer_are_refused(tmp_path, changes, said):
    with pytest.raises(ModelError, match=said):
        read(write(tmp_path, "31B", **changes))


def test_bidirectional_attention_over_text_is_refused(tmp_path):
    with pytest.raises(ModelError, match="use_bidirectional_attention 'all'"):
        read_spec(write(tmp_path, "31B", use_bidirectional_attention="all"))


@pytest.mark.parametrize("stem", ["gemma4_assistant", "gemma4_unified_assistant"])
@pytest.mark.parametrize("impl", ["llmkit", pytest.param("auto", marks=pytest.mark.full)])
def test_an_assistant_drafter_is_refused(tmp_path, stem, impl):
    architecture = stem.title().replace("_", "") + "ForCausalLM"
    outer = {"architectures": [architecture], "model_type": stem, "backbone_hidden_size": 5376}
    four = {"num_hidden_layers": 4, "layer_types": PUBLISHED["31B"]["layer_types"][-4:]}
    write(tmp_path, "31B", outer, num_kv_shared_layers=4, vocab_size_per_layer_input=0, **four)
    with pytest.raises(ModelError, match=architecture):
        read_spec(tmp_path, ModelConfig(model="", model_impl=impl))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return build_family(tmp_path_factory.mktemp("gemma4"), "gemma4_small")[0]


def test_a_gguf_file_has_the_spec_of_the_original_model(saved, tmp_path):
    model = GgufFile(saved, "gemma4_small").quantize(lambda name: "F16")
    assert opened(model.write(tmp_path / "a.gguf")).spec == opened(saved).spec


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("feed_forward_length", [176, 176, 176, 176, 352], "feed_forward_length"),
        ("feed_forward_length", [176, 176, 176, 528, 528], "may only double"),
        ("attention.head_count_kv", [3, 3], "attention.head_count_kv"),
        ("attention.sliding_window_pattern", [True] * 5, "sliding_window_pattern"),
        ("attention.sliding_window_pattern", 6, "sliding_window_pattern"),
        ("attention.shared_kv_layers", -1, "num_kv_shared_layers"),
        ("rope.dimension_count_swa", 8, "rope.dimension_count"),
        ("rope.scaling.factor", 8.0, "rope.scaling"),
        ("attn_logit_softcapping", 50.0, "the key 'gemma4.attn_logit_softcapping'"),
    ],
)
def test_a_gguf_variant_is_refused_by_name(saved, tmp_path, key, value, cause):
    model = GgufFile(saved, "gemma4_small")
    model.metadata[f"gemma4.{key}"] = value
    assert cause in refusal(model.write(tmp_path / "a.gguf"))


@pytest.mark.parametrize("divisors", [None, [1.0] * 3 + [8.0] * 9, [1e30, 1.0] * 6, [1.0] * 4])
def test_other_rope_divisors_are_refused(saved, tmp_path, divisors):
    model = GgufFile(saved, "gemma4_small")
    del model.tensors["rope_freqs.weight"]
    if divisors:
        model.tensors["rope_freqs.weight"] = np.array(divisors, np.float32)
    assert "rope_freqs" in refusal(model.write(tmp_path / "a.gguf"))
