"""A tiny checkpoint of each family: transformers builds it, and it is then stored as published."""

import json
import re
import shutil
from typing import NamedTuple

from tests.support.checkpoints import build_checkpoint

YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 512,
}
WINDOWS = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}
EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 44}
GLM_EXPERTS = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 44,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}


def as_saved(tensors, config):
    return tensors, config


def as_exaone(tensors, config):
    names = {
        "model.embed_tokens": "transformer.wte",
        "model.norm": "transformer.ln_f",
        "model.layers": "transformer.h",
        "self_attn.o_proj": "self_attn.out_proj",
        "self_attn": "attn.attention",
        "input_layernorm": "ln_1",
        "post_attention_layernorm": "ln_2",
        "gate_proj": "c_fc_0",
        "up_proj": "c_fc_1",
        "down_proj": "c_proj",
    }
    for old, new in names.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    keys = {"num_hidden_layers": "num_layers", "rms_norm_eps": "layer_norm_epsilon"}
    config = {keys.get(key, key): value for key, value in config.items()}
    return tensors, config | {"architectures": ["ExaoneForCausalLM"], "model_type": "exaone"}


def with_mtp_layer(tensors, config):
    extra = f"model.layers.{config['num_hidden_layers']}.eh_proj.weight"
    return tensors | {extra: tensors["model.norm.weight"].clone()}, config


def as_multimodal(tensors, config):
    """Fuse the experts, and add vision and multi-token prediction tensors, as Qwen3.5 has."""
    import torch

    tensors = {
        re.sub(r"^model\.(language_model\.)*", "model.language_model.", n): t
        for n, t in tensors.items()
    }
    for prefix in {
        name.partition(".0.gate_proj")[0] for name in tensors if "experts.0.gate_proj" in name
    }:
        gate, up, down = (
            torch.stack(
                [
                    tensors.pop(f"{prefix}.{i}.{part}_proj.weight")
                    for i in range(config["num_experts"])
                ]
            )
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{prefix}.gate_up_proj": torch.cat([gate, up], 1), f"{prefix}.down_proj": down}
    tensors |= {"model.visual.pos_embed.weight": torch.ones(3), "mtp.fc.weight": torch.ones(3)}
    architecture = config.pop("architectures")[0].replace("CausalLM", "ConditionalGeneration")
    kind = config["model_type"].removesuffix("_text")
    return tensors, {"architectures": [architecture], "model_type": kind, "text_config": config}


class TinyModel(NamedTuple):
    """A transformers model type, its config overrides, and a converter to the published layout."""

    model_type: str
    overrides: dict
    publish: object = as_saved


FAMILIES = {
    "llama": TinyModel("llama", {"rope_parameters": YARN}),
    "mistral": TinyModel("mistral", {"sliding_window": 21}),
    "qwen2": TinyModel("qwen2", WINDOWS | {"tie_word_embeddings": True}),
    "qwen3": TinyModel("qwen3", {"head_dim": 24, "rope_parameters": YARN | {"truncate": False}}),
    "qwen3_moe": TinyModel("qwen3_moe", EXPERTS | {"mlp_only_layers": [0]}),
    "exaone": TinyModel("llama", {}, as_exaone),
    "glm4_moe": TinyModel(
        "glm4_moe", GLM_EXPERTS | {"use_qk_norm": True, "attention_bias": True}, with_mtp_layer
    ),
    "qwen3_5": TinyModel("qwen3_5_text", HYBRID, as_multimodal),
    "qwen3_5_moe": TinyModel(
        "qwen3_5_moe_text",
        HYBRID | EXPERTS | {"shared_expert_intermediate_size": 50},
        as_multimodal,
    ),
}


def build_family(folder, name, **overrides):
    """Return the folder that transformers saved, and a copy in the family's published layout."""
    from safetensors.torch import load_file, save_file

    tiny = FAMILIES[name]
    saved = build_checkpoint(
        folder / "saved", model_type=tiny.model_type, **tiny.overrides | overrides
    )
    published = shutil.copytree(saved, folder / "published")
    config = json.loads((saved / "config.json").read_text())
    tensors, config = tiny.publish(load_file(saved / "model.safetensors"), config)
    save_file(tensors, published / "model.safetensors")
    (published / "config.json").write_text(json.dumps(config))
    return saved, published
