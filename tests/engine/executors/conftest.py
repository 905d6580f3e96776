import functools

import pytest

from tests.support import servers
from tests.support.audience import Audience
from tests.support.cluster import SMALL, Cluster


@pytest.fixture
def cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def local(tiny_model):
    """Return a function that gives the expected results of a layout, from local processes."""

    @functools.cache
    def run(*layout):
        with servers.serve(tiny_model, *SMALL, *layout, "--no-spare-workers") as server:
            return Audience(server).results()

    return run
