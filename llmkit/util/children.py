"""The command, the environment and the resource limits of llmkit's child processes."""

import os
import resource
import sys
from pathlib import Path

from llmkit.util.redaction import has_url_with_secret, is_secret_variable


def module_command(module: str) -> list[str]:
    """Return the command that runs a module, which no file in the user's folder can shadow."""
    return [sys.executable, "-P", "-m", module]


def limit_own_resources(memory_bytes: int, cpu_seconds: int | None = None) -> None:
    """Bound a child that works on a client's input, and keep its crashes from dumping core."""
    _lower_limit(resource.RLIMIT_CORE, 0)
    if cpu_seconds is not None:
        _lower_limit(resource.RLIMIT_CPU, cpu_seconds)
    if sys.platform == "linux":  # elsewhere a process starts with more mapped than that
        _lower_limit(resource.RLIMIT_AS, memory_bytes)


def _lower_limit(limit: int, ceiling: int) -> None:
    soft, hard = resource.getrlimit(limit)
    if soft == resource.RLIM_INFINITY or soft > ceiling:
        resource.setrlimit(limit, (ceiling, hard))


def child_environment() -> dict[str, str]:
    """Return this process's environment variables, without secrets.

    No child needs a secret, and a worker's output is copied into dumps.
    """
    environment = {
        name: value
        for name, value in os.environ.items()
        # Only the host reads LMCache's settings, and any of them may hold a password.
        if not (
            is_secret_variable(name) or has_url_with_secret(value) or name.startswith("LMCACHE_")
        )
    }
    # The child must import the same copy of llmkit as its parent, however the parent found it.
    home = Path(__file__).parents[2]
    if home.name not in ("site-packages", "dist-packages"):
        paths = filter(None, [str(home), environment.get("PYTHONPATH")])
        environment["PYTHONPATH"] = os.pathsep.join(paths)
    return environment
