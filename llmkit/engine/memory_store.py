"""Keeps workers' shared memory alive after they die, by holding its file descriptors.

The store runs in the process that starts the workers: the host, or a Ray agent. It never maps the
memory, so it needs neither torch nor CUDA. When that process ends, the system frees everything.
"""

import contextlib
import itertools
import os
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from llmkit.engine.wire import FRAME_HEADER, MessageDecoder, frame, receive_into

_MOST_DESCRIPTORS = 253  # Linux's limit for one message
_POLL_SECONDS = 0.02


class StoreKey(NamedTuple):
    """Workers that use the same key share the same memory."""

    kind: Literal["weights", "cache"]
    name: str


class StoreEntry(NamedTuple):
    """Some regions of shared memory, and what their creator recorded about them."""

    generation: int  # tells it from an earlier or later entry with the same key
    metadata: bytes
    descriptors: Sequence[int]


class _Request(msgspec.Struct):
    action: Literal["look", "claim", "put", "drop", "drop-all"]
    key: StoreKey | None = None
    generation: int = 0
    metadata: bytes = b""
    descriptors: int = 0


class _Reply(msgspec.Struct):
    generation: int = 0  # 0 if there is no entry
    metadata: bytes = b""
    is_claimed: bool = False  # another worker is creating the entry


class MemoryStore:
    """Holds the entries, and answers each worker on a thread of its own."""

    def __init__(self) -> None:
        self._entries: dict[StoreKey, StoreEntry] = {}
        self._claims: dict[StoreKey, socket.socket] = {}
        self._users: dict[StoreKey, set[int]] = {}  # the ranks that have asked for each key
        self._generations = itertools.count(1)
        self._lock = threading.Lock()
        self._is_closed = False

    @property
    def has_weights(self) -> bool:
        with self._lock:
            return any(key.kind == "weights" for key in self._entries)

    def serve(self, connection: socket.socket, user: int = 0) -> None:
        """Answer one worker until it ends. All workers of one rank have the same `user`."""
        arguments = (connection, user)
        threading.Thread(target=self._serve, args=arguments, name="store", daemon=True).start()

    def release(self, user: int) -> None:
        """Remove the entries that only this user needed, since it will have no more workers."""
        with self._lock:
            for key, users in self._users.items():
                users.discard(user)
                if not users and key in self._entries:
                    self._remove(key)

    def clear(self) -> None:
        with self._lock:
            for key in list(self._entries):
                self._remove(key)

    def close(self) -> None:
        self._is_closed = True
        self.clear()

    def _serve(self, connection: socket.socket, user: int) -> None:
        with connection, contextlib.suppress(OSError):
            while True:
                request, descriptors = _receive(connection, _Request)
                with self._lock:
                    reply, held = self._answer(connection, user, request, descriptors)
                    _send_header(connection, message := frame(reply), held)
                # The worker may have stopped, so the lock is not held while this can block.
                connection.sendall(message[FRAME_HEADER.size :])
        with self._lock:
            self._claims = {k: by for k, by in self._claims.items() if by is not connection}

    def _answer(
        self, worker: socket.socket, user: int, request: _Request, descriptors: list[int]
    ) -> tuple[_Reply, Sequence[int]]:
        if not request.key:  # drop-all
            for key in [key for key in self._entries if user in self._users[key]]:
                self._remove(key)
            return _Reply(), ()
        self._users.setdefault(request.key, set()).add(user)
        key, entry = request.key, self._entries.get(request.key)
        if request.action == "look":
            return _Reply(entry.generation if entry else 0), ()
        if request.action == "claim":
            if entry:
                return _Reply(entry.generation, entry.metadata), entry.descriptors
            return _Reply(is_claimed=self._claims.setdefault(key, worker) is not worker), ()
        if self._claims.get(key) is worker:
            del self._claims[key]
        if request.action == "drop":
            if entry and entry.generation == request.generation:
                self._remove(key)
            return _Reply(), ()
        # Some descriptors are missing if this process has reached its limit on open files.
        if entry or self._is_closed or len(descriptors) != request.descriptors:
            _close(descriptors)
            return _Reply(), ()
        self._entries[key] = StoreEntry(next(self._generations), request.metadata, descriptors)
        return _Reply(self._entries[key].generation), ()

    def _remove(self, key: StoreKey) -> None:
        _close(self._entries.pop(key).descriptors)


class StoreClient:
    """A worker's connection to the store."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection

    def has(self, key: StoreKey) -> bool:
        return bool(self._ask(_Request("look", key))[0].generation)

    def claim(self, key: StoreKey, on_wait: Callable[[], None]) -> StoreEntry | None:
        """Return the entry, whose descriptors the caller must close.

        If there is none, the caller must `put` or `drop` it. Other workers wait for that.
        """
        while True:
            reply, descriptors = self._ask(_Request("claim", key))
            if reply.generation:
                return StoreEntry(reply.generation, reply.metadata, descriptors)
            if not reply.is_claimed:
                return None
            on_wait()
            time.sleep(_POLL_SECONDS)

    def put(self, key: StoreKey, metadata: bytes, descriptors: Sequence[int]) -> int:
        """Add an entry and return its generation, or 0 if the store could not take it."""
        request = _Request("put", key, metadata=metadata, descriptors=len(descriptors))
        return self._ask(request, descriptors)[0].generation

    def drop(self, key: StoreKey, generation: int = 0) -> None:
        """Give up a claim, and remove the entry unless another worker has replaced it."""
        self._ask(_Request("drop", key, generation))

    def drop_all(self) -> None:
        """Remove every entry that this rank's workers have used."""
        self._ask(_Request("drop-all"))

    def _ask(self, request: _Request, descriptors: Sequence[int] = ()) -> tuple[_Reply, list[int]]:
        _send_header(self._connection, message := frame(request), descriptors)
        self._connection.sendall(message[FRAME_HEADER.size :])
        return _receive(self._connection, _Reply)


def _send_header(connection: socket.socket, message: bytes, descriptors: Sequence[int]) -> None:
    socket.send_fds(connection, [message[: FRAME_HEADER.size]], descriptors)


def _receive(connection: socket.socket, kind: type) -> tuple[Any, list[int]]:
    header, descriptors, _, _ = socket.recv_fds(connection, FRAME_HEADER.size, _MOST_DESCRIPTORS)
    try:
        if not header:
            raise ConnectionResetError
        receive_into(connection, memoryview(body := bytearray(*FRAME_HEADER.unpack(header))))
    except OSError:
        _close(descriptors)
        raise
    return MessageDecoder[Any](kind)(body), descriptors


def _close(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
