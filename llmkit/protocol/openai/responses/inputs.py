"""Translates a request, with the stored items that it refers to, into a `Conversation`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from llmkit.errors import RequestError
from llmkit.frontend.chat.conversation import Conversation, OutputConstraint
from llmkit.frontend.chat.messages import Part
from llmkit.frontend.constraints.params import StructuredOutputsParams
from llmkit.frontend.images.inputs import ImageInput
from llmkit.protocol.common.errors import BodyTooLargeError, unreadable
from llmkit.protocol.common.history import History
from llmkit.protocol.common.json_shape import check_arguments
from llmkit.protocol.common.parsing import convert
from llmkit.protocol.common.reasoning import decode_reasoning
from llmkit.protocol.openai.responses import items
from llmkit.protocol.openai.responses.store import ResponseStore
from llmkit.protocol.openai.responses.tools import (
    CUSTOM_INPUT,
    FlatTools,
    flat_name,
    read_tool_choice,
)
from llmkit.protocol.openai.responses.wire import ResponsesRequest, TextFormat

MAX_STORED_BYTES = 16 * 2**20  # that one request refers to: as much as its body could hold

_decode_item = msgspec.json.Decoder(items.Item).decode
_decode_items = msgspec.json.Decoder(list[items.Item]).decode


class Translation(NamedTuple):
    """A request's conversation, and what its writer needs of the request's items."""

    conversation: Conversation
    tools: FlatTools
    inputs: bytes | None  # the items as JSON, if the response is to be stored


class StoredParts(NamedTuple):
    """The JSON that a request refers to. It is found before any of it is decoded."""

    earlier: list[bytes]  # see `ResponseStore.conversation`
    referenced: dict[int, bytes]  # by index in the input

    @property
    def size(self) -> int:
        return sum(map(len, (*self.earlier, *self.referenced.values())))


def find_stored(request: ResponsesRequest, store: ResponseStore) -> StoredParts:
    previous = request.previous_response_id
    parts = StoredParts(store.conversation(previous) if previous else [], {})
    for index, fields in enumerate(request.input if isinstance(request.input, list) else ()):
        is_bare_id = fields.get("type") is None and "id" in fields and "role" not in fields
        if is_bare_id or fields.get("type") == "item_reference":
            item_id = convert(fields.get("id"), str, f"input[{index}].id")
            parts.referenced[index] = store.item(item_id, f"input[{index}]")
    if parts.size > MAX_STORED_BYTES:
        raise BodyTooLargeError(
            f"input and previous_response_id refer to over {MAX_STORED_BYTES // 2**20} MiB of "
            "stored items. Shorten the conversation.",
            "input",
        )
    return parts


def translate(
    request: ResponsesRequest, stored: StoredParts, max_model_len: int, *, will_store: bool
) -> Translation:
    """Returns the request's conversation. It takes long for a large one, so use a thread."""
    inputs_json, *outputs_json = stored.earlier or [b"[]"]
    earlier = [*_decode_items(inputs_json), *map(_decode_item, outputs_json)]
    given = _read_input(request.input, stored.referenced)
    if not earlier and not given:
        raise RequestError("input is empty.", "input")

    history, tools = History(), FlatTools()
    tools.add(request.tools, "tools")
    if request.instructions:
        history.add("system", [request.instructions])
    for index, item in enumerate([*earlier, *given], -len(earlier)):
        if isinstance(item, items.AdditionalTools):
            tools.add(item.tools, f"input[{index}].tools", replace=True)
        else:
            _add_item(history, item, f"input[{index}]")
    check_arguments(messages := history.finish())

    length, budget = request.max_output_tokens, request.thinking_token_budget
    conversation = Conversation(
        messages=messages,
        tools=list(tools.definitions.values()),
        tool_policy=read_tool_choice(request.tool_choice),
        parallel_tool_calls=request.parallel_tool_calls,
        constraint=_read_format(request.text.format),
        reasoning_effort=request.reasoning.effort,
        thinking_token_budget=None if budget == -1 else budget,
        template_kwargs=request.chat_template_kwargs,
        mm_processor_kwargs=request.mm_processor_kwargs,
        max_tokens=length and min(length, max_model_len),
        logprobs=request.wants_logprobs,
        top_logprobs=request.top_logprobs,
        sampling=request.sampling(),
    )
    inputs = msgspec.json.encode([*earlier, *given]) if will_store else None
    return Translation(conversation, tools, inputs)


def _read_input(
    given: str | list[dict[str, Any]], referenced: dict[int, bytes]
) -> list[items.Item]:
    if isinstance(given, str):
        return [items.MessageItem(role="user", content=given)]
    return [
        _decode_item(referenced[index])
        if index in referenced
        else convert(
            fields | {"type": fields.get("type") or "message"}, items.Item, f"input[{index}]"
        )
        for index, fields in enumerate(given)
    ]


def _add_item(history: History, item: items.Item, path: str) -> None:
    match item:
        case items.MessageItem(role="assistant"):
            history.end_answer()
            history.add_text("".join(_texts(item.content, f"{path}.content")))
        case items.MessageItem():
            history.add(item.role, _parts(item.content, f"{path}.content"))
        case items.ReasoningItem():
            history.end_answer()
            history.add_reasoning(
                "".join(part.text for part in item.content or ())
                or decode_reasoning(item.encrypted_content)
                or "\n\n".join(part.text for part in item.summary or ())
            )
        case items.FunctionCallItem():
            history.add_call(item.call_id, flat_name(item.name, item.namespace), item.arguments)
        case items.CustomCallItem():
            arguments = {CUSTOM_INPUT: item.input}
            history.add_call(item.call_id, flat_name(item.name, item.namespace), arguments)
        case items.FunctionOutputItem():
            history.add_result(item.call_id, _parts(item.output, f"{path}.output"))


def _parts(content: items.Content, path: str) -> Iterator[Part]:
    if isinstance(content, str):
        yield content
        return
    for index, part in enumerate(content):
        if isinstance(part, items.InputFile | items.InputAudio):
            raise unreadable(f"{path}[{index}]", str(part.__struct_config__.tag))
        if isinstance(part, items.InputImage):
            image = ImageInput(part.image_url, f"{path}[{index}]", "input")
            if part.image_url is None:
                raise image.refusal("needs an image_url. llmkit stores no files.")
            yield image
        else:
            yield part.refusal if isinstance(part, items.Refusal) else part.text


def _texts(content: items.Content, path: str) -> Iterator[str]:
    for part in _parts(content, path):
        if isinstance(part, ImageInput):
            raise part.refusal("is an image, which an assistant's message cannot have.")
        yield part


def _read_format(text_format: TextFormat | None) -> OutputConstraint:
    if text_format is None or text_format.type == "text":
        return OutputConstraint()
    field = "text.format"
    if text_format.type == "json_object":
        return OutputConstraint(field, StructuredOutputsParams(json_object=True))
    if text_format.schema is None:
        raise RequestError("text.format of type json_schema needs a schema.", field)
    return OutputConstraint.of_schema(field, text_format.schema)
