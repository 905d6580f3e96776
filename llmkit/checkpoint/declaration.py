"""Finds where a checkpoint declares its quantization. Each tool has its own place for it."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from llmkit.checkpoint.files import bad_value, read_bytes, read_json
from llmkit.checkpoint.gguf.names import is_gguf

_Settings = dict[str, Any]

# The keys of config.json, in order of precedence.
_KEYS = ("quantization_config", "compression_config", "quantization")
# The files that are read if config.json declares nothing. They are downloaded before any weights.
QUANTIZATION_FILES = (
    "hf_quant_config.json",  # ModelOpt
    "quantize_config.json",  # AutoGPTQ and GPTQModel
    "quant_config.json",  # AutoAWQ
    "quantization_config.json",  # auto-round and ExLlama
    "params.json",  # Mistral
)
_AUTO_AWQ_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}


class _MistralParams(msgspec.Struct):
    quantization: _Settings | None = None
    quantization_config: _Settings | None = None


class QuantDeclaration(NamedTuple):
    """A checkpoint's quantization settings, and the file that holds them."""

    path: Path
    method: str  # as `quant_method` spells it
    settings: Mapping[str, Any]

    def describe(self) -> str:
        """Name the method for an error message, with ModelOpt's number formats if any."""
        formats = [f"{key} {value!r}" for key, value in _modelopt_formats(self.settings).items()]
        details = f" ({', '.join(formats)})" if formats else ""
        return f"the quantization {self.method!r}{details}"


def find_declaration(config_path: Path, document: Mapping[str, Any]) -> QuantDeclaration | None:
    """Find the first declaration of a quantization, or return None if there is none.

    `document` is the content of config.json, with its overrides applied.
    """
    found = next(_declarations(config_path, document), None)
    if found and found.method.startswith("modelopt"):
        # ModelOpt writes null for unused keys, such as `group_size`, which others require.
        settings = {k: v for k, v in _modelopt_settings(found.settings).items() if v is not None}
        return QuantDeclaration(found.path, "modelopt", settings)
    return found


def _declarations(config_path: Path, document: Mapping[str, Any]) -> Iterator[QuantDeclaration]:
    for key in _KEYS:
        for part in (document, document.get("text_config") or {}):
            if (settings := part.get(key)) and not _is_harmless(key, settings):
                if not isinstance(settings, dict):
                    raise bad_value(config_path, f"{key} must be an object")
                # MLX repeats its `quantization` as a `quantization_config` that has no method.
                is_mlx = "bits" in settings and part.get("quantization") == settings
                method = _method_of(settings, "mlx" if is_mlx else None)
                yield QuantDeclaration(config_path, method or "unnamed", settings)
    side_files = () if is_gguf(config_path) else QUANTIZATION_FILES
    for path in map(config_path.with_name, side_files):
        if path.exists() and (declared := _read_side_file(path)):
            yield declared


def _is_harmless(key: str, settings: Any) -> bool:
    """Whether an entry of config.json has no effect on how the weights are stored."""
    if not isinstance(settings, dict):
        return key == "quantization"  # models use this word for other things too
    sparsity = settings.get("sparsity_config")
    is_stored_densely = isinstance(sparsity, dict) and sparsity.get("format") == "dense"
    return is_stored_densely and not settings.get("config_groups")


def _read_side_file(path: Path) -> QuantDeclaration | None:
    """Return None if the file is unrelated, such as the quantize_config.json of an ONNX export."""
    if path.name == "params.json":
        return _read_mistral_params(path)
    content = read_json(path, _Settings)
    settings = {_AUTO_AWQ_KEYS.get(key, key): value for key, value in content.items()}
    implied = None
    if "bits" in settings:
        implied = "awq" if "w_bit" in content or "zero_point" in content else "gptq"
    method = _method_of(settings, implied)
    return QuantDeclaration(path, method, settings) if method else None


def _read_mistral_params(path: Path) -> QuantDeclaration | None:
    """Report any quantization here as unsupported, since it uses Mistral's own tensor names."""
    try:
        params = msgspec.json.decode(read_bytes(path), type=_MistralParams)
    except msgspec.DecodeError:  # other tools write a file of this name too
        return None
    is_quantized = params.quantization or params.quantization_config
    return QuantDeclaration(path, "mistral", {}) if is_quantized else None


def _method_of(settings: _Settings, implied: str | None) -> str | None:
    """Return `quant_method`, or infer it from the other keys, since older tools omit it."""
    if method := settings.get("quant_method"):
        return str(method).lower()
    if _modelopt_formats(settings):
        return "modelopt"
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    if "config_groups" in settings or "sparsity_config" in settings:
        return "compressed-tensors"
    return implied


def _modelopt_settings(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    nested = settings.get("quantization")
    return nested if isinstance(nested, dict) else settings


def _modelopt_formats(settings: Mapping[str, Any]) -> _Settings:
    found = _modelopt_settings(settings)
    return {key: found[key] for key in ("quant_algo", "kv_cache_quant_algo") if found.get(key)}
