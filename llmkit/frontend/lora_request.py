"""`LoRARequest`: how a caller of `LLM` or `AsyncLLM` chooses an adapter."""

import os
from dataclasses import dataclass, field

from llmkit.config.lora import check_adapter_name
from llmkit.errors import ConfigError, RequestError
from llmkit.frontend.checks import (
    check_boolean,
    check_integer,
    check_list,
    check_text,
    invalid_value,
)


@dataclass(unsafe_hash=True)
class LoRARequest:
    """A LoRA adapter, with vLLM's fields. As there, two are equal if name and id are.

    The adapter is read again when its files change, whatever its name and id.
    """

    lora_name: str
    lora_int_id: int  # only `list_loras` and `remove_lora` use it
    lora_path: str = field(default="", compare=False)  # a folder, or a hub id
    base_model_name: str | None = field(default=None, compare=False)  # for the caller's own use
    load_inplace: bool = field(default=False, compare=False)  # read it even if it looks unchanged
    is_3d_lora_weight: bool = field(default=False, compare=False)  # see `NamedAdapter`

    def __post_init__(self) -> None:
        try:
            check_adapter_name(check_text("lora_name", self.lora_name))
        except ConfigError as error:
            raise RequestError(str(error), "lora_name") from None
        self.lora_int_id = check_integer("lora_int_id", self.lora_int_id, 1, 2**256)
        path: object = self.lora_path
        self.lora_path = check_text(
            "lora_path", os.fspath(path) if isinstance(path, os.PathLike) else path
        )
        if not self.lora_path:
            raise invalid_value("lora_path", "a folder or a Hugging Face id", self.lora_path)
        check_boolean("load_inplace", self.load_inplace)

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def path(self) -> str:
        return self.lora_path


def read_lora_request(given: object) -> LoRARequest | None:
    if given is None or isinstance(given, LoRARequest):
        return given
    raise invalid_value("lora_request", "a LoRARequest or None", given)


def read_lora_requests(given: object, count: int) -> list[LoRARequest | None]:
    """Reads the argument `lora_request`, and returns an entry for each of `count` prompts."""
    if given is None or isinstance(given, LoRARequest):
        return [given] * count
    items = check_list("lora_request", given, "LoRARequest, or one for all prompts")
    if len(items) != count:
        raise invalid_value(
            "lora_request", f"one object, or {count} for as many prompts", len(items)
        )
    return [read_lora_request(item) for item in items]
