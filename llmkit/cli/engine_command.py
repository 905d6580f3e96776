"""The command class for commands that start an engine."""

import json
from collections.abc import Collection
from pathlib import Path

from llmkit.cli.arguments import Flag, normalise, refuse_stray_values
from llmkit.cli.command import VllmStyleCommand
from llmkit.cli.help_search import HelpRow
from llmkit.cli.logs import log_once_configured
from llmkit.config.unsupported_flags import check_unsupported, describe_handling
from llmkit.config.vllm_flags import BY_NAME
from llmkit.config.vllm_flags.unset import UNSET_WORDS
from llmkit.errors import ConfigError


class EngineCommand(VllmStyleCommand):
    """A command that also reads `--config`, and handles the vLLM flags that llmkit lacks."""

    more_help = (
        (
            "--config FILE",
            "A YAML file of flags, named without dashes. The command line overrides it.",
        ),
    )

    def unsupported_help(self, own: Collection[str]) -> list[HelpRow]:
        return [
            (", ".join(filter(None, (flag.alias, name))), describe_handling(flag, group))
            for name, (flag, group) in BY_NAME.items()
            if name not in own
        ]

    def rewrite(self, args: list[str], flags: dict[str, Flag]) -> list[str]:
        unsupported = _unsupported_flags(flags)
        known = unsupported | flags | {"--hf-token": Flag("--hf-token", "optional")}
        words = normalise(args, known | {"--config": Flag("--config", "one")})
        end = words.index("--") if "--" in words else len(words)
        words, rest = words[:end], words[end:]
        refuse_stray_values(words, allowed=1)
        named = {_option_of(word) for word in words} | ({"model"} if rest[1:] else set())
        notices: list[str] = []
        in_file = _read_config(words, known, named, notices)
        from_file = [word for word in in_file if _option_of(word) not in named]

        own: list[str] = []
        given_unsupported: dict[str, object] = {}
        for word in from_file + words:
            name, equals, text = word.partition("=")
            if name == "--config" or word in UNSET_WORDS:
                continue
            if name not in unsupported:
                own.append(word)
            elif unsupported[name].takes != "nothing":
                given_unsupported[name] = (
                    json.loads(text) if unsupported[name].takes == "json" else text
                )
            elif equals:
                raise ConfigError(f"{name} takes no value.")
            else:
                given_unsupported[f"--{_option_of(word)}"] = not name.startswith("--no-")
        log_once_configured(notices + check_unsupported(given_unsupported))
        return own + rest


def _unsupported_flags(own: dict[str, Flag]) -> dict[str, Flag]:
    flags: dict[str, Flag] = {}
    for name, (flag, _) in BY_NAME.items():
        if name in own:
            continue
        flags |= dict.fromkeys(filter(None, (name, flag.alias)), Flag(name, flag.takes))
        if flag.takes == "nothing":
            flags[f"--no-{name[2:]}"] = Flag(f"--no-{name[2:]}", "nothing")
    if optimize := flags.get("-O"):
        flags |= {f"-O{level}": Flag(f"{optimize.name}={level}", "nothing") for level in range(4)}
    return flags


def _option_of(word: str) -> str:
    """Return the name of the option that a normalised word sets, without `--` or `--no-`."""
    if not word.startswith("-"):
        return "model"
    return word.partition("=")[0].removeprefix("--no-").removeprefix("--")


def _read_config(
    words: list[str], flags: dict[str, Flag], named: set[str], notices: list[str]
) -> list[str]:
    paths = [word.partition("=")[2] for word in words if word.startswith("--config=")]
    if not paths:
        return []
    if len(paths) > 1:
        raise ConfigError("--config takes one file.")
    from llmkit.cli.config_file import read_flags  # YAML is slow to import

    allowed = {name: flag for name, flag in flags.items() if name != "--help"}
    return read_flags(Path(paths[0]), allowed, named, notices.append)
