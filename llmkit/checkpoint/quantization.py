"""Reads a checkpoint's declared quantization and --quantization into a `QuantSpec`."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from llmkit.checkpoint.declaration import QuantDeclaration
from llmkit.checkpoint.families import layers_of
from llmkit.checkpoint.fields import Size, unsupported
from llmkit.checkpoint.files import bad_value, convert
from llmkit.checkpoint.spec import ModelSpec, QuantSpec
from llmkit.errors import ConfigError

_INT8 = QuantSpec(scheme="int8", group=64)

_GroupSize = Annotated[int, Meta(ge=-1, le=2**24)]  # -1 is a whole row

# The values of --quantization that match each `quant_method`.
_OPTION_VALUES = {
    "awq": ("awq", "awq_marlin", "moe_wna16"),
    "gptq": ("gptq", "gptq_marlin", "moe_wna16"),
    "compressed-tensors": ("compressed-tensors",),
    "fp8": ("fp8",),
}

# Routers and the delta net's `in_proj_a` and `in_proj_b` are small and sensitive to rounding.
_SENSITIVE = re.compile(r"\.(gate|shared_expert_gate|in_proj_[ab])$")
_MODULE = re.compile(r"layers\.\d+\.(self_attn|linear_attn|mlp(\.experts|\.shared_expert)?)")


class _Weights(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: _GroupSize | None = None
    actorder: str | bool | None = None


class _ConfigGroup(msgspec.Struct):
    weights: _Weights | None = None
    input_activations: Any = None
    output_activations: Any = None
    format: str | None = None


class _Config(msgspec.Struct):
    """The keys of all methods. Defaults are transformers'."""

    bits: int = 4
    group_size: _GroupSize = 128
    format: str | None = None
    modules_to_not_convert: list[str] | None = None
    # AWQ
    version: Any = None
    zero_point: bool = True
    backend: str | None = None
    # GPTQ
    checkpoint_format: str | None = None
    is_marlin_format: bool = False  # AutoGPTQ's spelling of `checkpoint_format: marlin`
    sym: bool = False  # without the key, the stored zeros are read
    desc_act: bool = False
    static_groups: bool = False
    pack_dtype: str = "int32"
    dynamic: dict[str, dict[str, Any] | bool] | None = None
    adapter: Any = None
    # FP8
    fmt: str = "e4m3"
    activation_scheme: str = "dynamic"
    weight_block_size: tuple[Size, Size] | None = None
    expert_dtype: str = "fp8"
    store_dtype: str | None = None
    ignored_layers: list[str] | None = None
    # compressed-tensors
    config_groups: dict[str, _ConfigGroup] | None = None
    ignore: list[str] | None = None
    kv_cache_scheme: Any = None
    sparsity_config: dict[str, Any] | None = None
    moe_sparsity_config: Any = None
    transform_config: Any = None


# Takes a key, its value and the supported values, and raises ModelError for any other value.
_Require = Callable[..., None]


def with_quantization(
    spec: ModelSpec, path: Path, declared: QuantDeclaration | None, option: str | None
) -> ModelSpec:
    """Add the quantization to `spec`. `path` is config.json, and `option` is --quantization."""
    if not declared:
        if option not in (None, "int8"):
            raise ConfigError(
                f"--quantization {option} needs a checkpoint in that format, and {path} has no "
                "quantization_config: drop it, or quantize while loading with --quantization int8."
            )
        return msgspec.structs.replace(spec, quantization=_INT8 if option else None)

    path, method = declared.path, declared.method
    if method not in _READERS:
        raise unsupported(path, declared.describe(), "one of " + ", ".join(_READERS))
    if option and option not in _OPTION_VALUES[method]:
        raise ConfigError(f"--quantization is {option}, and {path} says {method}: drop the option.")

    def require(key: str, value: object, *supported: object) -> None:
        if value not in supported:
            raise unsupported(path, f"{method} with {key} {value!r}", f"{key} {supported[0]!r}")

    config = convert(path, declared.settings, _Config)
    found = _READERS[method](config, require)
    try:
        for pattern, _ in found.symmetric_rules:
            re.compile(pattern)
        excluded = tuple(_excluded_modules(spec, config))
    except re.error as error:
        raise bad_value(path, f"{error.pattern!r} is no regular expression") from None
    return msgspec.structs.replace(
        spec, quantization=msgspec.structs.replace(found, unquantized=excluded)
    )


def is_quantized(quantization: QuantSpec, layer: str) -> bool:
    """Whether the config implies that a layer is quantized.

    When a quantized checkpoint is loaded, its stored tensors decide instead.
    """
    if module := _MODULE.search(layer):
        return module[0] not in quantization.unquantized and not _SENSITIVE.search(layer)
    return quantization.scheme == "int8"  # the embedding and the head


