"""Finds the reasoning that comes before an answer."""

from typing import Literal

from llmkit.frontend.chat.parsers.reader import Parsing, TextCursor, TextSink

START, END = "<think>", "</think>"

# Whether the text is inside the reasoning. If "undecided", the model's first word decides.
ThinkingState = Literal["open", "closed", "undecided"]


def thinking_after(prompt_end: str, otherwise: ThinkingState) -> ThinkingState:
    """Returns the state after a prompt. Only its end counts, as any message may quote a marker."""
    prompt_end = prompt_end.rstrip()
    if prompt_end.endswith(START):
        return "open"
    return "closed" if prompt_end.endswith(END) else otherwise


def thinking_within(unfinished_message: str) -> ThinkingState:
    """Returns the state at the end of an assistant's message that the model will continue."""
    return "open" if unfinished_message.rfind(START) > unfinished_message.rfind(END) else "closed"


class ReasoningParser:
    """Reads the reasoning at the start of a reply, if there is any."""

    def __init__(
        self, reader: TextCursor, state: ThinkingState, other_ends: tuple[str, ...] = ()
    ) -> None:
        self.state = state
        self._reader = reader
        self._ends = (END, *other_ends)

    def read(self, sink: TextSink) -> Parsing[str | None]:
        """Passes the reasoning to `sink`, and returns None.

        If there is no reasoning, it returns the white space that it consumed.
        """
        if self.state == "closed":
            return ""
        space = yield from self._reader.space()
        if not (yield from self._reader.accept(START)):
            if self.state == "undecided":
                self.state = "closed"
                return space
            sink(space)
        self.state = "open"
        yield from self._reader.until(self._ends, sink)
        yield from self._reader.accept(END)
        self.state = "closed"
        return None
