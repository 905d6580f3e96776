"""The routes that load and unload LoRA adapters while the server runs."""

from collections.abc import Sequence

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from llmkit.config.lora import UPDATES_VARIABLE, LoraConfig, allows_runtime_updates
from llmkit.frontend.adapters import AdapterRegistry
from llmkit.protocol.common.errors import NotFoundError
from llmkit.protocol.openai.adapters import (
    LoadAdapterRequest,
    UnloadAdapterRequest,
    load_adapter,
    unload_adapter,
)
from llmkit.server.routes import Route

_LOAD, _UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


class AdapterRoutes:
    """The handlers of both routes. While they are off, they only say how to turn them on."""

    def __init__(
        self, adapters: AdapterRegistry, config: LoraConfig, served: Sequence[str]
    ) -> None:
        self._adapters, self._served = adapters, served
        needs = {
            "--enable-lora": config.enable_lora,
            f"{UPDATES_VARIABLE}=1 in its environment": allows_runtime_updates(),
        }
        self._missing = [need for need, is_met in needs.items() if not is_met]

    def routes(self) -> list[Route]:
        if self._missing:
            return [Route("POST", path, self.refuse, "", listed=False) for path in (_LOAD, _UNLOAD)]
        text = "text/plain"
        return [
            Route("POST", _LOAD, self.load, "Load a LoRA adapter", LoadAdapterRequest, text),
            Route("POST", _UNLOAD, self.unload, "Unload one", UnloadAdapterRequest, text),
        ]

    async def load(self, http: Request, request: LoadAdapterRequest) -> Response:
        return PlainTextResponse(await load_adapter(self._adapters, request, self._served))

    async def unload(self, http: Request, request: UnloadAdapterRequest) -> Response:
        return PlainTextResponse(await unload_adapter(self._adapters, request))

    async def refuse(self, http: Request) -> Response:
        needs = " and ".join(self._missing)
        raise NotFoundError(f"This route is off. To turn it on, start the server with {needs}.")
