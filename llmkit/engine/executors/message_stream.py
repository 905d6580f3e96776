"""Length-prefixed messages on a socket, for the event loop."""

import asyncio
import socket
from collections.abc import Callable
from typing import Any

from llmkit.engine.wire import FRAME_HEADER, MessageDecoder


class MessageStream(asyncio.Protocol):
    """Calls back with each whole message. Writing never blocks, even if the worker is stuck.

    An exception from decoding or handling a message goes to `on_error`. Without one, the event
    loop logs it and closes the stream.
    """

    def __init__(
        self,
        incoming: Any,
        on_message: Callable[[Any], None],
        on_error: Callable[[Exception], None] | None = None,
    ) -> None:
        self._decode: MessageDecoder[Any] = MessageDecoder(incoming)
        self._on_message, self._on_error = on_message, on_error
        self._buffer = bytearray()
        self._transport: asyncio.Transport | None = None
        self.closed = asyncio.get_running_loop().create_future()  # done after the last message

    async def connect(self, connection: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        is_local = connection.family == socket.AF_UNIX
        create = loop.create_unix_connection if is_local else loop.create_connection
        self._transport, _ = await create(lambda: self, sock=connection)

    def close(self, connection: socket.socket) -> None:
        if self._transport:
            self._transport.abort()
        else:
            connection.close()

    def send(self, frame: bytes) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(frame)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set_result(None)

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= FRAME_HEADER.size:
            end = FRAME_HEADER.size + FRAME_HEADER.unpack_from(buffer)[0]
            if len(buffer) < end:
                return
            body = buffer[FRAME_HEADER.size : end]
            del buffer[:end]
            try:
                self._on_message(self._decode(body))
            except Exception as error:
                if not self._on_error:
                    raise
                self._on_error(error)
