"""Real workers take over the weights and the KV cache, or else say why they cannot."""

import os
import re
import shutil
from pathlib import Path
from signal import SIGKILL

import psutil
import pytest

from llmkit.cli import main
from llmkit.engine.speculation.draft import DraftModelProposer
from tests.support.families import build_family
from tests.support.rig import JOBS, MARKERS, Rig, marked

# Two jobs share 64 tokens, and a check of the weights adds one.
PROMPT_TOKENS = pytest.approx(sum(len(prompt) for prompt, _ in JOBS) - 64, abs=1)
full = pytest.mark.full


def kill_midway(rig, meanwhile=lambda: None):
    """Return what JOBS give through a kill, and how many prompt tokens were computed again."""
    rig.decode_a_little(streams := rig.submit(JOBS), 40)
    before = rig.counters.computed_prompt_tokens
    meanwhile()
    rig.signal(-1, SIGKILL)
    return rig.finish(streams), rig.counters.computed_prompt_tokens - before


def shared_mappings(pid):
    """The permissions of each large memfd that the process maps, by its inode."""
    pattern = r"^(\w+)-(\w+) (\S+) \S+ \S+ (\d+) +/memfd:llmkit"
    found = re.findall(pattern, Path(f"/proc/{pid}/maps").read_text(), re.MULTILINE)
    return {inode: mode for a, b, mode, inode in found if int(b, 16) - int(a, 16) >= 2**21}


def held_descriptors(rig, kind):
    entries = rig.engine.replicas[0]._executor.spawner.store._entries
    return [each for key in entries if key.kind == kind for each in entries[key].descriptors]


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"spare_workers": False, "enable_prefix_caching": False}, marks=full),
        pytest.param({"tensor_parallel_size": 2}, marks=full),
        pytest.param({"pipeline_parallel_size": 2}, marks=full),
    ],
    ids=str,
)
def test_a_restart_reads_no_file_and_computes_no_prompt(tiny_model, tmp_path, undisturbed, options):
    expected = undisturbed(options.get("tensor_parallel_size", 1))
    with Rig(shutil.copytree(tiny_model, tmp_path / "model"), **options) as rig:
        shutil.rmtree(tmp_path / "model")
        for _ in range(2):
            assert kill_midway(rig) == (expected, 0)
        assert rig.counters.damaged_entries == 0


def test_replicas_and_standbys_map_one_read_only_copy_of_the_weights(tiny_model):
    with Rig(tiny_model, data_parallel_size=2) as rig:
        status = rig.engine.status()
        mappings = [shared_mappings(each.pid) for each in status.workers + status.standby]
        assert not shared_mappings(os.getpid())
    weights, caches = (
        [[inode for inode in each if each[inode] == mode] for each in mappings]
        for mode in ("r--s", "rw-s")
    )
    assert weights[0] and weights == [weights[0]] * 4
    assert caches[0] != caches[1] and caches[:2] == caches[2:]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        pytest.param("llama", {"tensor_parallel_size": 2}, marks=full),
        pytest.param("llama", {"pipeline_parallel_size": 2}, marks=full),
        pytest.param("llama", {"enable_prefix_caching": False}, marks=full),
        pytest.param("llama", {"quantization": "int8", "spec_model": True}, marks=full),
        pytest.param("qwen2", {}, marks=full),
        pytest.param("qwen3_5_moe", {}, marks=full),
    ],
    ids=str,
)
def test_a_wild_write_changes_no_token(tmp_path, monkeypatch, caplog, family, options):
    model = build_family(tmp_path, family)[1]
    if options.get("spec_model"):
        options = options | {"spec_model": str(model), "spec_tokens": 1}
        monkeypatch.setattr(DraftModelProposer, "_count_drafts", lambda _, __, room, ___: room)
        monkeypatch.setattr(DraftModelProposer, "is_worthwhile", lambda *_: True)
    with Rig(model, spare_workers=False, **options) as rig:
        expected = rig.run(JOBS)
    last = options.get("tensor_parallel_size", options.get("pipeline_parallel_size", 1)) - 1
    faults = f"wild-write:step=20;wild-write:step=35,rank={last};wild-write:step=45"
    with Rig(model, inject_fault=faults, **options) as rig:
        assert rig.run(JOBS, "salt") == expected
        assert rig.run(JOBS, "salt") == expected  # from whatever the prefix cache has kept
        assert [incident.kind for incident in rig.new_incidents()] == ["crash"] * 3
        assert rig.counters.damaged_entries
    assert "that the failure damaged" in caplog.text and "not kept" not in caplog.text


