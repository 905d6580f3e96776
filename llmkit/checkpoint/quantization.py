"""Combines a checkpoint's declared quantization with --quantization and --kv-cache-dtype."""

import fnmatch
import re
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from llmkit.checkpoint import vision_spec
from llmkit.checkpoint.declaration import QuantDeclaration
from llmkit.checkpoint.families import family_of, layers_of
from llmkit.checkpoint.fields import unsupported
from llmkit.checkpoint.files import bad_value, convert
from llmkit.checkpoint.gguf.names import is_gguf
from llmkit.checkpoint.quant_methods import READERS, QuantSettings, asks_for_fp8_cache
from llmkit.checkpoint.spec import ModelSpec, QuantSpec
from llmkit.config.engine import ModelConfig
from llmkit.errors import ConfigError, ModelError

_ONLINE = {
    "int8": QuantSpec(scheme="int8", group=64),
    "int4": QuantSpec(scheme="int4", group=32),
    "fp8": QuantSpec(scheme="online-fp8", group=0, codes="fp8"),
}

# The values of --quantization that match each `quant_method`.
_OPTION_VALUES = {
    "awq": ("awq", "awq_marlin", "moe_wna16"),
    "gptq": ("gptq", "gptq_marlin", "moe_wna16"),
    "compressed-tensors": ("compressed-tensors",),
    "fp8": ("fp8",),
    "modelopt": ("modelopt", "modelopt_fp4", "fp8"),
    "mxfp4": ("mxfp4",),
    "gguf": ("gguf",),
}
_USUAL_METHODS = tuple(name for name in READERS if name != "mxfp4")  # only gpt-oss has it

# Routers and the delta net's `in_proj_a` and `in_proj_b` are small and sensitive to rounding.
# Latent attention keeps `kv_b_proj` as floats, since it transposes one half. GGUF splits it.
_SENSITIVE = re.compile(r"\.(gate|shared_expert_gate|in_proj_[ab]|(kv|k|v)_b_proj)$")
_MODULE = re.compile(r"layers\.\d+\.(self_attn|linear_attn|mlp(\.experts|\.shared_expert)?)")


def with_quantization(
    spec: ModelSpec, path: Path, declared: QuantDeclaration | None, options: ModelConfig
) -> ModelSpec:
    """Add the quantization of the weights and the cache to `spec`. `path` has the config."""
    spec, option = with_cache_dtype(spec, options.kv_cache_dtype), options.quantization
    if not declared:
        if option == "gguf" and is_gguf(path):  # vLLM takes this for a file of floats too
            return spec
        if option and option not in _ONLINE:
            raise ConfigError(
                f"--quantization {option} needs a checkpoint in that format, and {path} has no "
                "quantization_config: drop it, or quantize while loading with int8, int4 or fp8."
            )
        return replace(spec, quantization=_ONLINE[option] if option else None)

    path, method = declared.path, declared.method
    methods = family_of(spec).quant_methods or _USUAL_METHODS
    if method not in methods or (method == "gguf") != is_gguf(path):
        raise unsupported(path, declared.describe(), "one of " + ", ".join(methods))
    if option and option not in _OPTION_VALUES[method]:
        raise ConfigError(f"--quantization is {option}, and {path} says {method}: drop the option.")

    def require(key: str, value: object, *supported: object) -> None:
        if value not in supported:
            raise unsupported(path, f"{method} with {key} {value!r}", f"{key} {supported[0]!r}")

    config = convert(path, declared.settings, QuantSettings)
    found = READERS[method](config, require)
    if options.kv_cache_dtype == "auto":
        try:
            spec = replace(spec, fp8_cache=asks_for_fp8_cache(config, require))
        except ModelError as error:
            raise ModelError(f"{error} Or add --kv-cache-dtype {spec.dtype}.") from None
    if not found:
        return spec
    try:
        for pattern, _ in found.symmetric_rules:
            re.compile(pattern)
        excluded = tuple(_excluded_modules(spec, config))
    except re.error as error:
        raise bad_value(path, f"{error.pattern!r} is no regular expression") from None
    return replace(spec, quantization=replace(found, unquantized=excluded))


def with_cache_dtype(spec: ModelSpec, option: str) -> ModelSpec:
    """Apply --kv-cache-dtype."""
    if option == "auto":
        return spec
    if not option.startswith("fp8") and option != spec.dtype:
        raise ConfigError(
            f"--kv-cache-dtype is {option}, and the model runs in {spec.dtype}. "
            f"Use {spec.dtype} or fp8, or add --dtype {option}."
        )
    return replace(spec, fp8_cache=option.startswith("fp8"))


def is_quantized(quantization: QuantSpec, layer: str) -> bool:
    """Whether the config implies that a layer is quantized.

    When a quantized checkpoint is loaded, its stored tensors decide instead.
    """
    if layer.startswith(vision_spec.PREFIX):
        return False
    if quantization.scheme == "mxfp4":
        return "mlp.experts" in layer
    if module := _MODULE.search(layer):
        return module[0] not in quantization.unquantized and not _SENSITIVE.search(layer)
    return quantization.scheme == "int8"  # the embedding and the head


def _excluded_modules(spec: ModelSpec, config: QuantSettings) -> Iterator[str]:
    """Yield the modules that the config leaves unquantized, judging each by its last matrix."""
    listed = [*(config.modules_to_not_convert or ()), *(config.ignored_layers or ())]
    listed += [*(config.ignore or ()), *(config.exclude_modules or ())]
    patterns = [entry.removeprefix("re:") for entry in listed if entry.startswith("re:")]
    patterns += [key.removeprefix("-:") for key in config.dynamic or () if key.startswith("-:")]
    wildcards = [entry for entry in listed if "*" in entry and not entry.startswith("re:")]
    patterns += map(fnmatch.translate, wildcards)  # ModelOpt's
    expressions = [re.compile(pattern) for pattern in patterns]
    modules = {
        f"layers.{index}.{name}": suffixes
        for index, layer in layers_of(spec).items()
        for sublayer in layer.sublayers
        for name, suffixes in sublayer.quantizable_modules().items()
    }
    for module, suffixes in modules.items():
        prefixes = ("model.", "model.language_model.", "language_model.model.")
        names = [prefix + module + suffix for prefix in prefixes for suffix in suffixes]
        if spec.head:
            names = [module.replace("layers.0", spec.head.layer) + suffix for suffix in suffixes]
        text = " ".join(names)
        if any(entry in text for entry in listed) or any(
            expression.match(name) for expression in expressions for name in names
        ):
            yield module
