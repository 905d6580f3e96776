"""Converts arguments that stand between tags to JSON. The tool's schema gives each value's type."""

from collections.abc import Mapping
from typing import Any

from llmkit.frontend.chat.parsers.json_arguments import escape
from llmkit.frontend.chat.parsers.layout import CallFormat, Words
from llmkit.frontend.chat.parsers.reader import Parsing, TextCursor, TextSink, discard
from llmkit.frontend.chat.parsers.values import read_value, types_of


def read_tagged_arguments(
    reader: TextCursor, layout: CallFormat, schema: Mapping[str, Any], write: TextSink
) -> Parsing[bool]:
    """Reads up to the end of the call. Returns False if the text ends before the arguments do."""
    tags, closing = layout.tags, layout.words.after_arguments[0]
    assert tags
    bounds = (tags.before_key, closing, *(m for m in layout.markers if m not in tags))
    ends: Words = (tags.after_value,)
    if tags.on_own_lines:  # the last two stand in for a closing tag that was left out
        ends += tuple("\n" + tag for tag in (tags.after_value, tags.before_key, closing))
    write("{")
    separator = ""
    while (found := (yield from reader.until(bounds, discard))) == tags.before_key:
        reader.take(len(found))
        key, _ = yield from reader.collect(tags.after_key, *layout.markers)
        if tags.before_value:
            yield from reader.until((tags.before_value, *bounds), discard)
        if not (yield from reader.accept(tags.before_value or tags.after_key)):
            continue
        if tags.on_own_lines and not (yield from reader.peek(*ends)):
            yield from reader.accept("\n")
        key = key.strip().strip("\"'")
        write(f'{separator}"{escape(key)}": ')
        separator = ", "
        if not (yield from _value(reader, types_of(schema, key), ends, write)):
            return False
    write("}" if found else "")
    return bool(found)


def _value(reader: TextCursor, types: set[str], ends: Words, write: TextSink) -> Parsing[bool]:
    if types != {"string"}:
        text, end = yield from reader.collect(*ends, drop_cut=True)
        write(read_value(text, types) if end else text)
        return bool(end)
    write('"')  # a string may be a whole file, so it is passed on as it comes
    end = yield from reader.until(ends, lambda text: write(escape(text)), drop_cut=True)
    write('"' if end else "")
    return bool(end)
