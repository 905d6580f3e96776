"""The base class of the tool call parsers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from llmkit.frontend.chat.parsers.reader import Parsing, TextCursor
from llmkit.frontend.chat.parsers.sink import MessageSink

Schemas = Mapping[str, Mapping[str, Any]]  # each tool's parameters, by its name


class CallParser(ABC):
    """Parses the tool calls in one choice's answer. There is a subclass for each format.

    Text counts as a call once the function's name has been read, because a stream cannot retract
    the name. If parsing fails before that, the text is returned as content, including its markers.
    """

    openings: ClassVar[tuple[str, ...]]  # the strings that can begin a call
    markers: ClassVar[tuple[str, ...]]  # all that a tokenizer may hold as special tokens
    ends_reasoning: ClassVar[tuple[str, ...]] = ()  # these end reasoning that has no end marker

    def __init__(self, reader: TextCursor, sink: MessageSink, schemas: Schemas) -> None:
        self._reader = reader
        self._sink = sink
        self._schemas = schemas

    def answer(self) -> Parsing[None]:
        """Reads text that may have calls anywhere in it."""
        while (yield from self._reader.until(self.openings, self._sink.content_between_calls)):
            yield from self._attempt()

    def calls_or_text(self) -> Parsing[None]:
        """Reads an answer that either starts with a call, or is all text, markers included."""
        self._sink.content_between_calls((yield from self._reader.space()))
        if (yield from self._reader.peek(*self.openings)):
            yield from self.answer()
        else:
            yield from self._reader.until((), self._sink.content_between_calls)

    @abstractmethod
    def _call(self, opening: str) -> Parsing[None]:
        """Reads from just after `opening`, and may give up at any point."""

    def _attempt(self) -> Parsing[None]:
        self._reader.record()
        yield from self._call((yield from self._reader.accept(*self.openings)))
        self._sink.content_between_calls(self._reader.stop_recording())

    def _begin(self, name: str) -> None:
        self._reader.stop_recording()
        self._sink.begin_call(name)

    def _close(self, marker: str) -> Parsing[None]:
        """Moves past `marker`, which the model may omit and `max_tokens` may cut short."""
        yield from self._reader.space()
        if not (yield from self._reader.accept(marker)):
            yield from self._reader.skip_cut(marker)


def is_name(text: str) -> bool:
    return bool(text) and not any(character.isspace() for character in text)
