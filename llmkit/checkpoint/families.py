"""How each family's config.json differs from Llama's. A bad value raises a ValueError."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from llmkit.checkpoint.fields import Fields
from llmkit.checkpoint.spec import DeltaSpec, MoeSpec

Changes = dict[str, Any]  # to the `ModelSpec` that Llama's rules give


class FamilyConfig(NamedTuple):
    name: str  # its `model_type`
    architectures: tuple[str, ...]
    read: Callable[[Fields], Changes] = lambda fields: {}
    defaults: Mapping[str, object] = {}
    spellings: Mapping[str, str] = {}  # its own key for one of `Fields`
    fixed: Mapping[str, tuple[object, ...]] = {}  # like `FIXED`, for this family alone


def _llama(fields: Fields) -> Changes:
    # vLLM gives such a layer a window and transformers does not, so the file is ambiguous.
    if _layers_of(fields, "sliding_attention", []):
        raise ValueError("this family has no layer type 'sliding_attention'")
    return {}


def _mistral(fields: Fields) -> Changes:
    return _windows(fields, fields.sliding_window, first=0)


def _qwen2(fields: Fields) -> Changes:
    return _qwen_windows(fields, fields.max_window_layers) | {"qkv_bias": True}


def _qwen3(fields: Fields) -> Changes:
    return _qwen_windows(fields, fields.max_window_layers) | {"qk_norm": True}


def _qwen3_moe(fields: Fields) -> Changes:
    sparse = range(
        fields.decoder_sparse_step - 1, fields.num_hidden_layers, fields.decoder_sparse_step
    )
    layers = [index for index in sparse if index not in (fields.mlp_only_layers or ())]
    moe = _moe(fields, layers, normalised=fields.norm_topk_prob)
    return _qwen_windows(fields, 0) | {"qk_norm": True, "moe": moe}


def _glm4_moe(fields: Fields) -> Changes:
    moe = _moe(
        fields,
        list(range(fields.first_k_dense_replace, fields.num_hidden_layers)),
        normalised=fields.norm_topk_prob,
        scale=fields.routed_scaling_factor,
        biased_sigmoid=True,
        groups=fields.n_group,
        kept_groups=fields.topk_group,
        shared_size=(fields.moe_intermediate_size or 0) * fields.n_shared_experts,
    )
    biases = {"attention_bias": False, "qkv_bias": fields.attention_bias}
    return biases | {"qk_norm": fields.use_qk_norm, "moe": moe}


def _qwen3_5(fields: Fields) -> Changes:
    count, interval = fields.num_hidden_layers, fields.full_attention_interval
    layers = _layers_of(fields, "linear_attention", [i for i in range(count) if (i + 1) % interval])
    if len(layers) == count:
        raise ValueError("no layer has full attention")
    if fields.linear_num_value_heads % fields.linear_num_key_heads:
        raise ValueError("linear_num_value_heads is no multiple of linear_num_key_heads")
    delta = DeltaSpec(
        layers=layers,
        key_heads=fields.linear_num_key_heads,
        value_heads=fields.linear_num_value_heads,
        key_dim=fields.linear_key_head_dim,
        value_dim=fields.linear_value_head_dim,
        conv_width=fields.linear_conv_kernel_dim,
    )
    gate = fields.attn_output_gate
    return {"qk_norm": True, "attention_gate": gate, "delta": delta if layers else None}


def _qwen3_5_moe(fields: Fields) -> Changes:
    shared = fields.shared_expert_intermediate_size
    layers = list(range(fields.num_hidden_layers))
    moe = _moe(fields, layers, shared_size=shared, shared_gate=shared > 0)
    return _qwen3_5(fields) | {"moe": moe}


def _qwen_windows(fields: Fields, first: int) -> Changes:
    return _windows(fields, fields.sliding_window if fields.use_sliding_window else None, first)


def _windows(fields: Fields, window: int | None, first: int) -> Changes:
    layers = _layers_of(fields, "sliding_attention", list(range(first, fields.num_hidden_layers)))
    return {"window": window, "windowed_layers": layers} if window and layers else {}


def _layers_of(fields: Fields, kind: str, by_rule: list[int]) -> tuple[int, ...]:
    """The layers of the family's one kind beside full attention."""
    types = fields.layer_types
    if types is None:
        return tuple(by_rule)
    if others := set(types) - {kind, "full_attention"}:
        raise ValueError(f"this family has no layer type {min(others)!r}")
    if len(types) < fields.num_hidden_layers:
        raise ValueError("layer_types lists fewer than num_hidden_layers")
    return tuple(index for index in range(fields.num_hidden_layers) if types[index] == kind)


