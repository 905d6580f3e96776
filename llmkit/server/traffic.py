"""The application's outermost middleware, which sees every request and reply."""

import string
import time
import uuid
from collections import Counter
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llmkit.config.server import ServerSetup
from llmkit.errors import RequestError
from llmkit.protocol.common.requests import MAX_IDENTIFIER_LENGTH, EngineRequest
from llmkit.server.errors import OverloadedError
from llmkit.server.logs import log_arrival, log_end


class TrafficMonitor:
    """Counts open requests and replies, assigns request ids, and logs each request."""

    def __init__(self, config: ServerSetup, max_open: int) -> None:
        self.open_requests = 0  # those with a body, from their headers to the end of their reply
        self.replies: Counter[int] = Counter()  # by status
        self._config, self._max_open = config, max_open

    async def call_app(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        """Calls `app`, and records the status of its reply."""
        scope["root_path"] = self._config.http.root_path
        began, status = time.monotonic(), None

        def watch(message: Message) -> Awaitable[None]:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                self.replies[status] += 1
                if self._config.http.enable_request_id_headers:
                    message["headers"] = [*message["headers"], (b"x-request-id", _id_header(scope))]
            return send(message)

        try:
            await app(scope, receive, watch)
        finally:
            if self._config.logs.enable_log_requests and "request_id" in scope["state"]:
                log_end(scope["state"]["request_id"], status, time.monotonic() - began)

    @contextmanager
    def admitted(self) -> Iterator[None]:
        """Counts a request as open for the duration of the block, or refuses it at the limit."""
        if self.open_requests >= self._max_open:
            raise OverloadedError(f"The server has {self._max_open} open requests. Try again.")
        self.open_requests += 1
        try:
            yield
        finally:
            self.open_requests -= 1

    def identify(self, scope: Scope, request: EngineRequest) -> str:
        """Chooses the request id that the reply, its header and the log all carry."""
        request_id = _given_id(scope) or request.request_id or uuid.uuid4().hex
        if len(request_id) > MAX_IDENTIFIER_LENGTH:  # every chunk repeats it
            raise RequestError(f"X-Request-Id must be at most {MAX_IDENTIFIER_LENGTH} characters.")
        scope["state"]["request_id"] = request_id
        if self._config.logs.enable_log_requests:
            log_arrival(request_id, request)
        return request_id


def _given_id(scope: Scope) -> str:
    return Headers(scope=scope).get("x-request-id", "")


def _id_header(scope: Scope) -> bytes:
    """Returns the X-Request-Id. An id from a body is escaped, as it may hold line breaks."""
    if given := _given_id(scope):
        return given[:MAX_IDENTIFIER_LENGTH].encode("latin-1")
    request_id = scope["state"].get("request_id") or uuid.uuid4().hex
    return quote(request_id, safe=string.punctuation).encode()
