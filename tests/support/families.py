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
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.7,
    "logits_scaling": 1.5,
    "tie_word_embeddings": True,
}
GRANITE_4 = {  # as granite-4.0-350m
    "layer_types": ["attention", "attention"],
    "position_embedding_type": "rope",
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 76,
    "mamba_n_heads": 8,
    "use_cache": False,  # older transformers cannot run it with its own cache
}
PHI = {
    "sliding_window": 21,
    "original_max_position_embeddings": 1024,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.75,
        "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5],
        "long_factor": [1.5, 2.0, 4.0, 7.0, 11.0, 16.0],
    },
}
GPT_OSS = {
    "num_local_experts": 7,
    "num_experts_per_tok": 3,
    "intermediate_size": 64,
    "head_dim": 24,
    "sliding_window": 21,
    "swiglu_limit": 0.9,  # so that it clamps
    "rope_parameters": YARN | {"truncate": False},
}
GEMMA = {
    "sliding_window": 21,
    "layer_types": ["sliding_attention", "full_attention"],
    "head_dim": 24,
    "query_pre_attn_scalar": 150,
    "final_logit_softcapping": 9.0,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "rope_theta": 5e4, "factor": 8.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
    },
}
GEMMA_4 = {  # as the models with 26B and 31B weights
    "sliding_window": 21,
    "layer_types": ["sliding_attention", "full_attention"],
    "head_dim": 16,
    "global_head_dim": 32,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 2,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 9.0,
    "tie_word_embeddings": True,
    "enable_moe_block": True,
    "num_experts": 7,
    "top_k_experts": 3,
    "moe_intermediate_size": 44,
}
SMALL_GEMMA_4 = GEMMA_4 | {  # as E2B
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", *GEMMA_4["layer_types"] * 2],
    "global_head_dim": 24,
    "attention_k_eq_v": False,
    "enable_moe_block": False,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 20,
    "vocab_size_per_layer_input": 503,
}
LATENT = {
    "num_key_value_heads": 6,
    "first_k_dense_replace": 1,
    "q_lora_rank": 40,
    "kv_lora_rank": 48,
    "qk_nope_head_dim": 20,
    "qk_rope_head_dim": 12,
    "v_head_dim": 18,
    "rope_parameters": YARN
    | {
        "original_max_position_embeddings": 32,
        "factor": 64.0,
        "mscale": 0.9,
        "mscale_all_dim": 0.7,
    },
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


def as_first_phi(tensors, config):
    """With the keys of transformers 4, and LongRoPE under its first name."""
    rope = config.pop("rope_parameters")
    config |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor")}
    factors = {key: rope[key] for key in ("short_factor", "long_factor")}
    return tensors, config | {"rope_scaling": {"type": "su", **factors}}


def as_multimodal_gemma(tensors, config):
    """With the keys of transformers 4, and without those that have their default."""
    import torch

    tensors = {f"language_model.{name}": tensor for name, tensor in tensors.items()}
    unused = ("vision_tower.post_layernorm.bias", "multi_modal_projector.mm_soft_emb_norm.weight")
    ropes, kinds = config.pop("rope_parameters"), config.pop("layer_types")
    config |= {
        "rope_theta": ropes["full_attention"].pop("rope_theta"),
        "rope_scaling": ropes["full_attention"],
        "rope_local_base_freq": ropes["sliding_attention"]["rope_theta"],
        "sliding_window_pattern": kinds.index("full_attention") + 1,
    }
    for key in ("architectures", "hidden_activation", "tie_word_embeddings"):
        del config[key]
    outer = {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3"}
    return tensors | {name: torch.ones(3) for name in unused}, outer | {"text_config": config}


def as_multimodal_gemma_4(tensors, config):
    """With the keys that Google publishes, and the unused weights of layers that share a cache."""
    import torch

    tensors = {name.replace("model.", "model.language_model.", 1): t for name, t in tensors.items()}
    unused = ["model.vision_tower.std_bias", "model.embed_audio.embedding_projection.weight"]
    if config["num_kv_shared_layers"]:
        unused.append("model.language_model.layers.4.self_attn.k_norm.weight")
    heads = next(iter(config.pop("per_layer_config").values()))
    config |= {
        "global_head_dim": heads["head_dim"],
        "num_global_key_value_heads": heads.get("num_key_value_heads"),
        "use_bidirectional_attention": "vision" if config["enable_moe_block"] else None,
    }
    del config["architectures"]
    outer = {"architectures": ["Gemma4ForConditionalGeneration"], "model_type": "gemma4"}
    return tensors | {name: torch.ones(3) for name in unused}, outer | {"text_config": config}


def as_kimi(tensors, config):
    """With the keys of transformers 4, and those that only the model's own code reads."""
    rope = config.pop("rope_parameters")
    rope["type"] = rope.pop("rope_type")
    config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope, "model_type": "kimi_k2"}
    del config["head_dim"]
    return tensors, config | {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}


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
    "mixtral": TinyModel("mixtral", {"num_local_experts": 5, "sliding_window": 21}),
    "gpt_oss": TinyModel("gpt_oss", GPT_OSS),
    "granite": TinyModel("granite", GRANITE),
    "granitemoehybrid": TinyModel("granitemoehybrid", GRANITE | GRANITE_4),
    "phi3": TinyModel("phi3", PHI, as_first_phi),
    "gemma3": TinyModel("gemma3_text", GEMMA, as_multimodal_gemma),
    "gemma4": TinyModel("gemma4_text", GEMMA_4, as_multimodal_gemma_4),
    "gemma4_small": TinyModel("gemma4_text", SMALL_GEMMA_4, as_multimodal_gemma_4),
    "deepseek_v3": TinyModel("deepseek_v3", GLM_EXPERTS | LATENT, with_mtp_layer),
    "kimi_k2": TinyModel(
        "deepseek_v3",
        GLM_EXPERTS
        | LATENT
        | {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True},
        as_kimi,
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
