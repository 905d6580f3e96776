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


def assemble(events):
    """Builds a message from a Messages stream, in which only one block may be open."""
    start, *middle, ending, stop = (event for event in events if event["type"] != "ping")
    assert [start["type"], ending["type"], stop["type"]] == [
        "message_start",
        "message_delta",
        "message_stop",
    ]
    message, block, arguments = start["message"], None, ""
    for event in middle:
        assert event["index"] == len(message["content"])
        assert (block is None) == (event["type"] == "content_block_start")
        if block is None:
            block, arguments = event["content_block"], ""
        elif event["type"] == "content_block_stop":
            message["content"].append(
                block | ({"input": json.loads(arguments)} if arguments else {})
            )
            block = None
        elif event["delta"]["type"] == "input_json_delta":
            arguments += event["delta"]["partial_json"]
        else:
            key = event["delta"]["type"].removesuffix("_delta")
            block[key] += event["delta"][key]
    return message | ending["delta"] | {"usage": ending["usage"]}
