"""Converts a `--config` file to the equivalent command-line flags."""

import json
import logging
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from llmkit.cli.arguments import Flag, expand_prefix, normalise
from llmkit.config.files import SourcedDict, error_at, read_document
from llmkit.config.options import parse_bool
from llmkit.errors import ConfigError

logger = logging.getLogger(__name__)

# Omitting one of these flags admits more clients, so an empty value is an error rather than a
# request for the default.
_RESTRICTS_ACCESS = ("--api-key", "--ssl-", "--uds", "--allowed-methods", "--allowed-headers")


def read_flags(
    path: Path,
    flags: Mapping[str, Flag],
    overridden: Collection[str] = (),
    warn: Callable[[str], None] = logger.warning,
) -> list[str]:
    """Return the file's options as normalised arguments.

    `overridden` names the options that the command line sets, without their leading dashes.
    """
    document = read_document(path, as_flags=True)
    if not isinstance(document, SourcedDict):
        raise ConfigError(f"{path} must map flag names to values, as in `max-model-len: 4096`.")
    words: list[str] = []
    seen: set[str] = set()
    for key, value in document.items():
        name, dot, inner = key.strip().lstrip("-").partition(".")
        name = "--" + re.sub(r"[\s_]+", "-", name).lower()
        try:
            if name == "--config":  # which would otherwise be read as a prefix
                raise ConfigError("A file has no option --config: it cannot include another.")
            name = expand_prefix(name, flags)
            if name + dot + inner in seen:
                raise ConfigError(f"{key!r} is given twice.")
            seen.add(name + dot + inner)
            if name in flags and not dot and value in (None, []):
                if name[2:] not in overridden:
                    _require_optional(name)
                    warn(f"{document.locations[key]}: {name} has no value, so its default is used.")
                continue
            entry = _words(name, dot + inner, value, flags)
            normalise(entry, flags)  # check each entry alone, so that an error can name its line
        except ConfigError as error:
            raise error_at(document.locations.get(key), error) from None
        words += entry
    return normalise(words, flags)


def _require_optional(name: str) -> None:
    if name.startswith(_RESTRICTS_ACCESS):
        raise ConfigError(
            f"{name} has no value, and without it the server would be less protected. "
            "Was a variable unset? Give it a value, or delete the line."
        )


def _words(name: str, keys: str, value: object, flags: Mapping[str, Flag]) -> list[str]:
    if name not in flags:
        return [name]  # which `normalise` refuses, with a hint
    takes = flags[name].takes
    if takes == "nothing":
        return _switch(name, keys, value, flags)
    if takes in ("json", "anything"):
        return [f"{name}{keys}={value if isinstance(value, str) else json.dumps(value)}"]
    items = value if isinstance(value, list) and takes == "many" else [value]
    if name == "--lora-modules":  # the one list of vLLM's whose items may be mappings
        items = [json.dumps(item) if isinstance(item, Mapping) else item for item in items]
    if not all(isinstance(item, str) for item in items):
        raise ConfigError(f"{name} takes {'plain values' if takes == 'many' else 'one value'}.")
    return [f"{name}{keys}={item}" for item in items]


def _switch(name: str, keys: str, value: object, flags: Mapping[str, Flag]) -> list[str]:
    enabled = parse_bool(str(value).strip())
    if enabled is None:
        raise ConfigError(f"{name} takes true or false.")
    opposite = f"--{name[5:]}" if name.startswith("--no-") else f"--no-{name[2:]}"
    if enabled:
        return [name + keys]
    return [opposite + keys] if opposite in flags else []
