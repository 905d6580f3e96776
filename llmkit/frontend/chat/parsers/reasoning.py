"""Finds the reasoning that comes before an answer."""

from typing import Literal

import msgspec

from llmkit.frontend.chat.parsers.calls import CallParser
from llmkit.frontend.chat.parsers.reader import Parsing, TextCursor, TextSink

# Whether the text is inside the reasoning. If "undecided", the model's first word decides.
ThinkingState = Literal["open", "closed", "undecided"]


class ReasoningFormat(msgspec.Struct, frozen=True, kw_only=True):
    """How a model marks its reasoning, and when it reasons."""

    start: str = "<think>"
    end: str = "</think>"
    label: str = ""  # a word on the rest of the line after `start`, which is not reasoning
    always: bool = False  # the reply begins with reasoning, even if the model omits `start`
    off_by_default: bool = False  # it reasons only if the request or the prompt turns that on
    starts_on_new_line: bool = False  # it writes a line break before `start`
    repeats: bool = False  # it may write the markers again after the reasoning has ended

    @property
    def opening(self) -> str:
        """All that the model writes before the text of its reasoning."""
        return f"{self.start}{self.label}\n" if self.label else self.start

    @property
    def stray_markers(self) -> tuple[str, ...]:
        """The texts to omit from an answer."""
        return (self.opening, self.start, self.end) if self.repeats else ()

    def initial_state(self, turned_on: bool | None) -> ThinkingState:
        """Returns the state of a new reply. `turned_on` is None if the request does not say."""
        if self.off_by_default and not turned_on:
            return "closed"
        return "open" if self.always and turned_on is not False else "undecided"

    def state_after(self, prompt_end: str, otherwise: ThinkingState) -> ThinkingState:
        """Returns the state after a prompt. Only its end counts: a message may quote a marker."""
        prompt_end = prompt_end.rstrip()
        if prompt_end.endswith((self.start, self.start + self.label)):
            return "open"
        return "closed" if prompt_end.endswith(self.end) else otherwise

    def state_within(self, message: str) -> ThinkingState:
        """Returns the state at the end of an assistant's message that the model will continue."""
        return "open" if message.rfind(self.start) > message.rfind(self.end) else "closed"


class ReasoningParser:
    """Reads the reasoning at the start of a reply, if there is any."""

    def __init__(
        self, reader: TextCursor, markers: ReasoningFormat, state: ThinkingState, sink: TextSink
    ) -> None:
        self.state = state
        self._reader, self._markers, self._sink = reader, markers, sink
        self._at_line_start = True

    def read(self, calls: CallParser | None, other_end: str) -> Parsing[str | None]:
        """Passes the reasoning to the sink, and returns None.

        A call that `calls` can read ends the reasoning too, and so does `other_end`, which is left
        unread. If there is no reasoning, this returns the white space that it consumed.
        """
        if self.state == "closed":
            return ""
        space = yield from self._reader.space()
        if not (yield from self._reader.accept(self._markers.start)):
            if self.state == "undecided":
                self.state = "closed"
                return space
            self._write(space)
        if self._markers.label:
            yield from self._skip_label()
        self.state = "open"
        end = self._markers.end
        if calls:
            yield from self._until_call(calls)
        else:
            yield from self._reader.until((end, other_end) if other_end else (end,), self._sink)
            yield from self._reader.accept(end)
        self.state = "closed"
        return None

    def _skip_label(self) -> Parsing[None]:
        reader, label = self._reader, self._markers.label
        if (yield from reader.peek(label + "\n", label + self._markers.end)):
            reader.take(len(label))
            yield from reader.accept("\n")
        else:
            yield from reader.skip_cut(label + "\n")

    def _until_call(self, calls: CallParser) -> Parsing[None]:
        reader, end, call_format = self._reader, self._markers.end, calls.format
        calls.reasoning_end = end
        while found := (yield from reader.until((end, *call_format.openings), self._write)):
            if found == end:
                reader.take(len(end))
                break
            # Reasoning often quotes JSON or code, so a call with no marker must begin its line.
            if not (call_format.opening_marker or self._at_line_start or found == call_format.hint):
                self._write(reader.take(len(found)))
                continue
            text = yield from calls.attempt()
            if calls.has_called:
                reader.put_back(text)
                return
            reasoning, closed, answer = text.partition(end)
            reader.put_back(closed + answer)
            self._write(reasoning)
        calls.reasoning_end = ""

    def _write(self, text: str) -> None:
        if text:
            self._at_line_start = text.endswith("\n")
            self._sink(text)
