"""Computes the engine's `Limits` from the options and the workers' memory, once at the start."""

import bisect
import logging
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from llmkit.checkpoint.cache_specs import (
    NO_GROUPS,
    ONE_FULL_GROUP,
    Windows,
    choose_groups,
    has_mixed_heads,
    token_bytes_in_block,
)
from llmkit.checkpoint.fallback import FALLBACK
from llmkit.checkpoint.footprint import (
    most_ranks,
    parameter_count,
    parts_of,
    pool_specs,
    state_bytes,
)
from llmkit.checkpoint.lora.spec import plan_lora
from llmkit.checkpoint.sharding import shard_of, split_range
from llmkit.checkpoint.spec import DTYPE_BYTES, Checkpoint, ModelSpec
from llmkit.config.engine import LONGEST_THAT_FITS, CacheConfig, EngineConfig
from llmkit.config.faults import parse_faults
from llmkit.engine.limits import ImageLimits, Limits, StepSize
from llmkit.engine.messages import Loaded
from llmkit.engine.recovery.dumps.format import MOST_STEPS
from llmkit.errors import ConfigError

log = logging.getLogger(__name__)

WORKING_BYTES = 256 * 2**20  # activations, logits and the interpreter's own growth
_DEFAULT_CACHE_BYTES = 4 * 2**30
_DEFAULT_GPU_SHARE = 0.92
_SMALL_STEP_TOKENS = 2048
_PARTIAL_INTERVAL = 4
_MAX_SNAPSHOTS = 32
_MAX_BLOCK_ENTRIES = 2**31 - 1  # block tables are indexed with 32 bits


