"""A bug in llmkit's Python shows its traceback, and is never blamed on a device."""

import re
from pathlib import Path

import pytest

from llmkit.cli import main
from llmkit.engine.scheduler.scheduler import Scheduler
from llmkit.errors import EngineError
from tests.support.rig import JOBS, Rig

# Each is run by the workers before they start. The first fails every step that the host sends.
BREAK_THE_DECODER = """
import llmkit.engine.wire
def planted_bug(kind, raw):
    raise KeyError(kind)
llmkit.engine.wire._to_array = planted_bug
"""
BREAK_AN_IMPORT = """
import sys
class Finder:
    def find_spec(self, name, *_):
        return self.planted_bug() if name == "llmkit.engine.worker.rank" else None
    def planted_bug(self):
        raise KeyError("at import")
sys.meta_path.insert(0, Finder())
"""


def planted_bug(*_):
    raise KeyError("planted")


def assert_traceback_and_no_device(text):
    assert re.search(r"Traceback \(most recent call last\):.* in planted_bug\n", text, re.DOTALL)
    assert not re.search(r"of rank 0 on|that device|hardware|flaky", text)


@pytest.mark.parametrize("code", [BREAK_THE_DECODER, BREAK_AN_IMPORT], ids=["step", "import"])
def test_a_bug_in_the_worker_stops_the_start(
    tiny_model, tmp_path, monkeypatch, caplog, capsys, code
):
    (tmp_path / "sitecustomize.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    rig = Rig(tiny_model, spare_workers=False, dump_dir=str(tmp_path / "dumps"))
    with pytest.raises(EngineError, match=r"could not start.*KeyError"), rig:
        pass
    assert_traceback_and_no_device(caplog.text)
    (dump,) = Path(tmp_path / "dumps").glob("*.llmdump")

    main(["replay", str(dump), "--inspect"])
    assert "the device is not at fault" in " ".join(capsys.readouterr().out.split())


@pytest.mark.full
@pytest.mark.parametrize("place", ["wire._to_array", "scheduler.scheduler.Scheduler.commit"])
def test_a_bug_in_the_host_stops_the_start(tiny_model, monkeypatch, caplog, place):
    monkeypatch.setattr(f"llmkit.engine.{place}", planted_bug)
    rig = Rig(tiny_model, spare_workers=False)
    with pytest.raises((EngineError, KeyError), match="planted"), rig:
        pass
    assert len(rig.engine.replicas[0].recorder.incidents) <= 1
    assert_traceback_and_no_device(caplog.text)


def test_streams_survive_an_exception_in_the_host(tiny_model, monkeypatch, caplog, undisturbed):
    def fail_once(*_):
        monkeypatch.undo()
        planted_bug()

    with Rig(tiny_model) as rig:
        streams = rig.submit(JOBS)
        rig.decode_a_little(streams)
        monkeypatch.setattr(Scheduler, "commit", fail_once)
        assert rig.finish(streams) == undisturbed()
        (incident,) = rig.new_incidents()
    assert incident.cause == "the host raised KeyError on a reply from rank 0: 'planted'"
    assert_traceback_and_no_device(caplog.text)


@pytest.mark.full
def test_an_exception_that_repeats_is_not_blamed_on_the_device(tiny_model, caplog):
    with Rig(tiny_model, inject_fault="raise", max_restarts=3) as rig:
        streams = rig.submit(JOBS[:1])
        rig.finish(streams)
    assert len(rig.new_incidents()) >= 3
    assert "See its traceback, and incident" in str(streams[0].error)
    assert caplog.text.count("Traceback") == 1
    assert "device" not in caplog.text
