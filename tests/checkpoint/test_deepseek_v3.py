"""The configs of the published DeepSeek and Kimi models, and the metadata of their GGUF files."""

import json

import pytest
from msgspec.structs import replace

from llmkit.checkpoint.config_json import read_spec
from llmkit.checkpoint.footprint import parameter_count
from llmkit.checkpoint.shapes import SHAPES
from llmkit.checkpoint.sharding import shard_of
from llmkit.checkpoint.spec import RopeSpec
from llmkit.config.engine import ModelConfig
from llmkit.errors import ModelError
from tests.checkpoint.opening import opened, refusal
from tests.doctor.test_fit import GIB, plan
from tests.models.quantization.packers import compressed
from tests.support.gguf_files import GgufFile

YARN = {"type": "yarn", "original_max_position_embeddings": 4096, "beta_slow": 1}
YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
FP8["weight_block_size"] = [128, 128]
V3 = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
    "model_type": "deepseek_v3",
    "torch_dtype": "bfloat16",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_nextn_predict_layers": 1,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 2048,
    "moe_layer_freq": 1,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "max_position_embeddings": 163840,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "rope_scaling": YARN | {"factor": 40, "beta_fast": 32},
    "tie_word_embeddings": False,
    "quantization_config": FP8,
}
K2 = V3 | {
    "model_type": "kimi_k2",
    "vocab_size": 163840,
    "num_nextn_predict_layers": 0,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "first_k_dense_replace": 1,
    "n_routed_experts": 384,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.827,
    "max_position_embeddings": 131072,
    "rope_theta": 50000.0,
    "rope_scaling": YARN | {"factor": 32.0, "beta_fast": 1.0},
}
FLOATS = [
    "lm_head",
    "re:.*self_attn.*",
    "re:.*shared_experts.*",
    r"re:.*mlp\.(gate|up|down)_proj.*",
]
K2_5_TEXT = K2 | {
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "rope_scaling": YARN | {"factor": 64.0, "beta_fast": 32.0},
    "quantization_config": compressed(group_size=32) | {"ignore": FLOATS},
}
PUBLISHED = {
    "V3": V3,
    "V3.1": V3 | {"quantization_config": FP8 | {"scale_fmt": "ue8m0"}},
    "K2": K2,
    "K2.5": {
        "architectures": ["KimiK25ForConditionalGeneration"],
        "model_type": "kimi_k25",
        "text_config": K2_5_TEXT,
    },
}
V3_ROPE = RopeSpec(
    scaling="yarn", factor=40, original_max_positions=4096, low_freq_factor=1, high_freq_factor=32
)


def write(folder, document):
    (folder / "config.json").write_text(json.dumps(document))
    return folder


def assert_is_v3(spec):
    shape = SHAPES["deepseek-v3"]
    assert spec.attention_scale == pytest.approx(shape.attention_scale, rel=1e-3)
    assert spec == replace(shape, rope=V3_ROPE, attention_scale=spec.attention_scale)


@pytest.mark.parametrize("name", ["V3", "V3.1"])
def test_v3_has_the_shape_that_is_timed(tmp_path, name):
    spec = read_spec(write(tmp_path, PUBLISHED[name]))
    assert (spec.quantization.code_type, spec.quantization.group) == ("fp8", 128)
    assert_is_v3(replace(spec, quantization=None))


