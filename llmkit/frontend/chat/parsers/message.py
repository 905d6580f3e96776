"""Reads a whole message: the reasoning, then the answer with its calls."""

from collections.abc import Iterable

import msgspec

from llmkit.frontend.chat.parsers.calls import CallParser, Schemas
from llmkit.frontend.chat.parsers.json_calls import Hermes, Llama, Mistral
from llmkit.frontend.chat.parsers.reader import Reader, Reading
from llmkit.frontend.chat.parsers.reasoning import END, START, ReasoningParser, Thinking
from llmkit.frontend.chat.parsers.sink import MessageSink, Parsed, long_call_id, short_call_id
from llmkit.frontend.chat.parsers.tagged_calls import Glm, QwenCoder
from llmkit.frontend.logprobs import Names

CALL_PARSERS: dict[str, type[CallParser]] = {
    "hermes": Hermes,
    "llama3_json": Llama,
    "qwen3_coder": QwenCoder,
    "qwen3_xml": QwenCoder,
    "glm45": Glm,
    "mistral": Mistral,
}


class Layout(msgspec.Struct, frozen=True, kw_only=True):
    """What to look for in the choices of one request."""

    thinking: Thinking = "closed"
    calls: type[CallParser] | None = None
    schemas: Schemas = {}
    parallel: bool = True
    constrained: bool = False  # so the answer begins right after the reasoning's end marker
    calls_come_first: bool = False  # or not at all

    @property
    def markers(self) -> tuple[str, ...]:
        """These must reach the parser, even if they are special tokens."""
        of_reasoning = () if self.thinking == "closed" else (START, END)
        return of_reasoning + (self.calls.markers if self.calls else ())

    def reasoning_parser(self, reader: Reader) -> ReasoningParser:
        others = self.calls.ends_reasoning if self.calls and not self.constrained else ()
        return ReasoningParser(reader, self.thinking, others)


class MessageParser:
    """Reads one choice."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._reader = Reader()
        new_id = short_call_id if layout.calls is Mistral else long_call_id
        self._sink = MessageSink(new_id, parallel=layout.parallel)
        self._reading = self._message()

    @property
    def made_calls(self) -> bool:
        """At the end: whether there are calls, and none of them breaks off."""
        return self._sink.call_count > 0 and self._sink.calls_are_whole

    def add(self, text: str, *, last: bool = False) -> Parsed:
        self._reader.add(text, last=last)
        next(self._reading, None)
        return self._sink.read()

    def _message(self) -> Reading[None]:
        layout, reader, sink = self._layout, self._reader, self._sink
        space = yield from layout.reasoning_parser(reader).read(sink.reasoning)
        while space is None and not layout.constrained and (yield from reader.accept("\n")):
            pass
        if layout.calls is None:
            sink.content(space or "")
            yield from reader.until((), sink.content)
            return
        sink.content_between_calls(space or "")
        calls = layout.calls(reader, sink, layout.schemas)
        yield from calls.calls_or_text() if layout.calls_come_first else calls.answer()
        sink.finish()


class ReasoningCounter:
    """Counts the tokens between the markers. It reads tokens, as a piece of text may span many."""

    def __init__(self, layout: Layout, names: Names) -> None:
        self._names = names
        self._reader = Reader()
        self._parser = layout.reasoning_parser(self._reader)
        self._reading = self._parser.read(self._count)
        self._pending = 0  # tokens that may yet prove to be part of a marker
        self._added = 0

    def add(self, token_ids: Iterable[int]) -> int:
        """How many more tokens are now known to be reasoning."""
        self._added = 0
        for token_id in token_ids:
            if self._parser.state == "closed":
                break
            text = self._names(token_id)
            self._pending += self._parser.state == "open" and text != END
            self._reader.add(text, last=False)
            next(self._reading, None)
        return self._added

    def _count(self, text: str) -> None:
        self._added += self._pending
        self._pending = 0
