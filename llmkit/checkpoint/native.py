"""Reads the config of a model by its native family's declaration."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from llmkit.checkpoint.family import Family
from llmkit.checkpoint.fields import Fields, unsupported
from llmkit.checkpoint.files import bad_value, convert
from llmkit.checkpoint.rope import max_positions, read_rope
from llmkit.checkpoint.spec import DType, ModelSpec, RopeSpec

# Keys that change the logits in vLLM, and that no tensor reveals. In every family, llmkit
# implements only the values that are listed, and refuses the others.
_SUPPORTED_VALUES: Mapping[str, tuple[object, ...]] = {
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "logit_scale": (1,),
    "llama_4_scaling": (None,),
    "output_gate_type": ("silu", "swish"),
}
_UNSUPPORTED_ROPE_KEYS = (
    "rope_dim",
    "use_fope",
    "llama_4_scaling_beta",
    "short_mscale",
    "long_mscale",
)


def native_spec(
    path: Path,
    document: dict[str, Any],
    family: Family[Any],
    dtype: DType,
    max_model_len: int | None,
) -> ModelSpec:
    """Describe the layers, or raise ModelError. `document` is the language model's config."""
    try:
        document = family.rewrite_config(document)
        aliases = family.config_key_aliases.items()
        aliased = {name: document[key] for key, name in aliases if key in document}
        fields: Fields = convert(path, document | aliased, family.config)
        _refuse_unimplemented_keys(path, document, family)
        spec = _llama_spec(path, family, fields, dtype, read_rope(path, fields, max_model_len))
        return replace(spec, **family.read_config(fields))
    except ValueError as error:
        raise bad_value(path, str(error)) from None


def _refuse_unimplemented_keys(
    path: Path, document: Mapping[str, Any], family: Family[Any]
) -> None:
    for key, supported in {**_SUPPORTED_VALUES, **family.supported_values}.items():
        if document.get(key) not in (None, *supported):
            raise unsupported(path, f"{key} {document[key]!r}", f"{key} {supported[0]!r}")
    for section in ("rope_parameters", "rope_scaling"):
        for key, value in (document.get(section) or {}).items():
            # A nested table gives the settings of one layer type.
            if isinstance(value, dict) or (value and key in _UNSUPPORTED_ROPE_KEYS):
                raise unsupported(path, f"{key!r} in {section}", "no such key")


def _llama_spec(
    path: Path, family: Family[Any], fields: Fields, dtype: DType, rope: RopeSpec
) -> ModelSpec:
    if fields.hidden_act not in family.activations:
        raise unsupported(path, f"the activation {fields.hidden_act!r}", family.activations[0])
    if rope.share != 1 and not family.partial_rope:
        raise unsupported(path, f"partial_rotary_factor {rope.share}", "RoPE over whole heads")
    return ModelSpec(
        family=family.name,
        dtype=dtype,
        vocab_size=fields.vocab_size,
        hidden_size=fields.hidden_size,
        intermediate_size=fields.intermediate_size,
        num_layers=fields.num_hidden_layers,
        num_heads=fields.num_attention_heads,
        num_kv_heads=_num_kv_heads(path, fields),
        head_dim=_head_dim(path, fields, rope),
        max_positions=max_positions(fields, rope),
        norm_eps=fields.rms_norm_eps,
        rope=rope,
        tied_embeddings=fields.tie_word_embeddings,
        attention_bias=fields.attention_bias,
        mlp_bias=fields.mlp_bias,
    )


def _num_kv_heads(path: Path, fields: Fields) -> int:
    heads = fields.num_attention_heads
    kv_heads = fields.num_key_value_heads or heads
    if heads % kv_heads:
        raise bad_value(
            path, f"num_attention_heads {heads} is no multiple of num_key_value_heads {kv_heads}"
        )
    return kv_heads


def _head_dim(path: Path, fields: Fields, rope: RopeSpec) -> int:
    hidden, heads = fields.hidden_size, fields.num_attention_heads
    if fields.head_dim is None and hidden % heads:
        raise bad_value(path, f"hidden_size {hidden} is no multiple of num_attention_heads {heads}")
    head_dim = fields.head_dim or hidden // heads
    if head_dim % 2:
        raise bad_value(path, f"head_dim {head_dim} is odd, and RoPE rotates pairs")
    if (rotary_dim := int(head_dim * rope.share)) % 2 or not rotary_dim:
        raise bad_value(
            path, f"partial_rotary_factor leaves {rotary_dim} dimensions, which RoPE cannot pair"
        )
    if rope.divisors and len(rope.divisors) != rotary_dim // 2:
        count = len(rope.divisors)
        raise bad_value(
            path, f"longrope RoPE has {count} factors for {rotary_dim // 2} frequencies"
        )
    return head_dim
