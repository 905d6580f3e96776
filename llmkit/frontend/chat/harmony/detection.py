"""Recognises a harmony model by its tokenizer, and sets its parsers and stop tokens."""

import msgspec

from llmkit.config.frontend import FrontendConfig
from llmkit.errors import ConfigError
from llmkit.frontend.chat.harmony.markers import CHANNEL, END, MARKERS, STOPS
from llmkit.frontend.tokenization.tokenizer import Tokenizer

CALL_PARSER, REASONING_PARSER = "openai", "openai_gptoss"


def is_harmony_template(template: str, tokenizer: Tokenizer) -> bool:
    return CHANNEL in template and _has_markers(tokenizer)


def with_harmony_parsers(config: FrontendConfig, tokenizer: Tokenizer) -> FrontendConfig:
    """Turns on both parsers and automatic tool choice, if the model or a flag calls for harmony."""
    flags = (
        ("--tool-call-parser", config.tool_call_parser, CALL_PARSER),
        ("--reasoning-parser", config.reasoning_parser, REASONING_PARSER),
    )
    named = [f"{flag} {given}" for flag, given, own in flags if given == own]
    if not named and not is_harmony_template(str(tokenizer.pretrained.chat_template), tokenizer):
        return config
    if missing := [marker for marker in MARKERS if marker not in tokenizer.added_ids]:
        raise ConfigError(
            f"{named[0]} reads the harmony format of gpt-oss, but this model's tokenizer has no "
            f"{missing[0]} token. Choose the parser of this model's format."
        )
    for flag, given, own in flags:
        if given not in (None, own):
            raise ConfigError(
                f"{flag} {given} cannot read the harmony format that this model writes. "
                f"Use {flag} {own}, or drop the flag."
            )
    return msgspec.structs.replace(
        config,
        tool_call_parser=CALL_PARSER,
        reasoning_parser=REASONING_PARSER,
        enable_auto_tool_choice=True,
    )


def with_harmony_stops(eos_ids: set[int | None], tokenizer: Tokenizer) -> set[int | None]:
    """Corrects a harmony model's EOS tokens, which some checkpoints list wrongly."""
    if not _has_markers(tokenizer):
        return eos_ids
    ids = tokenizer.added_ids
    return (eos_ids | {ids[marker] for marker in STOPS}) - {ids[END]}


def _has_markers(tokenizer: Tokenizer) -> bool:
    return all(marker in tokenizer.added_ids for marker in MARKERS)
