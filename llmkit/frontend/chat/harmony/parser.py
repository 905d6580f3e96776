"""Splits a harmony reply into its reasoning, its answer and its tool calls."""

from collections.abc import Callable, Iterable

import msgspec

from llmkit.frontend.chat.events import ChatEvent
from llmkit.frontend.chat.harmony.header import Header, read_header, split_unmarked
from llmkit.frontend.chat.harmony.markers import (
    CHANNEL,
    CONSTRAIN,
    END,
    MARKERS,
    MESSAGE,
    START,
    STOPS,
    STRUCTURE,
)
from llmkit.frontend.chat.parsers.json_arguments import JsonReader
from llmkit.frontend.chat.parsers.layout import Schemas
from llmkit.frontend.chat.parsers.reader import Parsing, TextCursor, TextSink
from llmkit.frontend.chat.parsers.sink import MessageSink


class HarmonyFormat(msgspec.Struct, frozen=True, kw_only=True):
    """What to look for in the choices of one request. It is harmony's twin of `ReplyFormat`."""

    schemas: Schemas = {}  # of the tools that the model may call
    parallel: bool = True
    open_header: str = ""  # the header of the message that the prompt has begun, as far as it goes
    constrained: bool = False  # a grammar applies, so a marker in the answer is only its text

    @property
    def markers(self) -> tuple[str, ...]:
        """The special tokens that the parser must see."""
        return STRUCTURE

    @property
    def needs_parsing(self) -> bool:
        return True

    def new_parser(self) -> "HarmonyParser":
        return HarmonyParser(self)

    def new_counter(self, names: Callable[[int], str]) -> "AnalysisCounter":
        return AnalysisCounter(self, names)


class HarmonyParser:
    """Parses the text of one choice, as it arrives."""

    def __init__(self, reply_format: HarmonyFormat) -> None:
        self.is_reasoning = False  # whether the text so far ends in a body that is reasoning
        self._format = reply_format
        self._reader = TextCursor()
        self._sink = MessageSink("long", 0, parallel=reply_format.parallel)
        self._events: list[ChatEvent] = []
        self._separator = ""  # goes before the next content
        self._has_content = False
        self._parsing = self._messages()
        self.events(reply_format.open_header)

    @property
    def made_calls(self) -> bool:
        """Whether the finished reply has tool calls, and all of them are complete."""
        return self._sink.call_count > 0 and self._sink.calls_are_whole

    def events(self, text: str, *, last: bool = False) -> list[ChatEvent]:
        """Returns what `text` adds, in the order in which the model wrote it."""
        self._reader.add(text, last=last)
        next(self._parsing, None)
        events, self._events = self._events + self._sink.read().events(), []
        return events

    def _messages(self) -> Parsing[None]:
        reader = self._reader
        while True:
            text, marker = yield from reader.collect(MESSAGE, START, END, *STOPS)
            if marker == MESSAGE:
                reader.take(len(marker))
            else:
                text, body = split_unmarked(text)
                if not body:
                    if not reader.take(len(marker)):
                        break
                    continue
                reader.put_back(body)
            yield from self._body(read_header(text, self._format.schemas))
            # A delta lists its reasoning first, so each message needs a delta of its own.
            self._events += self._sink.read().events()
        self._sink.finish()

    def _body(self, header: Header) -> Parsing[None]:
        reader, constrained = self._reader, self._format.constrained
        self._separator = "\n" if self._has_content else ""
        if header.kind == "call":
            yield from self._call(header.name)
        elif header.kind == "reasoning":
            self.is_reasoning = True
            self._sink.reasoning("\n")  # the sink keeps it only between two texts
            if constrained:  # the masks allow no other marker here, so any other is only text
                yield from reader.until((END,), self._sink.reasoning)
            else:
                yield from self._text(self._sink.reasoning)
            self.is_reasoning = False
        elif header.kind == "final" and constrained:
            yield from reader.until((), self._content)
        else:
            yield from self._text(self._content)

    def _text(self, write: TextSink) -> Parsing[None]:
        """Reads to the end of a body. A channel's marker begins a header even without an END."""
        reader = self._reader
        while (found := (yield from reader.until(MARKERS, write))) in (MESSAGE, CONSTRAIN):
            reader.take(len(found))
        if found != CHANNEL:
            reader.take(len(found))

    def _call(self, name: str) -> Parsing[None]:
        reader, sink = self._reader, self._sink
        sink.begin_call(name)
        yield from reader.space()
        if (yield from reader.peek("{")):
            if (yield from JsonReader(reader, MARKERS).value(sink.arguments)):
                sink.end_call()
            yield from self._text(self._content)
            return
        pieces: list[str] = []
        yield from self._text(pieces.append)
        if pieces or self._format.schemas.get(name, {}).get("required"):
            sink.arguments("".join(pieces))
        else:
            sink.arguments("{}")
            sink.end_call()

    def _content(self, text: str) -> None:
        self._sink.content_between_calls(self._separator + text)
        self._separator, self._has_content = "", True


class AnalysisCounter:
    """Counts reasoning tokens. It reads token by token, because a delta's text may span many."""

    def __init__(self, reply_format: HarmonyFormat, names: Callable[[int], str]) -> None:
        self._parser, self._names = HarmonyParser(reply_format), names

    def add(self, token_ids: Iterable[int]) -> int:
        """Returns how many of the tokens are reasoning."""
        count = 0
        for text in map(self._names, token_ids):
            count += self._parser.is_reasoning and text not in MARKERS
            self._parser.events(text)
        return count
