import asyncio
import functools
import inspect
import logging
import time

import pytest

from tests.support.redis import RedisServer
from tests.support.virtual_time import SkippingClock


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Each async test has a loop of its own."""
    if inspect.iscoroutinefunction(test := pyfuncitem.obj):
        pyfuncitem.obj = functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


@pytest.fixture
def warnings(caplog):
    """A function that returns the warnings so far.

    The test fails if anything is logged at a higher level, such as a callback's exception.
    """
    yield lambda: [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]
    assert not [r for r in caplog.get_records("call") if r.levelno > logging.WARNING]


@pytest.fixture
def server(tmp_path):
    with RedisServer(tmp_path / "redis") as running:
        yield running


@pytest.fixture
def clock(monkeypatch):
    clock = SkippingClock()
    monkeypatch.setattr(time, "monotonic", clock.monotonic)
    return clock
