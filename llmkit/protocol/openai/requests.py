"""Request bodies. These types check each field's type, and the frontend checks its value.

The names and docstrings of these classes appear in the OpenAPI document.
"""

import contextlib
import re
from typing import Annotated, Any, Literal, cast

import msgspec
from msgspec import Meta

from llmkit.errors import RequestError
from llmkit.frontend.inputs.planner import MAX_CHOICES, check_choice_count
from llmkit.protocol.common.json_shape import check_arguments, count_items
from llmkit.protocol.common.requests import (
    LARGE_BODY_BYTES,
    FunctionName,
    ModelRequest,
    SamplingRequest,
)

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ThinkingBudget = Annotated[int, Meta(ge=-1, le=2**31)]  # -1 is no limit

_LIST_OF_PROMPTS = re.compile(rb'\[\s*["\[]')  # as opposed to the token ids of one prompt


class Function(msgspec.Struct, frozen=True, omit_defaults=True):
    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(msgspec.Struct, frozen=True, tag_field="type", tag="function"):
    function: Function


class AllowedTools(msgspec.Struct, frozen=True):
    mode: Literal["auto", "required"]
    tools: list[Tool]  # only their names count


class ToolChoice(msgspec.Struct, frozen=True):
    type: Literal["function", "allowed_tools"] = "function"
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


class JsonSchema(msgspec.Struct, frozen=True):
    """Its name and description reach no model, and it is enforced whether strict or not."""

    schema: dict[str, Any] | None = None


class ResponseFormat(msgspec.Struct, frozen=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    whitespace_pattern: str | None = None
    structural_tag: str | None = None


class StreamOptions(msgspec.Struct, frozen=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationRequest(SamplingRequest, frozen=True, kw_only=True):
    """What completions and chat completions take."""

    stream_options: StreamOptions | None = None
    n: int = 1
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    max_tokens: int | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "left"
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None

    def sampling(self) -> dict[str, Any]:
        return super().sampling() | {
            "n": self.n,
            "prompt_logprobs": self.prompt_logprobs,
            "logprob_token_ids": self.logprob_token_ids,
        }


class _UnparsedPrompts(msgspec.Struct):
    prompt: msgspec.Raw = msgspec.Raw()
    n: int | None = None


class CompletionRequest(GenerationRequest, frozen=True, kw_only=True):
    prompt: str | list[str | int | list[int]]
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True

    @classmethod
    def check_unparsed(cls, body: bytes) -> None:
        super().check_unparsed(body)
        if len(body) <= LARGE_BODY_BYTES:
            return
        # The parsing that follows reports these errors.
        with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            fields = msgspec.json.decode(body, type=_UnparsedPrompts, strict=False)
            prompts = bytes(fields.prompt)
            if _LIST_OF_PROMPTS.match(prompts) and (count := count_items(prompts)) > MAX_CHOICES:
                check_choice_count(count, max(fields.n or 1, 1))

    def prompts(self) -> list[str | list[int]]:
        """The prompts of any of the four forms: a text, token ids, or a list of either."""
        if isinstance(self.prompt, str):
            return [self.prompt]
        kinds = set(map(type, self.prompt))  # no Python loop, as there may be millions
        if kinds <= {int}:
            return [cast(list[int], self.prompt)]
        if int in kinds:
            raise RequestError("prompt mixes token ids with whole prompts.", "prompt")
        return cast(list[str | list[int]], self.prompt)


class ChatRequest(GenerationRequest, frozen=True, kw_only=True):
    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    add_special_tokens: bool = False
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    mm_processor_kwargs: dict[str, Any] | None = None
    media_io_kwargs: Any = None  # refused only with images, since text never needs it
    tools: list[Tool] = msgspec.field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: ReasoningEffort | None = None
    include_reasoning: bool = True
    thinking_token_budget: ThinkingBudget = -1
    return_prompt_text: bool = False

    def check_parsed(self) -> None:
        check_arguments(self.messages)


class TokenizeRequest(ModelRequest, frozen=True, kw_only=True):
    """Takes `prompt`, or `messages` with the fields that shape a chat's prompt."""

    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    add_special_tokens: bool | None = None  # true for a prompt, and false for messages
    return_token_strs: bool = False
    tools: list[Tool] = msgspec.field(default_factory=list)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    mm_processor_kwargs: dict[str, Any] | None = None
    reasoning_effort: ReasoningEffort | None = None

    def check_parsed(self) -> None:
        check_arguments(self.messages or ())


class DetokenizeRequest(ModelRequest, frozen=True, kw_only=True):
    tokens: list[int]
