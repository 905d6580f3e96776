"""Finds a model's files and checks them, without torch."""

import logging
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from llmkit.checkpoint.config_json import read_eos_token_ids, read_spec
from llmkit.checkpoint.digests import sha256_of
from llmkit.checkpoint.download import fetch_model
from llmkit.checkpoint.fallback import FALLBACK
from llmkit.checkpoint.families import tensor_renames
from llmkit.checkpoint.gguf.names import part_names
from llmkit.checkpoint.location import is_gguf_file
from llmkit.checkpoint.pooling import log_pooling
from llmkit.checkpoint.spec import Checkpoint
from llmkit.checkpoint.tying import has_own_head
from llmkit.checkpoint.weights import (
    check_tensors,
    check_weight_file,
    dense_files,
    list_weight_files,
)
from llmkit.config.engine import EngineConfig, ModelConfig
from llmkit.errors import ConfigError

__all__ = ["draft_config", "for_draft", "open_checkpoint", "open_models", "with_draft"]

log = logging.getLogger(__name__)

Opener = Callable[[ModelConfig], Checkpoint]


def open_checkpoint(config: ModelConfig) -> Checkpoint:
    """Download the model if necessary. Raises ModelError unless it is complete and supported."""
    location = fetch_model(config, weights=True)
    checkpoint = (_open_gguf if is_gguf_file(location) else _open_folder)(location, config)
    if checkpoint.spec.pooling:
        log_pooling(location, config, checkpoint.spec.pooling)
    if (rope := checkpoint.spec.rope).scaling == "longrope_long":
        log.warning(
            "--max-model-len is above %d, so every request uses LongRoPE's long factors. They may "
            "make the answers to short prompts worse.",
            rope.original_max_positions,
        )
    return checkpoint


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
    """Open the target model, and its draft model if speculative decoding uses one."""
    target, draft = opener(config.model), draft_config(config)
    return with_draft(target, draft, opener) if draft else target


def draft_config(config: EngineConfig) -> ModelConfig | None:
    """The draft model's options, or None if there is no draft model."""
    plan = config.speculation.resolve()
    if not (plan and plan.model):
        return None
    overrides = {"model": plan.model, "revision": plan.revision, "quantization": plan.quantization}
    return for_draft(config.model, **overrides)


def for_draft(target: ModelConfig, **overrides: object) -> ModelConfig:
    """The target's options, for a draft model. Its files may be in another format."""
    load_format = "dummy" if target.load_format == "dummy" else "auto"
    return replace(target, load_format=load_format, **overrides)


def with_draft(
    target: Checkpoint, config: ModelConfig, opener: Opener = open_checkpoint
) -> Checkpoint:
    """Open the draft model that `config` names, and attach it to `target`."""
    # Both models run on the same kernels, which on a GPU have a single activation dtype.
    draft = opener(replace(config, dtype=target.spec.dtype, hf_overrides={}))
    if draft.spec.vocab_size != target.spec.vocab_size:
        raise ConfigError(
            f"The draft model has {draft.spec.vocab_size} tokens, and the model has "
            f"{target.spec.vocab_size}. Choose one with the same vocabulary."
        )
    return replace(target, draft=draft)
