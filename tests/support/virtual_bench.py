"""Runs the benchmark client and a mock server together on one event loop with virtual time.

All of the client's own code runs, but its reader processes become tasks.
"""

import asyncio
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import uvloop

from llmkit.bench.load.messages import MAX_LINE_BYTES
from llmkit.bench.load.reader import serve_orders
from tests.support.mock_server import Behaviour, MockServer
from tests.support.virtual_time import virtual_time


def exactly(seconds):
    """Equal to within the rounding of the request log, which keeps microseconds."""
    return pytest.approx(seconds, abs=2e-6, rel=0)


async def _start_reader(*command, **options):
    """Returns the part of `asyncio.subprocess.Process` that the pool uses."""
    assert command[-1] == "llmkit.bench.load.reader"
    orders, messages = asyncio.StreamReader(MAX_LINE_BYTES), asyncio.StreamReader(MAX_LINE_BYTES)
    task = asyncio.create_task(serve_orders(orders, messages.feed_data))
    task.add_done_callback(lambda _: messages.feed_eof())

    async def wait():
        await asyncio.wait([task])
        return 0 if task.cancelled() else task.result()  # which raises the reader's own error

    stdin = SimpleNamespace(write=orders.feed_data, close=orders.feed_eof, is_closing=task.done)
    return SimpleNamespace(stdin=stdin, stdout=messages, kill=task.cancel, wait=wait)


@contextmanager
def virtual_mock_server(cpu_share=0.0, **behaviour):
    """Like `mock_server`, and a benchmark that runs inside the block takes virtual time.

    The mock's `loop` is the VirtualLoop. Each reader seems to use `cpu_share` of a core.
    """
    with virtual_time() as loop, pytest.MonkeyPatch.context() as patch:
        run = loop.run_until_complete
        patch.setattr(uvloop, "run", run)
        patch.setattr(asyncio, "create_subprocess_exec", _start_reader)
        patch.setattr(time, "process_time", lambda: cpu_share * loop.time())
        # A sweep blocks between its runs.
        patch.setattr(time, "sleep", lambda seconds: run(asyncio.sleep(seconds)))
        server = MockServer(Behaviour(**behaviour))
        server.loop, serving = loop, loop.create_task(server.run())
        run(asyncio.sleep(1))  # the server listens by then
        try:
            yield server
        finally:
            server.died.set()
            run(serving)