def format_bytes(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def check_speculation(config: EngineConfig, checkpoint: Checkpoint) -> None:
    """Refuse speculative decoding if this model or layout cannot support it."""
    draft, layout = checkpoint.draft, config.device
    if draft and draft.spec.delta:
        raise ConfigError("A draft model cannot have recurrent layers. Use mtp or ngram.")
    if draft and layout.pipeline_parallel_size > 1:
        raise ConfigError(
            "A draft model or head needs one stage. Use ngram, or drop --pipeline-parallel-size."
        )
    if draft and layout.tensor_parallel_size > (most := most_ranks(draft.spec)):
        raise ConfigError(f"The draft model allows a --tensor-parallel-size of at most {most}.")


def check_layout(config: EngineConfig, spec: ModelSpec) -> None:
    """Refuse a length, parallel layout or injected fault that cannot work with this model."""
    _wanted_length(config, spec)
    ranks = config.device.tensor_parallel_size
    stages = config.device.pipeline_parallel_size
    if config.device.ranks > 1 and (spec.family == FALLBACK or spec.encoder):
        flag = "--tensor-parallel-size" if ranks > 1 else "--pipeline-parallel-size"
        model = "An encoder" if spec.encoder else "A model that transformers runs"
        raise ConfigError(f"{model} has one rank. Drop {flag}.")
    if stages > min(spec.num_layers, MOST_STEPS):
        raise ConfigError(
            f"--pipeline-parallel-size {stages} is too many stages. "
            f"This model allows at most {min(spec.num_layers, MOST_STEPS)}."
        )
    if stages > 1 and (spec.shared_kv_layers or spec.per_layer_size):
        raise ConfigError(
            "This model's layers share a KV cache or a per-layer embedding, so it has one stage. "
            "Drop --pipeline-parallel-size."
        )
    if spec.vision and spec.num_layers // stages < len(spec.vision.deepstack):
        raise ConfigError(
            f"The first {len(spec.vision.deepstack)} layers read the vision encoder, and must be "
            "in one stage. Lower --pipeline-parallel-size."
        )
    most = most_ranks(spec)
    if ranks > most:
        raise ConfigError(
            f"--tensor-parallel-size {ranks} leaves a rank without an attention head or an expert. "
            f"This model allows at most {most}."
        )
    for fault in parse_faults(config.recovery.inject_fault):
        named = [("rank", fault.rank, ranks * stages), ("layer", fault.layer or 0, spec.num_layers)]
        for name, index, count in [*named, *(("token", t, spec.vocab_size) for t in fault.token)]:
            if index >= count:
                raise ConfigError(f"--inject-fault names {name} {index}. The last is {count - 1}.")
        own = split_range(spec.num_layers, stages, fault.rank // ranks)
        if fault.layer not in (None, *own):
            raise ConfigError(
                f"--inject-fault names layer {fault.layer}, and rank {fault.rank} has the layers "
                f"from {own[0]} to {own[-1]}."
            )
        if fault.at == "weights" and fault.rank // ranks < stages - 1:
            raise ConfigError("--inject-fault at=weights needs a rank of the last pipeline stage.")
        if fault.at == "encoder" and (not spec.vision or fault.rank >= ranks):
            raise ConfigError("--inject-fault at=encoder needs a rank that has a vision encoder.")
        if fault.at == "collective" and ranks == 1:
            raise ConfigError(
                "--inject-fault at=collective needs --tensor-parallel-size 2 or more."
            )


def _wanted_length(config: EngineConfig, spec: ModelSpec) -> int:
    asked = config.model.max_model_len
    if asked is None or asked == LONGEST_THAT_FITS:
        return spec.default_length
    if asked > spec.max_positions:
        raise ConfigError(
            f"--max-model-len {asked} is more than the model's {spec.max_positions} positions. "
            "Lower it, or leave it out."
        )
    return asked


def plan_cache_groups(config: EngineConfig, checkpoint: Checkpoint) -> Windows:
    """Divide the attention layers into cache groups, so that sliding windows can free blocks."""
    spec = checkpoint.spec
    if spec.encoder:
        return NO_GROUPS
    if checkpoint.has_draft_model:
        return ONE_FULL_GROUP  # a draft model uses the same block table, from position 0 on
    ranks, stages = config.device.tensor_parallel_size, config.device.pipeline_parallel_size
    specs = [pool_specs(checkpoint, stage * ranks, ranks, stages)[0] for stage in range(stages)]
    # The device is not known yet, so this assumes the smallest default size of a step.
    size, length = StepSize(_SMALL_STEP_TOKENS, 1), _wanted_length(config, spec)
    span = _limits(config, spec, size, ONE_FULL_GROUP, length).max_span
    return choose_groups(specs, length, span)


class CacheEntrySizes(NamedTuple):
    """The fields of `Loaded` that describe a rank's cache entries."""

    block_bytes: int
    state_bytes: int
    has_mixed_heads: bool


def size_cache_entries(
    config: EngineConfig, checkpoint: Checkpoint, windows: Windows, rank: int, *, chunked: bool
) -> CacheEntrySizes:
    """`chunked` says whether the rank's kernels run a recurrence in chunks."""
    layout = rank, config.device.tensor_parallel_size, config.device.pipeline_parallel_size
    pools, rollback = pool_specs(checkpoint, *layout), _max_drafts(config) or 0
    return CacheEntrySizes(
        sum(token_bytes_in_block(specs, windows) for specs in pools) * config.cache.block_size,
        state_bytes(*parts_of(checkpoint, *layout)[0], chunked=chunked, rollback=rollback),
        has_mixed_heads(pools[0]),
    )


def _max_drafts(config: EngineConfig) -> int | None:
    plan = config.speculation.resolve()
    return plan.num_speculative_tokens if plan else None


def plan_limits(
    config: EngineConfig, spec: ModelSpec, windows: Windows, ranks: Sequence[Loaded]
) -> Limits:
    """Size the KV cache, the steps and the longest request to fit the memory of every rank."""
    cache, wanted, size = config.cache, _wanted_length(config, spec), _step_size(config, ranks[0])
    if spec.encoder:
        _check_step_size(limits := _limits(config, spec, size, windows, wanted))
        return msgspec.structs.replace(limits, num_blocks=1)

    def count_blocks(length: int) -> int:
        limits = _limits(config, spec, size, windows, length)
        return limits.count_blocks(length, limits.max_span)

    # The flag counts blocks of all layers, and a block of the pool holds only one group's layers.
    override = (cache.num_gpu_blocks_override or 0) * len(windows)
    per_request = count_blocks(wanted)
    rooms = [(rank, _cache_bytes(cache, rank, override, per_request, size.seqs)) for rank in ranks]
    states, snapshots, backups = 0, None, 0
    if spec.delta:
        fitting = min(room // 2 // rank.state_bytes for rank, room in rooms if rank.state_bytes)
        seqs, snapshots = _divide_states(config, size.seqs, fitting)
        # Backups use only memory that the slots and the longest request do not need.
        beside_longest = min(
            (room - per_request * rank.block_bytes) // rank.state_bytes
            for rank, room in rooms
            if rank.state_bytes
        )
        spare = seqs if override else min(fitting, beside_longest) - (seqs + 1 + snapshots)
        backups = min(max(spare, 0), seqs) if config.recovery.keep_memory else 0
        snapshots += backups
        size, states = size._replace(seqs=seqs), seqs + 1 + snapshots
    num_blocks = override or min(
        (room - states * rank.state_bytes) // rank.block_bytes
        for rank, room in rooms
        if rank.block_bytes
    )
    if num_blocks < len(windows):
        raise ConfigError("There is no room for one KV cache block. Raise --kv-cache-memory-bytes.")
    longest = bisect.bisect(range(1, wanted + 1), num_blocks, key=count_blocks)
    limits = _limits(config, spec, size, windows, _fit_length(config, wanted, longest))
    _check_step_size(limits)
    # A GPU recomputes the partial blocks in about one step, and a CPU takes ten times as long.
    keeps_partial = config.recovery.keep_memory and not (ranks[0].device.is_cuda or spec.delta)
    keeps_partial &= not any(rank.has_mixed_heads for rank in ranks)
    return msgspec.structs.replace(
        limits,
        num_blocks=num_blocks,
        snapshots=snapshots,
        backups=backups or None,
        partial_interval=_PARTIAL_INTERVAL if keeps_partial else None,
    )


def _divide_states(config: EngineConfig, seqs: int, fitting: int) -> tuple[int, int]:
    """Divide the `fitting` states, which fill half of the cache, into slots and snapshots."""
    if is_fixed := bool(config.cache.num_gpu_blocks_override):  # it does not limit the states
        fitting = seqs + 1 + _MAX_SNAPSHOTS
    snapshots = min(max(fitting // 4, 1), _MAX_SNAPSHOTS)
    most = max(fitting - 1 - snapshots, 1)
    if config.recovery.keep_memory and not (config.scheduler.max_num_seqs or is_fixed):
        most = -(-most // 2)  # to leave room for each request's backup
    if most < seqs:
        if config.scheduler.max_num_seqs:
            raise ConfigError(
                f"The recurrent states of --max-num-seqs {seqs} requests need more than half of "
                f"the cache's memory. Lower it to {most}, or raise --kv-cache-memory-bytes."
            )
        log.warning("Recurrent states leave room for %d requests at once, not %d.", most, seqs)
    return min(seqs, most), snapshots


def probe_limits(
    config: EngineConfig, spec: ModelSpec, windows: Windows, ranks: Sequence[Loaded]
) -> Limits:
    """The widest limits that `plan_limits` could give, with only the blocks that one step needs."""
    size = _step_size(config, ranks[0])
    if spec.delta:
        fitting = min(
            rank.free_bytes // 2 // rank.state_bytes for rank in ranks if rank.state_bytes
        )
        size = size._replace(seqs=min(size.seqs, max(fitting, 1)))
    limits = _limits(config, spec, size, windows, _wanted_length(config, spec))
    _check_step_size(limits)
    blocks = limits.max_tokens // limits.block_size + 2 * min(limits.max_seqs, limits.max_tokens)
    blocks *= len(limits.windows)
    return msgspec.structs.replace(limits, num_blocks=max(blocks, 1), prefix_caching=False)


def _step_size(config: EngineConfig, rank: Loaded) -> StepSize:
    """Return vLLM's default step size for the device. Only `--max-num-seqs` is applied here."""
    size = StepSize(_SMALL_STEP_TOKENS, 256 if rank.device.is_cuda else 128)
    if rank.device.is_cuda and rank.total_bytes >= 70 * 2**30 and "A100" not in rank.device.model:
        size = StepSize(16384 if rank.total_bytes >= 160 * 2**30 else 8192, 1024)
    return size._replace(seqs=config.scheduler.max_num_seqs or size.seqs)


def _limits(
    config: EngineConfig, spec: ModelSpec, size: StepSize, windows: Windows, length: int
) -> Limits:
    """Return the limits for requests of up to `length` tokens, with no blocks yet."""
    cache, scheduler = config.cache, config.scheduler
    whole = spec.needs_whole_prompts
    chunked = scheduler.enable_chunked_prefill and not whole
    default = size.tokens if chunked else max(length, size.tokens)
    max_tokens = min(scheduler.max_num_batched_tokens or default, length * size.seqs)
    return Limits(
        num_blocks=0,
        block_size=cache.block_size,
        max_model_len=length,
        max_seqs=size.seqs,
        max_tokens=max_tokens,
        max_span=scheduler.long_prefill_token_threshold or max_tokens,
        chunked_prefill=chunked,
        whole_prompts=whole,
        prefix_caching=cache.enable_prefix_caching and not whole,
        stages=config.device.pipeline_parallel_size,
        windows=windows,
        lora=plan_lora(config.lora, spec, size.seqs),
        max_drafts=_max_drafts(config),
        images=image_limits(cache, spec),
    )


def image_limits(cache: CacheConfig, spec: ModelSpec) -> ImageLimits | None:
    if not (vision := spec.vision):
        return None
    # A prompt's tokens, but for the last, skip the LM head.
    token_work = parameter_count(spec, shard_of(spec, 0, 1), active=True)
    token_work -= spec.vocab_size * spec.hidden_size * (2 - spec.tied_embeddings)
    patches, attention_size = vision.merge**2, vision.num_heads * vision.head_dim
    token_bytes = (1 + len(vision.deepstack)) * spec.hidden_size * DTYPE_BYTES[spec.dtype]
    return ImageLimits(
        cache_tokens=cache.encoder_cache_bytes // token_bytes,
        most_tokens=vision.most_tokens,
        layers=vision.num_layers,
        token_cost=patches * vision.layer_weights / token_work,
        pair_cost=2 * patches**2 * attention_size / token_work,
        whole_crops=vision.whole_crops,
    )


def _check_step_size(limits: Limits) -> None:
    if limits.max_table_entries > _MAX_BLOCK_ENTRIES:
        raise ConfigError("--max-num-seqs is too large for this --max-model-len. Lower either.")
    if limits.whole_prompts and limits.max_tokens < limits.max_model_len:
        raise ConfigError(
            "This model computes each prompt in one step, so --max-num-batched-tokens "
            f"({limits.max_tokens}) must be at least --max-model-len ({limits.max_model_len})."
        )
    if not limits.chunked_prefill and limits.max_tokens < limits.max_model_len:
        raise ConfigError(
            f"Without chunked prefill, --max-num-batched-tokens ({limits.max_tokens}) must be at "
            f"least --max-model-len ({limits.max_model_len}). Raise it, or drop "
            "--no-enable-chunked-prefill."
        )


def _cache_bytes(
    cache: CacheConfig, rank: Loaded, override: int, per_request: int, max_seqs: int
) -> int:
    if override:
        flag, size = "--num-gpu-blocks-override", override * rank.block_bytes
    elif cache.kv_cache_memory_bytes:
        flag, size = "--kv-cache-memory-bytes", cache.kv_cache_memory_bytes
    elif cache.gpu_memory_utilization:
        flag = "--gpu-memory-utilization"
        size = int(cache.gpu_memory_utilization * rank.total_bytes) - rank.weight_bytes
    elif rank.device.is_cuda:
        flag = "--gpu-memory-utilization"
        size = min(int(_DEFAULT_GPU_SHARE * rank.total_bytes) - rank.weight_bytes, rank.free_bytes)
    else:
        # A CPU's memory is shared with other programs, so the default leaves them half.
        one_request = per_request * rank.block_bytes + 5 * rank.state_bytes
        size = min(
            _DEFAULT_CACHE_BYTES,
            one_request * max_seqs + 8 * rank.state_bytes,
            rank.free_bytes // 2,
        )
        flag, size = "the free memory", max(size, min(one_request, rank.free_bytes))
    if size > rank.free_bytes:
        raise ConfigError(
            f"{flag} asks for a KV cache of {format_bytes(size)}, and only "
            f"{format_bytes(rank.free_bytes)} of memory is free. Lower it."
        )
    if size < rank.block_bytes:
        raise ConfigError(
            f"There is no room for one KV cache block of {rank.block_bytes} bytes. Raise {flag}."
        )
    return size


def _fit_length(config: EngineConfig, wanted: int, capacity: int) -> int:
    """Lower the length to what the cache holds, so that every accepted request can finish."""
    if capacity >= wanted:
        return wanted
    if config.model.max_model_len == wanted and not config.cache.num_gpu_blocks_override:
        raise ConfigError(
            f"The KV cache holds {capacity} tokens of one request, fewer than --max-model-len "
            f"{wanted}. Lower that, set it to auto, or raise --kv-cache-memory-bytes."
        )
    log.warning(
        "The KV cache holds %d tokens of one request, so the longest request is that, not %d.",
        capacity,
        wanted,
    )
    return capacity
