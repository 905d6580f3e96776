"""Writes a tiny checkpoint as GGUF, as llama.cpp's converter does, with none of llmkit's code."""

import json
import math
import re

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file

from tests.support.checkpoints import CHAT_TEMPLATE, SPECIAL_TOKENS

ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "exaone": "exaone",
    "glm4_moe": "glm4moe",
    "qwen3_5": "qwen35",
    "qwen3_5_moe": "qwen35moe",
    "mixtral": "llama",
    "granite": "granite",
    "granitemoehybrid": "granite",
    "phi3": "phi3",
    "gemma3": "gemma3",
    "gpt_oss": "gpt-oss",
    "gemma4": "gemma4",
    "gemma4_small": "gemma4",
    "deepseek_v3": "deepseek2",
    "kimi_k2": "deepseek2",
}
_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), "expert_count"),
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "n_shared_experts": "expert_shared_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "routed_scaling_factor": "expert_weights_scale",
    "first_k_dense_replace": "leading_dense_block_count",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention.scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "shared_intermediate_size": "expert_shared_feed_forward_length",
    "mamba_d_conv": "ssm.conv_kernel",
    "mamba_d_state": "ssm.state_size",
    "mamba_n_groups": "ssm.group_count",
    "mamba_n_heads": "ssm.time_step_rank",
    "final_logit_softcapping": "final_logit_softcapping",
}
_NEVER_QUANTIZED = re.compile(r"norm|bias|gate_inp|conv1d|ssm_a$|rope_f|sinks|scale")


class GgufFile:
    """A model's metadata and tensors, which a test may change before it writes them."""

    def __init__(self, saved, family="llama"):
        config = json.loads((saved / "config.json").read_text())
        self.architecture = ARCHITECTURES[family]
        self.metadata = _vocabulary(saved, config)
        self.metadata |= {f"{self.architecture}.{k}": v for k, v in _sizes(config).items()}
        self.tensors = _convert(load_file(saved / "model.safetensors"), config, self.architecture)
        self.blocks = {}  # the type and the bytes of each tensor that is not F32

    def quantize(self, choose):
        """Give each matrix the type `choose(name)`. `tensors` then has the dequantized weights."""
        generator = np.random.default_rng(0)
        for name, values in self.tensors.items():
            if not _NEVER_QUANTIZED.search(name) and (kind := Type[choose(name)]) != Type.F32:
                self.blocks[name] = kind, encode_blocks(values, kind, generator)
                self.tensors[name] = gguf.dequantize(self.blocks[name][1], kind)
        return self

    def write(self, path, *, dequantized=False, **options):
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        for key, value in self.metadata.items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name in reversed(self.tensors):  # a reader must not rely on the order
            plain = (None, np.ascontiguousarray(self.tensors[name]))
            kind, data = plain if dequantized else self.blocks.get(name, plain)
            writer.add_tensor(name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path)[0]


