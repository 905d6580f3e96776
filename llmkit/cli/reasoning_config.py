"""Reads --reasoning-config, which must agree with the markers of --reasoning-parser."""

from llmkit.cli.options import Options
from llmkit.config.options import build_section
from llmkit.config.reasoning import ReasoningConfig


def read_reasoning_config(options: Options, parser: str | None) -> ReasoningConfig:
    config = build_section(ReasoningConfig, options)
    if config.reasoning_config:
        from llmkit.frontend.chat.parsers.formats import REASONING_FORMATS

        markers = REASONING_FORMATS[parser] if parser else None
        config.check((parser, markers.start, markers.end) if parser and markers else None)
    return config
