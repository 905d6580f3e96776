"""The formats whose calls are JSON: Hermes's, Llama's and Mistral's."""

import msgspec

from llmkit.frontend.chat.parsers.calls import CallParser, is_name
from llmkit.frontend.chat.parsers.reader import Parsing, TextSink, discard

_DEPTHS = {"{": 1, "[": 1, "}": -1, "]": -1}
_ARGUMENT_KEYS = ("arguments", "parameters")


class _JsonCalls(CallParser):
    """Parses calls that are JSON. The arguments are passed on exactly as the model writes them."""

    _may_omit_arguments = True

    def _object(self) -> Parsing[bool]:
        """Reads `{"name": ..., "arguments": ...}` from after its brace. True if it was a call."""
        reader = self._reader
        name = early = None  # `early` holds arguments that could not be streamed
        begun = False
        while key := (yield from self._key()):
            is_arguments = key in _ARGUMENT_KEYS and not begun and early is None
            if is_arguments and name and (yield from reader.peek("{")):
                begun = True
                self._begin(name)
                if not (yield from self._value(self._sink.arguments)):
                    return True
                self._sink.end_call()
                continue
            if not self._may_have_key(key) and not begun:
                return False
            pieces: list[str] = []
            if not (yield from self._value(pieces.append)):
                return begun
            if key == "name" and not begun:
                name = _string("".join(pieces))
                if not name or not self._may_call(name):
                    return False
            elif is_arguments:
                early = "".join(pieces)
        closed = yield from reader.accept("}")
        if begun or not name or not closed or not (early or self._may_omit_arguments):
            return begun
        self._begin(name)
        self._sink.arguments("{}" if early in (None, "null") else _string(early) or early or "")
        self._sink.end_call()
        return True

    def _may_call(self, name: str) -> bool:
        return is_name(name)

    def _may_have_key(self, key: str) -> bool:
        return True

    def _key(self) -> Parsing[str | None]:
        """Reads up to the next member's value."""
        reader = self._reader
        yield from reader.space()
        yield from reader.accept(",")
        yield from reader.space()
        pieces: list[str] = []
        if not (yield from reader.peek('"')) or not (yield from self._quoted(pieces.append)):
            return None
        yield from reader.space()
        if not (yield from reader.accept(":")):
            return None
        yield from reader.space()
        return _string("".join(pieces))

    def _value(self, sink: TextSink) -> Parsing[bool]:
        """Reads a JSON value by its quotes and brackets. False if the text or call ends first."""
        reader = self._reader
        first = yield from reader.peek('"', "{", "[")
        if first == '"':
            return (yield from self._quoted(sink))
        if not first:
            return (yield from reader.until((",", "}", *self.markers), sink)) in (",", "}")
        depth = 0
        while True:
            found = yield from reader.until(('"', *_DEPTHS, *self.markers), sink)
            if found in _DEPTHS:
                sink(reader.take(1))
                if not (depth := depth + _DEPTHS[found]):
                    return True
            elif found != '"' or not (yield from self._quoted(sink)):
                return False

    def _quoted(self, sink: TextSink) -> Parsing[bool]:
        sink(self._reader.take(1))
        while found := (yield from self._reader.until(('"', "\\"), sink)):
            sink(self._reader.take(1))
            if found == '"':
                return True
            sink((yield from self._reader.character()))
        return False


def _string(text: str | None) -> str | None:
    try:
        return msgspec.json.decode(text or "", type=str)
    except (ValueError, msgspec.MsgspecError):
        return None


class Hermes(_JsonCalls):
    """`<tool_call>{"name": "f", "arguments": {...}}</tool_call>`"""

    openings = ("<tool_call>",)
    markers = ("<tool_call>", "</tool_call>")

    def _call(self, opening: str) -> Parsing[None]:
        yield from self._reader.space()
        if (yield from self._reader.accept("{")) and (yield from self._object()):
            yield from self._close("</tool_call>")


class Llama(_JsonCalls):
    """`{"name": "f", "parameters": {...}}`, joined by semicolons.

    No marker sets a call apart from an answer that is JSON, so it must name one of the tools.
    """

    openings = ("<|python_tag|>", "{")
    markers = ("<|python_tag|>",)
    _may_omit_arguments = False

    def calls_or_text(self) -> Parsing[None]:
        self._sink.content_between_calls((yield from self._reader.space()))
        yield from self._reader.accept(*self.markers)
        if (yield from self._reader.peek("{")):
            yield from self._attempt()
        if self._sink.call_count:
            yield from self.answer()
        else:
            yield from self._reader.until((), self._sink.content_between_calls)

    def _may_call(self, name: str) -> bool:
        return name in self._schemas

    def _may_have_key(self, key: str) -> bool:
        return key in ("name", "type", *_ARGUMENT_KEYS)

    def _call(self, opening: str) -> Parsing[None]:
        if opening != "{":
            self._reader.stop_recording()  # the tag is never part of an answer
        elif (yield from self._object()):
            yield from self._reader.space()
            yield from self._reader.accept(";", ",")


class Mistral(_JsonCalls):
    """`[TOOL_CALLS][{"name": "f", "arguments": {...}}]`, or later `[TOOL_CALLS]f[ARGS]{...}`."""

    openings = ("[TOOL_CALLS]",)
    markers = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")

    def _call(self, opening: str) -> Parsing[None]:
        yield from self._reader.space()
        if (yield from self._reader.peek(*self.markers)):
            return
        if (yield from self._reader.accept("[")) or (yield from self._reader.peek("{")):
            yield from self._listed()
        else:
            yield from self._named()

    def _listed(self) -> Parsing[None]:
        reader = self._reader
        yield from reader.space()
        while (yield from reader.accept("{")) and (yield from self._object()):
            yield from reader.space()
            if (yield from reader.accept("]", ",")) != ",":
                return
            yield from reader.space()
            reader.record()

    def _named(self) -> Parsing[None]:
        reader = self._reader
        name, found = yield from reader.collect("{", *self.markers)
        if found == "[CALL_ID]":
            reader.take(len(found))
            yield from reader.until(("{", *self.markers), discard)
        yield from reader.accept("[ARGS]")
        yield from reader.space()
        if is_name(name.strip()) and (yield from reader.peek("{")):
            self._begin(name.strip())
            if (yield from self._value(self._sink.arguments)):
                self._sink.end_call()
