"""Accepts connections, and lets health probes skip the queue during a burst.

uvloop's own server accepts one connection in each turn of the loop, in order, so a probe would wait
until every earlier connection was set up. Accepting is cheap, so this module accepts them all at
once, and paces the rest of the setup.
"""

import asyncio
import contextlib
import functools
import logging
import socket
import ssl
from collections.abc import Callable, Sized

from llmkit.server.transport.pacing import Pacer, is_probe

logger = logging.getLogger(__name__)

_ACCEPTS_PER_TURN = 1024
_SECONDS_TO_PAUSE = 0.1
_SECONDS_BETWEEN_WARNINGS = 60


class Listener:
    """Accepts up to `max_connections` connections on a listening socket."""

    def __init__(
        self,
        sock: socket.socket,
        make_protocol: Callable[[], asyncio.Protocol],
        connections: Sized,
        *,
        max_connections: int,
        tls: ssl.SSLContext | None,
        handshake_timeout: float,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._sock, self._make_protocol = sock, make_protocol
        self._connections, self._max_connections = connections, max_connections
        self._tls, self._handshake_timeout = tls, handshake_timeout if tls else None
        self._pacer = Pacer()
        self._waiting: set[socket.socket] = set()
        self._opening: set[asyncio.Task[None]] = set()
        self._resuming: asyncio.TimerHandle | None = None
        self._next_warning = 0.0
        sock.setblocking(False)
        self._resume()

    def close(self) -> None:
        self._loop.remove_reader(self._sock.fileno())
        if self._resuming:
            self._resuming.cancel()
        while self._waiting:
            with self._waiting.pop() as client:
                self._loop.remove_reader(client.fileno())
        for task in self._opening:
            task.cancel()

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            if (
                len(self._waiting) + len(self._opening) + len(self._connections)
                >= self._max_connections
            ):
                return self._pause(f"{self._max_connections} connections are open")
            try:
                client, _ = self._sock.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return None
            except OSError as error:
                return self._pause(str(error))
            self._waiting.add(client)
            self._pacer.run(functools.partial(self._open, client))
            if client in self._waiting and not self._tls:
                self._look_for_probe(client)
        return None

    def _look_for_probe(self, client: socket.socket, watched: bool = False) -> None:
        if watched:
            self._loop.remove_reader(client.fileno())
        try:
            if is_probe(client.recv(256, socket.MSG_PEEK | socket.MSG_DONTWAIT)):
                self._open(client)
        except BlockingIOError:
            self._loop.add_reader(client.fileno(), self._look_for_probe, client, True)
        except OSError:
            pass  # the client has left, as its transport will find

    def _open(self, client: socket.socket) -> None:
        if client in self._waiting:
            self._waiting.remove(client)
            self._loop.remove_reader(client.fileno())
            task = self._loop.create_task(self._hand_over(client))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)

    async def _hand_over(self, client: socket.socket) -> None:
        with contextlib.suppress(OSError):  # a failed handshake, after which it is closed
            await self._loop.connect_accepted_socket(
                self._make_protocol,
                client,
                ssl=self._tls,
                ssl_handshake_timeout=self._handshake_timeout,
            )

    def _pause(self, reason: str) -> None:
        if self._loop.time() >= self._next_warning:
            self._next_warning = self._loop.time() + _SECONDS_BETWEEN_WARNINGS
            logger.warning("New connections must wait: %s.", reason)
        self._loop.remove_reader(self._sock.fileno())
        self._resuming = self._loop.call_later(_SECONDS_TO_PAUSE, self._resume)

    def _resume(self) -> None:
        self._loop.add_reader(self._sock.fileno(), self._accept)
