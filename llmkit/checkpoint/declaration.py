"""Finds where a checkpoint declares its quantization. Each tool has its own place for it."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from llmkit.checkpoint.files import convert, read_json

_Settings = dict[str, Any]

# The keys of config.json, in the order in which they count.
_KEYS = ("quantization_config", "compression_config", "quantization")
# The files that count if config.json declares nothing. A download fetches them before any weights.
QUANTIZATION_FILES = (
    "hf_quant_config.json",  # ModelOpt
    "quantize_config.json",  # AutoGPTQ and GPTQModel
    "quant_config.json",  # AutoAWQ
    "quantization_config.json",  # auto-round and ExLlama
    "params.json",  # Mistral
)
_AUTO_AWQ_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}


class Declaration(NamedTuple):
    path: Path
    method: str  # as `quant_method` spells it
    settings: Mapping[str, Any]

    def describe(self) -> str:
        """The method, with ModelOpt's number formats if it names any."""
        formats = [f"{key} {value!r}" for key, value in _modelopt_formats(self.settings).items()]
        details = f" ({', '.join(formats)})" if formats else ""
        return f"the quantization {self.method!r}{details}"


def find_declaration(config_path: Path, document: Mapping[str, Any]) -> Declaration | None:
    """`document` is config.json with its overrides. None means that nothing is quantized."""
    return next(_declarations(config_path, document), None)


def _declarations(config_path: Path, document: Mapping[str, Any]) -> Iterator[Declaration]:
    for key in _KEYS:
        for part in (document, document.get("text_config") or {}):
            if part.get(key):
                settings = convert(config_path, {key: part[key]}, dict[str, _Settings])[key]
                # MLX repeats its `quantization` as a `quantization_config` that has no method.
                is_mlx = "bits" in settings and part.get("quantization") == settings
                method = _method_of(settings, "mlx" if is_mlx else None)
                yield Declaration(config_path, method or "unnamed", settings)
    for path in (config_path.with_name(name) for name in QUANTIZATION_FILES):
        if path.exists() and (declared := _read_side_file(path)):
            yield declared


def _read_side_file(path: Path) -> Declaration | None:
    """None if the file is about something else, as the quantize_config.json of ONNX exports is."""
    content = read_json(path, _Settings)
    if path.name == "params.json":
        # It describes Mistral's own tensor names, so llmkit reads it in no format.
        declared = content.get("quantization") or content.get("quantization_config")
        return Declaration(path, "mistral", {}) if declared else None
    settings = {_AUTO_AWQ_KEYS.get(key, key): value for key, value in content.items()}
    implied = None
    if "bits" in settings:
        implied = "awq" if "w_bit" in content or "zero_point" in content else "gptq"
    method = _method_of(settings, implied)
    return Declaration(path, method, settings) if method else None


def _method_of(settings: _Settings, implied: str | None) -> str | None:
    """Older tools write no `quant_method`, and are known by their keys."""
    if method := settings.get("quant_method"):
        return str(method).lower()
    if _modelopt_formats(settings):
        return "modelopt"
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    if "config_groups" in settings or "sparsity_config" in settings:
        return "compressed-tensors"
    return implied


def _modelopt_formats(settings: Mapping[str, Any]) -> _Settings:
    nested = settings.get("quantization")
    found = nested if isinstance(nested, dict) else settings
    return {key: found[key] for key in ("quant_algo", "kv_cache_quant_algo") if found.get(key)}