def _awq(config: _Config, require: _Require) -> QuantSpec:
    require("bits", config.bits, 4)
    require("version", str(config.version or config.format or "gemm").lower(), "gemm")
    require("zero_point", config.zero_point, True)
    if config.backend == "llm-awq":  # this names a layout; other back ends only name kernels
        require("backend", config.backend, "autoawq")
    return QuantSpec(scheme="awq", group=max(config.group_size, 0))


def _gptq(config: _Config, require: _Require) -> QuantSpec:
    layout = (config.checkpoint_format or config.format or "gptq").lower()
    require("checkpoint_format", layout, "gptq", "gptq_v2")
    require("is_marlin_format", config.is_marlin_format, False)
    require("adapter", "set" if config.adapter else None, None)
    require("bits", config.bits, 4)
    require("pack_dtype", config.pack_dtype, "int32")
    if config.group_size > 0 and not config.static_groups:  # else the groups stay in order
        require("desc_act", config.desc_act, False)
    rules = []
    for pattern, entry in (config.dynamic or {}).items():
        if pattern.startswith("-:"):
            continue
        changes = entry if isinstance(entry, dict) else {}
        for key in sorted(changes.keys() & {"bits", "group_size", "desc_act", "pack_dtype"}):
            require(f"a dynamic {key}", changes[key], getattr(config, key))
        require("a dynamic adapter", "set" if changes.get("adapter") else None, None)
        symmetric = changes.get("sym", config.sym)
        require("a dynamic sym", symmetric, True, False)
        rules.append((pattern.removeprefix("+:"), bool(symmetric)))
    has_exceptions = any(symmetric != config.sym for _, symmetric in rules)
    return QuantSpec(
        scheme="gptq_v2" if layout == "gptq_v2" else "gptq",
        group=max(config.group_size, 0),
        symmetric=config.sym,
        symmetric_rules=tuple(rules) if has_exceptions else (),
    )


def _fp8(config: _Config, require: _Require) -> QuantSpec:
    require("fmt", config.fmt, "e4m3")
    require("expert_dtype", config.expert_dtype, "fp8")
    require("store_dtype", config.store_dtype or "fp8", "fp8")
    require("activation_scheme", config.activation_scheme, "dynamic")
    rows, inputs = config.weight_block_size or (128, 128)
    require("weight_block_size", config.weight_block_size, (rows, inputs))
    return QuantSpec(scheme="fp8", group=inputs, block_rows=rows)


def _compressed_tensors(config: _Config, require: _Require) -> QuantSpec:
    require("format", config.format, "pack-quantized")
    for key in ("kv_cache_scheme", "moe_sparsity_config", "transform_config"):
        require(key, "set" if getattr(config, key) else None, None)
    if config.sparsity_config:  # `dense` only notes how many of the stored weights are zero
        require("sparsity_config format", config.sparsity_config.get("format"), "dense")
    groups = list((config.config_groups or {}).values()) or [_ConfigGroup()]
    first = groups[0].weights or _Weights()
    for group in groups:
        weights = group.weights or _Weights()
        for key in ("input_activations", "output_activations"):
            require(key, "set" if getattr(group, key) else None, None)
        require("a group's format", group.format or config.format, config.format)
        require("num_bits", weights.num_bits, 4)
        require("type", weights.type, "int")
        require("strategy", weights.strategy, "group", "channel")
        require("actorder", weights.actorder or None, None, "weight", "static")
        require("a second group_size", weights.group_size, first.group_size)
        require("a second symmetric", weights.symmetric, first.symmetric)
    size = max(first.group_size or 0, 0)
    return QuantSpec(scheme="compressed-tensors", group=size, symmetric=first.symmetric)


_READERS = {"awq": _awq, "gptq": _gptq, "fp8": _fp8, "compressed-tensors": _compressed_tensors}


def _excluded_modules(spec: ModelSpec, config: _Config) -> Iterator[str]:
    """Yield the modules that the config leaves unquantized, judging each by its last matrix."""
    listed = [*(config.modules_to_not_convert or ()), *(config.ignored_layers or ())]
    listed += config.ignore or ()
    patterns = [entry.removeprefix("re:") for entry in listed if entry.startswith("re:")]
    patterns += [key.removeprefix("-:") for key in config.dynamic or () if key.startswith("-:")]
    expressions = [re.compile(pattern) for pattern in patterns]
    modules = {
        f"layers.{index}.{name}": suffixes
        for index, layer in layers_of(spec).items()
        for sublayer in layer
        for name, suffixes in sublayer.quantizable_modules().items()
    }
    for module, suffixes in modules.items():
        prefixes = ("model.", "model.language_model.")
        names = [prefix + module + suffix for prefix in prefixes for suffix in suffixes]
        text = " ".join(names)
        if any(entry in text for entry in listed) or any(
            expression.match(name) for expression in expressions for name in names
        ):
            yield module
