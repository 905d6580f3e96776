"""`/v1/load_lora_adapter` and `/v1/unload_lora_adapter`. Each function returns vLLM's text."""

import logging
from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta

from llmkit.config.lora import NamedAdapter, check_adapter_name
from llmkit.errors import ConfigError, ModelError, RequestError
from llmkit.frontend.adapters import AdapterNotFoundError, AdapterRegistry
from llmkit.protocol.common.errors import NotFoundError
from llmkit.protocol.common.requests import Identifier, ModelRequest

logger = logging.getLogger(__name__)


class LoadAdapterRequest(ModelRequest, frozen=True, kw_only=True):
    lora_name: Identifier
    lora_path: Annotated[str, Meta(min_length=1, max_length=4096)]
    load_inplace: bool = False
    is_3d_lora_weight: bool = False  # see `NamedAdapter`


class UnloadAdapterRequest(ModelRequest, frozen=True, kw_only=True):
    lora_name: Identifier
    lora_int_id: int | None = None  # as in vLLM, the name alone decides


async def load_adapter(
    adapters: AdapterRegistry, request: LoadAdapterRequest, served: Sequence[str]
) -> str:
    source = NamedAdapter(name := request.lora_name, request.lora_path)
    try:
        check_adapter_name(name, served)
    except ConfigError as error:
        raise RequestError(str(error), "lora_name") from None
    try:
        is_loaded = await adapters.load(source, replace=request.load_inplace)
    except (ConfigError, ModelError) as error:
        kind = NotFoundError if isinstance(error, AdapterNotFoundError) else RequestError
        raise kind(str(error), "lora_path") from None
    if not is_loaded:
        # A client of vLLM can tell this 400 from others only by "has already been loaded".
        raise RequestError(
            f"The lora adapter {name!r} has already been loaded. To replace it, set load_inplace.",
            "lora_name",
        )
    logger.info("Loaded the adapter %r from %r.", name, source.path)
    return f"Success: LoRA adapter '{name}' added successfully."


async def unload_adapter(adapters: AdapterRegistry, request: UnloadAdapterRequest) -> str:
    if not await adapters.unload(name := request.lora_name):
        raise NotFoundError(
            f"The lora adapter {name!r} cannot be found. /v1/models lists the loaded ones.",
            "lora_name",
        )
    logger.info("Unloaded the adapter %r.", name)
    return f"Success: LoRA adapter '{name}' removed successfully."
