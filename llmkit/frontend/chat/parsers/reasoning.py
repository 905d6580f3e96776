"""Finds the reasoning that comes before an answer."""

from typing import Literal

from llmkit.frontend.chat.parsers.reader import Reader, Reading, Sink

START, END = "<think>", "</think>"

# What the prompt has done with the reasoning. If it is undecided, the model's first word tells.
Thinking = Literal["open", "closed", "undecided"]


def thinking_after(prompt_end: str, otherwise: Thinking) -> Thinking:
    """Only the very end counts, since any message may mention the markers."""
    prompt_end = prompt_end.rstrip()
    if prompt_end.endswith(START):
        return "open"
    return "closed" if prompt_end.endswith(END) else otherwise


def thinking_within(unfinished_message: str) -> Thinking:
    return "open" if unfinished_message.rfind(START) > unfinished_message.rfind(END) else "closed"


class ReasoningParser:
    def __init__(self, reader: Reader, state: Thinking, other_ends: tuple[str, ...] = ()) -> None:
        self.state = state
        self._reader = reader
        self._ends = (END, *other_ends)

    def read(self, sink: Sink) -> Reading[str | None]:
        """Returns None after reasoning. If there is none, returns the white space that it read."""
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
