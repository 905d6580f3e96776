"""Older runs and dumps, in which `--dtype auto` turned float32 into float16, keep that dtype."""

import json

import pytest
from msgspec.structs import replace

from llmkit.cli.app import main
from llmkit.config.replay import Overrides
from llmkit.engine.recovery.dumps.format import Dump
from llmkit.engine.recovery.dumps.reader import read_dump
from llmkit.errors import DumpError
from llmkit.offline import job
from llmkit.offline.settings import recorded_dtype
from llmkit.replay.dumps.setup import prepare_replay
from tests.checkpoint.opening import opened
from tests.models.quantization.packers import GPTQ
from tests.support.checkpoints import edit_json
from tests.support.crashes import SAMPLE

FLOAT16_DIGEST = "1c24068e8b1add29"  # as the first version of the progress file has it


def test_a_resumed_run_keeps_its_type(folder, tmp_path, monkeypatch, capsys):
    """The engine is replaced by a stub that saves one row and is then interrupted."""
    dtypes = []

    async def one_row(self, rows):
        dtypes.append(self._setup.checkpoint.spec.dtype)
        self._save(b"{}\n", 1, 0)
        self._stopped_by = 2

    def run(output, *flags):
        files = ["-i", str(tmp_path / "in.txt"), "-o", str(tmp_path / output)]
        return main(["run", str(folder), *files, *flags])

    monkeypatch.setattr(job._BatchRun, "_run", one_row)
    monkeypatch.setattr("llmkit.cli.run.configure_logging", lambda level: None)
    edit_json(folder / "config.json", dtype="float32")
    (tmp_path / "in.txt").write_text("one\ntwo\nthree\n")
    assert run("old.jsonl", "--dtype", "float16") == 130
    settings = json.loads((tmp_path / "old.jsonl.progress").read_text())["settings"]
    assert (settings["--dtype"], recorded_dtype(settings)) == (FLOAT16_DIGEST, "float16")
    assert (run("old.jsonl"), run("new.jsonl")) == (130, 130)
    assert dtypes == ["float16", "float16", "bfloat16"]
    assert run("old.jsonl", "--dtype", "bfloat16") == 2
    assert "Changed since: --dtype" in capsys.readouterr().err


def dump_of(checkpoint, **changes):
    """The stored sample, which ran with --dtype auto, as if it had recorded this model."""
    dump = read_dump(SAMPLE)
    assert dump.manifest.config["model"]["dtype"] == "auto"
    recorded = replace(checkpoint, spec=replace(checkpoint.spec, **changes))
    return Dump(replace(dump.manifest, checkpoint=recorded), dump.arrays)


def test_a_dump_replays_in_its_type(folder):
    edit_json(folder / "config.json", dtype="float32")
    checkpoint = opened(folder)
    stage = prepare_replay(dump_of(checkpoint, dtype="float16"), Overrides())
    assert (checkpoint.spec.dtype, stage.checkpoint.spec.dtype) == ("bfloat16", "float16")


def test_a_dump_that_did_not_record_gptq_s_sym_is_of_the_same_model(folder):
    edit_json(folder / "config.json", quantization_config=GPTQ | {"sym": True})
    checkpoint = opened(folder)
    older = replace(checkpoint.spec.quantization, symmetric=False)
    assert (
        prepare_replay(dump_of(checkpoint, quantization=older), Overrides()).checkpoint
        == checkpoint
    )
    with pytest.raises(DumpError, match="not the recorded ones"):
        prepare_replay(dump_of(checkpoint, quantization=replace(older, group=32)), Overrides())
