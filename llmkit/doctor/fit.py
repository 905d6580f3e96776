"""Predicts from config.json alone whether a model fits, using the engine's own sizing rules."""

import os
import subprocess
from typing import NamedTuple

import msgspec

from llmkit.checkpoint import footprint, open_models
from llmkit.checkpoint.config_json import read_spec
from llmkit.checkpoint.download import fetch_config
from llmkit.checkpoint.lora.spec import plan_lora, slot_bytes
from llmkit.checkpoint.spec import DTYPE_BYTES, Checkpoint, ModelSpec
from llmkit.config.engine import EngineConfig, ModelConfig
from llmkit.doctor.check import Check
from llmkit.engine.limits import Limits
from llmkit.engine.messages import Device, Loaded
from llmkit.engine.pooling import check_pooling_options
from llmkit.engine.sizing import (
    WORKING_BYTES,
    check_layout,
    check_speculation,
    format_bytes,
    plan_cache_groups,
    plan_limits,
    probe_limits,
    size_cache_entries,
)
from llmkit.errors import ConfigError
from llmkit.util.machine import host_memory
from llmkit.util.nvidia import has_gpu, run_nvidia_smi

_MIB = 2**20
# On a GPU the engine measures these when it starts. Here they are estimates.
_CONTEXT_BYTES = 512 * _MIB
_GRAPH_BYTES = 512 * _MIB
_LOGIT_BYTES = 256 * 2 * 4  # for each token of the vocabulary: two float32 tiles of the head


class Fit(msgspec.Struct, kw_only=True):
    """The predicted memory use of the largest rank, and the memory of the smallest device."""

    ranks: int
    device: str
    dtype: str
    weight_bytes: int
    free_bytes: int
    total_bytes: int
    fits: bool = False
    cache_bytes: int = 0
    cache_tokens: int = 0
    max_model_len: int = 0
    max_num_seqs: int = 0


class _Memory(NamedTuple):
    device: Device
    free: int
    total: int


def check_fit(config: EngineConfig, stated_bytes: int | None) -> tuple[Fit, list[Check]]:
    """Predict the sizes of the weights and the KV cache. `stated_bytes` is --device-memory."""
    checkpoint = open_models(config, _without_weights)
    spec = checkpoint.spec
    check_layout(config, spec)
    check_pooling_options(config, checkpoint)
    check_speculation(config, checkpoint)
    memories = _memories(config, stated_bytes)
    ranks = [_loaded(config, checkpoint, rank, memory) for rank, memory in enumerate(memories)]
    layout = f"-tp {config.device.tensor_parallel_size}"
    if (stages := config.device.pipeline_parallel_size) > 1:
        layout += f" -pp {stages}"
    if checkpoint.draft:
        layout += " and the draft " + ("head" if checkpoint.draft_head else "model")
    if config.lora.enable_lora:
        layout += f" and --max-loras {config.lora.max_loras}"
    device, free, total = min(memories, key=lambda memory: memory.free)
    fit = Fit(
        ranks=len(ranks),
        device=device.model or device.name,
        dtype=spec.dtype,
        weight_bytes=max(rank.weight_bytes for rank in ranks) - WORKING_BYTES,
        free_bytes=free,
        total_bytes=total,
    )
    found = (
        f"{format_bytes(fit.weight_bytes)} a rank in {spec.precision}, with {layout}; a rank "
        f"has {format_bytes(free)} free of {format_bytes(total)} ({fit.device})"
    )
    if (lacking := -min(rank.free_bytes for rank in ranks)) > 0:
        more = "Raise --tensor-parallel-size" if device.is_cuda else "Free some"
        remedy = f"A rank lacks {format_bytes(lacking)} of memory. {more}, or use a smaller model."
        return fit, [Check("weights", "failed", found, remedy)]
    return fit, [Check("weights", "ok", found), _check_cache(config, checkpoint, ranks, fit)]


def _without_weights(config: ModelConfig) -> Checkpoint:
    folder = fetch_config(config)
    spec = read_spec(folder, config)
    return Checkpoint(folder=str(folder), spec=spec, weights={}, eos_token_ids=())


def _check_cache(
    config: EngineConfig, checkpoint: Checkpoint, ranks: list[Loaded], fit: Fit
) -> Check:
    """Size the KV cache, and fill in the rest of `fit`."""
    spec, specs = checkpoint.spec, [each.spec for each in (checkpoint, checkpoint.draft) if each]
    windows, on_gpu = plan_cache_groups(config, checkpoint), ranks[0].device.is_cuda
    try:
        if on_gpu:
            probe = probe_limits(config, spec, windows, ranks)
            ranks = [
                _after_worst_step(rank, specs, probe, config.device.tensor_parallel_size)
                for rank in ranks
            ]
        limits = plan_limits(config, spec, windows, ranks)
    except ConfigError as error:
        return Check("cache", "failed", "a start would be refused", str(error))
    fit.fits, fit.cache_bytes = True, max(rank.cache_bytes(limits) for rank in ranks)
    fit.cache_tokens = limits.blocks_per_group * limits.block_size
    fit.max_model_len, fit.max_num_seqs = limits.max_model_len, limits.max_seqs
    if spec.encoder:
        inputs = f"up to {limits.max_seqs} inputs of up to {limits.max_model_len:,} tokens"
        return Check("cache", "ok", f"an encoder needs none, and takes {inputs}")
    found = (
        f"{'about ' * on_gpu}{fit.cache_tokens:,} tokens in {format_bytes(fit.cache_bytes)} a "
        f"rank, for up to {limits.max_seqs} requests of up to {limits.max_model_len:,} tokens"
    )
    if limits.max_model_len < spec.default_length and not config.model.max_model_len:
        remedy = f"The model allows {spec.default_length:,} tokens. That needs a larger cache."
        return Check("cache", "warning", found, remedy)
    return Check("cache", "ok", found)


