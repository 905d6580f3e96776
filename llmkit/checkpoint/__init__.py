"""Finds a model's files and checks them, without torch."""

import logging
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from llmkit.checkpoint import vision_spec
from llmkit.checkpoint.config_json import read_eos_token_ids, read_spec
from llmkit.checkpoint.digests import sha256_of
from llmkit.checkpoint.download import fetch_config, fetch_model
from llmkit.checkpoint.draft_heads import fit_head, mtp_spec, refuse_draft_head
from llmkit.checkpoint.fallback import FALLBACK
from llmkit.checkpoint.families import tensor_renames
from llmkit.checkpoint.gguf.names import part_names
from llmkit.checkpoint.location import is_gguf_file
from llmkit.checkpoint.pooling import log_pooling
from llmkit.checkpoint.spec import Checkpoint
from llmkit.checkpoint.tying import has_own_head
from llmkit.checkpoint.vision import warn_of_text_only
from llmkit.checkpoint.weights import (
    check_tensors,
    check_weight_file,
    dense_files,
    list_weight_files,
    module_names,
)
from llmkit.config.engine import EngineConfig, ModelConfig
from llmkit.errors import ConfigError

__all__ = [
    "draft_config",
    "for_draft",
    "open_checkpoint",
    "open_models",
    "with_drafter",
]

log = logging.getLogger(__name__)

Opener = Callable[[ModelConfig], Checkpoint]


def open_checkpoint(config: ModelConfig) -> Checkpoint:
    """Download the model if necessary. Raises ModelError unless it is complete and supported."""
    location = fetch_model(config, weights=True)
    checkpoint = (_open_gguf if is_gguf_file(location) else _open_folder)(location, config)
    if checkpoint.spec.vision and checkpoint.weights and not _has_vision_weights(checkpoint):
        warn_of_text_only(f"{location} lacks the weights of its vision encoder.")
        checkpoint = replace(checkpoint, spec=replace(checkpoint.spec, vision=None))
    if checkpoint.spec.pooling:
        log_pooling(location, config, checkpoint.spec.pooling)
    if (rope := checkpoint.spec.rope).scaling == "longrope_long":
        log.warning(
            "--max-model-len is above %d, so every request uses LongRoPE's long factors. They may "
            "make the answers to short prompts worse.",
            rope.original_max_positions,
        )
    return checkpoint


def _has_vision_weights(checkpoint: Checkpoint) -> bool:
    """A copy for text may keep the projector, so look for the encoder's first layer."""
    names = module_names(checkpoint)
    return any(name.startswith(vision_spec.PREFIX) and "patch_embed" in name for name in names)


def _open_folder(folder: Path, config: ModelConfig) -> Checkpoint:
    names = [] if config.load_format == "dummy" else list_weight_files(folder)
    stored_dtypes = {dtype for name in names for dtype in check_weight_file(folder / name)}
    spec = read_spec(folder, config, stored_dtypes)
    if names:
        for name in dense_files(str(folder), spec, lambda name: (folder / name).exists()):
            check_weight_file(folder / name)
            names.append(name)
    for name in names:
        check_tensors(folder / name, spec)
    if spec.family == FALLBACK:
        log.warning(
            "transformers' code runs this model. That is slower than llmkit's own families, and "
            "batch invariance is not guaranteed. --model-impl llmkit uses a native family, or says "
            "why it cannot."
        )
    elif spec.tied_embeddings:
        paths, renames = [folder / name for name in names], tensor_renames(spec)
        spec = replace(spec, tied_embeddings=not has_own_head(paths, renames))
    return Checkpoint(
        folder=str(folder),
        spec=spec,
        eos_token_ids=read_eos_token_ids(folder, config, spec.vocab_size),
        weights=sha256_of(folder, names),
    )


def _open_gguf(path: Path, config: ModelConfig) -> Checkpoint:
    spec = read_spec(path, config)
    return Checkpoint(
        folder=str(path.parent),
        spec=spec,
        eos_token_ids=read_eos_token_ids(path, config, spec.vocab_size),
        weights=sha256_of(path.parent, part_names(path.name)),
    )


def open_models(config: EngineConfig, opener: Opener = open_checkpoint) -> Checkpoint:
    """Open the target model, and its draft model or head if speculative decoding uses one."""
    plan, draft = config.speculation.resolve(), draft_config(config)
    method = plan and plan.method
    if method == "mtp":  # refuse a model that has no such head before its weights download
        location = fetch_config(options := draft or config.model)
        mtp_spec(location, read_spec(location, options), options)
    target = opener(config.model)
    refuse_draft_head(target.spec, config.model.model)
    checkpoint = with_drafter(target, config.model, draft, method == "mtp", opener)
    if draft and method == "eagle3" and not checkpoint.draft_head:
        raise ConfigError(f'{draft.model} is no EAGLE3 head. Use "method": "draft_model".')
    return checkpoint


def draft_config(config: EngineConfig) -> ModelConfig | None:
    """The options of a draft model or head that has its own files, if there is one."""
    plan = config.speculation.resolve()
    if not (plan and plan.model) or (plan.method == "mtp" and plan.model == config.model.model):
        return None
    overrides = {"model": plan.model, "revision": plan.revision, "quantization": plan.quantization}
    return for_draft(config.model, **overrides)


def for_draft(target: ModelConfig, **overrides: object) -> ModelConfig:
    """The target's options, for a draft model. Its files may be in another format."""
    load_format = "dummy" if target.load_format == "dummy" else "auto"
    return replace(target, load_format=load_format, language_model_only=True, **overrides)


def with_drafter(
    target: Checkpoint,
    config: ModelConfig,
    draft: ModelConfig | None,
    is_mtp: bool,
    opener: Opener = open_checkpoint,
) -> Checkpoint:
    """Attach the draft model or head that `draft` names to `target`, which `config` has opened.

    Without `draft`, an MTP head is the target's own.
    """
    config = _like(target, draft) if draft else config
    source = opener(config) if draft else target
    if not is_mtp:
        return _attach(target, source) if draft else target
    return _attach(target, replace(source, spec=mtp_spec(source.location, source.spec, config)))


def _like(target: Checkpoint, config: ModelConfig) -> ModelConfig:
    # Both models run on the same kernels, which on a GPU have a single activation dtype.
    return replace(config, dtype=target.spec.dtype, hf_overrides={})


def _attach(target: Checkpoint, draft: Checkpoint) -> Checkpoint:
    if draft.spec.vocab_size != target.spec.vocab_size:
        raise ConfigError(
            f"The draft model has {draft.spec.vocab_size} tokens, and the model has "
            f"{target.spec.vocab_size}. Choose one with the same vocabulary."
        )
    return replace(target, draft=fit_head(draft, target.spec) if draft.spec.head else draft)
