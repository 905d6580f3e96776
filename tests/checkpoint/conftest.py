import shutil
import time

import pytest
from huggingface_hub import constants

from tests.checkpoint.fake_hub import FakeHub
from tests.support.checkpoints import build_checkpoint


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def folder(tiny_model, tmp_path):
    """A checkpoint that a test may change."""
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.fixture(scope="session")
def sharded_model(tmp_path_factory):
    return build_checkpoint(tmp_path_factory.mktemp("sharded-llama"), shard=True)


@pytest.fixture
def sharded(sharded_model, tmp_path):
    return shutil.copytree(sharded_model, tmp_path / "sharded")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The client talks to an empty fake hub, and has an empty cache and no login."""
    server = FakeHub()
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-login"))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    sleep = time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: sleep(seconds / 1000))  # between retries
    yield server
    server.shutdown()
    server.server_close()
