"""Gives each of vLLM's options that llmkit lacks its fate: no word, a notice, or a refusal."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping

from llmkit.config.options import Section, fields_of, refuse_unknown
from llmkit.config.vllm_flags import BY_NAME, VllmFlag
from llmkit.errors import ConfigError

logger = logging.getLogger(__name__)


def judge(given: Mapping[str, object], *, as_keywords: bool = False) -> list[str]:
    """A notice for each flag that only tunes. Raises one error with all of the refusals.

    No value is repeated, since a connector's settings can hold a password.
    """
    notices: list[str] = []
    refusals: dict[str, list[str]] = defaultdict(list)
    for name, value in given.items():
        flag, group = BY_NAME[name]
        shown = _keyword(name) if as_keywords else name
        if _is_same(flag, value):
            continue
        if group.fate == "notice":
            notices.append(f"{shown} has no effect: {group.reason}.")
        elif isinstance(value, dict) and value.keys() <= set(flag.tuning_keys):
            notices.append(f"{shown} has no effect: llmkit has no choice of {', '.join(value)}.")
        else:
            others = [str(same) for same in flag.same if flag.takes == "one" and same != ""]
            refusals[group.reason].append(
                shown + (f" other than {' or '.join(others)}" * bool(others))
            )
    if refusals:
        parts = [f"{', '.join(names)} ({reason})" for reason, names in refusals.items()]
        raise ConfigError(f"llmkit cannot honour {'; '.join(parts)}. Start it without.")
    return notices


def sift_keywords(options: Mapping[str, object], sections: Iterable[type[Section]]) -> None:
    """Judge the keyword arguments that none of `sections` has, and log the notices."""
    sections = list(sections)
    real = {field.name for section in sections for field in fields_of(section)}
    lacking = {_keyword(name): name for name in BY_NAME if _keyword(name) not in real}
    refuse_unknown([name for name in options if name not in lacking], sections)
    given = {lacking[name]: value for name, value in options.items() if name in lacking}
    for notice in judge(given, as_keywords=True):
        logger.warning("%s", notice)


def _keyword(flag: str) -> str:
    return flag[2:].replace("-", "_")


def _is_same(flag: VllmFlag, value: object) -> bool:
    if value in (None, "None", [], *flag.same):  # vLLM's parser reads None as left out
        return True
    try:
        return isinstance(value, str) and float(value) in flag.same
    except ValueError:
        return False
