import logging

import pytest

from tests.support.redis import RedisServer


@pytest.fixture
def warnings(caplog):
    """Call it for the warnings so far. Nothing may be worse, such as a callback that raised."""
    yield lambda: [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]
    assert not [r for r in caplog.get_records("call") if r.levelno > logging.WARNING]


@pytest.fixture
def server(tmp_path):
    with RedisServer(tmp_path / "redis") as running:
        yield running
