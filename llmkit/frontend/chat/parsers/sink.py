"""Collects the reasoning, text and tool calls that a parser finds."""

import msgspec

from llmkit.frontend.chat.call_ids import new_call_id
from llmkit.frontend.chat.events import ChatEvent, ReasoningEvent, TextEvent, ToolCallEvent


class MessageDelta(msgspec.Struct):
    """What a piece of text has added to a message. A whole message is one large `MessageDelta`."""

    reasoning: str = ""
    content: str = ""
    calls: list[ToolCallEvent] = []
    late: int = 0  # the length of the end of `content` that came after the message's first call

    def events(self) -> list[ChatEvent]:
        events: list[ChatEvent] = [ReasoningEvent(self.reasoning)] if self.reasoning else []
        if early := len(self.content) - self.late:
            events.append(TextEvent(self.content[:early]))
        events += self.calls
        if self.late:
            events.append(TextEvent(self.content[early:]))
        return events


class MessageSink:
    """Receives a parser's output, and drops white space that only separates calls or reasoning."""

    def __init__(self, id_style: str, first_number: int, *, parallel: bool) -> None:
        self.call_count = 0
        self.calls_are_whole = True
        self._id_style, self._first_number = id_style, first_number
        self._parallel = parallel
        self._parsed = MessageDelta()
        self._dropping = False  # the current call is a second one, and parallel calls are off
        self._call_is_open = False
        self._has_reasoning = self._has_content = False
        self._newlines = self._space = ""

    def read(self) -> MessageDelta:
        """Returns what has been added since the last call."""
        parsed, self._parsed = self._parsed, MessageDelta()
        return parsed

    def reasoning(self, text: str) -> None:
        text = self._newlines + text if self._has_reasoning else text.lstrip("\n")
        kept = text.rstrip("\n")
        self._newlines = text[len(kept) :]
        self._has_reasoning |= bool(kept)
        self._parsed.reasoning += kept

    def content(self, text: str) -> None:
        self._parsed.content += text

    def content_between_calls(self, text: str) -> None:
        """Adds text, but holds back trailing white space, in case a call follows."""
        text = self._space + text
        if self.call_count and not self._has_content:
            text = text.lstrip()
        kept = text.rstrip()
        self._space = text[len(kept) :]
        self._has_content |= bool(kept)
        self._parsed.late += len(kept) if self.call_count else 0
        self._parsed.content += kept

    def begin_call(self, name: str) -> None:
        self.calls_are_whole &= not self._call_is_open
        self._dropping = bool(self.call_count) and not self._parallel
        self._call_is_open = not self._dropping
        if not self._dropping:
            call_id = new_call_id(self._id_style, name, self._first_number + self.call_count)
            self._parsed.calls.append(ToolCallEvent(self.call_count, call_id, name))
            self.call_count += 1

    def arguments(self, text: str) -> None:
        if text and not self._dropping:
            if not self._parsed.calls:
                self._parsed.calls.append(ToolCallEvent(self.call_count - 1))
            self._parsed.calls[-1].arguments += text

    def end_call(self) -> None:
        """Records that the open call's arguments are complete."""
        self._call_is_open = False

    def finish(self) -> None:
        self.calls_are_whole &= not self._call_is_open
        if not self.call_count:
            self._parsed.content += self._space
