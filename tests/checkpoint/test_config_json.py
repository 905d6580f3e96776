"""config.json is read as transformers reads it, or refused by the name of what is wrong."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmkit.checkpoint import config_json
from llmkit.checkpoint.config_json import read_spec
from llmkit.checkpoint.spec import ModelSpec, RopeSpec
from llmkit.errors import ModelError
from tests.checkpoint.opening import opened, refusal
from tests.support.checkpoints import edit_json

LEAST = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 1000,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 2.0,
    "high_freq_factor": 5.0,
    "original_max_position_embeddings": 512,
}
GLM = {"architectures": ["Glm4MoeForCausalLM"], "n_routed_experts": 8, "moe_intermediate_size": 16}
QWEN3_5 = {"architectures": ["Qwen3_5ForCausalLM"], "full_attention_interval": 2}


def write_config(folder, **fields):
    (folder / "config.json").write_text(json.dumps(LEAST | fields))
    return folder


def test_every_field_is_read(tmp_path):
    write_config(
        tmp_path,
        num_key_value_heads=2,
        head_dim=24,
        max_position_embeddings=4096,
        rms_norm_eps=1e-5,
        tie_word_embeddings=True,
        attention_bias=True,
        mlp_bias=True,
        torch_dtype="bfloat16",
        rope_theta=500_000,
        rope_scaling=LLAMA3,
    )
    assert read_spec(tmp_path) == ModelSpec(
        family="llama",
        dtype="bfloat16",
        vocab_size=1000,
        hidden_size=64,
        intermediate_size=160,
        num_layers=3,
        num_heads=4,
        num_kv_heads=2,
        head_dim=24,
        max_positions=4096,
        norm_eps=1e-5,
        rope=RopeSpec(
            theta=500_000,
            scaling="llama3",
            factor=32,
            low_freq_factor=2,
            high_freq_factor=5,
            original_max_positions=512,
        ),
        tied_embeddings=True,
        attention_bias=True,
        mlp_bias=True,
    )


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"rope_theta": 1e5, "rope_scaling": None, "torch_dtype": "bfloat16"},
        {"rope_theta": 1e5, "rope_scaling": {"type": "linear", "factor": 4}},
        {"rope_theta": 5e5, "rope_scaling": LLAMA3},
        {"rope_parameters": {"rope_theta": 5e5, **LLAMA3}, "dtype": "bfloat16"},
        {"rope_scaling": {k: v for k, v in LLAMA3.items() if not k.startswith("original")}},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 2e5}, "rope_theta": 1e5},
        {"rope_parameters": {"rope_type": "default"}, "rope_scaling": LLAMA3, "rope_theta": 1e5},
        {"num_key_value_heads": None, "head_dim": None},
    ],
)
def test_a_file_means_what_transformers_makes_of_it(tmp_path, fields):
    """transformers fills in every default as it saves, in the spelling of version 5."""
    from transformers import LlamaConfig

    LlamaConfig.from_pretrained(write_config(tmp_path, **fields)).save_pretrained(tmp_path / "new")
    assert read_spec(tmp_path) == read_spec(tmp_path / "new")


def test_overrides_reach_the_language_model_of_a_multimodal_file(tmp_path):
    text = LEAST | QWEN3_5 | {"eos_token_id": 5, "rope_parameters": {"rope_theta": 1e7}}
    outer = {"architectures": ["Qwen3_5ForConditionalGeneration"], "text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(outer))
    yarn = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 100}
    for patch in ({"rope_scaling": yarn}, {"text_config": {"rope_scaling": yarn}}):
        found = opened(tmp_path, load_format="dummy", hf_overrides=patch)
        assert (found.spec.max_positions, found.spec.rope.theta) == (400, 1e7)
        assert found.eos_token_ids == (5,)


def test_the_original_length_may_stand_beside_the_rope_settings(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4}
    spec = read_spec(write_config(tmp_path, rope_scaling=yarn, original_max_position_embeddings=64))
    assert spec.rope.original_max_positions == 64


def test_linear_scaling_stretches_the_length(tmp_path):
    spec = read_spec(write_config(tmp_path, rope_scaling={"type": "linear", "factor": 4}))
    assert (spec.rope, spec.max_positions) == (RopeSpec(scaling="linear", factor=4), 4 * 2048)


@pytest.mark.parametrize(
    ("declared", "option", "expected"),
    [
        ("bfloat16", "auto", "bfloat16"),
        ("float16", "auto", "float16"),
        ("torch.float16", "auto", "float16"),
        ("float32", "auto", "bfloat16"),
        (None, "auto", "bfloat16"),
        ("bfloat16", "half", "float16"),
        ("bfloat16", "float16", "float16"),
        ("bfloat16", "float", "float32"),
        ("float16", "float32", "float32"),
        ("float32", "bfloat16", "bfloat16"),
    ],
)
@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_dtype(tmp_path, key, declared, option, expected):
    write_config(tmp_path, **{key: declared})
    assert opened(tmp_path, dtype=option, load_format="dummy").spec.dtype == expected


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({"float16"}, "float16"),
        ({"bfloat16"}, "bfloat16"),
        ({"float32"}, "bfloat16"),
        ({"float16", "float32"}, "bfloat16"),
    ],
)
def test_the_weights_decide_if_the_file_names_no_dtype(tmp_path, stored, expected):
    import torch
    from safetensors.torch import save_file

    tensors = {dtype: torch.ones(1, dtype=getattr(torch, dtype)) for dtype in stored}
    save_file(tensors, write_config(tmp_path) / "model.safetensors")
    assert opened(tmp_path).spec.dtype == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"model_type": "gpt2", "dtype": "float32"}, "bfloat16"),
        ({"model_type": "gpt2", "dtype": "float16"}, "float16"),
        ({"model_type": "llava", "text_config": {"dtype": "float16"}}, "float16"),
        ({"model_type": "gemma2", "dtype": "float16"}, "bfloat16"),
    ],
)
def test_the_dtype_of_a_model_that_transformers_runs(tmp_path, monkeypatch, fields, expected):
    monkeypatch.setattr(config_json, "survey", lambda folder, document, dtype, trusted: dtype)
    assert read_spec(write_config(tmp_path, architectures=["Other"], **fields)) == expected


def test_eos_ids_come_from_both_files_and_lie_in_the_vocabulary(folder):
    edit_json(folder / "config.json", eos_token_id=7)
    edit_json(folder / "generation_config.json", eos_token_id=[9, 0, 7, -1, 503])
    assert opened(folder).eos_token_ids == (0, 7, 9)
    (folder / "generation_config.json").unlink()
    assert opened(folder).eos_token_ids == (7,)
    edit_json(folder / "config.json", eos_token_id=None)
    assert opened(folder).eos_token_ids == ()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_read(folder, encoding):
    expected = opened(folder)
    for path in (folder / "config.json", folder / "generation_config.json"):
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert opened(folder) == expected


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"architectures": ["GPT2LMHeadModel"], "hidden_size": None}, "'GPT2LMHeadModel'"),
        (
            {"architectures": ["LlamaForTokenClassification"], "model_type": "llama"},
            "'LlamaForTokenClassification'",
        ),
        ({"architectures": None, "model_type": "mamba"}, "model type 'mamba'"),
        ({"architectures": None}, "neither `architectures` nor `model_type`"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization 'hqq'"),
        ({"is_causal": False}, "is_causal False"),
        ({"logit_scale": 0.5}, "logit_scale 0.5"),
        ({"llama_4_scaling": {"beta": 0.1}}, "llama_4_scaling"),
        ({"layer_types": ["sliding_attention"] * 3}, "no layer type 'sliding_attention'"),
        (QWEN3_5 | {"output_gate_type": "sigmoid"}, "output_gate_type 'sigmoid'"),
        ({"architectures": ["Qwen3_5MoeForCausalLM"], "norm_topk_prob": False}, "norm_topk_prob"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, "'full_attention' in rope"),
        ({"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "'llama_4_scaling_beta' in rope"),
        ({"rope_scaling": {"rope_dim": 8}}, "'rope_dim' in rope_scaling"),
        ({"rope_scaling": LLAMA3, "original_max_position_embeddings": 64}, "settings give 512"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "RoPE type 'dynamic'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "needs `short_factor` and `long_factor`"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "`factor`"),
        (GLM | {"n_group": 3}, "n_group and topk_group do not fit 8 experts"),
        (GLM | {"num_experts_per_tok": 9}, "num_experts_per_tok 9"),
        (GLM | {"head_dim": 10}, "leaves 5 dimensions"),
        (QWEN3_5 | {"layer_types": ["mamba"] * 3}, "no layer type 'mamba'"),
        (QWEN3_5 | {"layer_types": ["full_attention"]}, "layer_types lists fewer"),
        (QWEN3_5 | {"linear_num_key_heads": 5}, "no multiple of linear_num_key_heads"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor 0.5"),
        ({"rope_scaling": {"type": "linear"}}, "`factor`"),
        ({"rope_scaling": LLAMA3 | {"low_freq_factor": None}}, "`low_freq_factor`"),
        ({"rope_scaling": LLAMA3 | {"high_freq_factor": 2}}, "is not above low_freq_factor"),
        ({"rope_theta": float("inf")}, "rope_theta"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"hidden_size": 0}, "hidden_size"),
        ({"hidden_size": 66}, "hidden_size 66 is no multiple"),
        ({"vocab_size": 10**12}, "vocab_size"),
        ({"num_hidden_layers": 2.5}, "num_hidden_layers"),
        ({"num_key_value_heads": 3}, "no multiple of num_key_value_heads 3"),
        ({"head_dim": 15}, "head_dim 15 is odd"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(tmp_path, fields, cause):
    assert cause in refusal(
        write_config(tmp_path, **fields), load_format="dummy", model_impl="vllm"
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{\n"vocab_size": 1,\n}', "line"),
        (b'{"name": "\xe9"}', "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "Expected `object`"),
        (b'{"model_type": "llama"}', "vocab_size"),
    ],
    ids=["empty", "trailing comma", "latin-1", "deep", "array", "no sizes"],
)
def test_a_malformed_file_is_refused(tmp_path, content, cause):
    (tmp_path / "config.json").write_bytes(content)
    assert cause in refusal(tmp_path)


SCALARS = st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), st.text(max_size=4))
ROPES = st.dictionaries(
    st.sampled_from([*LLAMA3, "type", "rope_theta"]),
    SCALARS | st.sampled_from(["linear", "llama3"]),
)
KEYS = [*LEAST, "head_dim", "num_key_value_heads", "max_position_embeddings", "rope_scaling"]
KEYS += ["rope_parameters", "rope_theta", "rms_norm_eps", "dtype", "quantization_config"]


@settings(max_examples=300)
@given(fields=st.dictionaries(st.sampled_from(KEYS), SCALARS | ROPES, max_size=2))
def test_any_file_gives_a_valid_spec_or_a_one_line_error(tmp_path_factory, fields):
    folder = tmp_path_factory.getbasetemp() / "any-config"
    folder.mkdir(exist_ok=True)
    try:
        spec = read_spec(write_config(folder, **fields))
    except ModelError as error:
        assert str(error).isprintable()
    else:
        assert spec.num_heads % spec.num_kv_heads == 0
        assert spec.head_dim > 0 and spec.head_dim % 2 == 0
        assert 2 <= spec.max_positions < 2**31
        assert 0 < spec.rope.theta < float("inf") and spec.norm_eps > 0
