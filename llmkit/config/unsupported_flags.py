"""Handles the vLLM options that llmkit lacks: accepts them silently, warns, or refuses them."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping

from llmkit.config.options import Section, fields_of, refuse_unknown
from llmkit.config.vllm_flags import BY_NAME
from llmkit.config.vllm_flags.flag import FlagGroup, VllmFlag
from llmkit.errors import ConfigError

logger = logging.getLogger(__name__)


def check_unsupported(given: Mapping[str, object], *, as_keywords: bool = False) -> list[str]:
    """Return a notice for each ignored flag, or raise one error that names all the refused flags.

    The messages never quote a value, since a connector's settings can hold a password.
    """
    notices: list[str] = []
    refusals: dict[str, list[str]] = defaultdict(list)
    for name, value in given.items():
        flag, group = BY_NAME[name]
        shown = _keyword(name) if as_keywords else name
        if isinstance(value, dict):
            value = {key: each for key, each in value.items() if each or key not in flag.off_keys}
        if _is_no_op(flag, value):
            continue
        if group.handling == "notice":
            notices.append(f"{shown} has no effect: {group.reason}.")
        elif isinstance(value, dict) and value.keys() <= set(flag.tuning_keys):
            notices.append(f"{shown} has no effect: llmkit has no choice of {', '.join(value)}.")
        else:
            others = _no_op_text(flag)
            refusals[group.reason].append(f"{shown} other than {others}" if others else shown)
    if refusals:
        parts = [f"{', '.join(names)} ({reason})" for reason, names in refusals.items()]
        raise ConfigError(f"llmkit cannot honour {'; '.join(parts)}. Start it without.")
    return notices


def check_keyword_options(options: Mapping[str, object], sections: Iterable[type[Section]]) -> None:
    """Check the keyword arguments that are not in `sections`, and warn of ignored ones."""
    sections = list(sections)
    real = {field.name for section in sections for field in fields_of(section)}
    unsupported = {_keyword(name): name for name in BY_NAME if _keyword(name) not in real}
    refuse_unknown([name for name in options if name not in unsupported], sections)
    given = {unsupported[name]: value for name, value in options.items() if name in unsupported}
    for notice in check_unsupported(given, as_keywords=True):
        logger.warning("%s", notice)


def describe_handling(flag: VllmFlag, group: FlagGroup) -> str:
    """Say what llmkit does with a flag, for --help."""
    handling = "Has no effect" if group.handling == "notice" else "Refused"
    others = _no_op_text(flag) if group.handling == "refused" else ""
    return f"{handling}{f' unless it is {others}' if others else ''}: {group.reason}."


def _no_op_text(flag: VllmFlag) -> str:
    return " or ".join(
        str(each) for each in flag.no_op_values if flag.takes == "one" and each != ""
    )


def _keyword(flag: str) -> str:
    return flag[2:].replace("-", "_")


def _is_no_op(flag: VllmFlag, value: object) -> bool:
    if value in (None, "None", [], *flag.no_op_values):  # vLLM's parser treats "None" as not given
        return True
    try:
        return isinstance(value, str) and float(value) in flag.no_op_values
    except ValueError:
        return False