def encode_blocks(values, kind, generator):
    """The gguf package cannot write the K and IQ types, so those get random blocks."""
    if not (kind.name.startswith("IQ") or kind.name.endswith("_K")):
        return gguf.quantize(values, kind)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = generator.integers(256, size=(values.size // weights, size), dtype=np.uint8)
    places = {Type.Q6_K: [-1], Type.Q4_K: [0, 1], Type.Q5_K: [0, 1]}.get(kind, [0])
    factors = generator.uniform(0.5, 1.5, (len(blocks), 1)) * [1, 12][: len(places)]
    blocks.view(np.float16)[:, places] = factors
    blocks.view(np.float16)[:, places] = (
        factors * values.std() / gguf.dequantize(blocks, kind).std()
    )
    return blocks.reshape(*values.shape[:-1], -1)


def _sizes(config):
    sizes = {key: config[name] for name, key in _KEYS.items() if config.get(name) is not None}
    rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    sizes["rope.freq_base"] = float(rope["rope_theta"])
    sizes["rope.dimension_count"] = int(head_dim * rope.get("partial_rotary_factor", 1))
    if rope["rope_type"] in ("yarn", "linear"):
        sizes |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope["rope_type"] == "yarn":
        sizes["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
        sizes["rope.scaling.yarn_truncate"] = rope.get("truncate", True)
    if config["model_type"] == "glm4_moe":
        sizes |= {"expert_weights_norm": config["norm_topk_prob"], "expert_gating_func": 2}
    if config["model_type"] == "gemma3_text":
        local = config["rope_parameters"]["sliding_attention"]
        sizes["attention.sliding_window"] = config["sliding_window"]
        sizes["rope.freq_base_swa"] = local["rope_theta"]
        del sizes["rope.dimension_count"]
    if config["model_type"] == "gpt_oss":
        sizes["attention.sliding_window"] = config["sliding_window"]
        sizes["attention.value_length"] = head_dim
        sizes["expert_feed_forward_length"] = config["intermediate_size"]
        del sizes["rope.dimension_count"], sizes["rope.scaling.yarn_truncate"]  # as published
    if config["model_type"] == "granitemoehybrid":
        sizes["attention.head_count_kv"] = [config["num_key_value_heads"]] * sizes["block_count"]
        sizes["ssm.inner_size"] = config["mamba_expand"] * config["hidden_size"]
        sizes["rope.scaling.finetuned"] = True
    if config["model_type"] == "phi3":
        original = config["original_max_position_embeddings"]
        sizes["rope.scaling.original_context_length"] = original
        sizes["attention.sliding_window"] = config["sliding_window"] or 0
        if rope["rope_type"] == "longrope":
            stretch = config["max_position_embeddings"] / original
            sizes["rope.scaling.attn_factor"] = math.sqrt(1 + math.log(stretch, original))
    if config["model_type"] == "gemma4_text":
        sizes |= _gemma4_sizes(config)
    if config["model_type"] == "deepseek_v3":
        sizes |= _deepseek_sizes(config)
    if heads := config.get("linear_num_value_heads"):
        sizes["ssm.inner_size"] = heads * config["linear_value_head_dim"]
        sizes["attention.recurrent_layers"] = [t[0] == "l" for t in config["layer_types"]]
    return sizes


def _global_heads(config):
    return config | next(iter(config["per_layer_config"].values()))


def _gemma4_sizes(config):
    windowed = [kind == "sliding_attention" for kind in config["layer_types"]]
    wide, shared = _global_heads(config), config["num_kv_shared_layers"]
    sizes = {
        "attention.sliding_window": config["sliding_window"],
        "attention.sliding_window_pattern": windowed,
        "attention.shared_kv_layers": shared,
        "embedding_length_per_layer_input": config["hidden_size_per_layer_input"],
        "rope.freq_base_swa": config["rope_parameters"]["sliding_attention"]["rope_theta"],
        "expert_count": config["num_experts"] * config["enable_moe_block"],
        "expert_used_count": config["top_k_experts"],
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        sizes |= {key: wide["head_dim"], f"{key}_swa": config["head_dim"]}
    if config["attention_k_eq_v"]:
        heads = [(config if each else wide)["num_key_value_heads"] for each in windowed]
        sizes["attention.head_count_kv"] = heads
    if config["use_double_wide_mlp"]:
        width = config["intermediate_size"]
        sizes["feed_forward_length"] = [width] * (len(windowed) - shared) + [2 * width] * shared
    return sizes


def _deepseek_sizes(config):
    rank, rotary = config["kv_lora_rank"], config["qk_rope_head_dim"]
    sizes = {
        "attention.head_count_kv": 1,
        "attention.kv_lora_rank": rank,
        "attention.key_length": rank + rotary,
        "attention.value_length": rank,
        "attention.key_length_mla": config["qk_nope_head_dim"] + rotary,
        "attention.value_length_mla": config["v_head_dim"],
        "rope.dimension_count": rotary,
        "rope.scaling.yarn_log_multiplier": 0.1 * config["rope_parameters"]["mscale_all_dim"],
        "expert_weights_norm": config["norm_topk_prob"],
        "expert_gating_func": 2,
    }
    return sizes | ({"attention.q_lora_rank": rank} if (rank := config["q_lora_rank"]) else {})


def _vocabulary(saved, config):
    model = json.loads((saved / "tokenizer.json").read_text())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    keys = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": tokens,
        "token_type": [3 if token in SPECIAL_TOKENS else 1 for token in tokens],
        "merges": [" ".join(pair) for pair in model["merges"]],
        "bos_token_id": config["bos_token_id"],
        "eos_token_id": config["eos_token_id"],
    }
    named = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return named | {"tokenizer.chat_template": CHAT_TEMPLATE}


def _convert(stored, config, architecture):
    kind = next(k for k, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config["num_hidden_layers"])
    tensors, experts, rope = {}, {}, config["rope_parameters"]
    if rope.get("rope_type") == "longrope":
        for length in ("short", "long"):
            tensors[f"rope_factors_{length}.weight"] = torch.tensor(rope[f"{length}_factor"])
    scales = {}  # the table of names lacks these
    if architecture == "gemma4":
        pairs = _global_heads(config)["head_dim"] // 2
        rotated = int(pairs * rope["full_attention"]["partial_rotary_factor"])
        tensors["rope_freqs.weight"] = torch.tensor([1.0] * rotated + [1e30] * (pairs - rotated))
    for name, tensor in stored.items():
        name = name.replace("language_model.", "").replace("dt_bias", "dt_proj.bias")
        name = name.replace("e_score_correction_bias", "e_score_correction.bias")
        tensor = _rearrange(name, tensor.float(), config, architecture)
        if found := re.fullmatch(r"(.*experts)\.(\d+)(.*)", name):
            stacked = re.sub(r"model\.(.*)block_sparse_moe", r"\1feed_forward", found[1])
            experts.setdefault(stacked + found[3], {})[int(found[2])] = tensor
        elif architecture == "gpt-oss" and ".experts." in name:
            tensors |= _gpt_oss_stacks(name, tensor)
        elif found := re.search(r"(\d+)\.router\.(per_expert_)?scale", name):
            scales[f"blk.{found[1]}.ffn_{'down_exps' if found[2] else 'gate_inp'}.scale"] = tensor
        elif name.endswith("kv_b_proj.weight"):
            by_head = tensor.unflatten(0, (config["num_attention_heads"], -1))
            keys, values = by_head.tensor_split([config["qk_nope_head_dim"]], dim=1)
            tensors |= {name.replace("kv_b", "k_b"): keys.mT, name.replace("kv_b", "v_b"): values}
        elif name.endswith(
            (".sinks", ".layer_scalar", "experts.gate_up_proj", "experts.down_proj")
        ):
            tensors[f"{name}.weight"] = tensor
        elif "shared_mlp.input_linear" in name:
            for part, half in zip(("gate", "up"), tensor.chunk(2), strict=True):
                tensors[name.replace("shared_mlp.input_linear", f"mlp.{part}_proj")] = half
        else:
            tensors[name.replace("shared_mlp.output_linear", "mlp.down_proj")] = tensor
    tensors |= {name: torch.stack([own[i] for i in sorted(own)]) for name, own in experts.items()}
    named = {names.get_name(name, (".weight", ".bias")): t for name, t in tensors.items()}
    return {name: tensor.numpy() for name, tensor in (named | scales).items()}


def _gpt_oss_stacks(name, tensor):
    """Its weights are [experts, inputs, outputs], and the gate's outputs alternate with up's."""
    if name.endswith("_bias"):
        name = name.removesuffix("_bias") + ".bias"
    else:
        name, tensor = f"{name}.weight", tensor.mT
    if "gate_up" not in name:
        return {name: tensor}
    return {name.replace("gate_up", part): tensor[:, i::2] for i, part in enumerate(("gate", "up"))}


def _rearrange(name, tensor, config, architecture):
    if architecture in ("llama", "granite") and (found := re.search(r"([qk])_proj", name)):
        heads = config["num_attention_heads" if found[1] == "q" else "num_key_value_heads"]
        return tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
    if architecture == "gemma3" and name.endswith("norm.weight"):
        return tensor + 1
    if not architecture.startswith("qwen35"):
        return tensor
    if "linear_attn" not in name:
        return tensor + 1 if "norm" in name else tensor.squeeze()
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]

    def tiled(rows):
        return rows.unflatten(0, (key_heads, heads // key_heads, -1)).transpose(0, 1).flatten(0, 2)

    if "in_proj_qkv" in name or "conv1d" in name:
        others, values = tensor.squeeze().tensor_split([-heads * config["linear_value_head_dim"]])
        return torch.cat([others, tiled(values)])
    if "out_proj" in name:
        return tiled(tensor.T).T
    return tensor if "norm" in name else tiled(-tensor.exp() if "A_log" in name else tensor)
