"""The output constraints that a request can ask for, and the checks that need no model."""

import copy
from typing import Any, Self

import msgspec

from llmkit.errors import RequestError
from llmkit.frontend.checks import (
    check_boolean,
    check_integer,
    check_list,
    check_text,
    invalid_value,
)

FIELD = "structured_outputs"  # the `param` of every error about a constraint
_KINDS = ("json", "regex", "choice", "grammar", "json_object")
_UNSUPPORTED = {
    "structural_tag": "Write the tags into a Lark grammar.",
    "whitespace_pattern": "disable_any_whitespace gives JSON on one line.",
    "disable_additional_properties": 'Put "additionalProperties": false in the schema.',
}


class StructuredOutputsParams(msgspec.Struct, kw_only=True):
    """A constraint on the output. Set exactly one of the first five fields."""

    json: str | dict[str, Any] | None = None  # a JSON schema, or its text
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # GBNF or Lark
    json_object: bool | None = None
    disable_any_whitespace: bool = False  # JSON on one line, spaced as by `json.dumps`
    # vLLM has these too. They are refused.
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    structural_tag: str | None = None

    def __post_init__(self) -> None:
        try:
            self._check_types()
            self._check_together()
        except RequestError as error:
            raise RequestError(str(error), FIELD) from None

    def clone(self) -> Self:
        copied = copy.copy(self)
        copied.__post_init__()
        return copied

    def _check_types(self) -> None:
        if not isinstance(self.json, str | dict | None):
            raise invalid_value("json", "a JSON schema, as an object or as text", self.json)
        for name in ("regex", "grammar"):
            if getattr(self, name) is not None:
                check_text(name, getattr(self, name))
        if self.choice is not None:
            items = check_list("choice", self.choice, "strings")
            self.choice = [check_text("choice", item) for item in items]
            if not self.choice:
                raise invalid_value("choice", "a list of at least one string", self.choice)
        if self.json_object is not None and not check_boolean("json_object", self.json_object):
            self.json_object = None
        check_boolean("disable_any_whitespace", self.disable_any_whitespace)

    def _check_together(self) -> None:
        for name, remedy in _UNSUPPORTED.items():
            if getattr(self, name) not in (None, False):
                raise RequestError(f"llmkit cannot enforce {name}. {remedy}")
        given = [name for name in _KINDS if getattr(self, name) is not None]
        if len(given) != 1:
            raise RequestError(
                f"{FIELD} needs exactly one of {', '.join(_KINDS)}, "
                f"but has {' and '.join(given) or 'none'}."
            )
        if self.disable_any_whitespace and self.json is None and not self.json_object:
            raise RequestError(f"disable_any_whitespace is for JSON, and not for {given[0]}.")


class Reasoning(msgspec.Struct, frozen=True, kw_only=True):
    """The tokens that delimit a model's reasoning. `structured_outputs` applies only after it."""

    end_token_ids: tuple[int, ...]  # in this order, they end the reasoning
    # Empty if the prompt has opened the reasoning. Otherwise the model opens it with these, as its
    # first tokens, or else answers at once.
    start_token_ids: tuple[int, ...] = ()
    # The marker that opens a tool call. It ends the reasoning too, and is the answer's first token.
    call_token_id: int | None = None
    budget: int | None = None  # after this many tokens of reasoning, its end is forced
    # Whether the output must open with the start marker, and must complete an end marker that it
    # has begun.
    forces_markers: bool = False
    banned_token_ids: tuple[int, ...] = ()  # during the reasoning, as they would end it another way

    def __post_init__(self) -> None:
        if not self.end_token_ids:
            raise invalid_value("end_token_ids", "at least one token", self.end_token_ids)
        if self.budget is not None:
            check_integer("thinking_token_budget", self.budget, 0, 2**63 - 1)
