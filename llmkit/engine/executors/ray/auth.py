"""TCP connections that only the holder of a one-time token can make.

Steps use plain sockets, because a Ray call would pickle each one and relay it through the driver
and the actor. Ray's own token protects only Ray's ports, so these need their own.
"""

import asyncio
import contextlib
import math
import secrets
import socket

import msgspec

_TOKEN_BYTES = 32
_MAX_UNCHECKED = 64  # connections that have not sent a token yet; above this, the oldest is closed
_KEEPALIVE_SECONDS = 30  # keeps a firewall from forgetting an idle connection
_MAX_PEER_TIMEOUT = 86_400


class AuthToken(msgspec.Struct, frozen=True, kw_only=True):
    """The address and port of an `AuthListener`, and the one-time secret that it accepts."""

    address: str
    port: int
    token: bytes

    def __repr__(self) -> str:
        return f"AuthToken({self.address}, {self.port})"


class AuthListener:
    """Listens on one address until it has accepted one connection."""

    def __init__(self, address: str) -> None:
        self._listener = socket.create_server((address, 0), family=_family(address))
        self._listener.setblocking(False)
        port = self._listener.getsockname()[1]
        self.auth_token = AuthToken(
            address=address, port=port, token=secrets.token_bytes(_TOKEN_BYTES)
        )

    async def accept(self) -> socket.socket:
        """Return the first connection that sends the right token, and stop listening."""
        accepted: asyncio.Future[socket.socket] = asyncio.get_running_loop().create_future()
        accepting = asyncio.create_task(self._accept_all(accepted))
        try:
            either: list[asyncio.Future[socket.socket]] = [accepted, accepting]
            done, _ = await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result()
        finally:
            accepting.cancel()
            await asyncio.wait([accepting])
            self._listener.close()

    async def _accept_all(self, accepted: asyncio.Future[socket.socket]) -> socket.socket:
        """Accept connections and check them concurrently, so that a silent one delays no other."""
        checks: list[asyncio.Task[None]] = []
        try:
            while True:
                with contextlib.suppress(ConnectionError):
                    peer, _ = await asyncio.get_running_loop().sock_accept(self._listener)
                    checks.append(asyncio.create_task(self._check_token(peer, accepted)))
                    # Let the task start, since one that is cancelled before it starts would not
                    # close its socket.
                    await asyncio.sleep(0)
                checks = [task for task in checks if not task.done()]
                if len(checks) > _MAX_UNCHECKED:
                    checks.pop(0).cancel()
        finally:
            for task in checks:
                task.cancel()

    async def _check_token(
        self, peer: socket.socket, accepted: asyncio.Future[socket.socket]
    ) -> None:
        loop, received = asyncio.get_running_loop(), b""
        with peer, contextlib.suppress(OSError):
            while len(received) < _TOKEN_BYTES:
                if not (more := await loop.sock_recv(peer, _TOKEN_BYTES - len(received))):
                    return
                received += more
            if secrets.compare_digest(received, self.auth_token.token) and not accepted.done():
                _set_default_options(peer)
                accepted.set_result(socket.socket(fileno=peer.detach()))


async def connect_with_token(auth_token: AuthToken) -> socket.socket:
    """Connect to an `AuthListener` and send its token. Raises `OSError`, and has no timeout."""
    loop, connection = asyncio.get_running_loop(), socket.socket(_family(auth_token.address))
    try:
        connection.setblocking(False)
        _set_default_options(connection)
        await loop.sock_connect(connection, (auth_token.address, auth_token.port))
        await loop.sock_sendall(connection, auth_token.token)
    except BaseException:
        connection.close()
        raise
    return connection


def set_peer_timeout(connection: socket.socket, peer_timeout: float) -> None:
    """Make the kernel close the connection once the peer's machine stops answering.

    A peer process that is only paused stays connected, because its kernel still answers.
    """
    milliseconds = math.ceil(1000 * min(peer_timeout, _MAX_PEER_TIMEOUT))
    _set_tcp_options(connection, TCP_KEEPIDLE=1, TCP_KEEPINTVL=1, TCP_USER_TIMEOUT=milliseconds)


def _set_default_options(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    _set_tcp_options(connection, TCP_NODELAY=1, TCP_KEEPIDLE=_KEEPALIVE_SECONDS)


def _set_tcp_options(connection: socket.socket, **options: int) -> None:
    for name, value in options.items():
        if hasattr(socket, name):  # macOS lacks some, and Ray has only one node there
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
