"""Translates a GGUF model's metadata into the keys of config.json."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from llmkit.checkpoint.families import all_families
from llmkit.checkpoint.family import Family
from llmkit.checkpoint.fields import Positive, Size, SizeOrZero, unsupported
from llmkit.checkpoint.files import bad_value, convert, unreadable
from llmkit.checkpoint.gguf.header import GgufTensor
from llmkit.checkpoint.gguf.model import Summary
from llmkit.checkpoint.gguf.names import FLOAT_TYPES, QUANTIZED_BITS, TYPE_REMEDY, part_names
from llmkit.errors import ModelError

# Each key, without the architecture's prefix, and its name in config.json.
_RENAMED = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.causal": "is_causal",
    "rope.freq_base": "rope_theta",
    "full_attention_interval": "full_attention_interval",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "expert_gating_func": "expert_gating_func",
    "leading_dense_block_count": "first_k_dense_replace",
}
_ROPE_SCALING = {
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}
# llama.cpp runs an architecture alike with or without these keys, unless its family lists one as
# its own. Any other key might change the logits, and is refused.
_IGNORED = (
    *("vocab_size", "pooling_type", "rope.dimension_sections", "rope.scaling.finetuned"),
    *("attention.layer_norm_epsilon", "attention.sliding_window", "attention.value_length"),
    *("rope.scaling.yarn_attn_factor", "use_parallel_residual", "tensor_data_layout"),
)
_ATTENTION_BIASES = ("blk.0.attn_q.bias", "blk.0.attn_qkv.bias")
_LAYER = re.compile(r"blk\.([0-9]{1,9})\.")


class _Sizes(msgspec.Struct):
    """The keys from which others are computed."""

    block_count: Size
    embedding_length: Size
    head_count: Size = msgspec.field(name="attention.head_count")
    key_length: Size | None = msgspec.field(default=None, name="attention.key_length")
    nextn_predict_layers: SizeOrZero = 0  # for multi-token prediction, after the others
    rope_dimensions: Size | None = msgspec.field(default=None, name="rope.dimension_count")
    linear_scale: Positive | None = msgspec.field(default=None, name="rope.scale_linear")
    value_heads: Size = msgspec.field(default=1, name="ssm.time_step_rank")
    value_channels: Size | None = msgspec.field(default=None, name="ssm.inner_size")
    is_recurrent: list[bool] = msgspec.field(
        default_factory=list, name="attention.recurrent_layers"
    )


def config_document(path: Path, summary: Summary) -> dict[str, Any]:
    """Raises ModelError for an architecture, a key or a tensor type that llmkit cannot run."""
    family, keys = _find_family(path, summary.metadata)
    assert family.gguf
    sizes = convert(path, keys, _Sizes)
    tensors = _without_prediction_layers(summary, sizes)
    if "token_embd.weight" not in tensors:
        raise bad_value(path, "it has no tensor 'token_embd.weight'")
    head_dim = sizes.key_length or max(sizes.embedding_length // sizes.head_count, 1)
    renamed, vectors = {**_RENAMED, **family.gguf.keys}, family.gguf.config_tensors.items()
    document = {
        "model_type": family.name,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "num_hidden_layers": sizes.block_count - sizes.nextn_predict_layers,
        "head_dim": head_dim,
        "rope_theta": 10_000.0,
        "partial_rotary_factor": (sizes.rope_dimensions or head_dim) / head_dim,
        "rope_scaling": _rope_scaling(keys, sizes),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": not tensors.keys().isdisjoint(_ATTENTION_BIASES),
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "use_qk_norm": "blk.0.attn_q_norm.weight" in tensors,
        "attention_k_eq_v": _has_keys_without_values(tensors),
        **family.gguf.defaults,
        **{name: keys[key] for key, name in renamed.items() if key in keys},
        **{name: _vector(path, key, tensors[key]) for key, name in vectors if key in tensors},
        **_precision(path, tensors),
    }
    if sizes.value_channels:
        document["linear_value_head_dim"] = sizes.value_channels // sizes.value_heads
    if sizes.is_recurrent:
        kinds = ("full_attention", "linear_attention")
        document["layer_types"] = [kinds[each] for each in sizes.is_recurrent]
    _check_experts(path, family, document)
    try:
        return document | family.gguf.derive_config(document)
    except ValueError as error:
        raise bad_value(path, str(error)) from None


def used_tensors(path: Path, summary: Summary) -> dict[str, GgufTensor]:
    """The tensors that a worker loads."""
    family, keys = _find_family(path, summary.metadata)
    assert family.gguf
    tensors = _without_prediction_layers(summary, convert(path, keys, _Sizes))
    return {name: each for name, each in tensors.items() if name not in family.gguf.config_tensors}


def _has_keys_without_values(tensors: Mapping[str, GgufTensor]) -> bool:
    keys = (name for name in tensors if name.endswith(".attn_k.weight"))
    return any(name.replace("attn_k", "attn_v") not in tensors for name in keys)


def _vector(path: Path, name: str, tensor: GgufTensor) -> list[float]:
    """Read a tensor's values. They are not cached, since the cache's key covers only headers."""
    if tensor.type != "F32" or len(tensor.shape) != 1:
        raise bad_value(path, f"the tensor {name!r} is not a vector of F32")
    part = path.with_name(part_names(path.name)[tensor.part])
    try:
        values = np.fromfile(part, "<f4", tensor.shape[0], offset=tensor.offset)
    except OSError as error:
        raise unreadable(part, error) from None
    return [float(str(value)) for value in values]  # 1.1, and not 1.100000023841858


def _without_prediction_layers(summary: Summary, sizes: _Sizes) -> dict[str, GgufTensor]:
    """Leave out the blocks for multi-token prediction, which follow the model's layers."""
    extra = range(sizes.block_count - sizes.nextn_predict_layers, sizes.block_count)
    return {
        name: tensor
        for name, tensor in summary.tensors.items()
        if not ((found := _LAYER.match(name)) and int(found[1]) in extra)
    }


