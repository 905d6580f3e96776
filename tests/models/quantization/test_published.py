"""The configs of much-served checkpoints are read correctly, or refused by name.

The fixtures are model-written, and keep only the keys that bear on loading.
"""

import json

import numpy as np
import pytest
from msgspec.structs import replace
from safetensors.numpy import save_file

from llmkit.checkpoint.config_json import read_spec
from llmkit.checkpoint.footprint import weight_bytes
from llmkit.checkpoint.shapes import SHAPES
from llmkit.checkpoint.sharding import shard_of
from llmkit.checkpoint.spec import QuantSpec, RopeSpec
from tests.checkpoint.opening import opened, refusal
from tests.models.quantization.packers import GPTQ, compressed, modelopt

LLAMA_3_1_70B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "max_position_embeddings": 131072,
    "num_attention_heads": 64,
    "num_hidden_layers": 80,
    "num_key_value_heads": 8,
    "pretraining_tp": 1,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    "rope_theta": 500000.0,
    "torch_dtype": "bfloat16",
    "vocab_size": 128256,
}
QWEN3_235B_FP8 = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "head_dim": 128,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "max_position_embeddings": 40960,
    "max_window_layers": 94,
    "mlp_only_layers": [],
    "moe_intermediate_size": 1536,
    "norm_topk_prob": True,
    "num_attention_heads": 64,
    "num_experts": 128,
    "num_hidden_layers": 94,
    "num_key_value_heads": 4,
    "rope_scaling": None,
    "rope_theta": 1e6,
    "sliding_window": None,
    "torch_dtype": "bfloat16",
    "vocab_size": 151936,
    "quantization_config": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": ["lm_head"]
        + [
            f"model.layers.{i}.{part}"
            for i in range(94)
            for part in ("mlp.gate", "input_layernorm")
        ],
    },
}
QWEN3_5_122B_GPTQ = {
    "architectures": ["Qwen3_5MoeForConditionalGeneration"],
    "tie_word_embeddings": False,
    "text_config": {
        "dtype": "bfloat16",
        "head_dim": 256,
        "hidden_size": 3072,
        "layer_types": [*["linear_attention"] * 3, "full_attention"] * 12,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 64,
        "max_position_embeddings": 262144,
        "moe_intermediate_size": 1024,
        "num_attention_heads": 32,
        "num_experts": 256,
        "num_hidden_layers": 48,
        "num_key_value_heads": 2,
        "output_gate_type": "swish",  # of later releases
        "shared_expert_intermediate_size": 1024,
        "vocab_size": 248320,
        "rope_parameters": {
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
            "rope_type": "default",
            "rope_theta": 10000000,
            "partial_rotary_factor": 0.25,
        },
    },
    "quantization_config": {
        "quant_method": "gptq",
        "bits": 4,
        "group_size": 128,
        "sym": True,
        "desc_act": False,
        "static_groups": False,
        "modules_to_not_convert": [],
        "dynamic": {"lm_head": {}, "model.language_model.embed_tokens": {}}
        | {f"-:.*{part}.*": {} for part in ("attn", "shared_expert", "mtp", "visual")},
    },
}
MLX = {"group_size": 64, "bits": 4}
OTHER_ARCHITECTURE = {"architectures": ["Gemma2ForCausalLM"], "model_type": "gemma2"}


def write(folder, document, **files):
    for name, content in {"config": document, **files}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def test_qwen3_in_fp8(tmp_path):
    assert read_spec(write(tmp_path, QWEN3_235B_FP8)) == replace(
        SHAPES["qwen3-235b-a22b"],
        rope=RopeSpec(theta=1e6),
        quantization=QuantSpec(scheme="fp8", group=128, block_rows=128),
    )


def test_qwen3_5_in_gptq_is_symmetric_and_quantizes_only_its_experts(tmp_path):
    spec = read_spec(write(tmp_path, QWEN3_5_122B_GPTQ))
    assert replace(spec, quantization=None) == replace(
        SHAPES["qwen3.5-122b-a10b"], intermediate_size=1, rope=RopeSpec(theta=1e7, share=0.25)
    )
    assert (spec.quantization.symmetric, spec.quantization.symmetric_rules) == (True, ())
    assert len(spec.quantization.unquantized) == 2 * 48
    assert not any(block.endswith(".experts") for block in spec.quantization.unquantized)
    assert 70e9 < weight_bytes(spec, shard_of(spec, 0, 1)) < 75e9


