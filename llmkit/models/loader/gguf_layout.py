"""What llama.cpp's converter does to a model's tensors: it renames, joins and reorders them."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from llmkit.checkpoint.families import family_of, layers_of
from llmkit.checkpoint.spec import DeltaSpec, ModelSpec
from llmkit.checkpoint.sublayers import SelfAttention, SparseMoE

_MODEL_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "attn_output": "self_attn.o_proj",
    "attn_sinks.weight": "self_attn.sinks",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ffn_gate_inp": "mlp.gate",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_shexp": f"mlp.{{shared}}.{part}_proj" for part in ("gate", "up", "down")},
    **{
        f"ffn_{part}_exps": f"mlp.experts.{{expert}}.{part}_proj" for part in ("gate", "up", "down")
    },
}
_IN_LAYER = re.compile(r"blk\.([0-9]{1,9})\.(\w+)(\.weight|\.bias|\.scale|)")
_ONE_EXPERT = re.compile(r"blk\.([0-9]+)\.ffn_(gate|up|down)\.([0-9]+)\.weight")


class TensorView(NamedTuple):
    """One of transformers' tensors, as consecutive rows of a stored one."""

    name: str
    shape: tuple[int, ...]
    first: int = 0  # in elements


def views_of(name: str, shape: tuple[int, ...], spec: ModelSpec) -> Iterator[TensorView]:
    """The tensors that a stored one holds. An unknown one keeps its name."""
    if found := _ONE_EXPERT.fullmatch(name):  # the first files of Mixtral do not stack them
        own = f"model.layers.{found[1]}.mlp.experts.{found[3]}.{found[2]}_proj.weight"
        yield TensorView(own, shape)
        return
    found = _IN_LAYER.fullmatch(name)
    if not found or (index := int(found[1])) >= spec.num_layers:
        stem, dot, suffix = name.partition(".")
        yield TensorView(_MODEL_NAMES.get(stem, stem) + dot + suffix, shape)
        return
    stem, suffix, gguf = found[2], found[3], family_of(spec).gguf
    names = gguf.layer_names if gguf else {}
    if stem in names or stem + suffix in names:
        own = names.get(stem + suffix) or names[stem] + suffix
        if len(shape) == 3:  # latent attention has a matrix for each head
            shape = shape[0] * shape[1], shape[2]
        yield TensorView(f"model.layers.{index}.{own}", shape)
        return
    is_stacked = len(shape) == (2 if name.endswith("_exps.bias") else 3)
    experts, shape = (shape[0], shape[1:]) if is_stacked else (1, shape)
    parts, first = _parts_of(stem, shape[0], spec, index), 0
    if sum(parts.values()) != shape[0]:
        parts = {stem: shape[0]}
    mlp = layers_of(spec, range(index, index + 1))[index].mlp
    shared = mlp.shared_name if isinstance(mlp, SparseMoE) else ""
    for expert in range(experts):
        for part, rows in parts.items():
            own = _LAYER_NAMES.get(part + suffix) or _LAYER_NAMES.get(part, part) + suffix
            own = f"model.layers.{index}.{own.format(shared=shared, expert=expert)}"
            yield TensorView(own, _unsqueezed(part, (rows, *shape[1:])), first)
            first += rows * math.prod(shape[1:])


def _parts_of(stem: str, rows: int, spec: ModelSpec, index: int) -> dict[str, int]:
    """The names and heights of the tensors that a converter may join into this one."""
    delta, mixer = spec.delta_at(index), layers_of(spec, range(index, index + 1))[index].mixer
    if stem == "attn_qkv" and isinstance(mixer, SelfAttention):
        kv = mixer.heads(spec).kv_heads * mixer.heads(spec).head_dim
        return {"attn_q": max(rows - 2 * kv, 1), "attn_k": kv, "attn_v": kv}
    if stem == "attn_qkv_gate" and delta:
        values = delta.value_heads * delta.value_dim
        return {"attn_qkv": max(rows - values, 1), "attn_gate": values}
    halves = {
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
        "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    }
    return dict.fromkeys(halves.get(stem, ()), rows // 2)


def _unsqueezed(stem: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    if stem == "ssm_conv1d":
        return shape[0], 1, *shape[1:]
    return (1, *shape) if stem == "ffn_gate_inp_shexp" and len(shape) == 1 else shape


def stored_rows(name: str, rows: int, spec: ModelSpec) -> Tensor | None:
    """The index at which each row of a tensor is stored, unless they are in order."""
    gguf, delta = family_of(spec).gguf, spec.delta
    if gguf and gguf.interleaves_rope and re.search(r"\.[qk]_proj\.", name):
        return torch.arange(rows).view(-1, spec.head_dim // 2, 2).transpose(1, 2).flatten()
    part = name.partition(".linear_attn.")[2].removesuffix(".weight")
    if delta and part in ("in_proj_a", "in_proj_b", "A_log", "dt_bias"):
        return _value_heads(delta, 1)
    if delta and part in ("in_proj_z", "in_proj_qkv", "conv1d"):
        values = _value_heads(delta, delta.value_dim)
        return torch.cat([torch.arange(rows - len(values)), rows - len(values) + values])
    return None


def stored_columns(name: str, spec: ModelSpec) -> Tensor | None:
    if spec.delta and name.endswith(".linear_attn.out_proj.weight"):
        return _value_heads(spec.delta, spec.delta.value_dim)
    return None


def _value_heads(delta: DeltaSpec, size: int) -> Tensor:
    """GGUF stores the first value head of each key head, then the second of each, and so on."""
    stored = torch.arange(delta.value_heads * size).view(-1, delta.key_heads, size)
    return stored.transpose(0, 1).flatten()


def original_values(name: str, values: Tensor, spec: ModelSpec) -> Tensor:
    """Undo the arithmetic that the converter does in advance."""
    if name.endswith(".A_log"):
        return values.float().neg().log()
    if name.endswith("norm.weight") and not name.endswith("linear_attn.norm.weight"):
        return values.float() - family_of(spec).norm_offset
    return values