@full
def test_the_dump_of_a_wild_write_replays(tiny_model, capsys):
    with Rig(tiny_model, inject_fault="wild-write:step=20") as rig:
        rig.run(JOBS)
        (incident,) = rig.new_incidents()
        rig.manifest(incident)
    assert main(["replay", incident.dump]) == 1
    assert "SIGSEGV" in capsys.readouterr().out
    assert main(["replay", incident.dump, "--inject-fault", "none"]) == 0


def test_memory_that_cannot_be_mapped_is_replaced_and_the_log_says_why(
    tiny_model, undisturbed, caplog
):
    def spoil(kind):
        for descriptor in held_descriptors(rig, kind):
            os.ftruncate(descriptor, 2 * os.fstat(descriptor).st_size)

    with Rig(tiny_model, spare_workers=False) as rig:
        assert kill_midway(rig, lambda: spoil("weights")) == (undisturbed(), 0)
        assert "have been loaded again: the shared memory has changed its size" in caplog.text
        assert kill_midway(rig, lambda: spoil("cache")) == (undisturbed(), PROMPT_TOKENS)
        assert "every context is recomputed: the shared memory has changed" in caplog.text
        caplog.clear()
        assert kill_midway(rig) == (undisturbed(), 0)
        assert "not kept" not in caplog.text


@full
def test_no_keep_memory_loads_and_recomputes(tiny_model, undisturbed, caplog):
    with Rig(tiny_model, keep_memory=False) as rig:
        assert not shared_mappings(*rig.pids) and not rig.engine.status().standby
        assert kill_midway(rig) == (undisturbed(), PROMPT_TOKENS)
    assert caplog.text.count("--no-keep-memory is set") == 2


def damage_weights(rig):
    """As faulty memory would. No worker can, since its mapping is read-only."""
    descriptor = held_descriptors(rig, "weights")[0]
    os.pwrite(descriptor, bytes([os.pread(descriptor, 1, 999)[0] ^ 1]), 999)


@full
def test_a_worker_does_not_start_on_damaged_weights(tiny_model, undisturbed):
    with Rig(tiny_model, spare_workers=False) as rig:
        assert kill_midway(rig, lambda: damage_weights(rig)) == (undisturbed(), PROMPT_TOKENS)
        _, damage = rig.new_incidents()
    assert "weights in the memory of cpu have changed" in damage.cause


def test_no_request_is_blamed_while_the_weights_are_damaged(tiny_model, caplog):
    def damage_before_the_first_check(step):
        if step.checks_weights:
            replica.send = send
            damage_weights(rig)
        send(step)

    options = {"inject_fault": f"raise:token={MARKERS[0]}", "spare_workers": False}
    with Rig(tiny_model, max_restarts=9, **options) as rig:
        (replica,) = rig.engine.replicas
        send, replica.send = replica.send, damage_before_the_first_check
        rig.finish(streams := rig.submit([marked(MARKERS[0])]))
        first, second = (each.conclusion for each in rig.new_incidents() if each.conclusion)
    assert first == "No request is blamed: the weights had changed."
    assert "fails alone" in second and streams[0].error  # with sound weights
    assert "The weights were not kept, and have been loaded again" in caplog.text


def test_closing_releases_the_memory(tiny_model):
    def memfds():
        links = [path.resolve().name for path in Path("/proc/self/fd").iterdir()]
        return sum(name.startswith("memfd:llmkit") for name in links)

    before, others = memfds(), psutil.Process().children(recursive=True)
    with Rig(tiny_model):
        assert memfds() >= before + 2
    assert (memfds(), psutil.Process().children(recursive=True)) == (before, others)
