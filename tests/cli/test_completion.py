"""Shell completion, with Typer's script in a real bash."""

import os
import shlex
import subprocess

import pytest

from llmkit.cli import main
from tests.support.servers import LLMKIT

CASES = [
    ("llmkit c", ["chat", "complete"]),
    ("llmkit serve model -tp 2 --swap-space 4 --max-model", ["--max-model-len"]),
    ("llmkit serve --unknown --config missing.yaml --dry", ["--dry-run"]),
    ("llmkit serve model --scheduling-policy p", ["priority"]),
    ("llmkit bench s", ["serve", "sweep"]),
    ("llmkit bench serve --max-conc", ["--max-concurrency"]),
]
SCRIPT = """
eval "$(_LLMKIT_COMPLETE=source_bash llmkit)"
COMP_WORDS=("$@")
COMP_CWORD=$(($# - 1))
$(complete -p llmkit | sed 's/.*-F //; s/ .*//') llmkit
echo "${COMPREPLY[@]}"
"""


@pytest.mark.parametrize(("line", "expected"), CASES)
def test_the_words_that_are_offered(line, expected, monkeypatch, capsys):
    monkeypatch.setenv("_LLMKIT_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", line)
    monkeypatch.setenv("COMP_CWORD", str(line.count(" ")))
    with pytest.raises(SystemExit):
        main([])
    assert capsys.readouterr().out.split() == expected


@pytest.mark.full
@pytest.mark.parametrize(("line", "expected"), CASES)
def test_bash_offers_them(line, expected, tmp_path):
    (tmp_path / "llmkit").write_text(f'#!/bin/sh\nexec {shlex.join(LLMKIT)} "$@"\n')
    (tmp_path / "llmkit").chmod(0o755)
    done = subprocess.run(
        ["bash", "--norc", "-c", SCRIPT, "bash", *line.split()],
        env=os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert (done.stdout.split(), done.stderr) == (expected, "")
