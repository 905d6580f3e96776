"""Reads and edits a server's command line as a list of words. No command runs in a shell."""

import json
import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence

from llmkit.errors import ConfigError

PORT = "{port}"  # replaced with a free port

_SHELL_OPERATORS = {"|", "||", "&", "&&", ";", ">", ">>", "<", "2>", "2>&1", "&>"}
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_SHORT_FLAGS = {
    "-tp": "tensor-parallel-size",
    "-pp": "pipeline-parallel-size",
    "-dp": "data-parallel-size",
    "-q": "quantization",
}


def split(command: str, flag: str) -> list[str]:
    """Split `command`, the value of `flag`, into words.

    Errors do not quote the command, because it may hold a secret.
    """
    try:
        words = shlex.split(re.sub(r"\\\s*\n|\\ (?=-)", " ", command))
    except ValueError as error:
        raise ConfigError(f"{flag} cannot be split into words: {str(error).lower()}.") from None
    if all(_ASSIGNMENT.match(word) for word in words):
        raise ConfigError(f"{flag} names no program.")
    if "\0" in command:
        raise ConfigError(f"{flag} holds a NUL character.")
    if operator := next((word for word in words if word in _SHELL_OPERATORS), None):
        raise ConfigError(f"{flag} runs without a shell, so {operator} cannot work: use sh -c.")
    return words


def program_and_environment(words: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Separate a command from its leading `NAME=value` words, as a shell does."""
    count = next(index for index, word in enumerate(words) if not _ASSIGNMENT.match(word))
    variables = dict(word.split("=", 1) for word in words[:count])
    return [os.path.expanduser(words[count]), *words[count + 1 :]], variables  # noqa: PTH111


def check_program(words: Sequence[str], flag: str) -> None:
    (program, *_), variables = program_and_environment(words)
    if not shutil.which(program, path=variables.get("PATH")):
        raise ConfigError(f"{flag} names {program!r}, which is not a program that can be found.")


def is_flag(word: str) -> bool:
    return re.match(r"--?[A-Za-z]", word) is not None


def flag_value(words: Sequence[str], name: str) -> str | None:
    """The last value that `--name` has, in any spelling."""
    found = None
    for index, word in enumerate(words):
        if _name_of(word) == name:
            _, equals, attached = word.partition("=")
            found = attached if equals else next(iter(words[index + 1 :]), None)
    return found


def with_flags(words: Sequence[str], overrides: Mapping[str, object]) -> list[str]:
    """Replace the flags that the command has, and append the others."""
    result = list(words)
    for key, value in overrides.items():
        new = flag_words(key, value)
        name = _name_of(flag_words(key, True)[0])
        places = [i for i, word in enumerate(result) if _name_of(word) in (name, f"no-{name}")]
        for start in reversed(places):
            end = start + 1
            if "=" not in result[start] and not isinstance(value, bool):
                while end < len(result) and not is_flag(result[end]):
                    end += 1
            result[start:end] = new if start == places[0] else []
        if not places:
            result += new
    return result


def flag_words(key: str, value: object) -> list[str]:
    """Return the command-line words that set a flag to `value`.

    `key` is a long flag's name, or a flag with its dashes, such as llama.cpp's `-np`.
    """
    head, dot, inner = key.partition(".")
    flag = key if key.startswith("-") else f"--{head.replace('_', '-')}{dot}{inner}"
    if value is None:
        return []
    if isinstance(value, bool) and dot:
        return [f"{flag}={json.dumps(value)}"]
    if isinstance(value, bool):
        return [flag] if value else [f"--no-{flag[2:]}"] if flag.startswith("--") else []
    if isinstance(value, list) and not dot:
        return [flag, *map(as_text, value)]
    return [flag, as_text(value)]


def as_text(value: object) -> str:
    return (
        json.dumps(value, separators=(",", ":")) if isinstance(value, dict | list) else str(value)
    )


def _name_of(word: str) -> str | None:
    if not is_flag(word):
        return None
    flag = word.partition("=")[0]
    head, dot, inner = flag.partition(".")
    return _SHORT_FLAGS.get(flag) or head.removeprefix("--").replace("_", "-") + dot + inner
