"""Asks a server about itself. Only the OpenAI routes are expected; every other one is optional."""

import contextlib
import ssl
import time

import httpx
import msgspec
import uvloop

from llmkit.bench.options.serve import BenchConfig
from llmkit.bench.results import ServerInfo
from llmkit.bench.serve.target import UnreachableError, discover, endpoint_of

_TIMEOUT_SECONDS = 5.0


class ReportedWorker(msgspec.Struct):
    """A worker in llmkit's /status."""

    pid: int


class ReportedIncident(msgspec.Struct):
    """An incident in llmkit's /status."""

    id: str
    dump: str | None = None


class Status(msgspec.Struct):
    """llmkit's /status."""

    state: str
    workers: list[ReportedWorker]
    incidents: list[ReportedIncident]


class _Reset(msgspec.Struct):
    success: bool = True


class ServerProbe:
    """A blocking client for the checks that a sweep makes between runs."""

    def __init__(self, config: BenchConfig) -> None:
        self._config, self._route = config, endpoint_of(config)
        self._http = httpx.Client(
            base_url=config.target.url,
            headers=self._route.headers,
            proxy=self._route.proxy,
            verify=self._route.verify_tls and ssl.create_default_context(),
            timeout=_TIMEOUT_SECONDS,
            limits=httpx.Limits(max_keepalive_connections=0),  # the server may be restarted
            trust_env=False,
        )

    def close(self) -> None:
        self._http.close()

    def answers(self) -> bool:
        """Whether anything accepts a connection at the server's address."""
        try:
            self._http.get("/v1/models")
        except httpx.HTTPError as error:
            return not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
        return True

    def is_up(self) -> bool:
        """Whether the server's own health routes say that it is up."""
        try:
            routes = ("/v1/models", "/health", "/ready")
            return all(self._http.get(route).status_code not in (502, 503, 504) for route in routes)
        except httpx.HTTPError:
            return False

    def describe(self, seconds: float) -> ServerInfo | None:
        """Ask the server for one token, and return its description, or None if that fails.

        A 4xx response counts as success here, because the benchmark will report it with its cause.
        """
        try:
            target = uvloop.run(discover(self._config))
            chat = {"messages": [{"role": "user", "content": "Hi"}]}
            body = {"model": target.request_name, "max_tokens": 1, "stream": True}
            body |= chat if self._config.is_chat else {"prompt": "Hi"}
            deadline = time.monotonic() + seconds
            with self._http.stream("POST", self._route.url, json=body, timeout=seconds) as reply:
                # Keep-alive comments would hold off httpx's own timeout for ever.
                if any(time.monotonic() > deadline for _ in reply.iter_raw()):
                    return None
        except (UnreachableError, httpx.HTTPError):
            return None
        return target.info if reply.status_code < 500 else None

    def status(self) -> Status | None:
        with contextlib.suppress(httpx.HTTPError, msgspec.DecodeError, UnicodeError):
            return msgspec.json.decode(self._http.get("/status").content, type=Status)
        return None

    def reset_prefix_cache(self) -> bool:
        with contextlib.suppress(httpx.HTTPError):
            reply = self._http.post("/reset_prefix_cache")
            return reply.is_success and _success(reply)
        return False


def _success(reply: httpx.Response) -> bool:
    """Whether the reset worked. vLLM answers 200 with `success: false` while blocks are in use."""
    with contextlib.suppress(msgspec.DecodeError):
        return msgspec.json.decode(reply.content, type=_Reset).success
    return True
