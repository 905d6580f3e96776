"""Parses the tool calls of any `CallFormat`."""

from llmkit.frontend.chat.parsers.gemma_arguments import OPENINGS, GemmaReader
from llmkit.frontend.chat.parsers.json_arguments import JsonReader, decode_string
from llmkit.frontend.chat.parsers.layout import CallFormat, Schemas, Words
from llmkit.frontend.chat.parsers.python_arguments import PythonReader
from llmkit.frontend.chat.parsers.reader import Parsing, TextCursor, discard
from llmkit.frontend.chat.parsers.sink import MessageSink
from llmkit.frontend.chat.parsers.tagged_arguments import read_tagged_arguments

_ARGUMENT_KEYS = ("arguments", "parameters")
_NAME_ENDS = (" ", "\n", "\t", "<", "{")


class CallParser:
    """Parses the tool calls in one choice's answer.

    Text counts as a call once the function's name has been read, because a stream cannot retract
    the name. If parsing fails before that, the text is returned as content, including its markers.
    """

    def __init__(
        self, call_format: CallFormat, reader: TextCursor, sink: MessageSink, schemas: Schemas
    ) -> None:
        self.format = call_format
        # The marker that the model may yet write, if a call began inside its reasoning.
        self.reasoning_end = ""
        self._reader, self._sink, self._schemas = reader, sink, schemas
        self._json = JsonReader(reader, call_format.markers)
        self._layout = call_format  # of the current call, which may be in the older format
        self._is_marked = False  # whether the current call began with the format's marker

    @property
    def has_called(self) -> bool:
        return self._sink.call_count > 0

    def answer(self, dropped: Words = ()) -> Parsing[None]:
        """Reads text that may have calls anywhere in it. It omits `dropped` outside the calls."""
        reader, write = self._reader, self._sink.content_between_calls
        dropped += (self.reasoning_end,) if self.reasoning_end else ()
        while found := (yield from reader.until(self.format.openings + dropped, write)):
            if found in dropped:
                reader.take(len(found))
            else:
                write((yield from self.attempt()))

    def calls_or_text(self) -> Parsing[None]:
        """Reads an answer that either starts with a call, or is all text, markers included."""
        reader, write = self._reader, self._sink.content_between_calls
        write((yield from reader.space()))
        yield from reader.accept(self.format.hint)
        if (yield from reader.peek(*self.format.openings)):
            write((yield from self.attempt()))
        if self.has_called:
            yield from self.answer()
        else:
            yield from reader.until((), write)

    def attempt(self) -> Parsing[str]:
        """Reads the calls that begin at an opening. Returns the text that proved to be no call."""
        reader = self._reader
        if (yield from reader.accept(self.format.hint)):
            return ""
        reader.record()
        self._is_marked = bool((yield from reader.accept(self.format.opening_marker)))
        self._layout = yield from self._choose_layout()
        words = self._layout.words
        expected = self._layout.first_words[self._is_marked :]
        while (yield from self._call(expected)):
            if not (words.separator or words.trail):
                break
            yield from self._space()
            if words.separator:
                yield from reader.accept(*words.separator, ",")
            if not words.trail or (yield from self._close(words.trail)):
                break
            expected = self._layout.first_words[len(words.lead) :]
            reader.record()
        return reader.stop_recording()

    def _choose_layout(self) -> Parsing[CallFormat]:
        if older := self.format.older:
            yield from self._space()
            found = yield from self._reader.peek(*older.markers, *older.first_words[1:])
            if found and found not in older.markers:
                return older
        return self.format

    def _call(self, expected: Words) -> Parsing[bool]:
        """Reads a call that begins with `expected`. Returns whether another may follow it."""
        if not (yield from self._expect(expected)):
            return False
        if self._layout.is_object:
            was_read = yield from self._object()
        else:
            name = yield from self._name()
            was_read = bool(name) and (yield from self._arguments(name))
        if was_read:
            yield from self._close(self._layout.words.after_arguments)
        return was_read

    def _name(self) -> Parsing[str]:
        """Reads the name and what follows it, up to the arguments. Returns "" if it is no call."""
        reader, layout = self._reader, self._layout
        after = layout.words.after_name
        ends = (*_NAME_ENDS, *layout.markers, *layout.openings, *after[:1])
        yield from self._space()
        if layout.arguments == "gemma":
            yield from reader.accept(":")  # some checkpoints write only this much of "call:"
            ends += OPENINGS
        name, _ = yield from reader.collect(*ends)
        name = name.strip().strip("\"'")
        if layout.ids == "numbered":
            name = name.rpartition(":")[0]
        if not self._may_call(name):
            return ""
        yield from self._space()
        if (yield from reader.accept(layout.id_marker)):
            yield from reader.until(("{", *layout.markers), discard)
        return name if (yield from self._expect(after)) else ""

    def _arguments(self, name: str) -> Parsing[bool]:
        """Begins the call if its arguments follow, and reads them."""
        reader, layout, write = self._reader, self._layout, self._sink.arguments
        closing = layout.words.after_arguments[:1]
        if tags := layout.tags:
            if not layout.words.after_name and not (
                yield from reader.peek(tags.before_key, *closing)
            ):
                return False
            self._begin(name)
            schema = self._schemas.get(name, {})
            is_whole = yield from read_tagged_arguments(reader, layout, schema, write)
        elif layout.arguments == "python":
            python = PythonReader(reader, write)
            if (key := (yield from python.keyword())) is None:
                return False
            self._begin(name)
            if not (is_whole := (yield from python.arguments(key))):
                return False  # no marker says where the call ends
        elif layout.arguments == "gemma":
            if not (yield from reader.peek(*OPENINGS, *closing)):
                return False
            self._begin(name)
            gemma = GemmaReader(reader, layout, self._schemas.get(name, {}), write)
            is_whole = yield from gemma.arguments()
        else:
            yield from self._space()
            if not (found := (yield from reader.peek("{", *closing))):
                return False
            self._begin(name)
            if is_whole := found != "{":
                write("{}")
            else:
                is_whole = yield from self._json.value(write)
        if is_whole:
            self._sink.end_call()
        return True

    def _object(self) -> Parsing[bool]:
        """Reads `{"name": ..., "arguments": ...}` from after its brace. True if it was a call.

        If no marker sets it apart from an answer that is JSON, it must have arguments, and no
        unknown key before them.
        """
        reader = self._reader
        name = early = None  # `early` holds arguments that could not be streamed
        begun = False
        while key := (yield from self._json.key()):
            is_arguments = key in _ARGUMENT_KEYS and not begun and early is None
            if is_arguments and name and (yield from reader.peek("{")):
                begun = True
                self._begin(name)
                if not (yield from self._json.value(self._sink.arguments)):
                    return True
                self._sink.end_call()
                continue
            if not (begun or self._is_marked or key in ("name", "type", *_ARGUMENT_KEYS)):
                return False
            pieces: list[str] = []
            if not (yield from self._json.value(pieces.append)):
                return begun
            if key == "name" and not begun:
                name = decode_string("".join(pieces))
                if not name or not self._may_call(name):
                    return False
            elif is_arguments:
                early = "".join(pieces)
        closed = yield from reader.accept("}")
        if begun or not name or not closed or not (early or self._is_marked):
            return begun
        self._begin(name)
        arguments = "{}" if early in (None, "null") else decode_string(early) or early or ""
        self._sink.arguments(arguments)
        self._sink.end_call()
        return True

    def _may_call(self, name: str) -> bool:
        if not self._is_marked:
            return name in self._schemas
        return bool(name) and not any(character.isspace() for character in name)

    def _begin(self, name: str) -> None:
        self._reader.stop_recording()
        self._sink.begin_call(name)

    def _space(self) -> Parsing[None]:
        yield from self._reader.space()
        if (yield from self._reader.accept(self.reasoning_end)):
            yield from self._reader.space()

    def _expect(self, words: Words) -> Parsing[bool]:
        for word in words:
            yield from self._space()
            if not (yield from self._reader.accept(word)) and word not in self._layout.optional:
                return False
        return True

    def _close(self, words: Words) -> Parsing[bool]:
        """Moves past `words`, which the model may omit and `max_tokens` may cut short.

        Returns whether the last of them was there.
        """
        found = ""
        for word in words:
            yield from self._space()
            if not (found := (yield from self._reader.accept(word))):
                yield from self._reader.skip_cut(word)
        return bool(found)
