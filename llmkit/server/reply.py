"""Sends a reply over HTTP, whole or as server-sent events, and aborts it if the client leaves."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import aclosing

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from llmkit.engine.engine import Engine
from llmkit.errors import EngineError
from llmkit.frontend.generation import Delta
from llmkit.protocol.openai.errors import describe
from llmkit.protocol.openai.writer import PendingReply
from llmkit.server.errors import error_response

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # otherwise nginx buffers the events
]
_DONE = b"data: [DONE]\n\n"
_KEEP_ALIVE = b": keep-alive\n\n"  # a comment, which readers of server-sent events skip
_KEEP_ALIVE_SECONDS = 1.0

_encode = msgspec.json.encode


class ReplyResponse(Response):
    """Sends a `PendingReply`. It uses ASGI directly, because every streamed token passes here."""

    def __init__(self, reply: PendingReply, engine: Engine) -> None:
        super().__init__()
        self._reply, self._generation, self._writer = reply, reply.generation, reply.writer
        self._engine = engine
        self._begun = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._abort_on_disconnect(receive))
        try:
            if self._writer.request.stream:
                await self._stream(send)
            elif results := await self._generation.result():
                body = await self._reply.encode_whole(results)
                await Response(body, media_type="application/json")(scope, receive, send)
        except EngineError as error:
            if self._begun:
                events = b"".join(map(_event, [*self._writer.held_chunks(), describe(error)]))
                await send({"type": "http.response.body", "body": events + _DONE})
            else:
                await error_response(error)(scope, receive, send)
        finally:
            watcher.cancel()
            self._generation.abort()

    async def _abort_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._generation.abort()

    async def _stream(self, send: Send) -> None:
        """Sends the events. During a recovery the headers wait, so the status can still be 503."""
        if self._engine.state == "ready":
            await self._begin(send)
        sent_at = time.monotonic()
        async with aclosing(self._generation.stream(_KEEP_ALIVE_SECONDS)) as stream:
            async for deltas in stream:
                if not self._begun:
                    if not deltas and self._engine.state != "ready":
                        continue
                    await self._begin(send)
                body = await self._reply.format(self._events, deltas) if deltas else _KEEP_ALIVE
                now = time.monotonic()
                # `--stream-interval` can hold tokens back for so long that a keep-alive is due.
                if body or now - sent_at >= _KEEP_ALIVE_SECONDS:
                    body, sent_at = body or _KEEP_ALIVE, now
                    await send({"type": "http.response.body", "body": body, "more_body": True})
        if self._begun:  # if not, the client has disconnected
            usage = self._writer.usage_chunk()
            ending = _event(usage) if usage else b""
            await send({"type": "http.response.body", "body": ending + _DONE})

    async def _begin(self, send: Send) -> None:
        self._begun = True
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})

    def _events(self, deltas: Sequence[Delta]) -> bytes:
        return b"".join([_event(chunk) for delta in deltas for chunk in self._writer.chunks(delta)])


def _event(payload: object) -> bytes:
    return b"data: %b\n\n" % _encode(payload)
