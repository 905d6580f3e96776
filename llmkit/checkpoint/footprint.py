"""Sizes a rank's part of a model from the family's description of its layers, without weights."""

import functools
from collections.abc import Iterator

from llmkit.checkpoint.cache_specs import (
    ONE_FULL_GROUP,
    CacheSpec,
    RecurrentSpec,
    Windows,
    token_bytes_in_block,
)
from llmkit.checkpoint.encoders import encoder_rows
from llmkit.checkpoint.families import layers_of
from llmkit.checkpoint.gguf.names import QUANTIZED_BITS
from llmkit.checkpoint.quantization import is_quantized
from llmkit.checkpoint.sharding import Shard, shard_of
from llmkit.checkpoint.spec import DTYPE_BYTES, Checkpoint, HeadSpec, ModelSpec

_CONVERTED_GGUF_BITS = 9  # int8, with a float32 scale for every 32 weights


@functools.lru_cache  # a worker on a GPU asks at every step
def parameter_count(spec: ModelSpec, shard: Shard, *, active: bool = False) -> int:
    """Count the weights in a rank's matrices, or with `active` only those that one token uses.

    Norms and biases are too small to matter, and are left out.
    """
    return spec.parameters or sum(count for _, count in _weights(spec, shard, active))


def weight_bytes(spec: ModelSpec, shard: Shard, *, packs_gguf: bool = True) -> int:
    """The bytes of a rank's matrices, including the scales and zero points of quantized ones."""
    plain, quantization = DTYPE_BYTES[spec.dtype], spec.quantization
    if not quantization:
        return parameter_count(spec, shard) * plain
    if bits := quantization.average_bits:
        if not packs_gguf:
            fp4 = quantization.fp4_share
            bits = max(bits, fp4 * QUANTIZED_BITS["MXFP4"] + (1 - fp4) * _CONVERTED_GGUF_BITS)
        return round(parameter_count(spec, shard) * bits / 8)
    # The bytes of a code, and of a group's scale and zero point.
    code, extra = {"int4": (0.5, 3), "fp4": (0.5, 2)}.get(quantization.code_type, (1, 4))
    packed = code + extra / (quantization.group or spec.hidden_size)
    sharded = packed
    if quantization.reordered and (ranks := len(shard.vocab_widths)) > 1:
        # A third of these weights, such as `down_proj`, pad the rank's share of each group.
        share = quantization.group / ranks
        sharded += (max(share + 16, 32) / share * (code + extra / 32) - packed) / 3
    total = 0.0
    for name, count in _weights(spec, shard, active=False):
        quantized = packed if name.endswith("experts") else sharded  # an expert is on one rank
        total += count * (quantized if is_quantized(quantization, name) else plain)
    return round(total)


def cache_specs(spec: ModelSpec, shard: Shard) -> list[CacheSpec]:
    """What each of a rank's layers keeps between steps."""
    layers = layers_of(spec, shard.layers.kept)
    return [layer.mixer.cache_spec(spec, shard, index) for index, layer in layers.items()]


def token_bytes(spec: ModelSpec, shard: Shard, windows: Windows = ONE_FULL_GROUP) -> int:
    """The bytes of one position in a rank's block. By default, a block has all of its layers."""
    return token_bytes_in_block(cache_specs(spec, shard), windows)


def pool_specs(checkpoint: Checkpoint, rank: int, ranks: int, stages: int) -> list[list[CacheSpec]]:
    """The layers in each of a rank's block pools. A draft head's layer is in the model's pool."""
    model, *draft = (cache_specs(*part) for part in parts_of(checkpoint, rank, ranks, stages))
    return [model + draft[0]] if checkpoint.draft_head else [model, *draft]


def parts_of(
    checkpoint: Checkpoint, rank: int, ranks: int, stages: int
) -> list[tuple[ModelSpec, Shard]]:
    """A rank's part of the model, and of any draft model or draft head."""
    specs = (each.spec for each in (checkpoint, checkpoint.draft) if each)
    return [(spec, shard_of(spec, rank, ranks, stages)) for spec in specs]


def state_bytes(spec: ModelSpec, shard: Shard, *, chunked: bool, rollback: int = 0) -> int:
    """The bytes of recurrent state that a rank needs for each request."""
    specs = (each for each in cache_specs(spec, shard) if isinstance(each, RecurrentSpec))
    return sum(each.state_bytes(chunked, rollback) for each in specs)


def most_ranks(spec: ModelSpec) -> int:
    """The largest tensor-parallel size that leaves every rank a part of each sharded weight."""
    if spec.parameters or spec.encoder:  # nothing is sharded, as when transformers runs the model
        return 1
    sublayers = (sublayer for layer in layers_of(spec).values() for sublayer in layer.sublayers)
    return min(spec.vocab_size, *(sublayer.most_ranks(spec) for sublayer in sublayers))


def _weights(spec: ModelSpec, shard: Shard, active: bool) -> Iterator[tuple[str, int]]:
    """Yield each module's name and its number of weights."""
    if spec.encoder:
        yield "encoder", encoder_rows(spec, spec.encoder) * spec.hidden_size
        return
    if spec.vision and shard.is_first and not active:  # each rank of the first stage has all of it
        yield "vision.encoder", spec.vision.weights(spec.hidden_size)
    if spec.head:
        yield "draft_head", _head_weights(spec, spec.head, shard, active)
    else:
        tables = shard.is_first + (shard.is_last and not spec.pooling)  # the embedding and LM head
        if spec.tied_embeddings:
            tables = min(tables, 1)
        yield "embed_tokens", tables * len(shard.vocab.kept) * spec.hidden_size
    for index, layer in layers_of(spec, shard.layers.kept).items():
        for sublayer in layer.sublayers:
            for name, count in sublayer.weights(spec, shard, active):
                yield f"layers.{index}.{name}", count


def _head_weights(spec: ModelSpec, head: HeadSpec, shard: Shard, active: bool) -> int:
    """The weights of a draft head outside its layer. The active ones include a shared LM head."""
    vocab = len(shard.vocab.kept)
    if head.method == "mtp":
        return (2 * spec.hidden_size + active * vocab) * spec.hidden_size
    rows = len(head.target_layers) * head.target_size
    rows += (len(shard.heads.kept) + 2 * len(shard.kv_heads.kept)) * spec.head_dim  # wider inputs
    rows += len(shard.split(head.vocab_size).kept) if head.vocab_size else active * vocab
    rows += vocab * (head.has_embedding and not active)
    return rows * spec.hidden_size
