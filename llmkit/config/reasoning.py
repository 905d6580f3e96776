"""vLLM's --reasoning-config, which names the markers that a thinking budget writes."""

from typing import Annotated, Any

import msgspec

from llmkit.config.options import Option, Section
from llmkit.errors import ConfigError

_KEYS = ("reasoning_parser", "reasoning_start_str", "reasoning_end_str")


class ReasoningConfig(Section, frozen=True, kw_only=True):
    """Text, images and sampling"""

    reasoning_config: Annotated[
        dict[str, Any],
        Option(
            "reasoning_start_str and reasoning_end_str, the markers around reasoning. They must be "
            "those of --reasoning-parser."
        ),
    ] = msgspec.field(default_factory=dict)

    def check(self, parser: tuple[str, str, str] | None) -> None:
        """Raise ConfigError unless the settings match the parser's name and its two markers."""
        if unknown := [key for key in self.reasoning_config if key not in _KEYS]:
            raise ConfigError(
                f"--reasoning-config has no key {unknown[0]!r}. It takes {', '.join(_KEYS)}."
            )
        given = {
            key: value for key, value in self.reasoning_config.items() if value not in (None, "")
        }
        if not given:
            return
        if parser is None:
            raise ConfigError("--reasoning-config needs --reasoning-parser.")
        for key, actual in zip(_KEYS, parser, strict=True):
            if given.get(key, actual) != actual:
                raise ConfigError(
                    f"--reasoning-config cannot set {key} to {given[key]!r}: the {parser[0]} "
                    f"parser has fixed markers. Use {actual!r}, or drop the key."
                )
