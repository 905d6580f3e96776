"""A failure that a restart cannot fix ends in a clear error, and never in different tokens."""

import os
import shutil
from signal import SIGKILL

import msgspec
import pytest

from llmkit.engine.executors import group
from llmkit.engine.executors.local import LocalWorker
from llmkit.engine.messages import Device, Loaded
from tests.support.checkpoints import build_checkpoint
from tests.support.rig import JOBS, Rig


def interrupt(rig, meanwhile=lambda: None):
    """Kill the worker under streams that have begun, and return them once they have ended."""
    streams = rig.submit(JOBS)
    rig.until(lambda: all(stream.outputs for stream in streams))
    meanwhile()
    rig.signal(0, SIGKILL)
    rig.finish(streams)
    return streams


@pytest.fixture
def weights(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model") / "model.safetensors"


@pytest.fixture
def other_weights(tmp_path):
    return build_checkpoint(tmp_path / "other", seed=1) / "model.safetensors"


@pytest.mark.full
def test_touched_weights_are_accepted_and_other_ones_refused(weights, other_weights, undisturbed):
    with Rig(weights.parent, keep_memory=False) as rig:
        assert [stream.content for stream in interrupt(rig, weights.touch)] == undisturbed()
        streams = interrupt(rig, lambda: other_weights.replace(weights))
        assert rig.engine.state == "failed"
    for stream, expected in zip(streams, undisturbed(), strict=True):
        assert f"{weights} has changed" in str(stream.error)
        assert stream.content[:-1] == expected[: len(stream.content) - 1]


@pytest.mark.full
def test_checksums_catch_a_change_that_leaves_no_trace(weights, other_weights):
    def corrupt():
        before = weights.stat()
        weights.write_bytes(other_weights.read_bytes())
        os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))

    with Rig(weights.parent, keep_memory=False) as rig:
        streams = interrupt(rig, corrupt)
        crash, *later = rig.new_incidents()
        named = {id_ for each in later for id_ in rig.manifest(each)["incident"]["request_ids"]}
    assert crash.kind == "crash"
    assert {incident.kind for incident in later} == {"diverged"}
    assert named == {stream.id for stream in streams}


class Unreapable(LocalWorker):
    """Stands in for a process that is stuck in a driver: its end is never reported."""

    def _resolve(self, future, result):
        if future is not self.exited:
            super()._resolve(future, result)


def test_a_worker_that_cannot_be_reaped_is_named(tiny_model, monkeypatch):
    monkeypatch.setattr("llmkit.engine.executors.local.LocalWorker", Unreapable)
    monkeypatch.setattr(group, "_EXIT_WAIT", 0.1)
    monkeypatch.setattr(group, "_REAP_WAIT", 0.1)
    with Rig(tiny_model, spare_workers=False) as rig:
        (pid,) = rig.pids
        for stream in interrupt(rig):
            assert f"pid {pid} cannot be ended, and still holds cpu of rank 0" in str(stream.error)
        assert rig.engine.state == "failed"
        (incident,) = rig.new_incidents()
    assert (incident.kind, incident.rank) == ("crash", 0)


@pytest.mark.full
@pytest.mark.parametrize("moves", [False, True])
def test_a_device_that_is_not_freed_or_too_small_is_named(tiny_model, monkeypatch, moves):
    receive = group.WorkerGroup._on_reply

    def report_a_full_card(self, rank, reply):
        if isinstance(reply, Loaded):
            card = Device(name="cuda:0", uuid="GPU-1234")
            reply = msgspec.structs.replace(reply, device=card, free_bytes=0)
            self.workers[rank].host += ".other" * moves
        receive(self, rank, reply)

    with Rig(tiny_model, keep_memory=False) as rig:
        (pid,) = rig.pids
        why = "short of the cache that" if moves else f"was not freed when pid {pid} ended"
        monkeypatch.setattr(group.WorkerGroup, "_on_reply", report_a_full_card)
        for stream in interrupt(rig):
            assert "cuda:0 GPU-1234 of rank 0" in str(stream.error)
            assert why in str(stream.error)
        assert rig.engine.state == "failed"


@pytest.mark.full
def test_the_oom_killer_makes_steps_smaller(tiny_model, undisturbed, monkeypatch, caplog):
    def count_a_kill():
        monkeypatch.setattr("llmkit.engine.executors.process._count_oom_kills", lambda: 2**62)

    with Rig(tiny_model) as rig:
        assert [stream.content for stream in interrupt(rig, count_a_kill)] == undisturbed()
        (incident,) = rig.new_incidents()
    assert "killed by the kernel for lack of memory" in incident.cause
    assert "No request is blamed" in caplog.text
