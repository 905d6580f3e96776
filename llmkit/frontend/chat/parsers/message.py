"""Reads a whole message: the reasoning, then the answer with its calls."""

from collections.abc import Iterable

import msgspec

from llmkit.frontend.chat.events import ChatEvent
from llmkit.frontend.chat.parsers.calls import CallParser
from llmkit.frontend.chat.parsers.layout import CallFormat, Schemas
from llmkit.frontend.chat.parsers.reader import Parsing, TextCursor, TextSink
from llmkit.frontend.chat.parsers.reasoning import ReasoningFormat, ReasoningParser, ThinkingState
from llmkit.frontend.chat.parsers.sink import MessageDelta, MessageSink
from llmkit.frontend.logprobs import TokenNamer


class ReplyFormat(msgspec.Struct, frozen=True, kw_only=True):
    """What to look for in the choices of one request."""

    reasoning: ReasoningFormat = ReasoningFormat()
    thinking: ThinkingState = "closed"
    calls: CallFormat | None = None
    schemas: Schemas = {}
    parallel: bool = True
    first_call_number: int = 0
    constrained: bool = False  # if so, the answer begins right after the reasoning's end marker
    constrained_from: str = ""  # a call's marker at which the grammar starts during reasoning
    calls_come_first: bool = False  # calls can only be at the start of the answer
    unparsed_markers: tuple[str, ...] = ()  # they stay in the text, for a caller that parses it

    @property
    def markers(self) -> tuple[str, ...]:
        """The strings that the parser must see, even if they are special tokens."""
        others = self.unparsed_markers + (self.calls.markers if self.calls else ())
        if self.thinking == "closed":
            return others
        return (self.reasoning.start, self.reasoning.end, *others)

    @property
    def needs_parsing(self) -> bool:
        return self.thinking != "closed" or self.calls is not None

    def new_parser(self) -> "MessageParser":
        return MessageParser(self)

    def new_counter(self, names: TokenNamer) -> "ReasoningCounter":
        return ReasoningCounter(self, names)


class MessageParser:
    """Parses the text of one choice, as it arrives."""

    def __init__(self, reply_format: ReplyFormat, on_reasoning: TextSink | None = None) -> None:
        """If there is an `on_reasoning`, the reasoning goes to it and not into the deltas."""
        self._format = reply_format
        self._reader = TextCursor()
        self._sink = MessageSink(
            reply_format.calls.ids if reply_format.calls else "long",
            reply_format.first_call_number,
            parallel=reply_format.parallel,
        )
        self._reasoning = ReasoningParser(
            self._reader,
            reply_format.reasoning,
            reply_format.thinking,
            on_reasoning or self._sink.reasoning,
        )
        self._parsing = self._message()

    @property
    def thinking(self) -> ThinkingState:
        return "closed" if self._sink.call_count else self._reasoning.state

    @property
    def made_calls(self) -> bool:
        """Whether the finished message has tool calls, and all of them are complete."""
        return self._sink.call_count > 0 and self._sink.calls_are_whole

    def add(self, text: str, *, last: bool = False) -> MessageDelta:
        self._reader.add(text, last=last)
        next(self._parsing, None)
        return self._sink.read()

    def events(self, text: str, *, last: bool = False) -> list[ChatEvent]:
        return self.add(text, last=last).events()

    def _message(self) -> Parsing[None]:
        reply_format, reader, sink = self._format, self._reader, self._sink
        layout = reply_format.calls
        calls = CallParser(layout, reader, sink, reply_format.schemas) if layout else None
        # No grammar applies inside the reasoning, so a call there would not have been enforced.
        space = yield from self._reasoning.read(
            None if reply_format.constrained else calls, reply_format.constrained_from
        )
        while space is None and not reply_format.constrained and (yield from reader.accept("\n")):
            pass
        # An answer under a grammar must stay as it is, or it would no longer match.
        dropped = () if reply_format.constrained else reply_format.reasoning.stray_markers
        if calls is None:
            sink.content(space or "")
            while found := (yield from reader.until(dropped, sink.content)):
                reader.take(len(found))
            return
        sink.content_between_calls(space or "")
        yield from calls.calls_or_text() if reply_format.calls_come_first else calls.answer(dropped)
        sink.finish()


class ReasoningCounter:
    """Counts reasoning tokens. It reads token by token, because a delta's text may span many."""

    def __init__(self, reply_format: ReplyFormat, names: TokenNamer) -> None:
        self._names = names
        self._markers = (reply_format.reasoning.start, reply_format.reasoning.end)
        self._parser = MessageParser(reply_format, self._count)
        self._pending = 0  # tokens that may yet prove to be part of a marker
        self._added = 0

    def add(self, token_ids: Iterable[int]) -> int:
        """Returns how many more tokens are now known to be reasoning."""
        self._added = 0
        for token_id in token_ids:
            if self._parser.thinking == "closed":
                break
            text = self._names(token_id)
            self._pending += self._parser.thinking == "open" and text not in self._markers
            self._parser.add(text)
        return self._added

    def _count(self, text: str) -> None:
        self._added += self._pending
        self._pending = 0
