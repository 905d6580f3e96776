"""A worker's blocking end of a socket to the host."""

import contextlib
import os
import select
import socket
import threading
from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar

from llmkit.engine.wire import MessageDecoder, frame, receive_frame, receive_into

T = TypeVar("T")

_PIECE_BYTES = 2**24


class Channel(Generic[T]):
    """Exchanges messages with the host. If the socket closes, the worker process exits."""

    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        # select() accepts only low descriptors, and a busy host may have passed a high one. The
        # duplicate gets the lowest free number.
        self._connection = connection.dup()
        self._connection.setblocking(True)
        self._decode: MessageDecoder[T] = MessageDecoder(incoming)
        self._sending = threading.Lock()

    def has_message(self, *, within: float) -> bool:
        return bool(select.select([self._connection], [], [], within)[0])

    def receive(self) -> T:
        try:
            return self._decode(receive_frame(self._connection))
        except ConnectionError:
            os._exit(0)

    def receive_bytes(self, size: int, on_progress: Callable[[], None]) -> bytearray:
        """Read the bytes that follow a message."""
        room = memoryview(data := bytearray(size))
        try:
            for start in range(0, size, _PIECE_BYTES):
                receive_into(self._connection, room[start : start + _PIECE_BYTES])
                on_progress()
        except ConnectionError:
            os._exit(0)
        return data

    def discard_until_closed(self) -> NoReturn:
        with contextlib.suppress(ConnectionError):
            while self._connection.recv(2**16):
                pass
        os._exit(0)

    def send(self, message: object) -> None:
        try:
            with self._sending:
                self._connection.sendall(frame(message))
        except ConnectionError:
            os._exit(0)
