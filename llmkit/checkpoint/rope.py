"""Reads a model's RoPE settings, and the context length that they allow."""

import math
from pathlib import Path

from msgspec.structs import replace

from llmkit.checkpoint.fields import MAX_POSITIONS, Fields, RopeFields, unsupported
from llmkit.checkpoint.files import bad_value
from llmkit.checkpoint.spec import RopeSpec


def read_rope(path: Path, fields: Fields, max_model_len: int | None) -> RopeSpec:
    """Read the settings. `max_model_len` chooses between LongRoPE's short and long factors.

    transformers chooses by the longest request of each batch, which is not batch-invariant.
    """
    rope, given = fields.rope, filter(None, (fields.rope_scaling, fields.rope_parameters))
    sources: list[RopeFields | Fields] = [*given, fields]
    plain = RopeSpec(
        theta=next(filter(None, (each.rope_theta for each in sources)), RopeSpec().theta),
        share=next(filter(None, (each.partial_rotary_factor for each in sources)), 1.0),
    )
    kind = rope.rope_type or rope.type or "default"
    if kind == "default":
        return plain
    if kind == "proportional" and fields.allows_proportional_rope:
        return replace(plain, scaling="proportional", factor=rope.factor or 1.0)
    if kind == "longrope":
        return _longrope(path, fields, rope, plain, max_model_len)
    if kind not in ("linear", "llama3", "yarn"):
        supported = "default, linear, llama3, yarn or longrope RoPE"
        raise unsupported(path, f"the RoPE type {kind!r}", supported)
    if rope.factor is None:
        raise bad_value(path, f"{kind} RoPE scaling needs a `factor`")
    if kind == "linear":
        return replace(plain, scaling="linear", factor=rope.factor)
    original = _original_length(path, fields, rope)
    scaled = replace(plain, scaling=kind, factor=rope.factor, original_max_positions=original)
    return (_llama3 if kind == "llama3" else _yarn)(path, rope, scaled)


def max_positions(fields: Fields, rope: RopeSpec) -> int:
    """The context length: linear scaling multiplies the stated one, and YaRN the original one."""
    is_original = rope.scaling in ("yarn", "longrope_short")
    length = rope.original_max_positions if is_original else fields.max_position_embeddings
    stretch = max(rope.factor, 1) if rope.scaling in ("linear", "yarn") else 1
    return int(min(length * stretch, MAX_POSITIONS))


def _original_length(path: Path, fields: Fields, rope: RopeFields) -> int:
    original = (
        rope.original_max_position_embeddings
        or fields.original_max_position_embeddings
        or fields.max_position_embeddings
    )
    if fields.original_max_position_embeddings not in (None, original):
        raise bad_value(
            path,
            f"original_max_position_embeddings is {fields.original_max_position_embeddings}, "
            f"and its RoPE settings give {original}",
        )
    return original


def _longrope(
    path: Path, fields: Fields, rope: RopeFields, spec: RopeSpec, max_model_len: int | None
) -> RopeSpec:
    if not (rope.short_factor and rope.long_factor):
        raise bad_value(path, "longrope RoPE needs `short_factor` and `long_factor`")
    original = _original_length(path, fields, rope)
    is_long = (max_model_len or 0) > original
    stretch = max(rope.factor or fields.max_position_embeddings / original, 1)
    return replace(
        spec,
        scaling="longrope_long" if is_long else "longrope_short",
        original_max_positions=original,
        divisors=tuple(rope.long_factor if is_long else rope.short_factor),
        magnitude=rope.attention_factor or math.sqrt(1 + math.log(stretch, original)),
    )


def _llama3(path: Path, rope: RopeFields, spec: RopeSpec) -> RopeSpec:
    low, high = rope.low_freq_factor, rope.high_freq_factor
    if low is None or high is None:
        raise bad_value(path, "llama3 RoPE needs `low_freq_factor` and `high_freq_factor`")
    if high <= low:
        raise bad_value(path, f"high_freq_factor {high} is not above low_freq_factor {low}")
    return replace(spec, low_freq_factor=low, high_freq_factor=high)


def yarn_magnitude(factor: float, weight: float) -> float:
    """YaRN's correction for attention that spreads over a context `factor` times as long."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _yarn(path: Path, rope: RopeFields, spec: RopeSpec) -> RopeSpec:
    if spec.theta <= 1:
        raise bad_value(path, f"yarn RoPE needs a rope_theta above 1, not {spec.theta}")

    implied = yarn_magnitude(spec.factor, 1)
    if rope.mscale and rope.mscale_all_dim:
        over, under = (yarn_magnitude(spec.factor, w) for w in (rope.mscale, rope.mscale_all_dim))
        implied = over / under
    return replace(
        spec,
        low_freq_factor=rope.beta_slow or 1.0,
        high_freq_factor=rope.beta_fast or 32.0,
        whole_bounds=rope.truncate,
        magnitude=rope.attention_factor or implied,
    )