def _loaded(config: EngineConfig, checkpoint: Checkpoint, rank: int, memory: _Memory) -> Loaded:
    """Estimate what a rank would report after loading its weights."""
    layout = config.device
    sizes = layout.tensor_parallel_size, layout.pipeline_parallel_size
    parts, spec = footprint.parts_of(checkpoint, rank % layout.ranks, *sizes), checkpoint.spec
    packs = not memory.device.is_cuda
    needed = sum(footprint.weight_bytes(*part, packs_gguf=packs) for part in parts) + WORKING_BYTES
    if lora := plan_lora(config.lora, spec, config.scheduler.max_num_seqs):
        needed += slot_bytes(lora, spec, parts[0][1].layers.kept)
    windows = plan_cache_groups(config, checkpoint)
    entries = size_cache_entries(
        config, checkpoint, windows, rank % layout.ranks, chunked=not packs
    )
    return Loaded(
        device=memory.device,
        **entries._asdict(),
        weight_bytes=needed,
        free_bytes=memory.free - needed - _CONTEXT_BYTES * memory.device.is_cuda,
        total_bytes=memory.total,
    )


def _after_worst_step(loaded: Loaded, specs: list[ModelSpec], limits: Limits, ranks: int) -> Loaded:
    taken = sum(_step_bytes(spec, limits, ranks) for spec in specs) + _GRAPH_BYTES
    return msgspec.structs.replace(
        loaded,
        weight_bytes=loaded.weight_bytes + taken,
        free_bytes=max(loaded.free_bytes - taken, 0),
    )


def _step_bytes(spec: ModelSpec, limits: Limits, ranks: int) -> int:
    """Estimate the GPU memory that the largest step needs besides weights and KV cache."""
    inner = spec.intermediate_size or 4 * spec.hidden_size
    split = 2 * (spec.num_heads + spec.num_kv_heads) * spec.head_dim + 3 * inner
    if wide := spec.global_heads:
        split += 2 * (spec.num_heads + wide.kv_heads) * wide.head_dim
    if latent := spec.latent:
        split += 2 * spec.num_heads * latent.latent_dim
    row = 4 * spec.hidden_size + 2 * spec.num_layers * spec.per_layer_size + split // ranks
    if moe := spec.moe:
        row += moe.per_token * (3 * moe.intermediate_size + spec.hidden_size)
    tables = 4 * limits.max_model_len * (limits.max_seqs + spec.head_dim)  # tokens, and RoPE
    activations = limits.max_tokens * row * DTYPE_BYTES[spec.dtype]
    outputs = spec.pooling.size if spec.pooling else spec.vocab_size
    return activations + tables + outputs * _LOGIT_BYTES + _vision_bytes(spec, limits)


def _vision_bytes(spec: ModelSpec, limits: Limits) -> int:
    """The vision encoder's cache, and its activations for the largest image."""
    if not (spec.vision and limits.images):
        return 0
    vision = spec.vision
    patches = min(vision.most_tokens, limits.max_model_len) * vision.merge**2
    values = patches * (9 * vision.hidden_size + 2 * vision.intermediate_size)
    kept = (limits.images.cache_tokens + limits.max_tokens) * (1 + len(vision.deepstack))
    return (values + kept * spec.hidden_size) * DTYPE_BYTES[spec.dtype]


def _memories(config: EngineConfig, stated: int | None) -> list[_Memory]:
    """Return the device and memory of each rank of each replica."""
    name, ranks = config.device.device, config.device.ranks * config.scaling.data_parallel_size
    if name == "auto":
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        name = "cuda" if stated or (has_gpu() and not hidden) else "cpu"
    if name == "cpu":
        free, total = (stated, stated) if stated else host_memory()
        return [_Memory(Device(name=name), free // ranks, total // ranks)] * ranks
    if stated:
        return [_Memory(Device(name=name), stated, stated)] * ranks
    kind, _, first = name.partition(":")
    gpus = _visible_gpus()[int(first or 0) :] if kind == "cuda" and (first or "0").isdigit() else []
    if len(gpus) < ranks:
        raise ConfigError(
            f"--device {name} needs a GPU for each of {ranks} ranks, and nvidia-smi shows "
            f"{len(gpus)}. To plan for another machine, give --device-memory, such as 80G."
        )
    return gpus[:ranks]


def _visible_gpus() -> list[_Memory]:
    query = [
        "--query-gpu=index,uuid,memory.free,memory.total,name",
        "--format=csv,noheader,nounits",
    ]
    gpus: dict[str, _Memory] = {}
    try:
        answer = run_nvidia_smi(*query, timeout=20)
        answer.check_returncode()
        for line in answer.stdout.splitlines():
            index, uuid, free, total, model = line.split(", ", 4)
            device = Device(name="cuda", model=model, uuid=uuid)
            gpus[index] = _Memory(device, int(free) * _MIB, int(total) * _MIB)
    except (OSError, ValueError, subprocess.SubprocessError):
        return []
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(gpus))
    return [
        gpu
        for name in map(str.strip, chosen.split(","))
        for index, gpu in gpus.items()
        if name == index or (name.startswith("GPU-") and str(gpu.device.uuid).startswith(name))
    ]
