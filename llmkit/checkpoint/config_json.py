"""Reads config.json into a `ModelSpec`."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import msgspec

from llmkit.checkpoint.declaration import QuantDeclaration, find_declaration
from llmkit.checkpoint.fallback import cannot_run, survey
from llmkit.checkpoint.families import all_families
from llmkit.checkpoint.family import Family
from llmkit.checkpoint.fields import unsupported
from llmkit.checkpoint.files import bad_value, convert, read_json
from llmkit.checkpoint.location import config_document, config_path, generation_folder
from llmkit.checkpoint.native import native_spec
from llmkit.checkpoint.pooling import (
    CLASSIFIER_SUFFIX,
    is_asked_to_pool,
    pooling_reason,
    read_pooling,
    refuse_pooler_config,
)
from llmkit.checkpoint.quantization import with_cache_dtype, with_quantization
from llmkit.checkpoint.spec import DType, ModelSpec
from llmkit.checkpoint.vision import read_vision
from llmkit.config.engine import ModelConfig
from llmkit.errors import ConfigError, ModelError

GENERATION_CONFIG_FILE = "generation_config.json"

_DTYPE_OPTIONS: dict[str, DType] = {
    "bfloat16": "bfloat16",
    "float16": "float16",
    "half": "float16",
    "float32": "float32",
    "float": "float32",
}
# These models' activations overflow float16, so vLLM never chooses it for them.
_NEED_BFLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4", "shieldgemma2")
_DEFAULT_OPTIONS = ModelConfig(model="")
_NEEDS_FAMILY = "a pooling model, and those need a native family"


class _Identity(msgspec.Struct):
    """The keys that identify a model.

    They are read first, so that an unsupported family is refused by name, not for a missing key.
    """

    architectures: list[str] | None = None
    model_type: str | None = None
    text_config: dict[str, Any] | None = None  # the language model of a multimodal one
    is_decoder: bool | None = None
    tie_word_embeddings: bool | None = None
    dtype: str | None = None
    torch_dtype: str | None = None

    @property
    def declared_dtype(self) -> str | None:
        return self.dtype or self.torch_dtype


class _EosFields(msgspec.Struct):
    eos_token_id: int | list[int] | None = None
    text_config: "_EosFields | None" = None


def read_config(location: Path, config: ModelConfig) -> dict[str, Any]:
    """Read config.json, and apply --hf-overrides to it."""
    return _patched(config_document(location), config.hf_overrides)


def read_spec(
    location: Path, config: ModelConfig = _DEFAULT_OPTIONS, stored_dtypes: Collection[DType] = ()
) -> ModelSpec:
    """Describe the model in a folder or GGUF file, or raise ModelError if llmkit cannot run it.

    `stored_dtypes` are the weights' dtypes. They decide `--dtype auto` if config.json names none.
    """
    path, document = config_path(location), read_config(location, config)
    identity = convert(path, document, _Identity)
    claimed = (each for each in all_families().values() if each.recognises(document))
    family = next(claimed, None) or _find_family(path, identity, config.model_impl)
    quantization = find_declaration(path, document)
    if family is None:
        return _fallback_spec(location, document, config, stored_dtypes)
    text = document
    if identity.text_config:
        # A top-level override applies to the language model, which is the only part that runs.
        text = _patched(document | identity.text_config, config.hf_overrides)
        text["architectures"] = identity.architectures
        if identity.tie_word_embeddings:
            text["tie_word_embeddings"] = True
    choose_dtype = _choose_dtype if family.layer else _choose_encoder_dtype
    declared = convert(path, text, _Identity).declared_dtype or identity.declared_dtype
    dtype = choose_dtype(config.dtype, _safe_dtype(identity, declared), stored_dtypes)
    try:
        spec = native_spec(path, text, family, dtype, config.max_model_len)
    except ModelError as refusal:
        if not (family.falls_back and config.model_impl == "auto") or path == location:
            raise
        try:
            return _fallback_spec(location, document, config, stored_dtypes)
        except ModelError as error:
            raise ModelError(f"{refusal} {error}") from None
    if spec.encoder:
        _refuse_quantized_encoder(path, quantization, config)
    pooling = None if spec.head else read_pooling(location, text, config, family, spec)
    spec = msgspec.structs.replace(spec, pooling=pooling)
    if family.read_vision and not (pooling or config.language_model_only):
        vision = read_vision(path, document, family.read_vision, spec)
        spec = msgspec.structs.replace(spec, vision=vision)
    return with_quantization(spec, path, quantization, config)


def _fallback_spec(
    location: Path, document: dict[str, Any], config: ModelConfig, stored_dtypes: Collection[DType]
) -> ModelSpec:
    """Describe a model for transformers' code to run."""
    if (path := config_path(location)) == location:
        raise cannot_run(document, "it is a GGUF file", "drop --model-impl transformers")
    reason = pooling_reason(location, document, config)
    if reason and is_asked_to_pool(document, config):
        raise cannot_run(document, f"{reason} makes it {_NEEDS_FAMILY}")
    refuse_pooler_config(config)
    if config.quantization:
        raise cannot_run(document, f"--quantization {config.quantization} needs a native family")
    if quantization := find_declaration(path, document):
        raise cannot_run(document, f"it has {quantization.describe()}")
    identity = convert(path, document, _Identity)
    text = convert(path, identity.text_config or {}, _Identity)
    declared = _safe_dtype(identity, identity.declared_dtype or text.declared_dtype)
    dtype = _choose_dtype(config.dtype, declared, stored_dtypes)
    try:  # a model that transformers can run generates, whatever its files suggest
        spec = survey(location, document, dtype, trusted=config.trust_remote_code)
    except ModelError as error:
        if reason:
            raise ModelError(f"{error} By {reason} it is {_NEEDS_FAMILY}.") from None
        raise
    return with_cache_dtype(spec, config.kv_cache_dtype)


