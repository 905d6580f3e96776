"""Encodes messages for sockets and dumps: MessagePack, with arrays as little-endian bytes."""

import functools
import socket
import struct
from typing import Any, Generic, TypeVar, get_args

import msgspec
import numpy as np

T = TypeVar("T")

FRAME_HEADER = struct.Struct("<I")  # the length of the message that follows

encode = msgspec.msgpack.Encoder(enc_hook=np.ndarray.tobytes).encode


def frame(message: object) -> bytes:
    """Encode a message, and prefix it with its length."""
    body = encode(message)
    return FRAME_HEADER.pack(len(body)) + body


def receive_into(connection: socket.socket, room: memoryview) -> None:
    """Fill `room` from the socket. Raises ConnectionResetError if the socket closes first."""
    while room:
        if not (count := connection.recv_into(room, 0, socket.MSG_WAITALL)):
            raise ConnectionResetError
        room = room[count:]


def receive_frame(connection: socket.socket) -> bytearray:
    receive_into(connection, memoryview(header := bytearray(FRAME_HEADER.size)))
    receive_into(connection, memoryview(body := bytearray(*FRAME_HEADER.unpack(header))))
    return body


class MessageDecoder(Generic[T]):
    """Decodes messages of the type `kind`, including their NumPy arrays."""

    def __init__(self, kind: Any) -> None:
        self._decoder = msgspec.msgpack.Decoder(kind, dec_hook=_to_array)

    def __call__(self, body: bytes | bytearray) -> T:
        message: T = self._decoder.decode(body)
        return message


def _to_array(kind: Any, raw: bytes) -> object:
    return np.frombuffer(raw, _element_type(kind))


@functools.cache
def _element_type(kind: Any) -> np.dtype[Any]:
    """The little-endian dtype of an annotation such as `ndarray[Any, dtype[int32]]`."""
    _, dtype = get_args(kind)
    (scalar,) = get_args(dtype)
    element: np.dtype[Any] = np.dtype(scalar)
    return element.newbyteorder("<")
