"""vLLM's --reasoning-config, which names the markers that a thinking budget writes."""

from typing import Annotated, Any

import msgspec

from llmkit.config.options import Option, Section
from llmkit.errors import ConfigError

_KEYS = ("reasoning_parser", "reasoning_start_str", "reasoning_end_str")
# The start and end markers of each reasoning parser.
MARKERS = dict.fromkeys(("qwen3", "deepseek_r1", "glm45"), ("<think>", "</think>"))


class ReasoningConfig(Section, frozen=True, kw_only=True):
    """Text and sampling"""

    reasoning_config: Annotated[
        dict[str, Any],
        Option(
            "reasoning_start_str and reasoning_end_str, the markers around reasoning. They must be "
            "those of --reasoning-parser."
        ),
    ] = msgspec.field(default_factory=dict)

    def check(self, parser: str | None) -> None:
        """Raise ConfigError unless the settings describe what `parser` does anyway."""
        if unknown := [key for key in self.reasoning_config if key not in _KEYS]:
            raise ConfigError(
                f"--reasoning-config has no key {unknown[0]!r}. It takes {', '.join(_KEYS)}."
            )
        given = {
            key: value for key, value in self.reasoning_config.items() if value not in (None, "")
        }
        if given and parser is None:
            raise ConfigError("--reasoning-config needs --reasoning-parser.")
        actual = dict(zip(_KEYS, (parser, *MARKERS.get(parser or "", ())), strict=False))
        for key, value in given.items():
            if value != actual.get(key):
                choice = (
                    f"Use {actual[key]!r}, or drop the key" if key in actual else "Drop the key"
                )
                raise ConfigError(
                    f"--reasoning-config cannot set {key} to {value!r}: the {parser} parser "
                    f"has fixed markers. {choice}."
                )
