"""Converts Python's keyword arguments and literals to JSON, as they arrive.

Nothing is compiled or evaluated. Each character is read once, and nesting is limited.
"""

import json
import math
import re
import sys

from llmkit.frontend.chat.parsers.json_arguments import escape
from llmkit.frontend.chat.parsers.reader import Parsing, TextCursor, TextSink

MAX_DEPTH = 100
_MAX_NUMBER_LENGTH = 1000

_CLOSINGS = {"[": "]", "(": ")", "{": "}"}
_QUOTES = ('"""', "'''", '"', "'")
_STRING_STARTS = (*_QUOTES, *("r" + quote for quote in _QUOTES))
_WORD_ENDS = tuple(" \t\r\n,:=()[]{}<")
_KEYWORD = re.compile(r"[\w$.-]+")  # wider than Python's names, as a schema's keys are
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
# Models mix JSON's spellings into Python.
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_CONSTANTS |= {word: word for word in _CONSTANTS.values()}
_ESCAPES = dict(zip("abfnrtv\\'\"", "\a\b\f\n\r\t\v\\'\"", strict=True)) | {"\n": ""}
_HEX_LENGTHS = {"x": 2, "u": 4, "U": 8}
_OCTAL_DIGITS, _HEX_DIGITS = tuple("01234567"), tuple("0123456789abcdefABCDEF")


class PythonReader:
    """Writes JSON for what it reads. A method returns False at anything that is not a literal."""

    def __init__(self, reader: TextCursor, write: TextSink) -> None:
        self._reader, self._write = reader, write

    def keyword(self) -> Parsing[str | None]:
        """Reads `key=`. Returns "" before the closing parenthesis, and None at anything else."""
        reader = self._reader
        yield from reader.space()
        if (yield from reader.peek(")")):
            return ""
        key, _ = yield from reader.collect(*_WORD_ENDS)
        yield from reader.space()
        return key if _KEYWORD.fullmatch(key) and (yield from reader.accept("=")) else None

    def arguments(self, key: str | None) -> Parsing[bool]:
        """Reads from after the first `keyword`, which returned `key`, up to the parenthesis."""
        self._write("{")
        separator = ""
        while key:
            self._write(f'{separator}"{escape(key)}": ')
            separator = ", "
            if not (yield from self.value()) or not (yield from self._end_item(")")):
                return False
            key = yield from self.keyword()
        self._write("" if key is None else "}")
        return key is not None

    def value(self, depth: int = 0, *, as_key: bool = False) -> Parsing[bool]:
        reader = self._reader
        yield from reader.space()
        if start := (yield from reader.accept(*_STRING_STARTS)):
            return (yield from self._string(start.removeprefix("r"), is_raw=start[0] == "r"))
        if not as_key and depth < MAX_DEPTH and (opening := (yield from reader.accept(*_CLOSINGS))):
            return (yield from self._items(_CLOSINGS[opening], depth + 1))
        word, end = yield from reader.collect(*_WORD_ENDS)
        if not end or not (written := _CONSTANTS.get(word) or _number(word)):
            return False
        self._write(f'"{written}"' if as_key else written)
        return True

    def _items(self, closing: str, depth: int) -> Parsing[bool]:
        reader, is_dict = self._reader, closing == "}"
        self._write("{" if is_dict else "[")
        separator = ""
        while True:
            yield from reader.space()
            if (yield from reader.accept(closing)):
                self._write("}" if is_dict else "]")
                return True
            self._write(separator)
            separator = ", "
            if is_dict:
                if not (yield from self.value(as_key=True)):
                    return False
                yield from reader.space()
                if not (yield from reader.accept(":")):
                    return False
                self._write(": ")
            if not (yield from self.value(depth)) or not (yield from self._end_item(closing)):
                return False

    def _end_item(self, closing: str) -> Parsing[bool]:
        yield from self._reader.space()
        return bool(
            (yield from self._reader.accept(",")) or (yield from self._reader.peek(closing))
        )

    def _string(self, quote: str, *, is_raw: bool) -> Parsing[bool]:
        reader, write = self._reader, self._write
        write('"')
        while found := (yield from reader.until((quote, "\\"), lambda text: write(escape(text)))):
            reader.take(len(found))
            if found == quote:
                write('"')
                return True
            letter = yield from reader.character()
            written = escape("\\" + letter) if is_raw else (yield from self._escape(letter))
            if not letter or written is None:
                return False
            write(written)
        return False

    def _escape(self, letter: str) -> Parsing[str | None]:
        """Reads the rest of an escape, and returns it as JSON, or None if it is malformed."""
        if letter in _OCTAL_DIGITS:
            code = int(letter + (yield from self._digits(_OCTAL_DIGITS, 2)), 8)
        elif length := _HEX_LENGTHS.get(letter):
            digits = yield from self._digits(_HEX_DIGITS, length)
            if len(digits) < length or (code := int(digits, 16)) > sys.maxunicode:
                return None
        else:
            return escape(_ESCAPES.get(letter, "\\" + letter))
        # A surrogate stays an escape, since UTF-8 cannot hold it.
        return f"\\u{code:04x}" if 0xD800 <= code <= 0xDFFF else escape(chr(code))

    def _digits(self, allowed: tuple[str, ...], most: int) -> Parsing[str]:
        digits = ""
        while len(digits) < most and (digit := (yield from self._reader.accept(*allowed))):
            digits += digit
        return digits


def literal_to_json(text: str) -> str:
    """Converts a whole literal, or raises ValueError."""
    reader = TextCursor()
    pieces: list[str] = []

    def convert() -> Parsing[None]:
        is_literal = yield from PythonReader(reader, pieces.append).value()
        yield from reader.space()
        if not is_literal or (yield from reader.character()):
            raise ValueError("not a Python literal")

    reader.add(text + " ", last=True)  # a word at the very end would count as cut off
    next(convert(), None)
    return "".join(pieces)


def _number(word: str) -> str | None:
    word = word.replace("_", "") if word[:1].isdigit() else word
    if len(word) > _MAX_NUMBER_LENGTH or not _NUMBER.fullmatch(word):
        return None
    if word.lstrip("+-").isdigit():
        return str(int(word))
    return json.dumps(float(word)) if math.isfinite(float(word)) else None
