"""Gives messages and tools the shape that gpt-oss's chat template needs."""

import json
from collections import deque
from collections.abc import Mapping
from typing import Any

from llmkit.frontend.chat.events import ReasoningEvent, TextEvent
from llmkit.frontend.chat.harmony.markers import CHANNEL
from llmkit.frontend.chat.harmony.parser import HarmonyFormat

Message = dict[str, Any]

# The template prints any effort, but the model was trained on only low, medium and high.
EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
_MAX_RAW_MARKERS = 256  # each malformed header costs the parser a copy of the remaining text


def arrange_messages(messages: list[Message]) -> list[Message]:
    """Keeps only the reasoning since the last answer, and gives each call a message of its own."""
    answers = (i for i, m in enumerate(messages) if _is_assistant(m) and "tool_calls" not in m)
    last_answer = max(answers, default=-1)
    # An answer that ends the conversation is being continued, so its turn is the current one.
    current = last_answer if last_answer == len(messages) - 1 else last_answer + 1
    return _pair_calls(
        [
            _with_thinking(message, keep=i >= current) if _is_assistant(message) else message
            for i, message in enumerate(messages)
        ]
    )


def complete_tool(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """Makes text of the values that the template joins to text without converting them."""
    if not isinstance(function := tool.get("function"), Mapping):
        return tool
    function = {**function, "description": function.get("description") or ""}
    parameters = function.get("parameters")
    if isinstance(parameters, dict) and isinstance(parameters.get("properties"), dict):
        properties = {key: _with_text_default(v) for key, v in parameters["properties"].items()}
        function["parameters"] = parameters | {"properties": properties}
    return {**tool, "function": function}


def _with_text_default(schema: object) -> object:
    if not isinstance(schema, dict) or isinstance(schema.get("default", ""), str):
        return schema
    is_choice = schema.get("enum") or schema.get("oneOf")
    return schema | {"default": json.dumps(schema["default"])} if is_choice else schema


def _is_assistant(message: Message) -> bool:
    return bool(message["role"] == "assistant")


def _is_raw_reply(content: str) -> bool:
    """Whether the text still has its markers, as `LLM.chat` returns it."""
    return content.startswith(CHANNEL) and content.count("<|") <= _MAX_RAW_MARKERS


def _with_thinking(given: Message, *, keep: bool) -> Message:
    """Moves the reasoning to `thinking`, the key that the template reads, or drops it."""
    keys = ("reasoning", "reasoning_content", "thinking")
    message = {key: value for key, value in given.items() if key not in keys}
    thinking, content = given.get("reasoning") or given.get("thinking"), given["content"]
    if isinstance(content, str) and _is_raw_reply(content):
        events = HarmonyFormat().new_parser().events(content, last=True)
        thinking = thinking or "".join(e.text for e in events if isinstance(e, ReasoningEvent))
        content = message["content"] = "".join(e.text for e in events if isinstance(e, TextEvent))
    if not (keep and thinking):
        return message
    if "tool_calls" in message and content and isinstance(content, str):
        # The template shows either of the two as reasoning, but rejects a call that has both.
        return message | {"thinking": f"{thinking}\n{content}", "content": ""}
    return message | {"thinking": thinking}


def _pair_calls(messages: list[Message]) -> list[Message]:
    """Puts each result right after its call.

    The template shows only a message's first call, and names a result after the latest call.
    """
    groups: list[list[Message]] = []  # a message, and its result if it is a call
    by_id: dict[str | None, deque[list[Message]]] = {}  # the calls of the latest assistant's turn
    in_order: deque[list[Message]] = deque()
    for previous, message in zip([None, *messages], messages, strict=False):
        if _is_assistant(message) and not (previous and _is_assistant(previous)):
            by_id, in_order = {}, deque()
        if message["role"] == "tool":
            own = by_id.get(message.get("tool_call_id"), deque())
            if group := _first_unanswered(own) or _first_unanswered(in_order):
                group.append(message)
                continue
        if not (_is_assistant(message) and "tool_calls" in message):
            groups.append([message])
            continue
        for index, call in enumerate(message["tool_calls"]):
            rest = {"role": "assistant", "content": ""} if index else message
            groups.append(group := [rest | {"tool_calls": [call]}])
            by_id.setdefault(call.get("id"), deque()).append(group)
            in_order.append(group)
    return [message for group in groups for message in group]


def _first_unanswered(calls: deque[list[Message]]) -> list[Message] | None:
    while calls and len(calls[0]) > 1:
        calls.popleft()
    return calls[0] if calls else None
