"""The Redis or Valkey tier's store, with one string for each entry: `llmkit:kv:<key in hex>`."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from llmkit.config.redis_url import address_of
from llmkit.config.tiers import TierPlan
from llmkit.engine.kv.tiers.entry import HEADER_BYTES, header_of, payload_of
from llmkit.engine.kv.tiers.shared import WRITE_TIMEOUTS
from llmkit.engine.kv.tiers.store import Entry, Unwritable

_PREFIX = b"llmkit:kv:"
_READ_BYTES = 2**20


class RedisStore:
    """A `KVStore` on a Redis or Valkey server."""

    def __init__(self, url: str, plan: TierPlan) -> None:
        self.title = f"The KV cache server {address_of(url)}"
        self._ttl = plan.remote_ttl
        self._pool: Any = redis.ConnectionPool.from_url(
            url,
            protocol=2,  # every server and proxy supports RESP2
            socket_connect_timeout=plan.timeout,
            # This only frees a blocked thread; `SharedTier` enforces the deadlines.
            socket_timeout=WRITE_TIMEOUTS * plan.timeout,
            socket_read_size=_READ_BYTES,
            retry=Retry(NoBackoff(), 0),
        )

    def bytes_held(self) -> None:
        return None

    def probe(self) -> None:
        self.has([b""])

    def read(self, keys: Sequence[bytes], size: int) -> Iterator[memoryview]:
        names = [_name(key) for key in keys]
        has_first, count = self._ask([("EXISTS", names[0]), ("EXISTS", *names)])
        if not has_first:
            return
        if count < len(keys):
            names = list(itertools.compress(names, itertools.takewhile(bool, self.has(keys))))
        if not names:
            return
        # Unlike GET, MGET treats a value of another type as absent, and does not fail on it.
        reads = [("MGET", name) for name in names]
        renewals = [("EXPIRE", name, self._ttl) for name in names if self._ttl]
        # A read-only Redis replica refuses the renewals, which does no harm.
        replies = self._exchange([*reads, *renewals])
        for key, (stored,) in zip(keys, _checked(replies[: len(names)]), strict=False):
            if stored is None:
                return
            yield payload_of(key, stored, size)

    def has(self, keys: Sequence[bytes]) -> list[bool]:
        return [bool(count) for count in self._ask([("EXISTS", _name(key)) for key in keys])]

    def touch(self, keys: Sequence[bytes]) -> list[bool]:
        commands = [
            ("EXPIRE", _name(key), self._ttl) if self._ttl else ("TOUCH", _name(key))
            for key in keys
        ]
        with _detect_unwritable():
            return [bool(count) for count in self._ask(commands)]

    def write(self, entries: Sequence[Entry]) -> Iterator[bytes]:
        with self._connection() as connection:
            for key, payload in entries:
                connection.send_packed_command(self._pack_set(key, payload))
            replies = _replies(connection, len(entries))
        yield from (key for (key, _), reply in zip(entries, replies, strict=True) if reply == b"OK")
        with _detect_unwritable():
            _checked(replies)

    def remove(self, keys: Sequence[bytes]) -> None:
        with _detect_unwritable():
            self._ask([("UNLINK", *map(_name, keys))])

    def clear(self, prefix: bytes) -> None:
        cursor = None
        with _detect_unwritable():
            while cursor != b"0":
                scan = ("SCAN", cursor or 0, "MATCH", _name(prefix) + b"*", "COUNT", 1000)
                ((cursor, names),) = self._ask([scan])
                if names:
                    self._ask([("UNLINK", *names)])

    def close(self) -> None:
        self._pool.disconnect()

    def _pack_set(self, key: bytes, payload: memoryview) -> list[bytes | memoryview]:
        """Encode a SET command without copying the payload.

        redis-py takes a value only as one buffer, so the header and payload would have to be
        joined.
        """
        name, ttl = _name(key), b"%d" % self._ttl
        head = b"*%d\r\n$3\r\nSET\r\n$%d\r\n%s\r\n" % (5 if self._ttl else 3, len(name), name)
        value = b"$%d\r\n%s" % (HEADER_BYTES + len(payload), header_of(key, payload))
        expiry = b"$2\r\nEX\r\n$%d\r\n%s\r\n" % (len(ttl), ttl) if self._ttl else b""
        return [head + value, payload, b"\r\n" + expiry]

    def _ask(self, commands: Sequence[tuple[object, ...]]) -> list[Any]:
        """Like `_exchange`, but raise the first error reply."""
        return _checked(self._exchange(commands))

    def _exchange(self, commands: Sequence[tuple[object, ...]]) -> list[Any]:
        """Send the commands in one round trip. An error reply is returned, and not raised."""
        with self._connection() as connection:
            connection.send_packed_command(connection.pack_commands(commands))
            return _replies(connection, len(commands))

    @contextlib.contextmanager
    def _connection(self) -> Iterator[Any]:
        try:
            connection = self._pool.get_connection()
        except redis.ResponseError as error:
            # Keep only the start of the message. A server without the AUTH command goes on to quote
            # the arguments, which include the password.
            cause = str(error).partition(",")[0]
            raise redis.ConnectionError(f"it refused the login ({cause})") from None
        try:
            yield connection
        except BaseException:
            connection.disconnect()  # otherwise the next caller would read this one's replies
            raise
        finally:
            self._pool.release(connection)


def _name(key: bytes) -> bytes:
    return _PREFIX + key.hex().encode()


def _replies(connection: Any, count: int) -> list[Any]:
    replies = []
    for _ in range(count):
        try:
            replies.append(connection.read_response())
        except redis.ResponseError as refusal:
            replies.append(refusal.with_traceback(None))
    return replies


def _checked(replies: Iterable[Any]) -> list[Any]:
    replies = list(replies)
    for reply in replies:
        if isinstance(reply, Exception):
            raise reply
    return replies


@contextlib.contextmanager
def _detect_unwritable() -> Iterator[None]:
    """Turn an error reply into `Unwritable`.

    A Redis server that is out of memory, or is a replica, refuses writes but still serves reads.
    """
    try:
        yield
    except redis.ResponseError as refusal:
        raise Unwritable(str(refusal).rstrip(".")) from None
