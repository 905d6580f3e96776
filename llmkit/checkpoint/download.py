"""Turns a model's name into a folder, downloading only the files that serving needs."""

import os
import stat
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING

from llmkit.checkpoint.config_json import CONFIG_FILE, GENERATION_CONFIG_FILE, read_spec
from llmkit.checkpoint.declaration import QUANTIZATION_FILES
from llmkit.checkpoint.files import unreadable
from llmkit.checkpoint.weights import INDEX_FILE, SINGLE_FILE, check_index, read_index
from llmkit.config.engine import ModelConfig
from llmkit.errors import ConfigError, ModelError

if TYPE_CHECKING:
    from llmkit.checkpoint.hub import CachedSnapshot, HubSnapshot

    Snapshot = HubSnapshot | CachedSnapshot

_TOKENIZER_FILES = (
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "*.tiktoken",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
)


def fetch_folder(config: ModelConfig, *, weights: bool) -> Path:
    """Return the absolute folder of a supported model, with its weights if `weights` is set."""
    folder = _local_folder(config)
    if folder is None:
        return _download(config, weights and config.load_format != "dummy")
    read_spec(folder, config)
    return folder


def fetch_config(config: ModelConfig) -> Path:
    """Return a folder with the files that `read_spec` needs. It may lack all others."""
    return _local_folder(config) or _download_config(config)[1]


def fetch_tokenizer(config: ModelConfig) -> Path:
    """Return the folder of the tokenizer that `config.model` names. It need not hold a model."""
    if folder := _existing_folder(config.model, "the tokenizer's files"):
        return folder
    snapshot = _open_snapshot(config)
    names = _matching(snapshot, _TOKENIZER_FILES)
    if not names:
        raise ModelError(f"{config.model} has no tokenizer on the hub: name one with --tokenizer.")
    # transformers reads config.json, if there is one, to choose the tokenizer's class.
    folder = snapshot.fetch_all(
        names + _matching(snapshot, [CONFIG_FILE]) + _code(snapshot, config)
    )
    snapshot.remember_revision(is_whole=False)
    return folder


def _local_folder(config: ModelConfig) -> Path | None:
    """The model's folder, or None if its name is to be looked up on the hub."""
    name = config.model
    folder = _existing_folder(name, f"{CONFIG_FILE} and safetensors")
    if folder is None:
        return None
    if _stat(folder / CONFIG_FILE) is None:
        raise ModelError(f"The folder {name} has no {CONFIG_FILE}: pass the model's own folder.")
    if config.revision is not None:
        raise ConfigError(f"--revision is for hub models, and {name} is a folder: drop it.")
    return folder


def _existing_folder(name: str, contents: str) -> Path | None:
    """Resolve `name` to a local folder, or return None if it may be a hub id.

    `contents` tells the user, in an error message, what the folder should hold.
    """
    if not name.strip() or not name.isprintable():
        raise ModelError(f"{name!r} names no model: pass a Hugging Face model id, or a folder.")
    path = Path(name).expanduser() if name.startswith("~/") else Path(name)
    if (status := _stat(path)) is None:
        if name.startswith(("/", ".", "~")):
            raise ModelError(f"There is no folder {name}: check the path.")
        return None
    if not stat.S_ISDIR(status.st_mode):
        raise ModelError(f"{name} is a file: pass a folder with {contents}.")
    return path.resolve()


def _stat(path: Path) -> os.stat_result | None:
    """None if the path does not exist. From Python 3.14 on, `Path.exists` hides other errors."""
    try:
        return path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise unreadable(path, error) from None


def _open_snapshot(config: ModelConfig) -> "Snapshot":
    from llmkit.checkpoint.hub import open_snapshot  # huggingface_hub is slow to import

    return open_snapshot(config)


def _download_config(config: ModelConfig) -> tuple["Snapshot", Path]:
    snapshot = _open_snapshot(config)
    index = [] if SINGLE_FILE in snapshot.files else [INDEX_FILE]
    others = _matching(snapshot, [*QUANTIZATION_FILES, *index]) + _code(snapshot, config)
    return snapshot, snapshot.fetch_all([CONFIG_FILE, *others])


def _download(config: ModelConfig, weights: bool) -> Path:
    snapshot, folder = _download_config(config)
    spec = read_spec(folder, config)  # refuses an unsupported model before its weights download

    snapshot.fetch_all(_matching(snapshot, [GENERATION_CONFIG_FILE, *_TOKENIZER_FILES]))
    if weights:
        entry = snapshot.weights_entry()
        if entry == INDEX_FILE:
            check_index(snapshot.fetch(entry), spec)
        snapshot.fetch_all(read_index(snapshot.fetch(entry)) if entry == INDEX_FILE else [entry])
    snapshot.remember_revision(is_whole=weights)
    return folder


def _code(snapshot: "Snapshot", config: ModelConfig) -> list[str]:
    """The Python files that ship with the model, if they are trusted."""
    names = [name for name in snapshot.files if name.endswith(".py") and "/" not in name]
    return names if config.trust_remote_code else []


def _matching(snapshot: "Snapshot", patterns: Sequence[str]) -> list[str]:
    """The snapshot's files that match a pattern, other than code."""
    return [
        name
        for name in snapshot.files
        if not name.endswith(".py")
        # A star must not match a slash: `onnx/` and `original/` hold second copies.
        and any(fnmatchcase(name, each) and each.count("/") == name.count("/") for each in patterns)
    ]
