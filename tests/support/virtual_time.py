"""An event loop whose clock moves only when every task is waiting, and then to the next timer.

Code takes no time on it, so a test can assert times exactly, however busy the machine is. Every
party must run on the loop: the clock does not wait for a thread or for another process.
"""

import asyncio
import errno
import selectors
import socket
import time
from contextlib import contextmanager
from unittest.mock import patch

_START = 1000.0  # not 0, so that a test fails if it confuses a clock reading with a duration
_LONGEST_RUN = 3600.0


class _Selector(selectors.DefaultSelector):
    def __init__(self, advance):
        super().__init__()
        self._advance = advance

    def select(self, timeout=None):
        events = super().select(None if timeout is None else 0)
        if timeout and not events:
            self._advance(timeout + 1e-9)  # so that rounding never makes a timer early
        return events


class VirtualLoop(asyncio.SelectorEventLoop):
    """An event loop on virtual time, whose clients reach only its own servers.

    They connect over socket pairs, which deliver within the call that sends. TCP may deliver later,
    even on loopback, and the clock would have moved on by then.
    """

    def __init__(self):
        self._now = _START
        self._listeners = {}
        super().__init__(_Selector(self.advance))

    def time(self):
        return self._now

    def advance(self, seconds):
        """Called from a task or a callback, this acts like a pause of the whole process."""
        self._now += seconds
        if self._now - seconds < _START + _LONGEST_RUN <= self._now:
            raise TimeoutError("The test is still waiting after an hour of virtual time.")

    async def create_server(self, protocol_factory, *args, **options):
        server = await super().create_server(protocol_factory, *args, **options)
        self._listeners[server.sockets[0].getsockname()[1]] = server, protocol_factory
        return server

    async def create_connection(self, protocol_factory, host=None, port=None, **options):
        if port is None:
            return await super().create_connection(protocol_factory, **options)
        server, server_protocol = self._listeners.get(port, (None, None))
        if not (server and server.is_serving()):
            raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
        ours, theirs = socket.socketpair()
        await self.connect_accepted_socket(server_protocol, theirs)
        return await super().create_connection(protocol_factory, sock=ours)


class SkippingClock:
    """Real time plus skips, for code that uses threads. Put `monotonic` in place of the real one.

    A test sets timeouts that no busy machine reaches, and skips past them when it wants one.
    """

    def __init__(self):
        self._real, self._skipped = time.monotonic, 0.0

    def monotonic(self):
        return self._real() + self._skipped

    async def skip_until(self, condition):
        """Skip ahead until `condition()` holds.

        Use it only while the work that should time out cannot finish.
        """
        for _ in range(100_000):
            if condition():
                return
            self._skipped += 1
            await asyncio.sleep(0.001)
        raise AssertionError("No timeout had the effect that was awaited.")


@contextmanager
def virtual_time():
    """Yields a VirtualLoop, and makes `time.monotonic()` read its clock."""
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        loop = runner.get_loop()
        with patch.object(time, "monotonic", loop.time):
            yield loop
