"""Builds the environment of llmkit's child processes."""

import os
from pathlib import Path

from llmkit.util.redaction import has_url_with_secret, is_secret_variable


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
