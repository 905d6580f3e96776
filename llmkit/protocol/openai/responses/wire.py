"""The request and the reply. The names of these classes appear in the OpenAPI document."""

from typing import Any, ClassVar, Literal

import msgspec

from llmkit.protocol.common.requests import OTHER_APIS, SamplingRequest, Unsupported
from llmkit.protocol.openai.requests import ReasoningEffort, ThinkingBudget
from llmkit.protocol.openai.responses.items import OutputItem


class TextFormat(msgspec.Struct, frozen=True, omit_defaults=True):
    """A schema is enforced whether strict or not. Its name and description reach no model."""

    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class TextConfig(msgspec.Struct, frozen=True):
    format: TextFormat | None = TextFormat("text")
    verbosity: str | None = None  # a hint


class ReasoningConfig(msgspec.Struct, frozen=True):
    effort: ReasoningEffort | None = None
    summary: str | None = None  # a hint: the reply has the reasoning itself
    context: Literal["auto"] | None = None  # the chat template decides which reasoning stays


class ToolName(msgspec.Struct, frozen=True, omit_defaults=True):
    type: str
    name: str | None = None
    namespace: str | None = None


class ResponseToolChoice(ToolName, frozen=True):
    type: Literal["function", "custom", "allowed_tools"]
    mode: Literal["auto", "required"] | None = None
    tools: list[ToolName] | None = None


class ResponsesRequest(SamplingRequest, frozen=True, kw_only=True):
    unsupported: ClassVar[Unsupported] = {
        **SamplingRequest.unsupported,
        **OTHER_APIS,
        "background": (False,),
        "context_management": ([],),
        "conversation": (),
        "enable_response_messages": (False,),
        "moderation": (),
        "previous_input_messages": ([],),
        "prompt": (),
        "truncation": ("disabled",),
    }

    input: str | list[dict[str, Any]] = msgspec.field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = None
    tools: list[dict[str, Any]] = msgspec.field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | ResponseToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    include: list[str] = msgspec.field(default_factory=list)
    top_logprobs: int = 0
    metadata: dict[str, Any] = msgspec.field(default_factory=dict)
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    mm_processor_kwargs: dict[str, Any] | None = None
    thinking_token_budget: ThinkingBudget = -1

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include


class InputTokensDetails(msgspec.Struct):
    cached_tokens: int
    cache_write_tokens: int = 0  # writes to the prefix cache cost nothing, so none are counted


class OutputTokensDetails(msgspec.Struct):
    reasoning_tokens: int


class ResponseUsage(msgspec.Struct, kw_only=True):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class ResponseError(msgspec.Struct):
    code: str
    message: str


class IncompleteDetails(msgspec.Struct):
    reason: Literal["max_output_tokens"] = "max_output_tokens"


class ResponseObject(msgspec.Struct, kw_only=True, tag_field="object", tag="response"):
    id: str
    created_at: int
    completed_at: int | None = None
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"] = "in_progress"
    output: list[OutputItem] = []
    usage: ResponseUsage | None = None
    error: ResponseError | None = None
    incomplete_details: IncompleteDetails | None = None
    # The rest repeats the request.
    instructions: str | None
    previous_response_id: str | None
    store: bool
    max_output_tokens: int | None
    temperature: float | None
    top_p: float | None
    tools: list[dict[str, Any]]
    tool_choice: str | ResponseToolChoice
    parallel_tool_calls: bool
    text: TextConfig
    reasoning: ReasoningConfig
    top_logprobs: int
    metadata: dict[str, Any]
    truncation: Literal["disabled"] = "disabled"


class DeletedResponse(msgspec.Struct, tag_field="object", tag="response"):
    id: str
    deleted: bool = True
