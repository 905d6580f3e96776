"""The memory and cores that this process may use, within its container's limits."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
# For cgroup v2, then v1. The files hold the quota and the period.
_CPU_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
# The limit, the use, and the entry of memory.stat for file pages that can be dropped.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def usable_cores() -> int:
    """Physical cores, within this process's affinity and the CPU quotas of its cgroups."""
    logical = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else logical
    return max(min(allowed, psutil.cpu_count(logical=False) or logical, *_cpu_quotas()), 1)


def host_memory() -> tuple[int, int]:
    """Free and total bytes, within the memory limits of this process's cgroups."""
    machine = psutil.virtual_memory()
    bounds = [(machine.available, machine.total), *_memory_limits()]
    return min(free for free, _ in bounds), min(total for _, total in bounds)


def _cpu_quotas() -> Iterator[int]:
    """Each quota in whole cores. No quota is written as "max" in v2, and as -1 in v1."""
    for folder in _cgroup_folders("cpu"):
        for names in _CPU_FILES:
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
                if quota > 0:
                    yield quota // period


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Free and total bytes under each limit. No limit is written as "max" in v2."""
    for folder in _cgroup_folders("memory"):
        for limit_file, use_file, droppable in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):
                limit, used = (int((folder / name).read_text()) for name in (limit_file, use_file))
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield limit - used + int(stat.get(droppable, 0)), limit


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's cgroup and its parents, since a limit on any of them applies.

    A container may have its own cgroup mounted as the root. The deeper folders then do not exist.
    """
    try:
        lines = _OWN_CGROUPS.read_text().splitlines()
    except OSError:  # not Linux
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # v2 lists none
            mount = _CGROUP_ROOT / controller if controllers else _CGROUP_ROOT
            own = Path(path.lstrip("/"))
            yield from (mount / part for part in (own, *own.parents))
