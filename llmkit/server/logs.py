"""What is logged of each request. A record's `fields` become keys in a JSON log."""

import logging
from urllib.parse import quote

import msgspec
from starlette.types import Scope

from llmkit.config.server import ServerSetup
from llmkit.protocol.common.requests import EngineRequest

logger = logging.getLogger(__name__)

_TRACE = 5  # uvicorn's level below DEBUG


def http_log_level(config: ServerSetup) -> int:
    name = config.logs.uvicorn_log_level
    return _TRACE if name == "trace" else logging.getLevelNamesMapping()[name.upper()]


class AccessLog:
    """Writes a line for each reply, in uvicorn's format. It omits the query, where keys can be."""

    def __init__(self, config: ServerSetup) -> None:
        paths = [path.strip() for path in config.logs.disable_access_log_for_endpoints.split(",")]
        self._quiet = {
            root + path for path in paths if path for root in ("", config.http.root_path)
        }
        self._enabled = (
            http_log_level(config) <= logging.INFO and not config.logs.disable_uvicorn_access_log
        )

    def write(self, scope: Scope, status: int) -> None:
        if not self._enabled or (path := quote(scope["path"])) in self._quiet:
            return
        client = "{}:{}".format(*scope["client"]) if scope["client"] else ""
        method, version = scope["method"], scope["http_version"]
        fields = {"client": client, "method": method, "path": path, "status": status}
        line = f'{client} - "{method} {path} HTTP/{version}" {status}'
        # The line has the name of uvicorn's logger, but cannot pass through it: it is turned off.
        record = logger.makeRecord(
            "uvicorn.access", logging.INFO, "", 0, line, (), None, extra={"fields": fields}
        )
        logger.handle(record)


def log_arrival(request_id: str, request: EngineRequest) -> None:
    """Logs a request's numeric and boolean fields. It omits all text, which may be private."""
    params = {
        field.name: value
        for field in msgspec.structs.fields(request)
        if isinstance(value := getattr(request, field.name), int | float) and value != field.default
    }
    shown = ", ".join(f"{name}={value}" for name, value in params.items()) or "the defaults"
    fields = {"request_id": request_id, "params": params}
    logger.info("Received request %r with %s.", request_id, shown, extra={"fields": fields})


def log_end(request_id: str, status: int | None, seconds: float) -> None:
    outcome = f"status {status}" if status else "no reply, as its client left"
    fields = {"request_id": request_id, "status": status, "seconds": round(seconds, 3)}
    message = "Request %r ended after %.3f s with %s."
    logger.info(message, request_id, seconds, outcome, extra={"fields": fields})
