"""The routes for orchestrators and operators."""

from collections.abc import Iterable

import msgspec
from starlette.requests import Request
from starlette.responses import Response

import llmkit
from llmkit.config.options import Section, as_flags, parse_bool
from llmkit.engine.stats import BlockedContent, EngineStatus
from llmkit.errors import RequestError, UnavailableError
from llmkit.frontend.service import Service
from llmkit.server.metrics import MEDIA_TYPE, Metrics
from llmkit.server.routes import Route
from llmkit.server.traffic import TrafficMonitor

_RESET_SWITCHES = ("reset_running_requests", "reset_external")


class Version(msgspec.Struct):
    version: str


class Load(msgspec.Struct):
    server_load: int


class Reset(msgspec.Struct):
    success: bool


class Blocked(msgspec.Struct):
    blocked: list[BlockedContent]


class ServerInfo(msgspec.Struct, kw_only=True):
    engine: str
    version: str
    model: str
    max_model_len: int
    flags: list[str]  # those that differ from their defaults, without secrets
    devices: list[str]  # a name for each rank
    kernels: str
    deterministic: bool  # whether logits are bit-identical in any batch


class OperationsRoutes:
    """The handlers for probes, metrics, status and cache resets."""

    def __init__(
        self,
        service: Service,
        traffic: TrafficMonitor,
        metrics: Metrics,
        model: str,
        sections: Iterable[Section],
    ) -> None:
        self._service, self._engine = service, service.engine
        self._traffic, self._metrics, self._model = traffic, metrics, model
        flags = (flag for section in sections for flag in as_flags(section, attached=True))
        self._flags = [flag for flag in flags if not flag.startswith("--model=")]

    def routes(self) -> list[Route]:
        images = "Forget resized images and their embeddings"
        return [
            Route("GET", "/health", self.health, "Liveness", public=True),
            Route("GET", "/ready", self.ready, "Readiness", public=True),
            Route("GET POST", "/ping", self.health, "The same as /health", public=True),
            Route("GET", "/metrics", self.metrics, "Metrics", reply=MEDIA_TYPE, public=True),
            Route("GET", "/status", self.status, "Workers and incidents", reply=EngineStatus),
            Route("GET", "/version", self.version, "llmkit's version", reply=Version),
            Route("GET", "/load", self.load, "The number of open requests", reply=Load),
            Route("GET", "/server_info", self.info, "Flags and devices", reply=ServerInfo),
            Route(
                "POST",
                "/reset_prefix_cache",
                self.reset_prefix_cache,
                "Forget cached prefixes",
                reply=Reset,
                switches=_RESET_SWITCHES,
            ),
            Route("GET", "/blocklist", self.blocklist, "Content that is refused", reply=Blocked),
            Route("POST", "/reset_blocklist", self.reset_blocklist, "Clear that list", reply=Reset),
            Route("POST", "/reset_mm_cache", self.reset_images, images, reply=Reset),
            Route("POST", "/reset_encoder_cache", self.reset_images, images, reply=Reset),
        ]

    async def health(self, http: Request) -> Response:
        """Liveness. It passes during a recovery or a drain, which a restart would interrupt."""
        return self._probe(passed=self._engine.state not in ("stopped", "failed"))

    async def ready(self, http: Request) -> Response:
        return self._probe(passed=self._engine.state == "ready")

    async def metrics(self, http: Request) -> Response:
        return Response(self._metrics.render(), media_type=MEDIA_TYPE)

    async def status(self, http: Request) -> EngineStatus:
        return self._engine.status()

    async def version(self, http: Request) -> Version:
        return Version(llmkit.__version__)

    async def load(self, http: Request) -> Load:
        return Load(self._traffic.open_requests)

    async def info(self, http: Request) -> ServerInfo:
        ranks = [rank for replica in self._engine.replicas for rank in replica.stats().ranks]
        return ServerInfo(
            engine="llmkit",
            version=llmkit.__version__,
            model=self._model,
            max_model_len=self._engine.max_model_len,
            flags=self._flags,
            devices=[rank.device_model or rank.device for rank in ranks],
            kernels=ranks[0].kernels,
            deterministic=all(rank.assured for rank in ranks),
        )

    async def reset_prefix_cache(self, http: Request) -> Reset:
        switches = {name: _switch(http, name) for name in _RESET_SWITCHES}
        return Reset(await self._engine.reset_prefix_cache(**switches))

    async def blocklist(self, http: Request) -> Blocked:
        return Blocked(self._engine.blocked_content())

    async def reset_blocklist(self, http: Request) -> Reset:
        self._engine.blocklist.clear()
        return Reset(success=True)

    async def reset_images(self, http: Request) -> Reset:
        self._service.forget_images()
        return Reset(success=True)

    def _probe(self, *, passed: bool) -> Response:
        if not passed:
            raise UnavailableError(f"The engine's state is: {self._engine.state}.")
        return Response()


def _switch(http: Request, name: str) -> bool:
    enabled = parse_bool(http.query_params.get(name, "false"))
    if enabled is None:
        raise RequestError(f"{name} must be true or false.", name)
    return enabled
