"""Where llmkit keeps its own files."""

import os
from pathlib import Path


def cache_folder(*parts: str) -> Path:
    """Create and return a private cache folder. Raises OSError if it cannot be created."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "llmkit"
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = root.joinpath(*parts)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def dump_folder(chosen: str | None) -> Path:
    """Return the folder for dumps: `chosen`, or else the default under XDG_STATE_HOME."""
    if chosen:
        return Path(chosen).expanduser().absolute()
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(state, "llmkit", "dumps")
