"""What config.json and --quantization may say. None of it needs the weights."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmkit.checkpoint.config_json import read_spec
from llmkit.config.engine import EngineConfig, ModelConfig
from llmkit.errors import ConfigError, ModelError
from tests.models.quantization.packers import AWQ, FP8, GPTQ, compressed, modelopt
from tests.support.checkpoints import TINY_LLAMA

MODEL = TINY_LLAMA | {"model_type": "glm4_moe", "n_routed_experts": 8, "moe_intermediate_size": 32}


def scheme_of(folder, declared, option=None):
    (folder / "config.json").write_text(json.dumps(MODEL | {"quantization_config": declared}))
    return read_spec(folder, ModelConfig(model="", quantization=option)).quantization


@pytest.mark.parametrize(
    ("declared", "options", "scheme"),
    [
        (None, ["int8"], "int8"),
        (None, ["int4"], "int4"),
        (None, ["fp8"], "online-fp8"),
        (modelopt("NVFP4"), [None, "modelopt", "modelopt_fp4"], "modelopt"),
        (AWQ, [None, "awq", "awq_marlin", "moe_wna16"], "awq"),
        (GPTQ, [None, "gptq", "gptq_marlin", "moe_wna16"], "gptq"),
        (GPTQ | {"desc_act": True, "static_groups": True}, [None], "gptq"),
        (GPTQ | {"format": "gptq_v2"}, ["gptq"], "gptq_v2"),
        (GPTQ | {"dynamic": {"-:.*attn.*": True, "lm_head": True}}, [None], "gptq"),
        (compressed() | {"sparsity_config": {"format": "dense"}}, [None], "compressed-tensors"),
        (FP8, [None, "fp8"], "fp8"),
        (compressed(actorder="weight"), [None, "compressed-tensors"], "compressed-tensors"),
    ],
)
def test_the_names_of_a_scheme(tmp_path, declared, options, scheme):
    assert {scheme_of(tmp_path, declared, option).scheme for option in options} == {scheme}


@pytest.mark.parametrize(
    ("declared", "option"), [(None, "awq"), (None, "modelopt"), (AWQ, "gptq"), (FP8, "int8")]
)
def test_the_option_must_agree_with_the_checkpoint(tmp_path, declared, option):
    with pytest.raises(ConfigError, match=f"--quantization (is )?{option}"):
        scheme_of(tmp_path, declared, option)


@pytest.mark.parametrize(
    ("fields", "params"),
    [
        ({"compression_config": {"sparsity_config": {"format": "dense"}}}, "{}"),
        ({"quantization": "none"}, ""),
        ({"quantization": True}, "[]"),
        ({}, '{"quantization": "int4"}'),
    ],
)
def test_entries_that_leave_the_weights_as_they_are(tmp_path, fields, params):
    (tmp_path / "config.json").write_text(json.dumps(MODEL | fields))
    (tmp_path / "params.json").write_text(params)
    assert read_spec(tmp_path, ModelConfig(model="")).quantization is None


def test_another_name_is_refused():
    with pytest.raises(ConfigError, match=r"--quantization cannot be 'hqq'.*int8, int4"):
        EngineConfig.from_options({"model": "any", "quantization": "hqq"})


@pytest.mark.parametrize(
    ("declared", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "quantization 'bitsandbytes'"),
        (AWQ | {"version": "gemv"}, "awq with version 'gemv'"),
        (AWQ | {"zero_point": False}, "zero_point False"),
        (AWQ | {"group_size": -2}, "group_size"),
        (GPTQ | {"bits": 3}, "gptq with bits 3"),
        (GPTQ | {"bits": 8}, "8 bits, zero points and group_size 16"),
        ({"quant_method": "gguf"}, "quantization 'gguf'"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 8}}}, "a dynamic bits 8"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format True"),
        (GPTQ | {"adapter": {"name": "lora", "rank": 32}}, "adapter 'set'"),
        (GPTQ | {"dynamic": {".*": {"sym": "no"}}}, "a dynamic sym 'no'"),
        (GPTQ | {"dynamic": {"+:(": {"sym": True}}}, "no regular expression"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "no regular expression"),
        (FP8 | {"activation_scheme": "other"}, "activation_scheme 'other'"),
        (FP8 | {"fmt": "e5m2"}, "fmt 'e5m2'"),
        (FP8 | {"store_dtype": "mxfp4"}, "store_dtype 'mxfp4'"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (compressed() | {"moe_sparsity_config": {"method": "prune"}}, "moe_sparsity_config"),
        (
            compressed() | {"config_groups": {"g": {"format": "mxfp4", "weights": {}}}},
            "a group's format 'mxfp4'",
        ),
        (compressed(num_bits=8, type="float") | {"format": "float-quantized"}, "strategy 'group'"),
        (compressed(num_bits=2), "num_bits 2"),
        (compressed(num_bits=8, symmetric=False), "zero points and group_size 16"),
        (compressed(num_bits=8, symmetric=False) | {"format": "int-quantized"}, "symmetric False"),
        (
            compressed(num_bits=8, actorder="group") | {"format": "int-quantized"},
            "actorder 'group'",
        ),
        (compressed(actorder="other"), "actorder 'other'"),
        (compressed() | {"format": "float-quantized"}, "num_bits 4"),
        (compressed() | {"format": "mixed-precision"}, "format 'mixed-precision'"),
        (
            compressed() | {"kv_cache_scheme": {"type": "float", "strategy": "attn_head"}},
            "attn_head",
        ),
        (compressed() | {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(tmp_path, declared, cause):
    with pytest.raises(ModelError, match=cause):
        scheme_of(tmp_path, declared)


@pytest.mark.parametrize(
    "declared",
    [
        AWQ | {"modules_to_not_convert": ["mlp.gate", "model.layers.0.", "shared_experts"]},
        GPTQ | {"dynamic": {r"-:model\.layers\.0\.": {}, "-:.*shared_expert.*": {}}},
        compressed() | {"ignore": ["lm_head", r"re:.*layers\.0\.", "re:.*shared_experts.*"]},
        modelopt("NVFP4", exclude_modules=["lm_head", "model.layers.0.*", "*shared_experts*"]),
    ],
)
def test_excluded_modules_are_known_from_the_config(tmp_path, declared):
    wanted = ("layers.0.self_attn", "layers.0.mlp", "layers.1.mlp.shared_expert")
    assert scheme_of(tmp_path, declared).unquantized == wanted


KEYS = sorted({*AWQ, *GPTQ, *FP8, *compressed(), "dynamic", "ignore", "adapter", "quant_algo"})
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=3,
)


@settings(max_examples=40)
@given(st.sampled_from([AWQ, GPTQ, FP8, compressed()]), st.sampled_from(KEYS), VALUES)
def test_any_value_gives_a_scheme_or_a_one_line_error(tmp_path_factory, declared, key, value):
    folder = tmp_path_factory.getbasetemp() / "any-quantization"
    folder.mkdir(exist_ok=True)
    try:
        assert scheme_of(folder, declared | {key: value}).group >= 0
    except ModelError as error:
        assert str(error).isprintable()
