"""Reads PEFT's adapter_config.json. Each option is applied as PEFT applies it, or is refused."""

import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import regex
from msgspec import Meta

from llmkit.checkpoint.files import convert, read_json
from llmkit.errors import ModelError

T = TypeVar("T")

MERGE_INSTEAD = "merge the adapter into the model with PEFT's merge_and_unload, and serve that"

_Rank = Annotated[int, Meta(ge=1)]
_Names = list[str] | str | None  # the ends of modules' names, or a pattern for the whole name

# These describe the adapter or its training. `bias` only decides which tensors are saved, and PEFT
# resets `fan_in_fan_out` for a linear layer.
_WITHOUT_EFFECT = (
    *("auto_mapping", "base_model_name_or_path", "peft_version", "revision", "task_type"),
    *("inference_mode", "lora_dropout", "runtime_config", "megatron_core", "qalora_group_size"),
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
    *("bias", "fan_in_fan_out"),
)
# PEFT's other initialisations change the model's own weights, each time the adapter is loaded.
_PLAIN_INITIALISATIONS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_MATCH_SECONDS = 1.0

_compile = functools.lru_cache(4096)(regex.compile)  # `rank_pattern` may name every module


class PeftConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The options that llmkit applies, with PEFT's defaults. Modules have their stored names."""

    peft_type: str = "LORA"
    r: _Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, float] | None = None
    target_modules: _Names = None
    exclude_modules: _Names = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[str] | str | None = None
    init_lora_weights: bool | str | None = True
    ensure_weight_tying: bool = False  # a tied embedding and head share one adapter

    def rank(self, module: str) -> int:
        return _for_module(self.rank_pattern, module, self.r)

    def scaling(self, module: str) -> float:
        alpha, rank = _for_module(self.alpha_pattern, module, self.lora_alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def leaves_out(self, module: str) -> str | None:
        """The option because of which PEFT would not adapt the module, if there is one."""
        targets = self.target_modules
        if self.exclude_modules and _names(self.exclude_modules, module):
            return "exclude_modules"
        if not targets or targets == "all-linear":  # PEFT then chooses by the model
            return None
        if not _names(targets, module):
            return "target_modules"
        chosen = self.layers_to_transform
        if isinstance(targets, str) or module in targets or chosen in (None, []):
            return None
        return None if self._layer_of(module) in _listed(chosen) else "layers_to_transform"

    def _layer_of(self, module: str) -> int | None:
        for parent in _listed(self.layers_pattern or "[^.]+"):
            if found := _match(rf"(?:^|.*?\.)(?:{parent})\.(?P<index>\d+)\..*", module):
                return int(found["index"])
        return None


def read_peft_config(path: Path) -> PeftConfig:
    """Raises ModelError for an option that llmkit does not apply."""
    document = read_json(path, dict[str, Any])
    if str(kind := document.get("peft_type", "LORA")).upper() != "LORA":
        raise ModelError(f"{path} has the peft_type {kind!r}, and llmkit runs only 'LORA'.")
    known = (*PeftConfig.__struct_fields__, *_WITHOUT_EFFECT)
    others = [key for key, value in document.items() if key not in known and _is_set(value)]
    if others := [key for key in others if not key.startswith("unsloth_")]:  # these are notes
        raise ModelError(
            f"{path} sets {', '.join(map(repr, others))}, which llmkit does not support: "
            f"{MERGE_INSTEAD}. If that is no option of PEFT's, delete it."
        )
    config = convert(path, document, PeftConfig)
    if str(start := config.init_lora_weights).lower() not in _PLAIN_INITIALISATIONS:
        raise ModelError(
            f"{path} has the init_lora_weights {start!r}, with which PEFT changes the model's own "
            f"weights: save it with path_initial_model_for_weight_conversion, or {MERGE_INSTEAD}."
        )
    return config


def _is_set(value: object) -> bool:
    return bool(value) or value == {}  # an empty config turns on a variant with its defaults


def _match(pattern: str, module: str) -> Any:
    """Match the whole name. Unlike `re`, `regex` can give up on a pattern that backtracks."""
    try:
        return _compile(pattern).fullmatch(module, timeout=_MATCH_SECONDS)
    except (regex.error, TimeoutError, OverflowError, RecursionError) as error:
        raise ModelError(
            f"The adapter's config has a regular expression that cannot be used ({error}): "
            f"correct what gives {pattern!r}."
        ) from None


def _for_module(by_pattern: Mapping[str, T] | None, module: str, default: T) -> T:
    """The value of the first pattern that matches the end of the module's name."""
    matching = (v for k, v in (by_pattern or {}).items() if _match(rf"(.*\.)?({k})", module))
    return next(matching, default)


def _names(names: list[str] | str, module: str) -> bool:
    if isinstance(names, str):
        return bool(_match(names, module))
    return any(f".{module}".endswith(f".{each}") for each in names)


def _listed(values: list[T] | T) -> list[T]:
    return values if isinstance(values, list) else [values]
