"""Finds the extent of JSON values in streamed text, and passes them on exactly as written."""

import json

import msgspec

from llmkit.frontend.chat.parsers.reader import Parsing, TextCursor, TextSink

_DEPTHS = {"{": 1, "[": 1, "}": -1, "]": -1}


class JsonReader:
    """Reads JSON by its quotes and brackets. Any of `markers` outside a string breaks it off."""

    def __init__(self, reader: TextCursor, markers: tuple[str, ...]) -> None:
        self._reader, self._markers = reader, markers

    def key(self) -> Parsing[str | None]:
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
        return decode_string("".join(pieces))

    def value(self, sink: TextSink) -> Parsing[bool]:
        """Reads a value. Returns False if the text or the call ends first."""
        reader = self._reader
        first = yield from reader.peek('"', "{", "[")
        if first == '"':
            return (yield from self._quoted(sink))
        if not first:
            return (yield from reader.until((",", "}", *self._markers), sink)) in (",", "}")
        depth = 0
        while True:
            found = yield from reader.until(('"', *_DEPTHS, *self._markers), sink)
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


def decode_string(text: str | None) -> str | None:
    """Returns the string that `text` spells in JSON, or None if it is anything else."""
    try:
        return msgspec.json.decode(text or "", type=str)
    except (ValueError, msgspec.MsgspecError):
        return None


def escape(text: str) -> str:
    """Returns the text as it is written between the quotes of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]
