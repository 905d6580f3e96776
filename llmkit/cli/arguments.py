"""Rewrites command-line arguments from the syntax that vLLM accepts to the one that Typer does."""

import difflib
import itertools
import json
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from llmkit.config.media_limits import FLAG as LIMITS_FLAG
from llmkit.config.media_limits import parse_limits
from llmkit.config.vllm_flags.flag import Arity
from llmkit.errors import ConfigError


class Flag(NamedTuple):
    """A flag's canonical name, and the kind of value that it takes."""

    name: str  # the spelling that is passed to Typer
    takes: Arity  # "anything" accepts dotted keys, and discards them


def normalise(args: Sequence[str], flags: Mapping[str, Flag]) -> list[str]:
    """Handle `--flag a b`, `--under_score`, `--unique-pref`, `-tp 2` and `--json.dotted.key value`.

    Unknown flags are refused here, since Typer would read `-pp 2` as `-p p` and a stray 2.
    """
    rest = deque(args)
    result: list[str] = []
    documents: dict[str, dict[str, Any]] = {}
    while rest and rest[0] != "--":
        word = rest.popleft()
        if not _is_flag(word):
            result.append(word)
            continue
        spelling, equals, attached = word.partition("=")
        spelling, *keys = spelling.split(".")
        flag = _look_up(spelling.replace("_", "-"), flags, dotted=bool(keys))
        if flag.takes == "nothing":
            result.append(flag.name + equals + attached)
            continue
        values = [attached] if equals else _take_values(flag, rest)
        if flag.takes == "json" and values == ["None"] and not keys:  # vLLM's "not given"
            result.append(f"{flag.name}=null")
        elif flag.takes == "json":
            _merge(documents.setdefault(flag.name, {}), keys, values[0], flag)
        else:
            result += [f"{flag.name}={value}" for value in values]
    result += [f"{name}={json.dumps(document)}" for name, document in documents.items()]
    return [*result, *rest]


def refuse_stray_values(words: Sequence[str], allowed: int, argument: str = "the model") -> None:
    """Raise ConfigError if the normalised `words` have more than `allowed` positional arguments.

    Typer's own error would quote the extra word, which may be part of a secret.
    """
    pairs = itertools.pairwise([None, *itertools.takewhile(lambda word: word != "--", words)])
    strays = [before for before, word in pairs if word and not word.startswith("-")][allowed:]
    if strays:
        before = strays[0]
        name = before.partition("=")[0] if before and before.startswith("-") else argument
        raise ConfigError(f"The word after {name} belongs to no flag. See --help.")


def expand_prefix(spelling: str, flags: Mapping[str, Flag]) -> str:
    """Return the long flag that `spelling` is a prefix of, or `spelling` if there is none."""
    if spelling in flags or not spelling.startswith("--") or spelling == "--":
        return spelling
    # Several spellings of one flag count as one candidate.
    candidates = {flag.name: name for name, flag in flags.items() if name.startswith(spelling)}
    if len(candidates) > 1:
        raise ConfigError(f"{spelling} could be any of {', '.join(sorted(candidates.values()))}.")
    return next(iter(candidates.values()), spelling)


def _is_flag(word: str) -> bool:
    return word.startswith("-") and word != "-" and not word[1].isdigit()


def _look_up(spelling: str, flags: Mapping[str, Flag], *, dotted: bool) -> Flag:
    if (spelling := expand_prefix(spelling, flags)) not in flags:
        close = difflib.get_close_matches(spelling, flags, n=1, cutoff=0.75)
        hint = f"Did you mean {close[0]}?" if close else "See --help."
        raise ConfigError(f"This command has no option {spelling}. {hint}")
    if dotted and flags[spelling].takes not in ("json", "anything"):
        raise ConfigError(f"{spelling} does not take JSON, so it has no dotted keys.")
    return flags[spelling]


def _take_values(flag: Flag, rest: deque[str]) -> list[str]:
    if flag.takes == "optional" and (not rest or _is_flag(rest[0])):
        return ["true"]
    # A value may begin with a dash, as a prompt can. But if the next word looks like a long flag,
    # the value is missing.
    if not rest or (rest[0].startswith("--") and rest[0][2:3].isalpha() and " " not in rest[0]):
        raise ConfigError(f"{flag.name} needs a value.")
    values = [rest.popleft()]
    while flag.takes == "many" and rest and not _is_flag(rest[0]):
        values.append(rest.popleft())
    return values


def _merge(document: dict[str, Any], keys: list[str], text: str, flag: Flag) -> None:
    """Set the dotted `keys` in a JSON flag's document. A key that ends in + appends to a list."""
    try:
        value = parse_limits(text) if flag.name == LIMITS_FLAG else json.loads(text)
    except (ValueError, RecursionError):
        value = text
    if not keys:
        if not isinstance(value, dict):
            raise ConfigError(f"""{flag.name} takes a JSON object, such as '{{"key": 1}}'.""")
        document.update(value)
        return
    *parents, last = keys
    for key in parents:
        if not isinstance(document.setdefault(key, {}), dict):
            raise ConfigError(f"{flag.name} gives {key!r} both a value and keys of its own.")
        document = document[key]
    if not last.endswith("+"):
        document[last] = value
    elif isinstance(items := document.setdefault(last[:-1], []), list):
        items += text.split(",") if isinstance(value, str) else [value]
    else:
        raise ConfigError(f"{flag.name} appends to {last[:-1]!r}, which is not a list.")
