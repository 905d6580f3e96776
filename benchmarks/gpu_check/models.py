"""Writes the configurations of the check's models, which all run with dummy weights."""

import json
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from benchmarks.dummy_model import write_dummy_model
from llmkit.checkpoint.shapes import SHAPES
from llmkit.checkpoint.spec import ModelSpec

_SHORT = 4  # layers, for a model that is tested but not timed
_AWQ = {
    "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}
}
_FP8 = {
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
}
_NVFP4 = {"quantization_config": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}
_MOE = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "norm_topk_prob": True}
_HYBRID = {"architectures": ["Qwen3_5MoeForCausalLM"], "model_type": "qwen3_5_moe_text"}


def write_models(folder: Path, *, rehearse: bool) -> None:
    def write(name: str, spec: ModelSpec, changes: dict[str, Any]) -> None:
        path = write_dummy_model(folder / name, spec) / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    llama, experts = SHAPES["llama-3.1-8b"], {"num_experts": 128, "moe_intermediate_size": 768}
    if rehearse:
        llama = replace(llama, vocab_size=2000, hidden_size=128, intermediate_size=128)
        llama = replace(llama, num_layers=1, num_heads=4, num_kv_heads=2, head_dim=32)
        llama = replace(llama, max_positions=2048)
        experts = {"num_experts": 8, "moe_intermediate_size": 128}
    short = replace(llama, num_layers=min(llama.num_layers, _SHORT))
    folder.mkdir()
    for name, changes in (("llama", {}), ("llama-awq", _AWQ), ("llama-fp8", _FP8)):
        write(name, llama, changes)
    for name, changes in (("awq", _AWQ), ("fp8", _FP8), ("nvfp4", _NVFP4), ("int8", {})):
        write(name, short, changes)
    write("moe", short, _MOE | experts | _AWQ)
    hybrid = replace(llama, num_layers=_SHORT, num_kv_heads=2, head_dim=2 * llama.head_dim)
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 2} if rehearse else {}
    write("hybrid", hybrid, _HYBRID | experts | heads | _FP8)
