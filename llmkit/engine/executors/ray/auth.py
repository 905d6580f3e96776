"""TCP connections that only the holder of a one-time token can make."""

import asyncio
import contextlib
import math
import secrets
import socket

import msgspec

_TOKEN_BYTES = 32
_MOST_CALLERS = 64  # that have yet to show a token; the oldest makes way
_KEEPALIVE_SECONDS = 30  # keeps a firewall from forgetting an idle connection
_LONGEST_PATIENCE = 86_400


class AuthToken(msgspec.Struct, frozen=True, kw_only=True):
    address: str
    port: int
    token: bytes

    def __repr__(self) -> str:
        return f"Ticket({self.address}, {self.port})"


class AuthListener:
    """Listens on one address until it has admitted one connection."""

    def __init__(self, address: str) -> None:
        self._listener = socket.create_server((address, 0), family=_family(address))
        self._listener.setblocking(False)
        port = self._listener.getsockname()[1]
        self.ticket = AuthToken(address=address, port=port, token=secrets.token_bytes(_TOKEN_BYTES))

    async def admit(self) -> socket.socket:
        admitted: asyncio.Future[socket.socket] = asyncio.get_running_loop().create_future()
        accepting = asyncio.create_task(self._accept(admitted))
        try:
            either: list[asyncio.Future[socket.socket]] = [admitted, accepting]
            done, _ = await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result()
        finally:
            accepting.cancel()
            await asyncio.wait([accepting])
            self._listener.close()

    async def _accept(self, admitted: asyncio.Future[socket.socket]) -> socket.socket:
        """Callers are heard side by side, so that a silent one holds up no other."""
        callers: list[asyncio.Task[None]] = []
        try:
            while True:
                with contextlib.suppress(ConnectionError):
                    caller, _ = await asyncio.get_running_loop().sock_accept(self._listener)
                    callers.append(asyncio.create_task(self._hear(caller, admitted)))
                    await asyncio.sleep(0)  # a task that never began would not close its socket
                callers = [task for task in callers if not task.done()]
                if len(callers) > _MOST_CALLERS:
                    callers.pop(0).cancel()
        finally:
            for task in callers:
                task.cancel()

    async def _hear(self, caller: socket.socket, admitted: asyncio.Future[socket.socket]) -> None:
        loop, shown = asyncio.get_running_loop(), b""
        with caller, contextlib.suppress(OSError):
            while len(shown) < _TOKEN_BYTES:
                if not (more := await loop.sock_recv(caller, _TOKEN_BYTES - len(shown))):
                    return
                shown += more
            if secrets.compare_digest(shown, self.ticket.token) and not admitted.done():
                _tune(caller)
                admitted.set_result(socket.socket(fileno=caller.detach()))


async def enter(ticket: AuthToken) -> socket.socket:
    """Raises OSError. It has no time limit of its own."""
    loop, connection = asyncio.get_running_loop(), socket.socket(_family(ticket.address))
    try:
        connection.setblocking(False)
        _tune(connection)
        await loop.sock_connect(connection, (ticket.address, ticket.port))
        await loop.sock_sendall(connection, ticket.token)
    except BaseException:
        connection.close()
        raise
    return connection


def break_when_cut(connection: socket.socket, patience: float) -> None:
    """Have the kernel end it once the peer's kernel is silent. A paused peer is not cut off."""
    milliseconds = math.ceil(1000 * min(patience, _LONGEST_PATIENCE))
    _set(connection, TCP_KEEPIDLE=1, TCP_KEEPINTVL=1, TCP_USER_TIMEOUT=milliseconds)


def _tune(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    _set(connection, TCP_NODELAY=1, TCP_KEEPIDLE=_KEEPALIVE_SECONDS)


def _set(connection: socket.socket, **options: int) -> None:
    for name, value in options.items():
        if hasattr(socket, name):  # macOS lacks some, and Ray has only one node there
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
