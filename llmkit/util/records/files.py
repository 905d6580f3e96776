"""Opens a file of records, and parses it if it is JSON or plain text."""

import codecs
import gzip
import io
import itertools
import json
import logging
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from llmkit.util.records.formats import choose_format, may_be_cut
from llmkit.util.records.record import (
    BAD_BYTES,
    NOT_TEXT,
    PADDING,
    Record,
    RecordError,
    Warn,
    show_json,
)
from llmkit.util.records.tables import table_rows

logger = logging.getLogger(__name__)

_CHUNK = 2**16  # characters
_BETWEEN_VALUES = re.compile(f"[{PADDING},]*")

# Bytes that do not decode become a lone surrogate, so that only their own line fails.
codecs.register_error("llmkit.surrogate", lambda error: ("\udcff", error.end))


def scan_records(
    path: Path,
    columns: Sequence[str],
    *,
    text_field: str | None = None,
    warn: Warn = logger.warning,
) -> Iterator[Record | RecordError]:
    """Yield each record, or the error of a bad line. An error of the whole file is raised.

    A table's header is the first row that has all of `columns`. A line of plain text, or a bare
    JSON string, becomes the field `text_field`, if there is one. The file may be gzipped.
    `warn` is told of lines that are skipped, and of a format that is in doubt.
    """
    try:
        with path.open("rb") as raw, _open_text(path, raw) as text:
            head = text.read(_CHUNK)
            is_whole = len(head) < _CHUNK
            kind = choose_format(path, head, is_whole, columns, bool(text_field), warn)
            if kind == "json" and re.match(r"\[|\{\s*[\r\n]", head.lstrip(PADDING)):
                to_lf = io.IncrementalNewlineDecoder(None, translate=True).decode
                yield from _json_values(
                    path, to_lf(head), lambda size: to_lf(text.read(size)), text_field
                )
                return
            lines = itertools.chain(io.StringIO(head + text.readline(), newline=""), text)
            if kind == "table":
                yield from table_rows(path, lines, columns, warn)
            else:
                yield from _single_lines(path, lines, text_field, as_json=kind == "json")
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or str(error)
        raise RecordError(path, None, f"it cannot be read: {reason}") from None


def read_records(
    path: Path,
    columns: Sequence[str],
    *,
    text_field: str | None = None,
    warn: Warn = logger.warning,
) -> Iterator[Record]:
    """Like `scan_records`, but the first bad line is raised."""
    for record in scan_records(path, columns, text_field=text_field, warn=warn):
        if isinstance(record, RecordError):
            raise record
        yield record


def _open_text(path: Path, raw: io.BufferedReader) -> IO[str]:
    """Open the file as text. Line ends are not translated, since a quoted cell may hold them."""
    data: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
    start = data.peek(4)[:4]
    if start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1"):
        raise RecordError(path, None, "it is a workbook, archive or Parquet file; save it as CSV")
    return io.TextIOWrapper(
        data, json.detect_encoding(start), errors="llmkit.surrogate", newline=""
    )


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
    path: Path, buffer: str, read: Callable[[int], str], text_field: str | None
) -> Iterator[Record | RecordError]:
    """Yield the items of a JSON array, or multi-line objects. A syntax error ends the file."""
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
            if may_be_cut(error, buffer) and (more := read(max(_CHUNK, len(buffer) - position))):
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
