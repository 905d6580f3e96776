"""Converts Gemma 4's arguments, such as `{city:<|"|>Oslo<|"|>,days:[1,2]}`, to JSON as they arrive.

The notation is JSON with bare keys, and with strings that have no escapes.
"""

from collections.abc import Mapping
from typing import Any

from llmkit.frontend.chat.parsers.json_arguments import escape
from llmkit.frontend.chat.parsers.layout import CallFormat
from llmkit.frontend.chat.parsers.python_arguments import MAX_DEPTH, PythonReader
from llmkit.frontend.chat.parsers.reader import Parsing, TextCursor, TextSink, discard
from llmkit.frontend.chat.parsers.values import read_value, types_of

STRING_DELIMITER = '<|"|>'
OPENINGS = ("{", "(")  # the model sometimes writes a call with parentheses

_QUOTES = ('"', "'")
_NULLS = ("null", "None")  # early chat templates write Python's spelling


class GemmaReader:
    """Reads the arguments of one call. A method returns False if they break off."""

    def __init__(
        self, reader: TextCursor, layout: CallFormat, schema: Mapping[str, Any], write: TextSink
    ) -> None:
        self._reader, self._schema, self._write = reader, schema, write
        self._markers, self._call_end = layout.markers, layout.words.after_arguments[0]

    def arguments(self) -> Parsing[bool]:
        """Reads from the opening bracket, or from the call's end marker if there is none."""
        reader = self._reader
        closing = ")" if (yield from reader.accept(*OPENINGS)) == "(" else "}"
        if is_whole := (yield from self._items(closing, depth=0)):
            while (yield from reader.accept(closing)):  # the model may miscount nested brackets
                pass
        else:  # the rest of a malformed call is not part of the answer
            bounds = tuple(marker for marker in self._markers if marker != STRING_DELIMITER)
            yield from reader.until(bounds, discard)
        return is_whole

    def _items(self, closing: str, depth: int) -> Parsing[bool]:
        """Reads an object or an array, from after its opening bracket."""
        reader, is_object = self._reader, closing != "]"
        self._write("{" if is_object else "[")
        separator = ""
        while True:
            yield from reader.space()
            if (yield from reader.accept(",")):
                continue
            is_call_end = not depth and (yield from reader.peek(self._call_end))
            if is_call_end or (yield from reader.accept(closing)):
                self._write("}" if is_object else "]")
                return True
            types: set[str] = set()
            if not is_object:
                self._write(separator)
            elif (key := (yield from self._key(closing))) is None:
                return False
            else:
                self._write(f'{separator}"{escape(key)}": ')
                types = types if depth else types_of(self._schema, key)
            separator = ", "
            if not (yield from self._value(types, closing, depth)):
                return False

    def _key(self, closing: str) -> Parsing[str | None]:
        """Reads a key and the colon after it."""
        reader = self._reader
        colons = (":", "=") if closing == ")" else (":",)
        if quote := (yield from reader.accept(STRING_DELIMITER, *_QUOTES)):
            key, _ = yield from reader.collect(quote, self._call_end)
            yield from reader.accept(quote)
            yield from reader.space()
        elif known := (yield from reader.accept(*self._keys_with_colons())):
            return known.removesuffix(":")
        else:
            key, _ = yield from reader.collect(*colons, ",", closing, *self._markers)
            key = key.strip()
        return key if (yield from reader.accept(*colons)) else None

    def _keys_with_colons(self) -> list[str]:
        """Only the schema can tell that a bare key such as `xml:lang` goes on after a colon."""
        properties = self._schema.get("properties")
        keys = properties if isinstance(properties, dict) else ()
        return sorted((f"{key}:" for key in keys if ":" in key), key=len, reverse=True)

    def _value(self, types: set[str], closing: str, depth: int) -> Parsing[bool]:
        reader = self._reader
        yield from reader.space()
        if (yield from reader.accept(STRING_DELIMITER)):
            return (yield from self._string(types))
        if (yield from reader.peek(*_QUOTES)):
            return (yield from PythonReader(reader, self._write).value())
        if opening := (yield from reader.accept("{", "[")):
            inner = "}" if opening == "{" else "]"
            return depth < MAX_DEPTH and (yield from self._items(inner, depth + 1))
        word, end = yield from reader.collect(",", "}", "]", closing, *self._markers)
        if not (word := word.strip()) or end in ("", STRING_DELIMITER):
            return False
        self._write("null" if word in _NULLS else read_value(word, types))
        return True

    def _string(self, types: set[str]) -> Parsing[bool]:
        """Reads from after the opening delimiter."""
        reader, write, ends = self._reader, self._write, (STRING_DELIMITER,)
        if types and "string" not in types:  # such as a number that the model has quoted
            text, end = yield from reader.collect(*ends)
            write(read_value(text, types) if end else "")
        else:
            write('"')  # a string may be a whole file, so it is passed on as it comes
            end = yield from reader.until(ends, lambda text: write(escape(text)), drop_cut=True)
            write('"' if end else "")
        return bool(reader.take(len(end)))
