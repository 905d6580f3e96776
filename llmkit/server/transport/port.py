"""Binds the server's port before the model loads, and listens only once the server is ready."""

import errno
import resource
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from llmkit.errors import ConfigError
from llmkit.server.limits import MAX_CONNECTIONS

_BACKLOG = 4096
_SPARE_FILES = 256  # for workers, weights and dumps, which a recovery needs during a burst too

_REMEDIES = {
    errno.EADDRINUSE: "Stop what is using it, or pick another with --port.",
    errno.EACCES: "Pick a --port of 1024 or above.",
}


def claim(host: str, port: int) -> socket.socket:
    """Returns a bound socket. It refuses connections until `listen`, as orchestrators expect."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        # Where a name has both kinds, as localhost does, more clients try IPv4.
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        sock = socket.socket(family, socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise _explain(error, host, port) from None
    try:
        # Two sockets that both reuse an address can both bind it, so reuse only if there is need:
        # the closed connections of an earlier server hold the port for a minute.
        try:
            sock.bind(address)
        except OSError:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
            sock.bind(address)
    except OSError as error:
        sock.close()
        raise _explain(error, host, port) from None
    return sock


@contextmanager
def claim_path(path: str) -> Iterator[socket.socket]:
    """Like `claim`, but for a Unix socket, whose file is removed at the end."""
    with socket.socket(socket.AF_UNIX) as sock:
        try:
            if _is_abandoned(path):
                Path(path).unlink()
            sock.bind(path)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise ConfigError(f"Cannot listen on {path!r}: {reason}. Pick another --uds.") from None
        try:
            yield sock
        finally:
            Path(path).unlink(missing_ok=True)


def _is_abandoned(path: str) -> bool:
    """Whether a socket file has no socket bound to it.

    The test uses a datagram socket. A stream socket would also be refused by a server that has
    bound the path and is still loading.
    """
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return Path(path).is_socket() and probe.connect_ex(path) == errno.ECONNREFUSED


def listen(sock: socket.socket) -> None:
    if sock.family == socket.AF_UNIX:
        sock.listen(_BACKLOG)
        return
    try:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # connections inherit it
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)  # for the next server's sake
        sock.listen(_BACKLOG)
    except OSError as error:
        raise _explain(error, *sock.getsockname()[:2]) from None


def url_of(sock: socket.socket, scheme: str = "http") -> str:
    if sock.family == socket.AF_UNIX:
        return f"unix:{sock.getsockname()}"
    host, port = sock.getsockname()[:2]
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def raise_file_limit() -> None:
    """Raises the limit on open files, usually 1,024, because each connection needs one."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_CONNECTIONS + _SPARE_FILES
    if max_connections() < MAX_CONNECTIONS:
        soft = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def max_connections() -> int:
    """Returns how many connections the limit on open files leaves room for."""
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return MAX_CONNECTIONS
    return min(max(soft - _SPARE_FILES, soft // 2), MAX_CONNECTIONS)


def _explain(error: OSError | UnicodeError, host: str, port: int) -> ConfigError:
    code, reason = (error.errno, error.strerror) if isinstance(error, OSError) else (0, error)
    remedy = _REMEDIES.get(code or 0, "Give --host an address of this machine.")
    return ConfigError(f"Cannot listen on port {port} of {host!r}: {reason}. {remedy}")
