import functools

import pytest

from tests.support.families import build_family


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    return functools.cache(lambda name: build_family(tmp_path_factory.mktemp(name), name))