def read_eos_token_ids(location: Path, config: ModelConfig, vocab_size: int) -> tuple[int, ...]:
    """Collect the EOS ids of both config files, except those outside the vocabulary."""
    own = convert(config_path(location), read_config(location, config), _EosFields)
    path = generation_folder(location) / GENERATION_CONFIG_FILE
    ids: set[int] = set()
    for stops in (own, own.text_config, read_json(path, _EosFields) if path.exists() else None):
        eos = stops and stops.eos_token_id
        ids.update([eos] if isinstance(eos, int) else eos or ())
    return tuple(sorted(token for token in ids if 0 <= token < vocab_size))


def _patched(document: Mapping[str, Any], patch: Mapping[str, Any]) -> dict[str, Any]:
    """Apply overrides as vLLM does: merge a nested `*_config`, and replace any other value."""
    nested = {
        key: _patched(document[key], value)
        for key, value in patch.items()
        if key.endswith("_config")
        and isinstance(value, dict)
        and isinstance(document.get(key), dict)
    }
    return {**document, **patch, **nested}


def _find_family(path: Path, identity: _Identity, impl: str) -> Family[Any] | None:
    """Choose the native family for a model, or return None if transformers should run it."""
    names, kind = identity.architectures or [], (identity.model_type or "").removesuffix("_text")
    if not names and not kind:
        raise bad_value(path, "it has neither `architectures` nor `model_type`")
    families = all_families().values()
    by_type = all_families().get(kind)
    if by_type and not by_type.layer and identity.is_decoder:
        by_type = None  # a causal model that has an encoder's type
    by_architecture = next((each for name in names for each in families if _has(each, name)), None)
    type_decides = not names or (by_architecture and by_type and by_type.model_type_decides)
    found = by_type if type_decides else by_architecture
    if impl == "transformers" or (impl == "auto" and not found):
        return None
    if not found:
        what = f"the architecture {names[0]!r}" if names else f"the model type {kind!r}"
        raise unsupported(path, what, "one of " + ", ".join(f.architectures[0] for f in families))
    return found


def _has(family: Family[Any], architecture: str) -> bool:
    """Whether the class is the family's: a decoder's may have no head, or a classifier."""
    stem = architecture.removesuffix(CLASSIFIER_SUFFIX).removesuffix("Model")
    return architecture in family.architectures or f"{stem}ForCausalLM" in family.architectures


def _refuse_quantized_encoder(
    path: Path, declared: QuantDeclaration | None, config: ModelConfig
) -> None:
    if declared:
        raise unsupported(path, f"an encoder with {declared.describe()}", "unquantized weights")
    if config.quantization:
        raise ConfigError("llmkit cannot quantize an encoder: drop --quantization.")
    if config.kv_cache_dtype != "auto":
        raise ConfigError("An encoder has no KV cache: drop --kv-cache-dtype.")


def _safe_dtype(identity: _Identity, declared: str | None) -> str | None:
    return "bfloat16" if identity.model_type in _NEED_BFLOAT16 else declared


def _choose_dtype(option: str, declared: str | None, stored: Collection[DType]) -> DType:
    if option != "auto":
        return _DTYPE_OPTIONS[option]
    # As in vLLM, float32 becomes bfloat16. It has the same range, and float16 may overflow.
    if declared:
        is_float16 = _DTYPE_OPTIONS.get(declared.removeprefix("torch.")) == "float16"
    else:
        is_float16 = set(stored) == {"float16"}
    return "float16" if is_float16 else "bfloat16"


def _choose_encoder_dtype(option: str, declared: str | None, stored: Collection[DType]) -> DType:
    """Keep an encoder's own type. It is small and bound by arithmetic, so rounding gains little."""
    if option != "auto":
        return _DTYPE_OPTIONS[option]
    if declared:
        return _DTYPE_OPTIONS.get(declared.removeprefix("torch."), "float32")
    return min(stored) if len(stored) == 1 else "float32"
