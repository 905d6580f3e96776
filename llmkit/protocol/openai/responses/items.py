"""The items of a conversation. A reply's output has the same types, since clients send it back."""

from typing import Any, Literal

import msgspec
from msgspec import UNSET, UnsetType


class _Typed(msgspec.Struct, kw_only=True, tag_field="type"):
    pass


class InputText(_Typed, tag="input_text"):
    text: str


class PlainText(_Typed, tag="text"):
    text: str


class OutputText(_Typed, tag="output_text"):
    text: str
    annotations: list[Any] | None = []
    logprobs: list[Any] | None = []


class Refusal(_Typed, tag="refusal"):
    refusal: str


class InputImage(_Typed, tag="input_image"):
    image_url: str | None = None  # it is missing if the image is a `file_id`, which is refused


class InputFile(_Typed, tag="input_file"):
    """This is refused by name."""


class InputAudio(_Typed, tag="input_audio"):
    """This is refused by name."""


class ReasoningText(_Typed, tag="reasoning_text"):
    text: str


class SummaryText(_Typed, tag="summary_text"):
    text: str


Content = (
    str | list[InputText | PlainText | OutputText | Refusal | InputImage | InputFile | InputAudio]
)


class _Item(_Typed, kw_only=True):
    id: str | None = None
    status: str | None = None


class MessageItem(_Item, kw_only=True, tag="message"):
    role: Literal["user", "assistant", "system", "developer"]
    content: Content


class ReasoningItem(_Item, kw_only=True, tag="reasoning"):
    summary: list[SummaryText] | None = []
    content: list[ReasoningText | PlainText] | None = []
    encrypted_content: str | None = None


class _CallItem(_Item, kw_only=True):
    call_id: str
    name: str
    namespace: str | UnsetType | None = UNSET


class FunctionCallItem(_CallItem, kw_only=True, tag="function_call"):
    arguments: str


class CustomCallItem(_CallItem, kw_only=True, tag="custom_tool_call"):
    input: str


class FunctionOutputItem(_Item, kw_only=True, tag="function_call_output"):
    call_id: str
    output: Content


class CustomOutputItem(FunctionOutputItem, kw_only=True, tag="custom_tool_call_output"):
    pass


class AdditionalTools(_Item, kw_only=True, tag="additional_tools"):
    tools: list[dict[str, Any]]


OutputItem = MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem
Item = OutputItem | FunctionOutputItem | CustomOutputItem | AdditionalTools
