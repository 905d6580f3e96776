"""Serves an ASGI application with uvicorn's HTTP protocol, in a loop that something else owns."""

import asyncio
import contextlib
import logging
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from llmkit.config.server import ServerSetup
from llmkit.server.logs import AccessLog, http_log_level
from llmkit.server.transport import port
from llmkit.server.transport.connection import Connection, Connections
from llmkit.server.transport.listener import Listener

_SECONDS_TO_FLUSH = 3  # for replies to reach slow readers at shutdown
_SECONDS_TO_POLL = 0.01


@contextlib.asynccontextmanager
async def serving(
    app: ASGIApp, sock: socket.socket, tls: ssl.SSLContext | None, config: ServerSetup
) -> AsyncIterator[Callable[[], Awaitable[None]]]:
    """Yields a function that waits for the replies that are open when it is called.

    `uvicorn.Server` is not used: it accepts connections in order and without a limit, takes over
    the signals, and wakes ten times a second.
    """
    timeout = config.http.client_timeout
    connections = Connections(app, AccessLog(config), timeout)
    make_http = _protocol_factory(connections)
    # Set the level last: at trace, uvicorn would add middleware that logs queries, and so keys.
    logging.getLogger("uvicorn.error").setLevel(http_log_level(config))
    port.listen(sock)
    listener = Listener(
        sock,
        lambda: Connection(make_http, connections),
        connections.open,
        max_connections=port.max_connections(),
        tls=tls,
        handshake_timeout=timeout,
    )
    try:
        with sock, contextlib.closing(listener):
            yield connections.flush
    finally:
        await _shut_down(connections)


def _protocol_factory(app: ASGIApp) -> Callable[[dict[str, Any]], asyncio.Protocol]:
    """The arguments are those that uvicorn gives to any protocol class in its `http` setting."""
    settings = uvicorn.Config(
        app,
        http="httptools",
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        access_log=False,
    )
    settings.load()
    shared = ServerState()
    return lambda state: HttpToolsProtocol(config=settings, server_state=shared, app_state=state)


async def _shut_down(connections: Connections) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_SECONDS_TO_FLUSH):
            await connections.flush()
            for connection in list(connections.open):
                connection.close()
            while connections.open:
                await asyncio.sleep(_SECONDS_TO_POLL)
    for connection in list(connections.open):
        connection.abort()
    await asyncio.sleep(_SECONDS_TO_POLL)  # lets their handlers see the disconnect