@pytest.mark.parametrize(
    ("fields", "files", "scheme"),
    [
        ({"compression_config": compressed()}, {}, "compressed-tensors"),
        ({"compression_config": compressed() | {"quant_method": None}}, {}, "compressed-tensors"),
        ({"text_config": {"quantization_config": GPTQ}}, {}, "gptq"),
        ({}, {"quantize_config": {"bits": 4, "group_size": 128, "sym": True}}, "gptq"),
        ({}, {"quant_config": {"w_bit": 4, "q_group_size": 128, "zero_point": True}}, "awq"),
        ({"quantization_config": GPTQ}, {"hf_quant_config": modelopt("FP8")}, "gptq"),
        ({}, {"hf_quant_config": modelopt("NVFP4", "FP8")}, "modelopt"),
        (
            {"quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8"}},
            {},
            "modelopt",
        ),
        ({}, {"hf_quant_config": modelopt(None)}, None),
        ({}, {"quantize_config": {"per_channel": True, "per_model_config": {}}}, None),  # of ONNX
        ({}, {"params": {"dim": 8192, "n_layers": 80}}, None),
    ],
)
def test_a_declaration_is_found_wherever_a_tool_puts_it(tmp_path, fields, files, scheme):
    found = read_spec(write(tmp_path, LLAMA_3_1_70B | fields, **files)).quantization
    assert (found and found.scheme) == scheme


@pytest.mark.parametrize("architecture", [{}, OTHER_ARCHITECTURE], ids=["native", "fallback"])
@pytest.mark.parametrize(
    ("fields", "files", "cause"),
    [
        ({}, {"hf_quant_config": modelopt("MIXED_PRECISION")}, "quant_algo 'MIXED_PRECISION'"),
        ({}, {"hf_quant_config": modelopt(None, "NVFP4")}, "kv_cache_quant_algo 'NVFP4'"),
        ({"quantization_config": modelopt("W4A16_AWQ")}, {}, "quant_algo 'W4A16_AWQ'"),
        (
            {"quantization_config": {"quant_method": "modelopt", "quant_algo": "MXFP8"}},
            {},
            "'MXFP8'",
        ),
        ({"quantization": MLX}, {}, "'mlx'"),
        ({"quantization": MLX, "quantization_config": MLX}, {}, "'mlx'"),
        ({"quantization_config": {"load_in_4bit": True}}, {}, "'bitsandbytes'"),
        ({"quantization_config": {"bits": 4}}, {}, "'unnamed'"),
        ({"text_config": {"quantization_config": {"quant_method": "quark"}}}, {}, "'quark'"),
        ({}, {"quantization_config": {"quant_method": "auto-round", "bits": 4}}, "'auto-round'"),
        ({}, {"params": {"quantization": {"qformat_weight": "fp8_e4m3"}}}, "'mistral'"),
        *(
            ({"quantization_config": {"quant_method": method}}, {}, repr(method))
            for method in ("torchao", "mxfp4", "fbgemm_fp8", "exl3")
        ),
    ],
)
def test_other_formats_are_refused_with_no_weights(tmp_path, architecture, fields, files, cause):
    assert cause in refusal(write(tmp_path, LLAMA_3_1_70B | architecture | fields, **files))


def test_a_refusal_names_the_file_that_declares_the_format(tmp_path):
    write(tmp_path, LLAMA_3_1_70B, quantize_config={"bits": 3, "desc_act": True, "sym": True})
    assert f"gptq with bits 3, which {tmp_path}/quantize_config.json" in refusal(tmp_path)
    (tmp_path / "hf_quant_config.json").write_text("{")
    assert "hf_quant_config.json is not valid JSON" in refusal(tmp_path)


@pytest.mark.parametrize("option", [None, "int8"])
@pytest.mark.parametrize(
    "kind",
    ["qweight", "weight_packed", "weight_scale", "weight_scale_inv", "weight.absmax", "SCB"],
)
def test_tensors_of_an_undeclared_quantization_are_named(tmp_path, kind, option):
    name = f"model.layers.0.mlp.up_proj.{kind}"
    save_file({name: np.ones(1, np.float32)}, write(tmp_path, LLAMA_3_1_70B) / "model.safetensors")
    assert f"the quantized tensor {name!r}" in refusal(tmp_path, quantization=option)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "uint8", "int8", "int32"])
@pytest.mark.parametrize("impl", ["auto", pytest.param("transformers", marks=pytest.mark.full)])
def test_codes_are_never_taken_for_weights(tiny_model, tmp_path, dtype, impl):
    import torch
    from safetensors.torch import save_file

    write(tmp_path, json.loads((tiny_model / "config.json").read_text()))
    codes = torch.ones(2, 2).to(getattr(torch, dtype))
    save_file({"lm_head.weight": codes}, tmp_path / "model.safetensors")
    assert "'lm_head.weight'" in refusal(tmp_path, model_impl=impl)


def test_a_symmetric_checkpoint_may_have_unpacked_zeros(tmp_path):
    write(tmp_path, LLAMA_3_1_70B | {"quantization_config": compressed()})
    save_file({"w.weight_zero_point": np.zeros(1, np.int8)}, tmp_path / "model.safetensors")
    assert opened(tmp_path).spec.quantization.symmetric
