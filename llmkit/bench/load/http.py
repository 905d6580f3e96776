"""A small HTTP/1.1 client on httptools for the timed requests.

It hands over each piece of a body as it is read, without waking a task. docs/benchmarking.md has
the measurement that rules out aiohttp.
"""

import asyncio
import base64
import os
import ssl
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urlsplit

import httptools

from llmkit.bench.load.messages import Endpoint

# Most servers close an idle connection after five seconds, so the client drops it sooner. A request
# sent just as the server closed it would fail through no fault of the server's.
_KEEP_ALIVE_SECONDS = 2.0
_MAX_BODY_BYTES = 2**25
_NOT_STREAMS = (b"application/json", b"text/html")


class HttpResponse:
    """The status and body of an HTTP response.

    A streamed body is passed to `on_stream`, which may raise to end it. Any other body is collected
    in `body`.
    """

    def __init__(self, on_stream: Callable[[bytes], None] | None = None) -> None:
        self.status = 0  # until the headers have come
        self.body = bytearray()
        self.is_stream = False
        self.on_stream = on_stream


class _Connection(asyncio.Protocol):
    """One HTTP connection. The `on_` methods are the callbacks of the httptools parser."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self.is_reusable = False
        self.idle_since = 0.0
        self._done: asyncio.Future[None] | None = None

    async def exchange(
        self, request: bytes, response: HttpResponse, *, tunnel: bool = False
    ) -> None:
        if self.transport.is_closing():
            raise ConnectionError("the server closed the connection")
        self._response, self._is_tunnel = response, tunnel
        self._parser = httptools.HttpResponseParser(self)
        self._headers: dict[bytes, bytes] = {}
        self._pieces: list[bytes] = []
        self._is_whole = self.is_reusable = False
        self._done = asyncio.get_running_loop().create_future()
        self.transport.write(request)
        await self._done

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        done = self._done
        if done is None or done.done():  # no request is waiting for this data
            self.transport.abort()
            return
        failure: Exception | None = None
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            failure = ConnectionError(f"the answer is not HTTP/1.1 ({error})")
        try:
            self._deliver()
        except Exception as error:
            failure = error
        if failure:
            done.set_exception(failure)
        elif self._is_whole:
            done.set_result(None)

    def _deliver(self) -> None:
        response, data = self._response, b"".join(self._pieces)
        self._pieces.clear()
        if response.is_stream and response.on_stream:
            response.on_stream(data)
        else:
            response.body += data
            self._is_whole |= len(response.body) > _MAX_BODY_BYTES

    def connection_lost(self, error: Exception | None) -> None:
        self.is_reusable = False
        if self._done is None or self._done.done():
            return
        is_framed = self._headers.keys() & {b"content-length", b"transfer-encoding"}
        if self._response.status and not (is_framed or error):
            self._done.set_result(None)  # such a body ends with its connection
        else:
            closed = ConnectionError("the server closed the connection")
            self._done.set_exception(error if isinstance(error, OSError) else closed)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        response, status = self._response, self._parser.get_status_code()
        if status >= 200:  # a 1xx status is followed by the real headers
            is_document = self._headers.get(b"content-type", b"").startswith(_NOT_STREAMS)
            response.status, response.is_stream = status, status == 200 and not is_document
            self._is_whole = self._is_tunnel

    def on_body(self, data: bytes) -> None:
        self._pieces.append(data)

    def on_message_complete(self) -> None:
        if self._response.status:
            self._is_whole, self.is_reusable = True, self._parser.should_keep_alive()


class StreamingClient:
    """An HTTP client for one endpoint. Every network failure raises an OSError."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._server = endpoint, urlsplit(endpoint.url)
        self._proxy = urlsplit(endpoint.proxy) if endpoint.proxy else None
        self._idle: list[_Connection] = []
        first_hop = self._proxy or self._server
        self._address = first_hop.hostname or "", _port_of(first_hop)
        self._tls = ssl.create_default_context() if self._server.scheme == "https" else None
        if self._tls and not endpoint.verify_tls:
            self._tls.check_hostname, self._tls.verify_mode = False, ssl.CERT_NONE

    async def post(self, body: bytes, request_id: str, response: HttpResponse) -> None:
        """Send `body` to the endpoint, and wait until `response` is complete."""
        connection = self._take_idle() or await self._connect()
        try:
            await connection.exchange(self._head(len(body), request_id) + body, response)
        except BaseException:
            connection.transport.abort()
            raise
        if connection.is_reusable:
            connection.idle_since = time.monotonic()
            self._idle.append(connection)
        else:
            connection.transport.abort()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().transport.abort()

    def _head(self, body_length: int, request_id: str) -> bytes:
        host = self._server.netloc
        target = quote(self._endpoint.url.partition(host)[2], safe="/%?&=:@+,;")
        headers = {
            "Host": host,
            "User-Agent": "llmkit",
            "Accept-Encoding": "identity",  # compression would delay chunks
            "Content-Type": "application/json",
            "X-Request-Id": request_id,
            **self._endpoint.headers,
            "Content-Length": str(body_length),
        }
        if self._proxy and not self._tls:
            target, headers = f"http://{host}{target}", headers | _login(self._proxy)
        return _head("POST", target, headers)

    def _take_idle(self) -> _Connection | None:
        while self._idle:
            connection = self._idle.pop()
            is_fresh = time.monotonic() - connection.idle_since < _KEEP_ALIVE_SECONDS
            if is_fresh and not connection.transport.is_closing():
                return connection
            connection.transport.abort()
        return None

    async def _connect(self) -> _Connection:
        loop = asyncio.get_running_loop()
        transport, connection = await loop.create_connection(_Connection, *self._address)
        if peer := transport.get_extra_info("peername"):
            self._address = peer[0], peer[1]  # so that no later request waits for the resolver
        try:
            if self._tls and self._proxy:
                await self._open_tunnel(connection, self._proxy)
            if self._tls:
                name = self._server.hostname
                secured = await loop.start_tls(
                    transport, connection, self._tls, server_hostname=name
                )
                connection.connection_made(secured)
        except BaseException:
            transport.abort()
            raise
        return connection

    async def _open_tunnel(self, connection: _Connection, proxy: SplitResult) -> None:
        server, response = self._server, HttpResponse()
        target = server.netloc if server.port else f"{server.netloc}:{_port_of(server)}"
        request = _head("CONNECT", target, {"Host": target, **_login(proxy)})
        await connection.exchange(request, response, tunnel=True)
        if response.status != 200:
            raise ConnectionError(f"the proxy answered HTTP {response.status}")


def _head(method: str, target: str, headers: dict[str, str]) -> bytes:
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"{method} {target} HTTP/1.1\r\n{lines}\r\n".encode()


def _port_of(url: SplitResult) -> int:
    return url.port or (443 if url.scheme == "https" else 80)


def _login(proxy: SplitResult) -> dict[str, str]:
    if proxy.username is None:
        return {}
    pair = f"{unquote(proxy.username)}:{unquote(proxy.password or '')}"
    return {"Proxy-Authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}


def describe_network_error(error: OSError) -> str:
    """Explain a network error in words that fit inside a sentence."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted: {error.verify_message}; see --insecure"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed: {error.reason}"
    if error.errno and error.errno > 0:
        return os.strerror(error.errno)
    return error.strerror or str(error) or "it timed out, or closed the connection"
