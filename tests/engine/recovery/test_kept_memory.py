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


def spoil(rig, kind):
    for descriptor in held_descriptors(rig, kind):
        os.ftruncate(descriptor, 2 * os.fstat(descriptor).st_size)


def inodes(rig, kind):
    return {os.fstat(each).st_ino for each in held_descriptors(rig, kind)}


@full
@pytest.mark.parametrize("kind", ["weights", "cache"])
def test_a_standby_leaves_memory_that_it_cannot_map(tiny_model, undisturbed, caplog, kind):
    with Rig(tiny_model) as rig:
        before = inodes(rig, kind)
        spoil(rig, kind)
        os.kill(rig.engine.status().standby[0].pid, SIGKILL)
        rig.until(lambda: "There is no standby" in caplog.text)
        assert "the shared memory has changed its size" in caplog.text
        assert inodes(rig, kind) == before and rig.run(JOBS) == undisturbed()


def test_memory_that_faults_is_replaced(tiny_model, undisturbed, caplog):
    with Rig(tiny_model) as rig:
        before = inodes(rig, "weights") | inodes(rig, "cache")
        rig.decode_a_little(streams := rig.submit(JOBS))
        for descriptor in held_descriptors(rig, "cache"):
            os.ftruncate(descriptor, 0)  # so that any access raises SIGBUS
        assert rig.finish(streams) == undisturbed()
        (incident,) = rig.new_incidents()
        assert not before & (inodes(rig, "weights") | inodes(rig, "cache"))
    assert "SIGBUS" in incident.cause and "the next workers replace it" in caplog.text


@full
def test_the_last_restart_uses_new_memory_and_a_retired_replica_frees_its_own(tiny_model, caplog):
    options = {"data_parallel_size": 2, "max_restarts": 2, "spare_workers": False}
    with Rig(tiny_model, **options) as rig:
        first, second = rig.engine.replicas
        assert len(inodes(rig, "cache")) == 2

        def crash(step):
            os.kill(second.workers()[0].pid, SIGKILL)

        second.send = crash
        while not second.has_ended:
            rig.until(lambda: second.supervisor.state == "ready" or second.has_ended)
            rig.run([marked(5)] * 4)
        rig.until(lambda: len(inodes(rig, "cache")) == 1)
        assert caplog.text.count("the next workers replace it") == 1
        assert inodes(rig, "cache") <= set(map(int, shared_mappings(first.workers()[0].pid)))


def test_memory_that_cannot_be_mapped_is_replaced_and_the_log_says_why(
    tiny_model, undisturbed, caplog
):
    with Rig(tiny_model, spare_workers=False) as rig:
        assert kill_midway(rig, lambda: spoil(rig, "weights")) == (undisturbed(), PROMPT_TOKENS)
        assert "it is recomputed: the weights that computed it have been replaced" in caplog.text
        assert "have been loaded again: the shared memory has changed its size" in caplog.text
        assert kill_midway(rig, lambda: spoil(rig, "cache")) == (undisturbed(), PROMPT_TOKENS)
        assert "it is recomputed: the shared memory has changed" in caplog.text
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


@full
def test_blocks_from_damaged_weights_leave_the_tiers(tiny_model, undisturbed):
    with Rig(tiny_model, kv_offloading_size=0.1) as rig:
        damage_weights(rig)
        rig.run(JOBS, "salt")
        rig.flush()
        assert rig.engine.tiers.stats()["memory"].bytes_held
        rig.engine.replicas[0].check_weights()
        rig.until(lambda: rig.has_new_incident() and rig.engine.state == "ready")
        assert not rig.engine.tiers.stats()["memory"].bytes_held
        assert rig.run(JOBS, "salt") == undisturbed()


@full
def test_the_weights_are_checked_before_non_finite_values_fail_a_request(tiny_model):
    with Rig(tiny_model, inject_fault=f"nan:token={MARKERS[0]}", spare_workers=False) as rig:
        damage_weights(rig)
        rig.run([marked(MARKERS[0])])
        assert "have changed" in rig.new_incidents()[1].cause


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
