"""What llmkit's own child processes inherit."""

import os
from pathlib import Path

from llmkit.util.secrecy import is_secret_variable


def child_environment() -> dict[str, str]:
    """Without secrets: no child has a use for them, and a worker's output goes into dumps."""
    environment = {key: value for key, value in os.environ.items() if not is_secret_variable(key)}
    # The child must run this very copy of llmkit, however its parent came to find it.
    home = Path(__file__).parents[2]
    if home.name not in ("site-packages", "dist-packages"):
        paths = filter(None, [str(home), environment.get("PYTHONPATH")])
        environment["PYTHONPATH"] = os.pathsep.join(paths)
    return environment
