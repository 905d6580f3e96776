"""`Conversation`: a chat request, in a form that does not depend on the API that brought it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import msgspec

from llmkit.errors import RequestError
from llmkit.frontend.constraints.params import FIELD, StructuredOutputsParams

ToolMode = Literal["none", "auto", "required", "named"]  # "named" requires exactly one call


class ToolDefinition(msgspec.Struct, frozen=True, omit_defaults=True):
    """A function that the model may call. The chat template sees the fields that are set."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None  # a JSON schema
    strict: bool | None = None  # whether to enforce the schema when the mode is "auto"


class ToolPolicy(msgspec.Struct, frozen=True):
    """Whether the model must call a tool, and which tools it may call."""

    mode: ToolMode = "auto"
    names: Sequence[str] | None = None  # None allows every tool


class OutputConstraint(msgspec.Struct, frozen=True):
    """The schema, regex or grammar that the output must match, if there is one."""

    field: str = FIELD  # the request field that asked for it
    params: StructuredOutputsParams | None = None

    @classmethod
    def of_schema(cls, field: str, schema: dict[str, Any]) -> "OutputConstraint":
        with cls(field).naming_field():
            return cls(field, StructuredOutputsParams(json=schema))

    @contextmanager
    def naming_field(self) -> Iterator[None]:
        """Makes an error about the constraint name the request field that asked for it."""
        try:
            yield
        except RequestError as error:
            if error.param != FIELD:
                raise
            field = self.field
            message = str(error) if field in str(error) else f"{field} is refused. {error}"
            raise RequestError(message, field) from None


class Conversation(msgspec.Struct, frozen=True, kw_only=True):
    """The messages, and all settings for the reply. `prepare_chat` checks the values."""

    messages: Sequence[Mapping[str, Any]]  # in the format of Hugging Face chat templates

    tools: Sequence[ToolDefinition] = ()
    tool_policy: ToolPolicy = ToolPolicy()
    parallel_tool_calls: bool = True
    constraint: OutputConstraint = OutputConstraint()  # for an answer that calls no tool

    reasoning_effort: str | None = None
    include_reasoning: bool = True
    thinking_token_budget: int | None = None

    # Tools that the template shows exactly as given. Calls to them are neither parsed nor enforced.
    template_tools: Sequence[Mapping[str, Any]] = ()
    template: str | None = None  # replaces the model's chat template
    template_kwargs: Mapping[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    mm_processor_kwargs: Mapping[str, Any] | None = None  # settings for resizing its images
    truncate_prompt_tokens: int | None = None  # -1 keeps as many as fit
    truncation_side: Literal["left", "right"] = "left"

    max_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    sampling: Mapping[str, Any] = {}  # other fields of `SamplingParams`; None means the default

    def template_variables(self) -> dict[str, Any]:
        """Returns `template_kwargs`, plus the variables that `reasoning_effort` implies."""
        if (effort := self.reasoning_effort) is None:
            return dict(self.template_kwargs)
        implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        return {**implied, **self.template_kwargs}

    def thinking_switch(self, defaults: Mapping[str, Any]) -> bool | None:
        """Returns whether the template's variables turn thinking on, or None if they do not say."""
        variables = {**defaults, **self.template_variables()}
        switches = (variables.get("enable_thinking"), variables.get("thinking"))
        if False in switches:
            return False
        return True if any(switches) else None
