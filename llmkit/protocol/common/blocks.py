"""Arranges a chat's events as blocks, of which one is open at a time.

The Responses and Messages APIs both stream a reply this way, and their clients fail on a delta for
a block that has closed.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Literal

import msgspec

from llmkit.frontend.chat.events import (
    FinishEvent,
    ReasoningEvent,
    TextEvent,
    ToolCallEvent,
    UsageEvent,
)
from llmkit.frontend.chat.prepare import Chat
from llmkit.frontend.generation import Delta
from llmkit.frontend.service import Service
from llmkit.protocol.common.requests import SamplingRequest
from llmkit.protocol.common.writer import Writer

BlockKind = Literal["reasoning", "text", "call"]

_encode = msgspec.json.encode


class Block(msgspec.Struct, gc=False):
    """The reasoning, a run of text, or one tool call, whose text is its arguments."""

    kind: BlockKind
    index: int
    call_id: str = ""
    name: str = ""
    text: bytearray = bytearray()  # UTF-8, which grows without a copy
    is_cut: bool = False  # the limit on tokens ended it


def named_event(name: str, fields: dict[str, object]) -> bytes:
    """Formats a server-sent event whose name is also the type of its data."""
    return b"event: %b\ndata: %b\n\n" % (name.encode(), _encode({"type": name, **fields}))


class BlockWriter(Writer):
    """Calls a subclass as blocks open, grow and close. A whole reply takes the same path."""

    def __init__(self, service: Service, request: SamplingRequest, reply_id: str) -> None:
        super().__init__(service, request, reply_id)
        self._usage = UsageEvent(0, 0)
        self._prompt_tokens = 0
        self._open: Block | None = None
        self._late_text: list[str] = []  # text that came while a call's block was open
        self._events: list[bytes] = []

    def attach(self, chat: Chat) -> None:
        """Names the chat whose output this will write."""
        self._chat, self._prompt_tokens = chat, len(chat.prompt.token_ids)
        self._parses_tokens = chat.needs_parsing

    def whole(self, results: Sequence[Delta]) -> object:
        self._read(results[0])
        return self._body()

    def _events_of(self, delta: Delta) -> bytes:
        self._read(delta)
        return self._take_events()

    def _emit(self, name: str, /, **fields: object) -> None:
        if self.streams:
            self._events.append(named_event(name, fields))

    def _take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)

    def _read(self, delta: Delta) -> None:
        for event in self._chat.events(delta):  # `match` would be slower, on every token's path
            if isinstance(event, TextEvent):
                if self._open and self._open.kind == "call":
                    self._late_text.append(event.text)
                elif event.text:
                    self._extend("text", event.text)
            elif isinstance(event, UsageEvent):
                self._usage.completion_tokens += event.completion_tokens
                self._usage.cached_tokens += event.cached_tokens
                self._usage.reasoning_tokens += event.reasoning_tokens
            elif isinstance(event, ReasoningEvent):
                self._extend("reasoning", event.text)
            elif isinstance(event, ToolCallEvent):
                if event.id and event.name:
                    self._begin("call", event.id, event.name)
                if event.arguments:
                    self._extend("call", event.arguments)
            else:
                self._finish(event)

    def _begin(self, kind: BlockKind, call_id: str = "", name: str = "") -> Block:
        if last := self._open:
            self._on_close(last)
        self._open = Block(kind, last.index + 1 if last else 0, call_id, name)
        self._on_open(self._open)
        return self._open

    def _extend(self, kind: BlockKind, text: str) -> Block:
        block = self._open if self._open and self._open.kind == kind else self._begin(kind)
        block.text += text.encode()
        self._on_text(block, text)
        return block

    def _finish(self, event: FinishEvent) -> None:
        last = self._open or self._begin("text")  # clients expect at least one block
        if self._late_text:
            last = self._extend("text", "".join(self._late_text))
        last.is_cut = event.reason == "length"
        self._on_close(last)
        self._on_finish(event)

    @abstractmethod
    def _on_open(self, block: Block) -> None: ...

    @abstractmethod
    def _on_text(self, block: Block, text: str) -> None: ...

    @abstractmethod
    def _on_close(self, block: Block) -> None: ...

    @abstractmethod
    def _on_finish(self, event: FinishEvent) -> None: ...

    @abstractmethod
    def _body(self) -> object:
        """Returns the finished reply."""
