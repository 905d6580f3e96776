"""Translates a request, with the stored items that it refers to, into a `Conversation`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from llmkit.errors import RequestError
from llmkit.frontend.chat.conversation import Conversation, OutputConstraint
from llmkit.frontend.constraints.params import StructuredOutputsParams
from llmkit.protocol.common.errors import unreadable
from llmkit.protocol.common.history import History
from llmkit.protocol.common.json_shape import check_arguments
from llmkit.protocol.common.parsing import convert
from llmkit.protocol.common.reasoning import decode_reasoning
from llmkit.protocol.openai.responses import items
from llmkit.protocol.openai.responses.store import ResponseStore
from llmkit.protocol.openai.responses.tools import (
    CUSTOM_INPUT,
    ToolSet,
    flat_name,
    read_tool_choice,
)
from llmkit.protocol.openai.responses.wire import ResponsesRequest, TextFormat


class Translation(NamedTuple):
    """A request's conversation, and what its writer needs of the request's items."""

    conversation: Conversation
    tools: ToolSet
    inputs: bytes | None  # the items as JSON, if the response is to be stored


def translate(request: ResponsesRequest, store: ResponseStore, max_model_len: int) -> Translation:
    """It may take long, so call it in a thread."""
    previous = request.previous_response_id
    earlier = store.conversation(previous) if previous else []
    given = _read_input(request.input, store)
    if not earlier and not given:
        raise RequestError("input is empty.", "input")

    history, tools = History(), ToolSet()
    tools.add(request.tools, "tools")
    if request.instructions:
        history.add("system", [request.instructions])
    for index, item in enumerate([*earlier, *given], -len(earlier)):
        if isinstance(item, items.AdditionalTools):
            tools.add(item.tools, f"input[{index}].tools")
        else:
            _add_item(history, item, f"input[{index}]")
    check_arguments(history.messages)

    length, budget = request.max_output_tokens, request.thinking_token_budget
    conversation = Conversation(
        messages=history.messages,
        tools=tools.definitions,
        tool_policy=read_tool_choice(request.tool_choice),
        parallel_tool_calls=request.parallel_tool_calls,
        constraint=_read_format(request.text.format),
        reasoning_effort=request.reasoning.effort,
        thinking_token_budget=None if budget == -1 else budget,
        template_kwargs=request.chat_template_kwargs,
        max_tokens=length and min(length, max_model_len),
        logprobs=request.wants_logprobs,
        top_logprobs=request.top_logprobs,
        sampling=request.sampling(),
    )
    is_stored = request.store and store.limit
    inputs = msgspec.json.encode([*earlier, *given]) if is_stored else None
    return Translation(conversation, tools, inputs)


def _read_input(given: str | list[dict[str, Any]], store: ResponseStore) -> list[items.Item]:
    if isinstance(given, str):
        return [items.MessageItem(role="user", content=given)]
    read = []
    for index, fields in enumerate(given):
        if fields.get("type") is None:
            is_reference = "id" in fields and "role" not in fields and "content" not in fields
            fields = fields | {"type": "item_reference" if is_reference else "message"}
        item = convert(fields, _GIVEN_ITEM, path := f"input[{index}]")
        read.append(store.item(item.id, path) if isinstance(item, items.ItemReference) else item)
    return read


_GIVEN_ITEM = items.Item | items.ItemReference


def _add_item(history: History, item: items.Item, path: str) -> None:
    match item:
        case items.MessageItem(role="assistant"):
            history.end_answer()
            history.add_text("".join(_texts(item.content, f"{path}.content")))
        case items.MessageItem():
            history.add(item.role, _texts(item.content, f"{path}.content"))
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
            history.add_result(item.call_id, _texts(item.output, f"{path}.output"))


def _texts(content: items.Content, path: str) -> Iterator[str]:
    if isinstance(content, str):
        yield content
        return
    for index, part in enumerate(content):
        if isinstance(part, items.InputImage | items.InputFile | items.InputAudio):
            raise unreadable(f"{path}[{index}]", str(part.__struct_config__.tag))
        yield part.refusal if isinstance(part, items.Refusal) else part.text


def _read_format(text_format: TextFormat | None) -> OutputConstraint:
    if text_format is None or text_format.type == "text":
        return OutputConstraint()
    field = "text.format"
    if text_format.type == "json_object":
        return OutputConstraint(field, StructuredOutputsParams(json_object=True))
    if text_format.schema is None:
        raise RequestError("text.format of type json_schema needs a schema.", field)
    return OutputConstraint.of_schema(field, text_format.schema)
