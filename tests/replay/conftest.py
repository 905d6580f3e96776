import json
import logging
import subprocess
import sys

import pytest

from llmkit.cli import main
from tests.support.crashes import FAULTY_TOKEN, record_dump


@pytest.fixture
def replay():
    """Runs `llmkit replay`. With --json, the result has the parsed output as `data`."""

    def run(*arguments):
        command = [sys.executable, "-m", "llmkit", "replay", *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True)
        assert "Traceback" not in result.stderr, result.stderr
        result.data = json.loads(result.stdout) if "--json" in arguments and result.stdout else None
        return result

    return run


@pytest.fixture
def replay_here(capsys):
    """Runs `llmkit replay` in this process, which saves half a second."""

    def run(*arguments):
        capsys.readouterr()
        status = main(["replay", *map(str, arguments)])
        result = subprocess.CompletedProcess(arguments, status, *capsys.readouterr())
        result.data = json.loads(result.stdout) if "--json" in arguments and result.stdout else None
        return result

    logger = logging.getLogger("llmkit")
    level = logger.level
    yield run
    logger.setLevel(level)


@pytest.fixture
def refusal(replay_here):
    """The one line with which `llmkit replay` refuses its arguments."""

    def run(*arguments):
        result = replay_here(*arguments)
        assert (result.returncode, result.stdout) == (2, "")
        assert result.stderr.startswith("llmkit: error: ") and result.stderr.count("\n") == 1
        return result.stderr

    return run


@pytest.fixture(scope="session")
def segfault_dump(tiny_model, tmp_path_factory):
    """A batch of 32, in which one request's token crashed the worker."""
    fault = f"segfault:token={FAULTY_TOKEN},layer=1"
    return record_dump(tiny_model, tmp_path_factory.mktemp("dumps"), inject_fault=fault)
