"""A server whose model reasons, says that it will look, and calls two tools."""

import json

from tests.support.checkpoints import CHAT_TEMPLATE

SPECIAL = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|noise|>"]
SCRIPT = [
    *("<think>", "\nTwo ", "cities", ".\n", "</think>", "\n\nLet me ", "<|noise|>", "look.\n"),
    *("<tool_call>", '\n{"name": "wea', 'ther", "arguments": {"ci', 'ty": "Oslo"}}\n'),
    *("</tool_call>", "\n<tool_c", 'all>{"name": "clock", "arguments": {}}</tool_call>'),
]
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}{% for c in m.tool_calls %}"
    "called {{ c.function.arguments.city }}{% endfor %}{% endfor %}"
    + CHAT_TEMPLATE
    + "{% if enable_thinking is true %}<think>{% endif %}"
    + "{% if enable_thinking is false %}</think>{% endif %}"
)


def named_events(reply):
    """The events of a Responses or Messages stream. Each must be named after its type."""
    assert reply.headers["content-type"].startswith("text/event-stream"), reply.text
    events = []
    for block in reply.text.split("\n\n")[:-1]:
        name, data = block.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events
