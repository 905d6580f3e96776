"""Tells a file's encoding and format, and reads JSON and plain lines."""

import codecs
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from llmkit.records.record import (
    BAD_BYTES,
    NOT_TEXT,
    PADDING,
    Record,
    RecordError,
    show_json,
)
from llmkit.records.tables import MOST_TITLE_ROWS, read_header, table_rows

_CHUNK = 2**16  # characters
_BETWEEN_VALUES = re.compile(f"[{PADDING},]*")

codecs.register_error("llmkit.mark", lambda error: ("\udcff", error.end))


def scan_records(
    path: Path, columns: Sequence[str], *, text_field: str | None = None
) -> Iterator[Record | RecordError]:
    """Yield each record, or the error of a bad line. An error of the whole file is raised.

    A table's header is the first row that has all of `columns`. A line of plain text, or a bare
    JSON string, becomes the field `text_field`, if there is one. The file may be gzipped.
    """
    try:
        with path.open("rb") as raw, _decode(path, raw) as text:
            head = text.read(_CHUNK)
            start = head.lstrip(PADDING)
            kind = _choose_format(path, start, columns, text_field)
            if kind == "json" and (start[:1] == "[" or re.match(r"\{\s*\n", start)):
                yield from _json_values(path, head, text, text_field)
                return
            lines = itertools.chain(io.StringIO(head + text.readline()), text)
            if kind == "table":
                yield from table_rows(path, lines, columns)
            else:
                yield from _single_lines(path, lines, text_field, as_json=kind == "json")
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or str(error)
        raise RecordError(path, None, f"it cannot be read: {reason}") from None


def read_records(
    path: Path, columns: Sequence[str], *, text_field: str | None = None
) -> Iterator[Record]:
    """Like `scan_records`, but the first bad line is raised."""
    for record in scan_records(path, columns, text_field=text_field):
        if isinstance(record, RecordError):
            raise record
        yield record


def _decode(path: Path, raw: io.BufferedReader) -> IO[str]:
    """Line ends of every kind become newlines, and bytes that are no text a lone surrogate."""
    data: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
    start = data.peek(4)[:4]
    if start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1"):
        raise RecordError(path, None, "it is a workbook, archive or Parquet file; save it as CSV")
    return io.TextIOWrapper(data, json.detect_encoding(start), errors="llmkit.mark")


def _choose_format(path: Path, start: str, columns: Sequence[str], text_field: str | None) -> str:
    """By the content where that is plain, since files get the wrong ending."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if re.match(r'(\[\s*)?\{\s*"', start):
        return "json"
    lines = start.split("\n", MOST_TITLE_ROWS)[:MOST_TITLE_ROWS]
    if text_field:  # a later line that only looks like a header must not hide those before it
        lines = lines[:1] + [line for line in lines[1:] if "\t" in line]
    headers = (read_header(line, columns) for line in lines)
    if suffix in (".csv", ".tsv") or any(found and len(found[1]) > 1 for found in headers):
        return "table"
    if suffix in (".json", ".jsonl", ".ndjson"):
        return "json"
    return "text" if text_field else "table"


def _single_lines(
    path: Path, lines: Iterable[str], text_field: str | None, *, as_json: bool
) -> Iterator[Record | RecordError]:
    for number, padded in enumerate(lines, 1):
        if not (line := padded.strip(PADDING)):
            continue
        if NOT_TEXT.search(line):
            yield RecordError(path, number, BAD_BYTES)
            continue
        try:
            value = json.loads(line.removesuffix(","), strict=False) if as_json else line
        except (ValueError, RecursionError) as error:
            yield RecordError(path, number, _explain(error))
        else:
            yield _as_record(path, number, value, text_field)


def _json_values(
    path: Path, buffer: str, rest: IO[str], text_field: str | None
) -> Iterator[Record | RecordError]:
    """The items of an array, or objects that span lines. Nothing can follow a bad one."""
    decoder, position, line, is_open = json.JSONDecoder(strict=False), 0, 1, False
    while True:
        gap = _BETWEEN_VALUES.match(buffer, position)
        assert gap
        line, position = line + gap[0].count("\n"), gap.end()
        if buffer.startswith("]" if is_open else "[", position):
            position, is_open = position + 1, not is_open
            continue
        try:
            value, end = decoder.raw_decode(buffer, position)
        except (ValueError, RecursionError) as error:
            where = getattr(error, "pos", position)
            may_be_cut = where > len(buffer) - 16 or str(error).startswith("Unterminated")
            if may_be_cut and (more := rest.read(max(_CHUNK, len(buffer) - position))):
                buffer, position = buffer[position:] + more, 0
                continue
            if position < len(buffer):
                yield RecordError(path, line + buffer.count("\n", position, where), _explain(error))
            elif is_open:
                yield RecordError(path, line, "the file ends before its array does")
            return
        if bad := NOT_TEXT.search(buffer, position, end):
            yield RecordError(path, line + buffer.count("\n", position, bad.start()), BAD_BYTES)
        else:
            yield _as_record(path, line, value, text_field)
        line, position = line + buffer.count("\n", position, end), end


def _as_record(
    path: Path, line: int, value: object, text_field: str | None
) -> Record | RecordError:
    if isinstance(value, str) and text_field:
        return Record(path, line, {text_field: value})
    if isinstance(value, dict):
        return Record(path, line, value)
    return RecordError(path, line, f"expected a JSON object, not {show_json(value)}")


def _explain(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not JSON: {error.msg.removesuffix(' at').removesuffix(' starting')}"
    return "the JSON is nested too deeply, or holds too long a number"
