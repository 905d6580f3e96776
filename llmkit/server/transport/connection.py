"""Wraps uvicorn's protocol, and puts a bound on each way in which a client can hold a connection.

It talks to uvicorn only through `asyncio.Protocol`, and follows replies as ASGI middleware.
"""

import asyncio
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any, cast

import msgspec
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llmkit.protocol.common.errors import Failure
from llmkit.protocol.openai.errors import error_body
from llmkit.server.logs import AccessLog
from llmkit.server.transport.gc_tuner import GCTuner
from llmkit.server.transport.pacing import Pacer, is_probe
from llmkit.server.transport.pipelining import PipelineQueue, RefusedError

_STATE_KEY = "connection"
_CLOSED = asyncio.Protocol()  # ignores every event


class Connections:
    """A server's open connections, and the ASGI middleware that reports replies to them."""

    def __init__(self, app: ASGIApp, access_log: AccessLog, client_timeout: float) -> None:
        self.open: set[Connection] = set()
        self.replies: set[asyncio.Future[None]] = set()  # each is done when its reply has ended
        self.pacer, self.collector, self.client_timeout = Pacer(), GCTuner(), client_timeout
        self._app, self._access_log = app, access_log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection: Connection = scope["state"].pop(_STATE_KEY)

        def watch(message: Message) -> Awaitable[None]:
            if not connection.reply_started and connection.is_open:
                connection.reply_started = True
                self._access_log.write(scope, message["status"])
            return send(message)

        loop = asyncio.get_running_loop()
        self.replies.add(ended := loop.create_future())
        try:
            await self._app(scope, receive, watch)
        finally:
            self.replies.remove(ended)
            ended.set_result(None)
            loop.call_soon(connection.on_answered)  # after an error, uvicorn first closes it

    async def flush(self) -> None:
        """Waits for the replies that are open now."""
        if self.replies:
            await asyncio.wait(self.replies)


class Connection(asyncio.Protocol):
    """One client's connection, with a timeout whenever the client must send or read."""

    _transport: asyncio.Transport

    def __init__(
        self, make_http: Callable[[dict[str, Any]], asyncio.Protocol], server: Connections
    ) -> None:
        """`make_http` takes the ASGI state that each request of this connection starts with."""
        self.reply_started = False
        self._server, self._loop = server, asyncio.get_running_loop()
        self._http = make_http({_STATE_KEY: self})
        self._queue = PipelineQueue()
        self._held = b""  # the start of a request that waits in the pacer's queue
        self._timer: asyncio.TimerHandle | None = None
        self._unsent = 0  # bytes in the write buffer when the timer was started
        self._write_paused = False

    @property
    def is_open(self) -> bool:
        return self._http is not _CLOSED

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._http.connection_made(transport)
        self._server.open.add(self)
        self._server.collector.adapt(len(self._server.open))
        self._start_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._end_http(exc)
        self._queue.close()
        self._server.open.discard(self)
        self._server.collector.adapt(len(self._server.open))
        self._stop_timer()

    def data_received(self, data: bytes) -> None:
        if self._held:
            self._held += data
            self._transport.pause_reading()
        elif self._queue.in_body or self._queue.head_bytes or is_probe(data):
            self._parse(data)
        else:
            self._parse(data[:1])  # so that uvicorn does not close the connection as idle
            self._held = data[1:]
            self._server.pacer.run(self._take_turn)

    def pause_writing(self) -> None:
        self._write_paused = True
        self._http.pause_writing()
        self._start_timer()

    def resume_writing(self) -> None:
        self._write_paused = False
        self._http.resume_writing()
        self._stop_timer()
        if self._queue.awaits_request or self._transport.is_closing():
            self._start_timer()

    def on_answered(self) -> None:
        if not self.is_open:
            return
        self.reply_started = False
        self._queue.mark_answered()
        if self._queue.unanswered and not self._transport.is_closing():
            self._transport.resume_reading()
            self._forward()
        if self._queue.awaits_request or self._transport.is_closing():
            self._start_timer()

    def close(self) -> None:
        """Ends the request, if there is one, and closes once the client has read what was sent."""
        self._transport.close()
        self._end_http(None)  # now, or the application would go on writing
        self._start_timer()

    def abort(self) -> None:
        self._transport.abort()

    def _end_http(self, error: Exception | None) -> None:
        http, self._http = self._http, _CLOSED
        http.connection_lost(error)

    def _take_turn(self) -> None:
        data, self._held = self._held, b""
        if data and not self._transport.is_closing():
            self._transport.resume_reading()
            self._parse(data)

    def _parse(self, data: bytes) -> None:
        if self._transport.is_closing():
            return
        try:
            self._queue.feed(data)
        except RefusedError as error:
            self._refuse(error.status, str(error))
            return
        self._forward()
        if not (self._queue.awaits_request or self._write_paused or self._transport.is_closing()):
            self._stop_timer()

    def _forward(self) -> None:
        """Gives uvicorn one request at a time, since it reports a disconnect only to the last."""
        if data := self._queue.take():
            self._http.data_received(data)
        if self._queue.is_full:
            self._transport.pause_reading()

    def _start_timer(self) -> None:
        if not self._timer:
            self._unsent = self._transport.get_write_buffer_size()
            self._timer = self._loop.call_later(self._server.client_timeout, self._on_timeout)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _on_timeout(self) -> None:
        self._timer = None
        queue, unsent = self._queue, self._transport.get_write_buffer_size()
        reads, awaits_its_turn = 0 < unsent < self._unsent, self._held and not unsent
        if reads or awaits_its_turn:
            self._start_timer()
        elif unsent or self._write_paused or self._transport.is_closing():
            self.abort()
        elif queue.unanswered or (queue.head_bytes and not queue.in_body):
            seconds = self._server.client_timeout
            self._refuse(408, f"The request did not arrive within {seconds:g} s.")
        else:  # it is idle, or still sends a body that was refused
            self.close()

    def _refuse(self, status: int, message: str) -> None:
        if not self.reply_started:
            body = msgspec.json.encode(error_body(Failure(status, message)))
            head = (
                f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nconnection: close\r\n"
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
            )
            self._transport.write(head.encode() + body)
        self.close()
