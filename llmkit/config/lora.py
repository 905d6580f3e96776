"""The options for LoRA adapters. Their names and meanings are vLLM's."""

import logging
import os
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from llmkit.config.options import Option, Section, fields_of
from llmkit.errors import ConfigError

logger = logging.getLogger(__name__)

MAX_RANK = 512
MAX_NAME_LENGTH = 256
UPDATES_VARIABLE = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"

_Count = Annotated[int, Meta(ge=1, lt=2**31)]
_Text = Annotated[str, Meta(min_length=1)]


class LoraConfig(Section, frozen=True, kw_only=True):
    """LoRA adapters"""

    enable_lora: Annotated[bool, Option("Let a request choose a LoRA adapter.")] = False
    max_loras: Annotated[
        _Count, Option("The maximum number of adapters in one step. Further ones take turns.")
    ] = 1
    max_lora_rank: Annotated[
        Annotated[int, Meta(ge=1, le=MAX_RANK)],
        Option("The largest rank that an adapter may have."),
    ] = 16
    lora_dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"],
        Option("The type of the adapters' weights. auto is --dtype."),
    ] = "auto"
    lora_target_modules: Annotated[
        list[str] | None,
        Option(
            "Reserve memory and time only for these modules, such as o_proj or qkv_proj. An "
            "adapter with others is refused. Default: all."
        ),
    ] = None
    max_cpu_loras: Annotated[
        _Count | None,
        Option(
            "The maximum number of unused adapters in the host's memory. Others are read again "
            "when a request needs them. Default: no limit, or --max-loras in Python."
        ),
    ] = None

    def __post_init__(self) -> None:
        for field in () if self.enable_lora else fields_of(LoraConfig):
            if getattr(self, field.name) != field.default:
                logger.warning("%s has no effect without --enable-lora.", field.flag)
                msgspec.structs.force_setattr(self, field.name, field.default)


class NamedAdapter(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One item of --lora-modules."""

    name: _Text
    path: _Text  # a folder, or a hub id
    base_model_name: str | None = None
    is_3d_lora_weight: bool = False  # how routed experts are stored, whose adapters are refused


class LoraModulesConfig(Section, frozen=True, kw_only=True):
    """LoRA adapters"""

    lora_modules: Annotated[
        list[str] | None,
        Option(
            'Adapters to load, each as NAME=PATH or {"name": NAME, "path": PATH}. PATH is a '
            "folder or a Hugging Face id. A request chooses one with NAME as its model."
        ),
    ] = None

    def adapters(
        self, lora: LoraConfig, served: Sequence[str], *, can_load_later: bool = False
    ) -> list[NamedAdapter]:
        """Return the adapters, checked against the options and the base model's `served` names."""
        adapters = parse_lora_modules(self.lora_modules)
        if adapters and not lora.enable_lora:
            raise ConfigError("--lora-modules needs --enable-lora.")
        if lora.enable_lora and not (adapters or can_load_later):
            logger.warning("--enable-lora has no effect without --lora-modules.")
        for adapter in adapters:
            check_adapter_name(adapter.name, served)
            if adapter.base_model_name and adapter.base_model_name not in served:
                logger.warning(
                    "The base_model_name of the adapter %r has no effect: %r is not a served name.",
                    *(adapter.name, adapter.base_model_name),
                )
        return adapters


def allows_runtime_updates() -> bool:
    """Whether a server's clients may load and unload adapters."""
    return os.environ.get(UPDATES_VARIABLE, "").strip().lower() in ("1", "true")


def check_adapter_name(name: str, served: Sequence[str] = ()) -> None:
    """Refuse a name that is the base model's, or that logs and metric labels could not show."""
    if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
        raise ConfigError(
            f"An adapter's name must be 1 to {MAX_NAME_LENGTH} printable characters, and "
            f"{name[:40]!r}{'...' * (len(name) > 40)} is not."
        )
    if name in served:
        raise ConfigError(f"{name!r} is a name of the base model. Give the adapter another.")


def parse_lora_modules(items: Iterable[str] | None) -> list[NamedAdapter]:
    """Read the items of --lora-modules: NAME=PATH, or a JSON object. Empty items are skipped."""
    adapters: dict[str, NamedAdapter] = {}
    for item in filter(None, items or ()):
        name, _, path = item.partition("=")
        try:
            if item.lstrip().startswith("{"):
                adapter = msgspec.json.decode(item, type=NamedAdapter)
            else:
                adapter = msgspec.convert({"name": name, "path": path}, NamedAdapter)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise ConfigError(
                f'--lora-modules takes NAME=PATH or {{"name": ..., "path": ...}}, and has '
                f"{item!r}: {error}."
            ) from None
        if adapters.setdefault(adapter.name, adapter) != adapter:
            raise ConfigError(f"--lora-modules has two adapters named {adapter.name!r}.")
    return list(adapters.values())
