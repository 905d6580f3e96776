import json
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pytest

from llmkit.bench.sweep.plan import plan_cells
from llmkit.bench.sweep.settings import merge_settings
from llmkit.cli import main
from llmkit.cli.bench.sweep import parse_bench_flags
from llmkit.util.redaction import Redactor

ROOT = Path(__file__).parents[3]


class Swept(NamedTuple):
    status: int
    out: str
    err: str
    folder: Path

    @property
    def summary(self):
        return pd.read_csv(self.folder / "summary.csv")

    def read(self, name):
        return json.loads((self.folder / name).read_text())


@pytest.fixture
def sweep(tmp_path, capsys, monkeypatch):
    """Runs the command. A busy machine makes the client lag, which is not what is tested here."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))

    def run(words, *more):
        folder = tmp_path / "out"
        usual = ["-o", folder, "--max-client-lag", "1e6", "--disable-tqdm"]
        status = main(["bench", "sweep", *map(str, (*words.split(), *more, *usual))])
        return Swept(status, *capsys.readouterr(), folder)

    return run


@pytest.fixture
def mock_command():
    return f"{shlex.quote(sys.executable)} -m tests.support.mock_server --port {{port}}"


@pytest.fixture
def plan(tmp_path):
    """The cells of some options, and of a sweep file's content if there is one."""

    def make(content=None, target=None, **flags):
        if content is not None:
            target = tmp_path / "sweep.yaml"
            target.write_bytes(content if isinstance(content, bytes) else content.encode())
        return plan_cells(
            merge_settings(target and str(target), flags, parse_bench_flags), Redactor()
        )

    return make
