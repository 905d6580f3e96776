"""Response bodies and stream chunks. A field with a default is sent only when it is set.

Clients of vLLM index its replies by key, so a field that vLLM sends as null defaults to UNSET, and
is set to None where vLLM has it.

The names and docstrings of these classes appear in the OpenAPI document.
"""

from typing import Literal

import msgspec
from msgspec import UNSET, UnsetType

from llmkit.frontend.generation import FinishReason
from llmkit.protocol.responses import PromptLogprobs


class _ResponsePart(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    pass


class PromptTokensDetails(_ResponsePart):
    cached_tokens: int


class CompletionTokensDetails(_ResponsePart):
    reasoning_tokens: int


class Usage(_ResponsePart):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails | None
    completion_tokens_details: CompletionTokensDetails | None = None


class CompletionLogprobs(_ResponsePart):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class ChatAlternative(_ResponsePart):
    token: str
    logprob: float
    bytes: list[int]


class ChatTokenLogprobs(ChatAlternative):
    top_logprobs: list[ChatAlternative]


class ChatLogprobs(_ResponsePart):
    content: list[ChatTokenLogprobs]


class FunctionCall(_ResponsePart, kw_only=True):
    name: str | None = None
    arguments: str


class ToolCall(_ResponsePart, kw_only=True):
    """In a stream, only a call's first piece has the id, the type and the name."""

    index: int | None = None  # only in a stream
    id: str | None = None
    type: Literal["function"] | None = None
    function: FunctionCall


class ChatMessage(_ResponsePart, kw_only=True):
    role: Literal["assistant"] | None = None
    content: str | UnsetType | None = UNSET
    refusal: UnsetType | None = UNSET
    reasoning: str | UnsetType | None = UNSET
    tool_calls: list[ToolCall] | None = None


class _ChoiceBase(_ResponsePart, kw_only=True):
    index: int
    finish_reason: FinishReason | Literal["tool_calls"] | None
    stop_reason: str | int | None
    token_ids: list[int] | None


class CompletionChoice(_ChoiceBase, kw_only=True):
    text: str
    logprobs: CompletionLogprobs | None
    prompt_token_ids: list[int] | None
    prompt_logprobs: PromptLogprobs | UnsetType | None = UNSET


class ChatChoice(_ChoiceBase, kw_only=True):
    message: ChatMessage | None = None  # in a whole reply
    delta: ChatMessage | None = None  # in a chunk
    logprobs: ChatLogprobs | None


Choices = list[CompletionChoice] | list[ChatChoice] | list[msgspec.Raw]
ObjectName = Literal["text_completion", "chat.completion", "chat.completion.chunk"]


class Completion(_ResponsePart, kw_only=True):
    """A whole reply or a chunk, of either route."""

    id: str
    object: ObjectName
    created: int
    model: str
    choices: Choices
    usage: Usage | None = None
    # Chat has one prompt, and reports on it here rather than in each choice.
    prompt_token_ids: list[int] | UnsetType | None = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType | None = UNSET
    prompt_text: str | UnsetType | None = UNSET
    service_tier: UnsetType | None = UNSET
    system_fingerprint: UnsetType | None = UNSET
    kv_transfer_params: UnsetType | None = UNSET


class ModelCard(msgspec.Struct, kw_only=True, tag_field="object", tag="model"):
    id: str
    created: int
    owned_by: str
    root: str  # benchmark clients load their tokenizer from here
    parent: str | None
    max_model_len: int
    permission: list[object]


class ModelList(msgspec.Struct, tag_field="object", tag="list"):
    data: list[ModelCard]


class ErrorDetail(_ResponsePart):
    message: str
    type: str
    param: str | None
    code: int | str  # the HTTP status, or a name where a client acts on one
    incident_id: str | None = None  # of the worker failure behind the error


class ErrorResponse(_ResponsePart):
    error: ErrorDetail


class TokenizeResponse(msgspec.Struct, kw_only=True):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class DetokenizeResponse(msgspec.Struct):
    prompt: str


class TokenizerInfo(msgspec.Struct, kw_only=True):
    tokenizer_class: str
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    unk_token: str | None
    chat_template: str | dict[str, str] | None  # some models name several
