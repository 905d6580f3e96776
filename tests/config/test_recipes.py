"""The single-machine launch lines of vLLM's recipes pass `llmkit serve --dry-run`."""

import shlex
import shutil
from pathlib import Path
from unittest import mock

import pytest
import typer

from llmkit.cli.app import app
from tests.support.dry_run import serve_status

DATA = Path(__file__).with_name("data")
LINES = [
    line for line in (DATA / "recipes.txt").read_text().splitlines() if line and line[0] != "#"
]
# A line that has the key is refused, with an error that has the value.
REFUSALS = {
    "--tool-server": "--tool-server (there are no plug-ins)",
    "--quantization ascend": "--additional-config (there are no plug-ins)",
    "--decode-context-parallel-size": "a model is split only by tensor and by layer",
    "--quantization-config": "--quantization and --kv-cache-dtype have no settings by layer",
    '"dflash"': "not by 'dflash'",
    '"dspark"': "not by 'dspark'",
}


@pytest.fixture
def recipe_files(tmp_path, monkeypatch):
    """Work in a folder with the files that the lines name. The templates are stand-ins."""
    for config in DATA.glob("*.yaml"):
        shutil.copy(config, tmp_path)
    (tmp_path / "examples").mkdir()
    for name in ("deepseekr1", "deepseekv31", "gemma4"):
        (tmp_path / "examples" / f"tool_chat_template_{name}.jinja").write_text("{{ messages }}")
    monkeypatch.chdir(tmp_path)


def test_each_line_passes_or_is_refused_for_its_reason(recipe_files, capsys):
    failures = []
    # Typer would build the command again for each line, which takes most of a dry run's time.
    with mock.patch("typer.main.get_command", return_value=typer.main.get_command(app)):
        for line in LINES:
            _recipe, _model, *flags = shlex.split(line)
            status = serve_status(*flags)
            error = capsys.readouterr().err.strip()
            reason = next((reason for key, reason in REFUSALS.items() if key in line), None)
            if not (status == 2 and reason in error if reason else status == 0):
                failures.append(f"{line}\n    => {error or 'accepted'}")
    assert not failures, f"{len(failures)} of {len(LINES)} lines:\n" + "\n".join(failures)


def test_each_expected_refusal_is_in_a_recipe():
    assert [key for key in REFUSALS if not any(key in line for line in LINES)] == []
