"""Reads a whole message: the reasoning, then the answer with its calls."""

from collections.abc import Iterable

import msgspec

from llmkit.frontend.chat.parsers.calls import CallParser, Schemas
from llmkit.frontend.chat.parsers.json_calls import Hermes, Llama, Mistral
from llmkit.frontend.chat.parsers.reader import Parsing, TextCursor
from llmkit.frontend.chat.parsers.reasoning import END, START, ReasoningParser, ThinkingState
from llmkit.frontend.chat.parsers.sink import MessageDelta, MessageSink, long_call_id, short_call_id
from llmkit.frontend.chat.parsers.tagged_calls import Glm, QwenCoder
from llmkit.frontend.logprobs import TokenNamer

CALL_PARSERS: dict[str, type[CallParser]] = {
    "hermes": Hermes,
    "llama3_json": Llama,
    "qwen3_coder": QwenCoder,
    "qwen3_xml": QwenCoder,
    "glm45": Glm,
    "mistral": Mistral,
}


class ReplyFormat(msgspec.Struct, frozen=True, kw_only=True):
    """What to look for in the choices of one request."""

    thinking: ThinkingState = "closed"
    calls: type[CallParser] | None = None
    schemas: Schemas = {}
    parallel: bool = True
    constrained: bool = False  # if so, the answer begins right after the reasoning's end marker
    calls_come_first: bool = False  # calls can only be at the start of the answer

    @property
    def markers(self) -> tuple[str, ...]:
        """The strings that the parser must see, even if they are special tokens."""
        of_reasoning = () if self.thinking == "closed" else (START, END)
        return of_reasoning + (self.calls.markers if self.calls else ())

    def reasoning_parser(self, reader: TextCursor) -> ReasoningParser:
        others = self.calls.ends_reasoning if self.calls and not self.constrained else ()
        return ReasoningParser(reader, self.thinking, others)


class MessageParser:
    """Parses the text of one choice, as it arrives."""

    def __init__(self, reply_format: ReplyFormat) -> None:
        self._format = reply_format
        self._reader = TextCursor()
        new_id = short_call_id if reply_format.calls is Mistral else long_call_id
        self._sink = MessageSink(new_id, parallel=reply_format.parallel)
        self._parsing = self._message()

    @property
    def made_calls(self) -> bool:
        """Whether the finished message has tool calls, and all of them are complete."""
        return self._sink.call_count > 0 and self._sink.calls_are_whole

    def add(self, text: str, *, last: bool = False) -> MessageDelta:
        self._reader.add(text, last=last)
        next(self._parsing, None)
        return self._sink.read()

    def _message(self) -> Parsing[None]:
        reply_format, reader, sink = self._format, self._reader, self._sink
        space = yield from reply_format.reasoning_parser(reader).read(sink.reasoning)
        while space is None and not reply_format.constrained and (yield from reader.accept("\n")):
            pass
        if reply_format.calls is None:
            sink.content(space or "")
            yield from reader.until((), sink.content)
            return
        sink.content_between_calls(space or "")
        calls = reply_format.calls(reader, sink, reply_format.schemas)
        yield from calls.calls_or_text() if reply_format.calls_come_first else calls.answer()
        sink.finish()


class ReasoningCounter:
    """Counts reasoning tokens. It reads token by token, because a delta's text may span many."""

    def __init__(self, reply_format: ReplyFormat, names: TokenNamer) -> None:
        self._names = names
        self._reader = TextCursor()
        self._parser = reply_format.reasoning_parser(self._reader)
        self._parsing = self._parser.read(self._count)
        self._pending = 0  # tokens that may yet prove to be part of a marker
        self._added = 0

    def add(self, token_ids: Iterable[int]) -> int:
        """Returns how many more tokens are now known to be reasoning."""
        self._added = 0
        for token_id in token_ids:
            if self._parser.state == "closed":
                break
            text = self._names(token_id)
            self._pending += self._parser.state == "open" and text != END
            self._reader.add(text, last=False)
            next(self._parsing, None)
        return self._added

    def _count(self, text: str) -> None:
        self._added += self._pending
        self._pending = 0