def _find_family(path: Path, metadata: Mapping[str, Any]) -> tuple[Family[Any], dict[str, Any]]:
    """Return the family, and the keys of its architecture without their prefix."""
    families: dict[str, list[Family[Any]]] = {}
    for each in all_families().values():
        if each.gguf:
            families.setdefault(each.gguf.architecture, []).append(each)
    name = str(metadata.get("general.architecture"))
    if (kind := metadata.get("general.type", "model")) != "model":
        raise ModelError(f"{path} is a GGUF file of the type {kind!r}: pass the model's own file.")
    if name not in families:
        raise unsupported(
            path,
            f"the GGUF architecture {name!r}",
            "one of the architectures " + ", ".join(families),
        )
    keys = {k.partition(".")[2]: v for k, v in metadata.items() if k.startswith(f"{name}.")}
    # Only its experts tell a Mixtral from a Llama.
    is_sparse = bool(keys.get("expert_count"))
    family = next((f for f in families[name] if _has_experts(f) == is_sparse), families[name][0])
    assert family.gguf
    known = {*_RENAMED, *_ROPE_SCALING, *_IGNORED, *_Sizes.__struct_encode_fields__}
    known.update(family.gguf.keys)
    unknown = [f"{name}.{key}" for key, value in keys.items() if value and key not in known]
    if unknown := unknown + [key for key in metadata if ".hadamard." in key]:
        raise ModelError(
            f"llmkit does not support the key {unknown[0]!r} of {path}: "
            "serve the model from its safetensors, or choose another file."
        )
    return family, keys


def _has_experts(family: Family[Any]) -> bool:
    return "num_experts" in family.config.__struct_fields__


def _rope_scaling(keys: Mapping[str, Any], sizes: _Sizes) -> dict[str, Any] | None:
    scaling = {name: keys[key] for key, name in _ROPE_SCALING.items() if key in keys}
    scaling = {"rope_type": "linear", "factor": sizes.linear_scale} | scaling
    return scaling if scaling["factor"] and scaling["rope_type"] != "none" else None


def _check_experts(path: Path, family: Family[Any], document: Mapping[str, Any]) -> None:
    assert family.gguf
    if document.get("num_experts") and not _has_experts(family):
        raise unsupported(path, f"experts in {family.gguf.architecture!r}", "a dense MLP")
    usual = family.gguf.defaults.get("expert_gating_func")
    if (gating := document.get("expert_gating_func") or usual) != usual:
        raise unsupported(path, f"expert_gating_func {gating!r}", f"expert_gating_func {usual}")


def _precision(path: Path, tensors: Mapping[str, GgufTensor]) -> dict[str, Any]:
    for name, tensor in tensors.items():
        if tensor.type not in FLOAT_TYPES and tensor.type not in QUANTIZED_BITS:
            raise ModelError(
                f"llmkit does not support the GGUF type {tensor.type}, which {name!r} has in "
                f"{path}: {TYPE_REMEDY}."
            )
    # The kernels cannot look up rows of FP4, so such an embedding is dequantized.
    matrices = [
        ("F32" if (name, t.type) == ("token_embd.weight", "MXFP4") else t.type, math.prod(t.shape))
        for name, t in tensors.items()
        if len(t.shape) > 1
    ]
    types = {t.type for t in tensors.values() if len(t.shape) > 1}
    found: dict[str, Any] = {
        "dtype": "float16" if types & {"F16", "BF16"} == {"F16"} else "bfloat16"
    }
    if types & QUANTIZED_BITS.keys():
        bits = sum(QUANTIZED_BITS.get(kind, 16) * size for kind, size in matrices)
        weights = sum(size for _, size in matrices)
        found["quantization_config"] = {
            "quant_method": "gguf",
            "average_bits": bits / weights,
            "fp4_share": sum(size for kind, size in matrices if kind == "MXFP4") / weights,
        }
    return found
