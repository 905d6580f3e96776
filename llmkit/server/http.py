"""Runs uvicorn inside a loop that something else owns."""

import asyncio
import logging
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing

import uvicorn
from starlette.types import ASGIApp
from uvicorn.config import LOG_LEVELS

from llmkit.config.server import ServerSetup
from llmkit.server import port
from llmkit.server.collector import Collector
from llmkit.server.connection import Connection
from llmkit.server.listener import Listener
from llmkit.server.logs import AccessFilter
from llmkit.server.pacing import Pacer

_SECONDS_TO_FLUSH = 3  # for replies to reach slow readers at shutdown


@asynccontextmanager
async def serving(
    app: ASGIApp, sock: socket.socket, tls: ssl.SSLContext | None, config: ServerSetup
) -> AsyncIterator[Callable[[], Awaitable[None]]]:
    """Yields a function that waits for the replies that are open when it is called.

    Skips uvicorn's main loop, which takes over signals and wakes ten times a second.
    """
    settings = uvicorn.Config(
        app,
        http="httptools",
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        access_log=not config.logs.disable_uvicorn_access_log,
        timeout_graceful_shutdown=_SECONDS_TO_FLUSH,
    )
    settings.load()
    # Only now, or at the level trace uvicorn would add a layer that logs queries, keys and all.
    for name in ("uvicorn.error", "uvicorn.access"):
        logging.getLogger(name).setLevel(LOG_LEVELS[config.logs.uvicorn_log_level])
    logging.getLogger("uvicorn.access").addFilter(AccessFilter(config))
    server = uvicorn.Server(settings)
    server.lifespan = settings.lifespan_class(settings)
    await server.startup(sockets=[])
    state, pacer, timeout = server.server_state, Pacer(), config.http.client_timeout
    collector = Collector()

    def connect() -> Connection:
        return Connection(
            settings, state, {}, pacer=pacer, collector=collector, client_timeout=timeout
        )

    async def flush() -> None:
        if replies := set(state.tasks):
            await asyncio.wait(replies)

    port.listen(sock)
    most = port.most_connections()
    listener = Listener(
        sock, connect, state.connections, most=most, tls=tls, handshake_timeout=timeout
    )
    try:
        with closing(listener):
            yield flush
    finally:
        await server.shutdown(sockets=[sock])