@pytest.mark.parametrize(
    ("name", "total", "active", "positions", "gigabytes"),
    [("V3", 671, 37, 163840, 671), ("K2", 1026, 32, 131072, 1029), ("K2.5", 1026, 32, 262144, 595)],
)
def test_the_published_sizes(tmp_path, name, total, active, positions, gigabytes):
    spec = read_spec(write(tmp_path, PUBLISHED[name]))
    whole = shard_of(spec, 0, 1)
    assert spec.max_positions == positions
    assert parameter_count(spec, whole) == pytest.approx(total * 1e9, rel=0.002)
    assert parameter_count(spec, whole, active=True) == pytest.approx(active * 1e9, rel=0.03)
    # In memory each row has its own scales, where a file has one for a block of rows.
    fit, _ = plan(tmp_path, 2048 * GIB)
    assert fit.weight_bytes == pytest.approx(gigabytes * 1e9, rel=0.06)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["DeepseekV2ForCausalLM"], "model_type": "deepseek_v2"}, "DeepseekV2"),
        (
            {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32"},
            "DeepseekV32",
        ),
        ({"scoring_func": "softmax"}, "scoring_func 'softmax'"),
        ({"topk_method": "group_limited_greedy"}, "topk_method 'group_limited_greedy'"),
        ({"index_topk": 2048}, "index_topk 2048"),
        ({"moe_layer_freq": 2}, "moe_layer_freq 2"),
    ],
)
@pytest.mark.parametrize("impl", ["auto", "llmkit"])
def test_a_variant_is_refused_by_name(tmp_path, changes, cause, impl):
    with pytest.raises(ModelError, match=cause):
        read_spec(write(tmp_path, V3 | changes), ModelConfig(model="", model_impl=impl))


V3_METADATA = {
    "block_count": 61,
    "context_length": 163840,
    "embedding_length": 7168,
    "feed_forward_length": 18432,
    "leading_dense_block_count": 3,
    "vocab_size": 129280,
    "attention.head_count": 128,
    "attention.head_count_kv": 1,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "attention.q_lora_rank": 1536,
    "attention.kv_lora_rank": 512,
    "attention.key_length": 576,
    "attention.value_length": 512,
    "attention.key_length_mla": 192,
    "attention.value_length_mla": 128,
    "expert_count": 256,
    "expert_used_count": 8,
    "expert_shared_count": 1,
    "expert_group_count": 8,
    "expert_group_used_count": 4,
    "expert_feed_forward_length": 2048,
    "expert_weights_scale": 2.5,
    "expert_weights_norm": True,
    "expert_gating_func": 2,
    "rope.freq_base": 1e4,
    "rope.dimension_count": 64,
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 40.0,
    "rope.scaling.original_context_length": 4096,
    "rope.scaling.yarn_log_multiplier": 0.1,
}


@pytest.fixture
def gguf_with(tiny_model, tmp_path):
    """Write V3's metadata over a tiny Llama's tensors. None drops a key."""

    def write_file(changes):
        model, keys = GgufFile(tiny_model), (V3_METADATA | changes).items()
        model.architecture = "deepseek2"
        model.metadata |= {f"deepseek2.{key}": value for key, value in keys if value is not None}
        return model.write(tmp_path / "a.gguf")

    return write_file


def test_the_metadata_of_v3(gguf_with):
    assert_is_v3(replace(opened(gguf_with({})).spec, vocab_size=129280))


def test_a_file_without_groups_has_none_unless_they_are_given(gguf_with):
    path = gguf_with({"expert_group_count": None, "expert_group_used_count": None})
    assert opened(path).spec.moe.groups == 1
    moe = opened(path, hf_overrides={"n_group": 8, "topk_group": 4}).spec.moe
    assert moe == SHAPES["deepseek-v3"].moe


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"expert_gating_func": None}, "DeepSeek-V2"),
        ({"expert_gating_func": 1}, "DeepSeek-V2"),
        ({"attention.indexer.top_k": 2048}, "attention.indexer.top_k"),
        ({"attention.temperature_scale": 0.1}, "attention.temperature_scale"),
        ({"attention.key_length_mla": 64}, "qk_nope_head_dim"),
        ({"rope.scaling.yarn_log_multiplier": "0.1"}, "yarn_log_multiplier"),
    ],
)
def test_a_gguf_variant_is_refused_by_name(gguf_with, changes, cause):
    assert cause in refusal(gguf_with(changes))
