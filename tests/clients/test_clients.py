"""The newest releases of real clients each call a tool or embed texts, through a worker's crash.

`make test-clients` runs these. It needs root, for network namespaces, and npm.
"""

import sys

import pytest

from tests.clients.embedders import EMBEDDERS
from tests.clients.libraries import CLIENTS
from tests.support.encoders import build_embedder
from tests.support.installs import ROOT, UV, run

pytestmark = [pytest.mark.clients, pytest.mark.full]

LIBRARIES = [
    *("openai", "anthropic", "openai-agents", "pydantic-ai-slim[openai,anthropic]"),
    *("langchain", "langchain-openai", "langchain-anthropic"),
    "llama-index-embeddings-openai-like",
]
PROGRAMS = {"codex": "@openai/codex", "claude": "@anthropic-ai/claude-code"}


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    home = tmp_path_factory.mktemp("libraries")
    run(*UV, "venv", "--python", sys.executable, home, cwd=home)
    run(*UV, "pip", "install", "--python", home, *LIBRARIES, cwd=home)
    installed = run(*UV, "pip", "freeze", "--python", home, cwd=home).split()
    shown = ("openai", "anthropic", "lang", "llama", "pyd")
    print(*(each for each in installed if each.startswith(shown)))
    return home / "bin" / "python"


def run_session(*arguments):
    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    print(run(*isolated, sys.executable, "-m", "tests.clients.session", *arguments, cwd=ROOT))


@pytest.mark.parametrize("mode", ["whole", "streamed"])
@pytest.mark.parametrize("client", CLIENTS)
def test_a_library(tiny_model, tmp_path, python, client, mode):
    run_session(tiny_model, tmp_path, python, client, mode)


@pytest.mark.parametrize("client", EMBEDDERS)
def test_a_library_embeds(tmp_path, python, client):
    run_session(build_embedder(tmp_path / "model"), tmp_path, python, client, "embed")


@pytest.mark.parametrize("client", PROGRAMS)
def test_ten_turns_of_a_command_line_come_from_the_prefix_cache(tiny_model, tmp_path, client):
    run("npm", "install", "--prefix", tmp_path, PROGRAMS[client], cwd=tmp_path)
    program = tmp_path / "node_modules" / ".bin" / client
    print(run("npm", "list", cwd=tmp_path))
    run_session(tiny_model, tmp_path, program, client)
