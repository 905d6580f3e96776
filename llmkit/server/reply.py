"""Sends a reply over HTTP, whole or as server-sent events, and aborts it if the client leaves."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import aclosing, suppress

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from llmkit.engine.engine import Engine
from llmkit.errors import EngineError
from llmkit.frontend.generation import Delta, Generation
from llmkit.frontend.pooling.collector import VectorCollector
from llmkit.protocol.common.errors import Failure
from llmkit.protocol.common.writer import PendingReply
from llmkit.protocol.openai.pooling.writer import PendingVectors
from llmkit.server.errors import error_response
from llmkit.server.load_report import load_header
from llmkit.server.output_budget import OutputAccount, OutputBudget

logger = logging.getLogger(__name__)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # otherwise nginx buffers the events
]
_KEEP_ALIVE_SECONDS = 1.0
_PIECE_BYTES = 2**16


class _BudgetedResponse(Response, ABC):
    """Sends a running request's output. It uses ASGI directly, as every token passes here."""

    def __init__(
        self,
        name: str,
        running: Generation | VectorCollector,
        engine: Engine,
        budget: OutputBudget,
        load_format: str | None,
    ) -> None:
        super().__init__()
        self._name, self._running = name, running
        self._engine, self._budget, self._load_format = engine, budget, load_format
        self._begun = False
        self._mid_json = False  # part of a JSON document was sent, so no error can follow it
        self._eviction: EngineError | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(watch_for_disconnect(receive, self._running.abort))
        try:
            await self._send_within_budget(send)
            if self._eviction:
                await self._send_error(self._eviction, scope, receive, send)
        except Exception as error:
            if not isinstance(error, EngineError):
                logger.exception("Reply %r could not be written.", self._name)
            await self._send_error(error, scope, receive, send)
        finally:
            watcher.cancel()

    @abstractmethod
    async def _send_output(self, send: Send, account: OutputAccount) -> None: ...

    async def _send_within_budget(self, send: Send) -> None:
        """Sends the output. An eviction cancels that, which frees whatever was being sent."""

        def evict(error: EngineError) -> None:
            self._eviction = error
            self._running.abort()
            cancellation.reschedule(0)

        account = OutputAccount(self._budget, self._name, evict)
        self._running.on_output = account.charge
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as cancellation:
                    await self._send_output(send, account)
        finally:
            account.close()
            self._running.discard()

    async def _send_error(
        self, error: Exception, scope: Scope, receive: Receive, send: Send
    ) -> None:
        if not self._begun:  # otherwise uvicorn closes the connection, as the reply is cut
            await error_response(error, scope)(scope, receive, send)

    async def _send_json(self, send: Send, body: bytes) -> None:
        size = b"%d" % len(body)
        await self._begin(send, [(b"content-length", size), (b"content-type", b"application/json")])
        self._mid_json = True
        await self._send_body(send, body, more=False)

    async def _begin(self, send: Send, headers: list[tuple[bytes, bytes]]) -> None:
        if self._load_format:
            headers = [*headers, load_header(self._engine, self._load_format)]
        self._begun = self._mid_json = True
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        self._mid_json = False

    async def _send_body(self, send: Send, body: bytes, *, more: bool) -> None:
        """Sends in pieces. The socket's buffer would take any size, and hide it from the budget."""
        for start in range(0, len(body) or 1, _PIECE_BYTES):
            end = start + _PIECE_BYTES
            piece, unfinished = body[start:end], end < len(body)
            await send(
                {"type": "http.response.body", "body": piece, "more_body": more or unfinished}
            )
            self._mid_json = unfinished or not more


class VectorsResponse(_BudgetedResponse):
    """Sends the reply of a pooling route."""

    def __init__(
        self, reply: PendingVectors, engine: Engine, budget: OutputBudget, load_format: str | None
    ) -> None:
        super().__init__(reply.id, reply.collector, engine, budget, load_format)
        self._reply = reply

    async def _send_output(self, send: Send, account: OutputAccount) -> None:
        if body := await self._reply.whole_body():
            await self._send_json(send, body)


class ReplyResponse(_BudgetedResponse):
    """Sends a `PendingReply`, whole or as a stream."""

    def __init__(
        self,
        reply: PendingReply,
        engine: Engine,
        budget: OutputBudget,
        load_format: str | None = None,
    ) -> None:
        super().__init__(reply.writer.id, reply.generation, engine, budget, load_format)
        self._reply, self._generation, self._writer = reply, reply.generation, reply.writer

    async def _send_output(self, send: Send, account: OutputAccount) -> None:
        if self._writer.streams:
            await self._stream(send, account)
        elif results := await self._generation.result():
            body = await self._reply.encode_whole(results)
            _forget(results)
            await self._send_json(send, body)

    async def _send_within_budget(self, send: Send) -> None:
        try:
            await super()._send_within_budget(send)
        except EngineError:
            if self._begun and (held := self._writer.held_events()):
                await self._send_body(send, held, more=True)
            raise

    async def _send_error(
        self, error: Exception, scope: Scope, receive: Receive, send: Send
    ) -> None:
        if self._begun and not self._mid_json:
            events = self._writer.failing(Failure.of(error))
            await send({"type": "http.response.body", "body": events})
        else:
            await super()._send_error(error, scope, receive, send)

    async def _stream(self, send: Send, account: OutputAccount) -> None:
        """Sends the events. During a recovery the headers wait, so the status can still be 503."""
        writer = self._writer
        if self._engine.state == "ready":
            await self._begin_stream(send)
        sent_at = time.monotonic()
        async with aclosing(self._generation.stream(_KEEP_ALIVE_SECONDS)) as stream:
            async for deltas in stream:
                taken = account.held
                if not self._begun:
                    if not deltas and self._engine.state != "ready":
                        continue
                    await self._begin_stream(send)
                body = (
                    await self._reply.format(writer.events, deltas)
                    if deltas
                    else writer.keep_alive()
                )
                _forget(deltas)
                now = time.monotonic()
                # `--stream-interval` can hold tokens back for so long that a keep-alive is due.
                if body or now - sent_at >= _KEEP_ALIVE_SECONDS:
                    sent_at = now
                    await self._send_body(send, body or writer.keep_alive(), more=True)
                del body
                account.release(taken)
        if self._begun and not self._eviction:  # if it has not begun, the client has disconnected
            await self._send_body(send, writer.closing(), more=False)

    async def _begin_stream(self, send: Send) -> None:
        await self._begin(send, _STREAM_HEADERS)
        if opening := self._writer.opening():
            await self._send_body(send, opening, more=True)


async def watch_for_disconnect(receive: Receive, on_disconnect: Callable[[], None]) -> None:
    """Calls back when the client leaves. The request's body must have been read."""
    while (await receive())["type"] != "http.disconnect":
        pass
    on_disconnect()


def _forget(deltas: list[Delta]) -> None:
    """Frees output that has been formatted. Only a choice's first delta needs prompt logprobs."""
    while deltas:
        deltas.pop().choice.prompt_logprobs = None
