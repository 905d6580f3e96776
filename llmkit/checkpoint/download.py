"""Turns a model's name into a folder or a GGUF file, downloading only what serving needs."""

import os
import stat
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from llmkit.checkpoint.config_json import GENERATION_CONFIG_FILE, read_config, read_spec
from llmkit.checkpoint.declaration import QUANTIZATION_FILES
from llmkit.checkpoint.files import unreadable
from llmkit.checkpoint.gguf import names as gguf_names
from llmkit.checkpoint.location import CONFIG_FILE, is_gguf_file, tokenizer_folder
from llmkit.checkpoint.pooling import pooling_files
from llmkit.checkpoint.sentence_modules import MODULES_FILE, SENTENCE_FILES
from llmkit.checkpoint.vision import PROCESSOR_FILES
from llmkit.checkpoint.weights import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_WEIGHTS_FILE,
    INDEX_FILE,
    SINGLE_FILE,
    check_index,
    dense_files,
    read_index,
)
from llmkit.config.engine import ModelConfig
from llmkit.config.pooling import parse_pooler_config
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


def fetch_model(config: ModelConfig, *, weights: bool) -> Path:
    """Return the absolute location of a supported model, with its weights if `weights` is set."""
    weights = weights and config.load_format != "dummy"
    location = _local_model(config, weights)
    _check_load_format(config, location)
    if location is None and not gguf_names.split_hub_name(config.model):
        return _download(config, weights)
    location = location or _download_gguf(config, may_transfer=True)
    read_spec(location, config)
    return location


def fetch_config(config: ModelConfig) -> Path:
    """Return a location with the files that `read_spec` needs. It may lack all others."""
    if location := _local_model(config, weights=False):
        return location
    if gguf_names.split_hub_name(config.model):
        return _download_gguf(config, may_transfer=False)
    return _download_config(config, weights=False)[1]


def fetch_tokenizer(config: ModelConfig) -> Path:
    """Return the folder of the tokenizer that `config.model` names. It need not hold a model."""
    if location := _existing_location(config.model, "the tokenizer's files, or a .gguf file"):
        return tokenizer_folder(location)
    if gguf_names.split_hub_name(config.model):
        return tokenizer_folder(_download_gguf(config, may_transfer=False))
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


def fetch_adapter(source: str, config: ModelConfig) -> Path:
    """Return the folder of the adapter that `source` names: a folder, or a hub id."""
    wanted = [ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE]
    if folder := _existing_location(source, " and ".join(wanted)):
        _check_adapter_files(source, {path.name for path in folder.glob("adapter_*")})
        return folder
    snapshot = _open_snapshot(replace(config, model=source, revision=None))
    _check_adapter_files(source, snapshot.files)
    folder = snapshot.fetch_all(wanted)
    snapshot.remember_revision(is_whole=True)
    return folder


def _check_adapter_files(source: str, files: Collection[str]) -> None:
    if ADAPTER_CONFIG_FILE not in files:
        raise ModelError(f"{source} has no {ADAPTER_CONFIG_FILE}: pass the folder that PEFT saved.")
    if ADAPTER_WEIGHTS_FILE not in files:
        raise ModelError(
            f"{source} has no {ADAPTER_WEIGHTS_FILE}, and llmkit never opens a pickle such as "
            "adapter_model.bin: save the adapter with safe_serialization=True."
        )


def _local_model(config: ModelConfig, weights: bool) -> Path | None:
    """The model's folder or GGUF file, or None if its name is to be looked up on the hub."""
    name = config.model
    location = _existing_location(name, f"{CONFIG_FILE} and safetensors, or a .gguf file")
    if location is None:
        return None
    kind = "file" if is_gguf_file(location) else "folder"
    if kind == "folder":
        _refuse_only_gguf(str(location), [path.name for path in location.glob("*")], weights)
        if _stat(location / CONFIG_FILE) is None:
            _refuse_adapter(name, {path.name for path in location.glob("adapter_*")})
            raise ModelError(
                f"The folder {name} has no {CONFIG_FILE}: pass the model's own folder."
            )
    if config.revision is not None:
        raise ConfigError(f"--revision is for hub models, and {name} is a {kind}: drop it.")
    return location


def _check_load_format(config: ModelConfig, local: Path | None) -> None:
    is_gguf = is_gguf_file(local) if local else bool(gguf_names.split_hub_name(config.model))
    if config.load_format == "dummy" and is_gguf:
        raise ConfigError(
            f"{config.model} is a GGUF model, which cannot have dummy weights: name the model "
            "that it was made from, or use its own weights."
        )
    if config.load_format != "auto" and is_gguf != (config.load_format == "gguf"):
        raise ConfigError(
            f"--load-format is {config.load_format}, and {config.model} is "
            f"{'a' if is_gguf else 'not a'} GGUF model: drop the option."
        )


