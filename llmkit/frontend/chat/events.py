"""The events that make up a chat reply. Each API translates them into its own wire format."""

from typing import Literal

import msgspec


class ReasoningEvent(msgspec.Struct, gc=False):
    """More of the reasoning that precedes the answer."""

    text: str


class TextEvent(msgspec.Struct, gc=False):
    """More of the answer. It is empty if the new tokens have not completed any text yet."""

    text: str


class ToolCallEvent(msgspec.Struct, gc=False):
    """A piece of a tool call.

    Only a call's first piece has its id and name. Joined, the pieces' `arguments` are JSON.
    """

    index: int  # among the calls of this choice
    id: str | None = None
    name: str | None = None
    arguments: str = ""


class UsageEvent(msgspec.Struct, gc=False):
    """Token counts to add to the request's totals."""

    completion_tokens: int
    cached_tokens: int  # prompt tokens that were prefix cache hits
    reasoning_tokens: int = 0  # these also count as completion tokens


class FinishEvent(msgspec.Struct, gc=False):
    """The last event of a choice."""

    reason: Literal["stop", "length", "tool_calls"]
    stop_reason: str | int | None  # the stop string or stop token; None for EOS


ChatEvent = ReasoningEvent | TextEvent | ToolCallEvent | UsageEvent | FinishEvent
