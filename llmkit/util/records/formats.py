"""Decides whether a file holds JSON, a table or lines of plain text."""

import csv
import io
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from llmkit.util.records.record import PADDING, Warn, normalize_name
from llmkit.util.records.tables import MAX_TITLE_ROWS, Header, read_header

_OPENS_OBJECT = re.compile(r'(\[\s*)?\{\s*"')
_AFTER_VALUE = re.compile(f"[{PADDING},]*")
_REQUEST_KEYS = ("messages", "body")  # a row of JSON may have one of these in place of a prompt


def choose_format(
    path: Path, head: str, is_whole: bool, columns: Sequence[str], may_be_text: bool, warn: Warn
) -> Literal["json", "table", "text"]:
    """Choose the format from the file's extension and `head`, its first characters.

    The content counts too, since files often have the wrong extension. A prompt can look like
    anything, so a file that may be plain text is read as JSON or a table only if its other lines
    agree.
    """
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    is_table, is_json = suffix in (".csv", ".tsv"), suffix in (".json", ".jsonl", ".ndjson")
    may_be_text = may_be_text and not (is_table or is_json)
    start = head.lstrip(PADDING)
    lines = io.StringIO(start, newline=None).readlines()
    top = lines[:MAX_TITLE_ROWS]
    json_rows = sum(_is_json_row(line, columns) for line in top) if may_be_text else 0
    is_mostly_json = 2 * json_rows >= sum(bool(line.strip(PADDING)) for line in top)
    opens_object = bool(_OPENS_OBJECT.match(start))
    if opens_object and (not may_be_text or is_mostly_json or _is_all_json(start, is_whole)):
        return "json"
    if is_table or not (may_be_text or is_json):
        return "table"

    # Commas are common in prose, so only a header with tabs may follow title rows.
    candidates = (number for number, line in enumerate(top) if not number or "\t" in line)
    headers = [(n, header) for n in candidates if (header := read_header(top[n], columns))]
    for number, header in headers[:1]:
        if _rows_fit(header, lines[number + 1 :], is_whole, columns):
            if may_be_text and header.delimiter != "\t":
                warn(f"{path} is read as a table, because its first line names a column.")
            return "table"
    if is_json:
        return "json"
    if headers or (len(top) > 1 and all("\t" in line for line in top)):
        warn(f"Every line of {path} is read as a prompt. If it is a table, end its name in .csv.")
    elif opens_object or json_rows:
        warn(f"Every line of {path} is read as a prompt. If it is JSON, end its name in .jsonl.")
    return "text"


def may_be_cut(error: Exception, text: str) -> bool:
    """Whether a JSON error may only mean that `text` ends in the middle of a value."""
    if not isinstance(error, json.JSONDecodeError):
        return False
    return error.pos > len(text) - 16 or error.msg.startswith("Unterminated")


def _is_json_row(line: str, columns: Sequence[str]) -> bool:
    wanted = set(map(normalize_name, (*columns, *_REQUEST_KEYS)))
    with suppress(ValueError, RecursionError):
        value = json.loads(line.strip(PADDING + ",[]"), strict=False)
        return isinstance(value, dict) and not wanted.isdisjoint(map(normalize_name, value))
    return False


def _is_all_json(text: str, is_whole: bool) -> bool:
    if re.match(r"[\[{ ]+[\r\n]", text):  # indented JSON; its reader reports any syntax error
        return True
    decoder, position = json.JSONDecoder(strict=False), 0
    while position < len(text):
        try:
            gap = _AFTER_VALUE.match(text, decoder.raw_decode(text, position)[1])
        except (ValueError, RecursionError) as error:
            # A quote that stays open over several lines is prose, not a truncated JSON string.
            rest = text[getattr(error, "pos", 0) :].rstrip()
            return not is_whole and may_be_cut(error, text) and (len(rest) < 16 or "\n" not in rest)
        assert gap
        position = gap.end()
    return True


def _rows_fit(header: Header, lines: list[str], is_whole: bool, columns: Sequence[str]) -> bool:
    """Whether most of the rows below a header line up with it."""
    widths = []
    with suppress(csv.Error):
        rows = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True)
        for row in rows:
            if "".join(row).strip(PADDING):
                widths.append(len(row))
    if not is_whole and not (widths := widths[:-1]):  # the last row may be cut short
        return len(header.names) > 1
    names = list(map(normalize_name, header.names))
    if header.delimiter == "\t":  # a row may leave out its last, empty cells
        least = 1 + max(names.index(normalize_name(column)) for column in columns)
        fitting = [width for width in widths if width >= least]
    else:
        fitting = [width for width in widths if width == len(names)]
    return max(fitting, default=0) > 1 and 2 * len(fitting) > len(widths)