def _refuse_only_gguf(model: str, files: Sequence[str], weights: bool) -> None:
    """A folder or repository of GGUF files may also have a config.json, which is often a stub."""
    has_enough = any(name.endswith(".safetensors" if weights else CONFIG_FILE) for name in files)
    if not has_enough and (choices := gguf_names.describe_choices(model, files)):
        raise ModelError(f"{model} has GGUF models, and no safetensors: {choices}.")


def _refuse_adapter(model: str, files: Collection[str]) -> None:
    if ADAPTER_CONFIG_FILE in files:
        raise ModelError(
            f"{model} is an adapter: name the model that it was trained on, and add "
            f"--enable-lora --lora-modules NAME={model}"
        )


def _existing_location(name: str, contents: str) -> Path | None:
    """Resolve `name` to a local folder or GGUF file, or return None if it may be a hub id.

    `contents` tells the user, in an error message, what the folder should hold.
    """
    if not name.strip() or not name.isprintable():
        raise ModelError(f"{name!r} names no model: pass a Hugging Face model id, or a folder.")
    path = Path(name).expanduser() if name.startswith("~/") else Path(name)
    if (status := _stat(path)) is None:
        if gguf_names.is_gguf(name) and (name.startswith(("/", ".", "~")) or _stat(path.parent)):
            raise ModelError(f"There is no file {name}: check the path.")
        if name.startswith(("/", ".", "~")):
            raise ModelError(f"There is no folder {name}: check the path.")
        return None
    if stat.S_ISREG(status.st_mode) and gguf_names.is_gguf(name):
        # The file itself may be a link into the hub's cache, where it has another name.
        return path.parent.resolve() / gguf_names.part_names(path.name)[0]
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


def _download_config(config: ModelConfig, weights: bool) -> tuple["Snapshot", Path]:
    snapshot = _open_snapshot(config)
    _refuse_only_gguf(config.model, snapshot.files, weights)
    if CONFIG_FILE not in snapshot.files:
        _refuse_adapter(config.model, snapshot.files)
    index = [] if SINGLE_FILE in snapshot.files else [INDEX_FILE]
    others = _matching(snapshot, [*QUANTIZATION_FILES, *SENTENCE_FILES, *PROCESSOR_FILES, *index])
    folder = snapshot.fetch_all([CONFIG_FILE, *others, *_code(snapshot, config)])
    wanted = pooling_files(folder, read_config(folder, config), config)
    return snapshot, snapshot.fetch_all([name for name in wanted if name in snapshot.files])


def _download(config: ModelConfig, weights: bool) -> Path:
    snapshot, folder = _download_config(config, weights)
    spec = read_spec(folder, config)  # refuses an unsupported model before its weights download
    if spec.pooling:
        _require_known_pooling(snapshot, config)

    snapshot.fetch_all(_matching(snapshot, [GENERATION_CONFIG_FILE, *_TOKENIZER_FILES]))
    if weights:
        entry = snapshot.weights_entry()
        if entry == INDEX_FILE:
            check_index(snapshot.fetch(entry), spec)
        shards = read_index(snapshot.fetch(entry)) if entry == INDEX_FILE else [entry]
        snapshot.fetch_all(shards + dense_files(config.model, spec, snapshot.files.__contains__))
    snapshot.remember_revision(is_whole=weights)
    return folder


def _require_known_pooling(snapshot: "Snapshot", config: ModelConfig) -> None:
    """transformers caches a model without modules.json, and the default pooling may be wrong."""
    if MODULES_FILE in snapshot.files or snapshot.confirm_absent(MODULES_FILE):
        return
    if not parse_pooler_config(config.pooler_config).method:
        raise ModelError(
            f"The hub cannot be reached, and the cache does not show whether {config.model} has a "
            f"{MODULES_FILE}, which says how it pools: start it once online, or name the pooling, "
            """as in --pooler-config '{"pooling_type": "MEAN"}'."""
        )


def _download_gguf(config: ModelConfig, *, may_transfer: bool) -> Path:
    """Return the first part of a hub's GGUF model. Without `may_transfer`, it must be cached."""
    found = gguf_names.split_hub_name(config.model)
    assert found
    repository, wanted = found
    gguf_names.refuse_unsupported_tag(repository, wanted)
    snapshot = _open_snapshot(replace(config, model=repository))
    first = gguf_names.choose_file(repository, wanted, snapshot.files)
    if first is None:
        snapshot.require_all_names()
        choices = gguf_names.describe_choices(repository, snapshot.files)
        remedy = choices or "name a repository that has GGUF files"
        raise ModelError(f"{repository} has no GGUF model {wanted}: {remedy}.")
    parts = gguf_names.part_names(first)
    if not (may_transfer or all(map(snapshot.is_cached, parts))):
        raise ModelError(
            f"The configuration and tokenizer of {config.model} are in its weight file, which is "
            "not downloaded: serve it once, or name the model that it was made from."
        )
    folder = snapshot.fetch_all(parts)
    snapshot.remember_revision(is_whole=may_transfer)
    return folder / first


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
