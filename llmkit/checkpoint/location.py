"""Finds the small files of a model whose location is a folder or a GGUF file.

The `gguf` package is imported only for a GGUF file, since it is slow to import.
"""

from pathlib import Path
from typing import Any

from llmkit.checkpoint.files import read_json
from llmkit.checkpoint.gguf.names import is_gguf

CONFIG_FILE = "config.json"


def is_gguf_file(location: Path) -> bool:
    return is_gguf(location) and not location.is_dir()


def config_path(location: Path) -> Path:
    """The file that holds the model's configuration."""
    return location if is_gguf_file(location) else location / CONFIG_FILE


def config_document(location: Path) -> dict[str, Any]:
    if not is_gguf_file(location):
        return read_json(location / CONFIG_FILE, dict[str, Any])
    from llmkit.checkpoint.gguf import config, model

    return config.config_document(location, model.open_gguf(location).summary)


def generation_folder(location: Path) -> Path:
    """The folder for generation_config.json."""
    if not is_gguf_file(location):
        return location
    from llmkit.checkpoint.gguf import model

    return model.open_gguf(location).folder


def tokenizer_folder(location: Path) -> Path:
    if not is_gguf_file(location):
        return location
    from llmkit.checkpoint.gguf import model

    return model.tokenizer_folder(location)
