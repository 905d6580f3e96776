"""The options of a request to a pooling model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from llmkit.frontend.checks import check_boolean, check_integer, check_text, invalid_value

Side = Literal["left", "right"]
_MAX_COUNT = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    """What is done to a vector after pooling."""

    dimensions: int | None = None  # keeps this many leading values of an embedding
    use_activation: bool | None = None  # normalisation, sigmoid or softmax; None is the model's

    def __post_init__(self) -> None:
        if self.dimensions is not None:
            check_integer("dimensions", self.dimensions, 1, _MAX_COUNT)
        if self.use_activation is not None:
            check_boolean("use_activation", self.use_activation)


class TokenizeOptions(msgspec.Struct, frozen=True, kw_only=True):
    """How texts become token ids. None stands for the default."""

    truncate_prompt_tokens: int | None = None  # -1 keeps as many as fit
    truncation_side: Side | None = None
    add_special_tokens: bool | None = None
    # The rest is only for pairs. 0 is no limit.
    max_tokens_per_query: int = 0
    max_tokens_per_doc: int = 0
    instruction: str | None = None
    chat_template_kwargs: Mapping[str, Any] = {}

    def __post_init__(self) -> None:
        if self.truncate_prompt_tokens is not None:
            check_integer("truncate_prompt_tokens", self.truncate_prompt_tokens, -1, _MAX_COUNT)
        if self.truncation_side not in (None, "left", "right"):
            raise invalid_value("truncation_side", "'left' or 'right'", self.truncation_side)
        if self.add_special_tokens is not None:
            check_boolean("add_special_tokens", self.add_special_tokens)
        check_integer("max_tokens_per_query", self.max_tokens_per_query, 0, _MAX_COUNT)
        check_integer("max_tokens_per_doc", self.max_tokens_per_doc, 0, _MAX_COUNT)
        if self.instruction is not None:
            check_text("instruction", self.instruction)
        if not isinstance(self.chat_template_kwargs, Mapping):
            raise invalid_value("chat_template_kwargs", "a mapping", self.chat_template_kwargs)


def check_truncation(name: str, keep: int | None, max_model_len: int) -> None:
    """Checks a value of `truncate_prompt_tokens`. An error calls it `name`."""
    if keep is not None and keep != -1 and not 1 <= keep <= max_model_len:
        raise invalid_value(name, f"from 1 to {max_model_len}, or -1 for as many as fit", keep)
