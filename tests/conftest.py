"""Fixtures and settings for every test."""

import functools
import logging
import os
import sys

import pytest
from hypothesis import settings

from llmkit.checkpoint.download import fetch_model
from llmkit.config.engine import ModelConfig
from tests.support.checkpoints import REAL_MODEL, build_checkpoint
from tests.support.environment import reset_inherited_state
from tests.support.rig import JOBS, Rig
from tests.support.vision import build_vision_model

# The same examples on every run, and no failure for being slow on a busy machine.
settings.register_profile("llmkit", derandomize=True, deadline=None, database=None)
settings.load_profile("llmkit")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run on a GPU the tests that can use one")


def pytest_configure(config):
    reset_inherited_state()
    # PyTorch's threads would spin for the core that another test is using.
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
    if not config.getoption("--gpu"):
        os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not item.config.getoption("--gpu"):
        pytest.skip("needs a GPU: make gpu-check")


@pytest.fixture(scope="session", autouse=True)
def _private_dump_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def _same_random_tensors():
    """A test draws the same tensors on every run, whichever tests ran before it."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
def _logging_as_it_was():
    """A command that runs in this process configures logging, which no later test may inherit."""
    loggers = [logging.root, logging.getLogger("llmkit")]
    levels, handlers = [logger.level for logger in loggers], logging.root.handlers[:]
    yield
    for logger, level in zip(loggers, levels, strict=True):
        logger.setLevel(level)
    for handler in logging.root.handlers[:]:
        if handler not in handlers and type(handler).__module__.startswith("llmkit"):
            logging.root.removeHandler(handler)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a random two-layer Llama. It is shared: copy it before changing it."""
    return build_checkpoint(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def undisturbed(tiny_model):
    """What JOBS give on so many ranks when nothing fails."""

    @functools.cache
    def run(ranks=1):
        with Rig(tiny_model, tensor_parallel_size=ranks, spare_workers=False) as rig:
            contents = rig.run(JOBS)
            assert not rig.new_incidents()
        assert [len(content) for content in contents] == [params.max_tokens for _, params in JOBS]
        return contents

    return run


@pytest.fixture(scope="session")
def real_model():
    """The hub id of a trained model, whose files are in the cache."""
    fetch_model(ModelConfig(model=REAL_MODEL), weights=True)
    return REAL_MODEL


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """Gives the folder of a tiny model of `VISION_MODELS`."""
    return functools.cache(lambda name: build_vision_model(tmp_path_factory.mktemp(name), name))
