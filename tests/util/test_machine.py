"""A container's limits, in both versions of cgroups and at any level above the process."""

import os

import psutil
import pytest

from llmkit.util import machine

V2 = "0::/pod/app\n"
V1 = "5:memory:/pod/app\n4:cpuset:/other\n3:cpu,cpuacct:/pod/app\n1:name=systemd:/x:y\n0::/\n"


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Builds the files of a machine with 32 cores."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32)
    monkeypatch.setattr(machine, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")

    def build(membership, files):
        for name, content in {"own": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)

    return build


def v1_quota(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/\n", {"cpu.max": "400000 100000\n"}, 4),
        (V2, {"pod/app/cpu.max": "250000 100000\n"}, 2),
        (V2, {"pod/app/cpu.max": "max 100000\n", "pod/cpu.max": "300000 100000\n"}, 3),
        (V2, {"pod/app/cpu.max": "800000 100000\n", "pod/cpu.max": "100000 50000\n"}, 2),
        (V2, {"pod/app/cpu.max": "20000 100000\n"}, 1),
        (V2, {"pod/app/cpu.max": "max 100000\n", "pod/other/cpu.max": "100000 100000\n"}, 32),
        (V1, v1_quota("cpu/pod/app", 600000), 6),
        (V1, v1_quota("cpu/pod/app", -1) | v1_quota("cpu/pod", 500000), 5),
        (V1, v1_quota("cpu", 700000), 7),  # Docker mounts the container's cgroup as the root
        (V1, v1_quota("cpu", -1) | v1_quota("cpu/other", 100000), 32),
    ],
)
def test_the_smallest_cpu_quota_applies(cgroups, membership, files, cores):
    cgroups(membership, files)
    assert machine.usable_cores() == cores


def test_without_cgroups_the_whole_machine_is_usable(cgroups):
    assert machine.usable_cores() == 32
    assert machine.host_memory()[1] == psutil.virtual_memory().total


V2_MEMORY = {
    "pod/app/memory.max": "max\n",
    "pod/memory.max": "1000\n",
    "pod/memory.current": "700\n",
    "pod/memory.stat": "anon 500\ninactive_file 200\n",
}
V1_MEMORY = {
    "memory/pod/memory.limit_in_bytes": "1000\n",
    "memory/pod/memory.usage_in_bytes": "700\n",
    "memory/pod/memory.stat": "inactive_file 0\ntotal_inactive_file 200\n",
}


@pytest.mark.parametrize(("membership", "files"), [(V2, V2_MEMORY), (V1, V1_MEMORY)])
def test_a_parents_memory_limit_applies_and_file_cache_counts_as_free(cgroups, membership, files):
    cgroups(membership, files)
    assert machine.host_memory() == (500, 1000)
