"""Asks an OpenAI-compatible server about itself. Every route but the OpenAI ones is optional."""

import asyncio
from contextlib import suppress
from typing import Any, NamedTuple

import httpx
import msgspec

_MAX_BODY_BYTES = 2**25
_UNAVAILABLE_STATUSES = (502, 503, 504)


class ReportedIncident(NamedTuple):
    """An incident in llmkit's /status."""

    id: str
    kind: str
    cause: str
    dump: str | None  # None until the dump has been written


class ProbeReply(NamedTuple):
    """A server's reply. Its methods ignore any part of the body that has an unexpected shape."""

    status: int
    body: bytes = b""

    @property
    def is_server_failure(self) -> bool:
        """Whether the status is a 5xx other than 501, which only says that a route is missing."""
        return self.status >= 500 and self.status != 501

    def json_object(self) -> dict[str, Any]:
        try:
            return msgspec.json.decode(self.body, type=dict[str, Any])
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return {}

    def model_cards(self) -> list[dict[str, Any]]:
        """Return the models in a reply from /v1/models."""
        return [card for card in self._objects("data") if isinstance(card.get("id"), str)]

    def incidents(self) -> list[ReportedIncident]:
        """Return the incidents in a reply from /status."""
        return [
            ReportedIncident(
                id=str(entry["id"]),
                kind=str(entry.get("kind", "")),
                cause=str(entry.get("cause", "")),
                dump=str(entry["dump"]) if entry.get("dump") else None,
            )
            for entry in self._objects("incidents")
            if "id" in entry
        ]

    def worker_pids(self) -> list[int]:
        """Return the workers' process ids in a reply from /status."""
        pids = (worker.get("pid") for worker in self._objects("workers"))
        return [pid for pid in pids if isinstance(pid, int)]

    def _objects(self, key: str) -> list[dict[str, Any]]:
        listed = self.json_object().get(key)
        if not isinstance(listed, list):
            return []
        return [item for item in listed if isinstance(item, dict)]


class ServerProbe:
    """Sends the requests that are not timed, such as health checks and /v1/models.

    `client` supplies the base URL, headers, proxy and TLS settings. `timeout` is in seconds, and
    covers a whole request, so that a server cannot prolong one by sending a byte at a time.
    """

    def __init__(self, client: httpx.AsyncClient, timeout: float) -> None:
        self._client, self._timeout = client, timeout

    async def get(self, path: str) -> ProbeReply:
        """Raises OSError, which includes TimeoutError, if there is no reply."""
        return await self._request("GET", path, None, self._timeout)

    async def get_optional(self, path: str) -> ProbeReply:
        """Like `get`, but a failure of any kind gives a reply with no body."""
        with suppress(OSError):
            reply = await self.get(path)
            return reply if reply.status == 200 else ProbeReply(reply.status)
        return ProbeReply(503)

    async def accepts_connections(self) -> bool:
        """Whether anything accepts a connection at the server's address."""
        try:
            async with self._client.stream("GET", "/v1/models", timeout=self._timeout):
                return True
        except httpx.HTTPError as error:
            return not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)

    async def is_ready(self) -> bool:
        """Whether the server answers, and none of its health routes says that it is unavailable."""
        for path in ("/v1/models", "/health", "/ready"):
            if (await self.get_optional(path)).status in _UNAVAILABLE_STATUSES:
                return False
        return True

    async def is_alive(self) -> bool:
        """Whether /health gives neither a connection error nor a server error.

        A server that does not answer in time counts as alive, because it may only be busy.
        """
        try:
            return not (await self.get("/health")).is_server_failure
        except TimeoutError:
            return True
        except OSError:
            return False

    async def generates(self, url: str, model: str, *, is_chat: bool, timeout: float) -> bool:
        """Ask the completions route at `url` for one token, and return whether it answered.

        A 4xx counts as an answer, because the fault is then in the request and not in the server.
        """
        prompt = {"messages": [{"role": "user", "content": "Hi"}]} if is_chat else {"prompt": "Hi"}
        body = {"model": model, "max_tokens": 1, "stream": True, **prompt}
        with suppress(OSError):
            return (await self._request("POST", url, body, timeout)).status < 500
        return False

    async def reset_prefix_cache(self) -> bool:
        """Ask the server to empty its prefix cache, and return whether it did."""
        with suppress(OSError):
            reply = await self._request("POST", "/reset_prefix_cache", None, self._timeout)
            # vLLM answers 200 with `success: false` while blocks are in use.
            return 200 <= reply.status < 300 and reply.json_object().get("success") is not False
        return False

    async def _request(self, method: str, url: str, json: object, timeout: float) -> ProbeReply:
        body = bytearray()
        try:
            async with (
                asyncio.timeout(timeout),
                self._client.stream(method, url, json=json, timeout=None) as response,
            ):
                async for piece in response.aiter_bytes():
                    body += piece
                    if len(body) > _MAX_BODY_BYTES:
                        break
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise as_os_error(error) from None
        return ProbeReply(response.status_code, bytes(body))


def as_os_error(error: Exception) -> OSError:
    """Find the system's own error, such as "Connection refused", among the causes of httpx's."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, OSError) and cause.errno:
            return cause
        if isinstance(cause, ExceptionGroup):  # one error for each of the host's addresses
            cause = cause.exceptions[0]
        else:
            cause = cause.__cause__ or cause.__context__
    return ConnectionError(str(error))
