"""How much memory a rank's part of a model takes, from the config alone."""

from collections.abc import Iterator

from llmkit.checkpoint.quantization import blocks_of, is_quantized
from llmkit.checkpoint.sharding import Shard
from llmkit.checkpoint.spec import DTYPE_BYTES, ModelSpec


def parameter_count(spec: ModelSpec, shard: Shard, *, active: bool = False) -> int:
    """The size of a rank's matrices, or of those that one token uses. Vectors are too small."""
    return spec.parameters or sum(rows for _, rows in _rows(spec, shard, active)) * spec.hidden_size


def weight_bytes(spec: ModelSpec, shard: Shard) -> int:
    plain, quantization = DTYPE_BYTES[spec.dtype], spec.quantization
    if not quantization:
        return parameter_count(spec, shard) * plain
    # A 4-bit group has a float16 scale and a byte for its zero; the others have a float32 scale.
    code, extra = (0.5, 3) if quantization.code_type == "int4" else (1, 4)
    packed = code + extra / (quantization.group or spec.hidden_size)
    column = sum(
        rows * (packed if is_quantized(quantization, name) else plain)
        for name, rows in _rows(spec, shard, active=False)
    )
    return round(column * spec.hidden_size)


def _rows(spec: ModelSpec, shard: Shard, active: bool) -> Iterator[tuple[str, int]]:
    """The size of each part of the model, in vectors of the hidden size."""
    tables = shard.is_first + shard.is_last
    yield (
        "embed_tokens",
        (min(tables, 1) if spec.tied_embeddings else tables) * len(shard.vocab.kept),
    )
    heads = (2 + spec.attention_gate) * len(shard.heads.kept) + 2 * len(shard.kv_heads.kept)
    rows = {"self_attn": heads * spec.head_dim, "mlp": 3 * len(shard.intermediate.kept)}
    if delta := spec.delta:
        value_heads = len(shard.delta_heads.kept) * delta.value_heads // delta.key_heads
        rows["linear_attn"] = _conv_channels(spec, shard) + 2 * value_heads * delta.value_dim
        yield from (
            (f"layers.{i}.linear_attn.in_proj_a", 2 * value_heads)
            for i in _own(delta.layers, shard)
        )
    if moe := spec.moe:
        experts = min(moe.per_token, len(shard.experts)) if active else len(shard.experts)
        rows["mlp.experts"] = 3 * experts * moe.intermediate_size
        rows["mlp.shared_expert"] = 3 * len(shard.shared.kept)
        yield from (
            (f"layers.{i}.mlp.gate", moe.experts + moe.shared_gate) for i in _own(moe.layers, shard)
        )
    yield from ((name, rows[kind]) for name, kind in blocks_of(spec, shard.layers.kept))


def token_bytes(spec: ModelSpec, shard: Shard) -> int:
    """Of the KV cache."""
    layers = len(shard.layers.kept) - len(_own(spec.delta.layers, shard) if spec.delta else ())
    entries = 2 * layers * len(shard.kv_heads.kept) * spec.head_dim
    return entries * DTYPE_BYTES[spec.dtype]


def state_bytes(spec: ModelSpec, shard: Shard) -> int:
    """Of one request's recurrent state, which is float32."""
    if not (delta := spec.delta):
        return 0
    value_heads = len(shard.delta_heads.kept) * delta.value_heads // delta.key_heads
    recent = (delta.conv_width - 1) * _conv_channels(spec, shard)
    return (
        4
        * len(_own(delta.layers, shard))
        * (value_heads * delta.key_dim * delta.value_dim + recent)
    )


def _own(layers: tuple[int, ...], shard: Shard) -> list[int]:
    return [index for index in layers if index in shard.layers.kept]


def _conv_channels(spec: ModelSpec, shard: Shard) -> int:
    assert spec.delta
    group = spec.delta.value_heads // spec.delta.key_heads
    return len(shard.delta_heads.kept) * (2 * spec.delta.key_dim + group * spec.delta.value_dim)
