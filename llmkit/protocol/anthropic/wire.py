"""The requests and replies. The names of these classes appear in the OpenAPI document."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from llmkit.protocol.common.requests import OTHER_APIS, FunctionName, SamplingRequest, Unsupported

Effort = Literal["low", "medium", "high", "xhigh", "max"]


class _Typed(msgspec.Struct, frozen=True, tag_field="type"):
    pass


class TextBlock(_Typed, frozen=True, tag="text"):
    text: str


class ThinkingBlock(_Typed, frozen=True, tag="thinking"):
    thinking: str
    signature: str | None = None


class RedactedThinkingBlock(_Typed, frozen=True, tag="redacted_thinking"):
    """Only Anthropic can read it, so it is left out of the prompt."""


class ToolUseBlock(_Typed, frozen=True, tag="tool_use"):
    id: str
    name: str
    input: Mapping[str, Any]


class ImageSource(msgspec.Struct, frozen=True):
    type: str  # base64 or url
    data: str = ""
    url: str = ""


class ImageBlock(_Typed, frozen=True, tag="image"):
    source: ImageSource


class DocumentSource(msgspec.Struct, frozen=True):
    type: str
    data: str = ""


class DocumentBlock(_Typed, frozen=True, tag="document"):
    """Only a source of plain text can be read."""

    source: DocumentSource
    title: str | None = None
    context: str | None = None


class ToolReferenceBlock(_Typed, frozen=True, tag="tool_reference"):
    tool_name: str


class ToolResultBlock(_Typed, frozen=True, tag="tool_result"):
    tool_use_id: str
    content: str | list[TextBlock | ToolReferenceBlock | ImageBlock | DocumentBlock] | None = None
    is_error: bool | None = None


class MessagesTool(msgspec.Struct, frozen=True):
    name: FunctionName
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    eager_input_streaming: bool | None = None


class NamedTool(_Typed, frozen=True, tag="tool_reference"):
    name: str


class DefinedTool(_Typed, frozen=True, tag="tool_definition"):
    definition: MessagesTool


class ToolAdditionBlock(_Typed, frozen=True, tag="tool_addition"):
    tool: NamedTool | DefinedTool


class ToolRemovalBlock(_Typed, frozen=True, tag="tool_removal"):
    tool: NamedTool


ReplyBlock = TextBlock | ThinkingBlock | ToolUseBlock
ContentBlock = (
    ReplyBlock
    | RedactedThinkingBlock
    | ToolResultBlock
    | ToolAdditionBlock
    | ToolRemovalBlock
    | ImageBlock
    | DocumentBlock
)


class MessagesToolChoice(msgspec.Struct, frozen=True):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(msgspec.Struct, frozen=True):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: Annotated[int, Meta(ge=0, le=2**31)] | None = None
    display: str | None = None  # any value but "omitted" shows the thinking itself


class OutputFormat(msgspec.Struct, frozen=True):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    effort: Effort | None = None
    format: OutputFormat | None = None
    task_budget: None = None


class TurnConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    effort: Effort | None = None


class InputMessage(msgspec.Struct, frozen=True):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock] = ""
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: TurnConfig | None = None


class CountTokensRequest(SamplingRequest, frozen=True, kw_only=True):
    unsupported: ClassVar[Unsupported] = {
        **SamplingRequest.unsupported,
        **OTHER_APIS,
        "compaction": (),
        "container": (),
        # These remove nothing. Claude Code always sends the last of them.
        "context_management": (
            {},
            {"edits": []},
            {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        ),
        "mcp_servers": ([],),
        "resumption": (),
        "thread": (),
    }

    messages: list[InputMessage]
    system: str | list[TextBlock] | None = None
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    tools: list[MessagesTool] = msgspec.field(default_factory=list)
    tool_choice: MessagesToolChoice = MessagesToolChoice("auto")
    thinking: ThinkingConfig = ThinkingConfig("adaptive")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # an older name for `output_config.format`
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    mm_processor_kwargs: dict[str, Any] | None = None


class MessagesRequest(CountTokensRequest, frozen=True, kw_only=True):
    max_tokens: int


class MessageUsage(msgspec.Struct, kw_only=True):
    input_tokens: int  # those that were not cached
    cache_read_input_tokens: int
    cache_creation_input_tokens: int = 0  # writes to the prefix cache cost nothing
    output_tokens: int


StopReason = Literal[
    "end_turn", "max_tokens", "stop_sequence", "tool_use", "model_context_window_exceeded"
]


class Message(msgspec.Struct, kw_only=True, tag_field="type", tag="message"):
    id: str
    role: Literal["assistant"] = "assistant"
    model: str
    content: list[ReplyBlock] = []
    stop_reason: StopReason | None = None
    stop_sequence: str | None = None
    usage: MessageUsage


class TokenCount(msgspec.Struct):
    input_tokens: int


class MessagesErrorDetail(msgspec.Struct, omit_defaults=True):
    type: str
    message: str
    details: dict[str, str] | None = None
    incident_id: str | None = None  # of the worker failure behind the error


class MessagesError(msgspec.Struct, tag_field="type", tag="error"):
    error: MessagesErrorDetail
