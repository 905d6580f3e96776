"""Reads each quantization method's settings, and refuses by name what llmkit cannot run."""

from collections.abc import Callable
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from llmkit.checkpoint.fields import Size
from llmkit.checkpoint.spec import CodeType, QuantSpec

_GroupSize = Annotated[int, Meta(ge=-1, le=2**24)]  # -1 is a whole row
# The type and the bits of the codes in each of compressed-tensors' formats.
_COMPRESSED_FORMATS = {
    "pack-quantized": ("int", (4, 8)),
    "int-quantized": ("int", (8,)),
    "float-quantized": ("float", (8,)),
    "naive-quantized": (None, (8,)),
    "nvfp4-pack-quantized": ("float", (4,)),
    "mxfp4-pack-quantized": ("float", (4,)),
}
_CODE_TYPES: dict[tuple[str, int], CodeType | None] = {
    ("int", 4): None,  # QuantSpec's default, which released dumps record
    ("int", 8): "int8",
    ("float", 8): "fp8",
    ("float", 4): "fp4",
}
_BY_ACTIVATION = ("group", "dynamic", True)  # the values of `actorder` that reorder the groups


class _Weights(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: _GroupSize | None = None
    block_structure: tuple[Size, Size] | None = None
    dynamic: Any = False
    actorder: str | bool | None = None


class _ConfigGroup(msgspec.Struct):
    weights: _Weights | None = None
    output_activations: Any = None
    format: str | None = None


class QuantSettings(msgspec.Struct):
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
    kv_cache_scheme: _Weights | str | None = None
    sparsity_config: dict[str, Any] | None = None
    moe_sparsity_config: Any = None
    transform_config: Any = None
    # ModelOpt
    quant_algo: str | None = None
    kv_cache_quant_algo: str | None = None
    exclude_modules: list[str] | None = None
    # GGUF
    average_bits: Annotated[float, Meta(ge=0, le=32)] = 0.0
    fp4_share: Annotated[float, Meta(ge=0, le=1)] = 0.0


# Takes a key, its value and the supported values, and raises ModelError for any other value.
Require = Callable[..., None]


def _awq(config: QuantSettings, require: Require) -> QuantSpec:
    require("bits", config.bits, 4)
    require("version", str(config.version or config.format or "gemm").lower(), "gemm")
    require("zero_point", config.zero_point, True)
    if config.backend == "llm-awq":  # this names a layout; other back ends only name kernels
        require("backend", config.backend, "autoawq")
    return QuantSpec(scheme="awq", group=max(config.group_size, 0))


def _gptq(config: QuantSettings, require: Require) -> QuantSpec:
    layout = (config.checkpoint_format or config.format or "gptq").lower()
    require("checkpoint_format", layout, "gptq", "gptq_v2")
    require("is_marlin_format", config.is_marlin_format, False)
    require("adapter", "set" if config.adapter else None, None)
    require("bits", config.bits, 4, 8)
    require("pack_dtype", config.pack_dtype, "int32")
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
    if config.bits == 8 and not (config.sym and all(symmetric for _, symmetric in rules)):
        _require_whole_blocks(config.group_size, require)
    has_exceptions = any(symmetric != config.sym for _, symmetric in rules)
    return QuantSpec(
        scheme="gptq_v2" if layout == "gptq_v2" else "gptq",
        group=max(config.group_size, 0),
        symmetric=config.sym,
        symmetric_rules=tuple(rules) if has_exceptions else (),
        codes=_CODE_TYPES["int", config.bits],
        reordered=config.desc_act and config.group_size > 0 and not config.static_groups,
    )


def _require_whole_blocks(group_size: int, require: Require) -> None:
    """The CPU kernels for 8-bit codes with zero points have one scale for every 32 inputs."""
    if group_size > 0 and group_size % 32:
        require("8 bits, zero points and group_size", group_size, "a multiple of 32")


def _fp8(config: QuantSettings, require: Require) -> QuantSpec:
    require("fmt", config.fmt, "e4m3")
    require("expert_dtype", config.expert_dtype, "fp8")
    require("store_dtype", config.store_dtype or "fp8", "fp8")
    require("activation_scheme", config.activation_scheme, "dynamic", "static")
    rows, inputs = config.weight_block_size or (1, 0)
    return QuantSpec(scheme="fp8", group=inputs, block_rows=rows)


def _compressed_tensors(config: QuantSettings, require: Require) -> QuantSpec | None:
    for key in ("moe_sparsity_config", "transform_config"):
        require(key, "set" if getattr(config, key) else None, None)
    if config.sparsity_config:  # `dense` only notes how many of the stored weights are zero
        require("sparsity_config format", config.sparsity_config.get("format"), "dense")
    # A group without weights quantizes only activations, such as attention's.
    groups = [each for each in (config.config_groups or {}).values() if each.weights]
    if not groups and (config.kv_cache_scheme or config.config_groups):
        return None
    require("format", config.format, *_COMPRESSED_FORMATS)
    kind, bits = _COMPRESSED_FORMATS[config.format or ""]
    groups = groups or [_ConfigGroup()]
    first = groups[0].weights or _Weights()
    for group in groups:
        weights = group.weights or _Weights()
        require("output_activations", "set" if group.output_activations else None, None)
        require("a group's format", group.format or config.format, config.format)
        require("num_bits", weights.num_bits, *bits)
        require("type", weights.type, *([kind] if kind else ["int", "float"]))
        require("strategy", weights.strategy, "group", "channel", "tensor", "block", "tensor_group")
        require("actorder", weights.actorder or None, None, "weight", "static", *_BY_ACTIVATION)
        for key in ("num_bits", "type", "group_size", "block_structure", "symmetric"):
            require(f"a second {key}", getattr(weights, key), getattr(first, key))
        if (weights.actorder in _BY_ACTIVATION) != (first.actorder in _BY_ACTIVATION):
            require("a second actorder", weights.actorder, first.actorder)
    codes, is_packed = _CODE_TYPES[first.type, first.num_bits], config.format == "pack-quantized"
    if not is_packed:
        require(f"{codes} codes and symmetric", first.symmetric, True)
        require(f"{codes} codes and actorder", first.actorder or None, None, "weight", "static")
    elif codes and not first.symmetric:
        _require_whole_blocks(first.group_size or 0, require)
    if codes == "fp8" and first.group_size:  # MXFP8
        require("float8 weights and strategy", first.strategy, "channel")
    if is_packed:
        require("packed codes and strategy", first.strategy, "group", "channel")
    if codes == "fp4":
        require("group_size", first.group_size, 16 if "nvfp4" in str(config.format) else 32)
    rows, size = first.block_structure or (1, max(first.group_size or 0, 0))
    return QuantSpec(
        scheme="compressed-tensors",
        group=size,
        block_rows=rows,
        symmetric=first.symmetric,
        codes=codes,
        reordered=first.actorder in _BY_ACTIVATION and size > 0,
    )


def _modelopt(config: QuantSettings, require: Require) -> QuantSpec | None:
    algorithm = config.quant_algo and config.quant_algo.upper()
    if not algorithm and (config.kv_cache_quant_algo or config.kv_cache_scheme):
        return None
    require("quant_algo", algorithm, "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4")
    if "NVFP4" in str(algorithm):
        return QuantSpec(scheme="modelopt", group=16, codes="fp4")
    return QuantSpec(scheme="modelopt", group=0, codes="fp8")


def _mxfp4(config: QuantSettings, require: Require) -> QuantSpec:
    return QuantSpec(scheme="mxfp4", group=32, codes="fp4")


def _gguf(config: QuantSettings, require: Require) -> QuantSpec:
    return QuantSpec(
        scheme="gguf", group=32, average_bits=config.average_bits, fp4_share=config.fp4_share
    )


def asks_for_fp8_cache(config: QuantSettings, require: Require) -> bool:
    key = "kv_cache_scheme" if config.kv_cache_scheme else "kv_cache_quant_algo"
    scheme = getattr(config, key)
    if isinstance(scheme, str):
        # AutoFP8's "static" only says that it has stored scales.
        require(key, scheme.upper(), "FP8", "STATIC", "NONE", "NULL")
        return scheme.upper() == "FP8"
    if scheme:
        require("a kv_cache_scheme of", f"{scheme.type}{scheme.num_bits}", "float8")
        require("a kv_cache_scheme's strategy", scheme.strategy, "tensor", None)
        require("a dynamic kv_cache_scheme", scheme.dynamic, False)
    return bool(scheme)


# Each returns None if the checkpoint quantizes only its KV cache.
READERS: dict[str, Callable[[QuantSettings, Require], QuantSpec | None]] = {
    "awq": _awq,
    "gptq": _gptq,
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
    "gguf": _gguf,
}