def _moe(fields: Fields, layers: list[int], **rules: Any) -> MoeSpec | None:
    if not layers or not fields.num_experts:
        return None
    if fields.moe_intermediate_size is None:
        raise ValueError("experts need a moe_intermediate_size")
    moe = MoeSpec(
        layers=tuple(layers),
        experts=fields.num_experts,
        per_token=fields.num_experts_per_tok,
        intermediate_size=fields.moe_intermediate_size,
        **rules,
    )
    group_size, rest = divmod(moe.experts, moe.groups)
    if rest or moe.kept_groups > moe.groups or (moe.groups > 1 and group_size < 2):
        raise ValueError(f"n_group and topk_group do not fit {moe.experts} experts")
    if moe.per_token > moe.kept_groups * group_size:
        raise ValueError(f"num_experts_per_tok {moe.per_token} is more than there are to choose")
    return moe


# Keys that change the logits in vLLM, and that no tensor reveals. llmkit implements only the values
# that are listed, and refuses the others.
FIXED: Mapping[str, tuple[object, ...]] = {
    "is_causal": (True,),
    "logit_scale": (1,),
    "llama_4_scaling": (None,),
    "output_gate_type": ("silu", "swish"),
}

_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096}
_QWEN3_5 = {"max_position_embeddings": 32768, "head_dim": 256, "partial_rotary_factor": 0.25}
_EXPERTS = {"num_local_experts": "num_experts", "n_routed_experts": "num_experts"}

FAMILIES = (
    FamilyConfig("llama", ("LlamaForCausalLM",), _llama),
    FamilyConfig(
        "mistral",
        ("MistralForCausalLM",),
        _mistral,
        {"max_position_embeddings": 131072, "sliding_window": 4096, "num_key_value_heads": 8},
    ),
    FamilyConfig("qwen2", ("Qwen2ForCausalLM",), _qwen2, _QWEN),
    FamilyConfig("qwen3", ("Qwen3ForCausalLM",), _qwen3, _QWEN | {"head_dim": 128}),
    FamilyConfig(
        "qwen3_moe", ("Qwen3MoeForCausalLM",), _qwen3_moe, _QWEN | {"num_experts": 128}, _EXPERTS
    ),
    FamilyConfig(
        "exaone",
        ("ExaoneForCausalLM",),
        defaults={"rms_norm_eps": 1e-5, "rope_theta": 500_000.0},
        spellings={
            "num_layers": "num_hidden_layers",
            "layer_norm_epsilon": "rms_norm_eps",
            "activation_function": "hidden_act",
        },
    ),
    FamilyConfig(
        "glm4_moe",
        ("Glm4MoeForCausalLM",),
        _glm4_moe,
        {
            "rms_norm_eps": 1e-5,
            "partial_rotary_factor": 0.5,
            "norm_topk_prob": True,
            "num_experts": 128,
        },
        _EXPERTS,
    ),
    FamilyConfig(
        "qwen3_5", ("Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM"), _qwen3_5, _QWEN3_5
    ),
    FamilyConfig(
        "qwen3_5_moe",
        ("Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM"),
        _qwen3_5_moe,
        # It has no plain MLP, and so states no size for one.
        _QWEN3_5
        | {"num_experts": 256, "shared_expert_intermediate_size": 512, "intermediate_size": 1},
        _EXPERTS,
        fixed={"norm_topk_prob": (True,)},
    ),
)
