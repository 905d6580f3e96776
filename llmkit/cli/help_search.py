"""Picks the parts of a command's help that `--help=KEYWORD` asks for."""

import itertools
import re
from collections.abc import Sequence

from llmkit.errors import ConfigError

HelpRow = tuple[str, str]  # a flag's names, and its description

_UNSUPPORTED = "vLLM flags that llmkit lacks"
# The sections that hold the flags of each group in vLLM's help.
_VLLM_GROUPS = {
    "frontend": ("Server", "Keys, TLS and CORS", "Logs", "Text, images and sampling"),
    "modelconfig": ("Model",),
    "loadconfig": ("Model",),
    "cacheconfig": ("KV cache", "KV tiers"),
    "schedulerconfig": ("Scheduling",),
    "loraconfig": ("LoRA adapters",),
    "parallelconfig": ("Device", "Replicas and clusters"),
}


def keyword_of(words: Sequence[str]) -> str | None:
    """Return the KEYWORD of `--help=KEYWORD` in normalised arguments, if there is one."""
    for word in itertools.takewhile(lambda word: word != "--", words):
        if word.startswith(("--help=", "-h=")):
            return word.partition("=")[2]
    return None


def search_help(
    keyword: str, sections: dict[str, list[HelpRow]], unsupported: list[HelpRow]
) -> dict[str, list[HelpRow]]:
    """Return the section that `keyword` names, or else the flags whose names contain it."""
    wanted = _fold(keyword)
    titles = [
        title
        for title in sections
        if _fold(title) == wanted or title in _VLLM_GROUPS.get(wanted, ())
    ]
    if titles:
        return {title: sections[title] for title in titles}
    found = {
        title: matches
        for title, rows in (sections | {_UNSUPPORTED: unsupported}).items()
        if (matches := [row for row in rows if wanted == "all" or _has_flag_with(row, wanted)])
    }
    if not found:
        raise ConfigError(
            f"No section or flag matches {keyword!r}. Try --help=all, or a section: "
            f"{'; '.join(sections)}."
        )
    return found


def _fold(text: str) -> str:
    return re.sub(r"[\s_]", "-", text).lower()


def _has_flag_with(row: HelpRow, text: str) -> bool:
    return any(text in name for name in re.findall(r"-[\w-]+", row[0].lower()))
