"""Checks and writes the `--output-json` file, if one is named."""

import json
import os
from pathlib import Path
from typing import Any

from llmkit.errors import ConfigError, LLMKitError


def check_writable(name: str | None) -> None:
    if name is not None:
        path = Path(name).expanduser()
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise ConfigError(f"--output-json cannot be {path}: no file can be written there.")


def write_result(name: str | None, result: dict[str, Any]) -> None:
    if name is not None:
        try:
            Path(name).expanduser().write_text(json.dumps(result, indent=4) + "\n")
        except OSError as error:
            raise LLMKitError(f"{name} cannot be saved: {error.strerror}.") from None
