"""Reads CSV and other delimited tables, as spreadsheets save them."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from llmkit.util.records.record import (
    BAD_BYTES,
    NOT_TEXT,
    PADDING,
    Record,
    RecordError,
    Warn,
    normalize_name,
)

MAX_TITLE_ROWS = 50

_LONGEST_CELL = 2**26
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # in a table of one column, a comma is text
_TOTAL = re.compile(r"(grand |sub)?totals?:?", re.IGNORECASE)
_LETTER = re.compile(r"[^\W\d_]")
_SPACES = re.compile(" *")
_QUOTED = re.compile(r'"((?:[^"]++|"")*+)"')


class Header(NamedTuple):
    """A table's header row."""

    delimiter: str
    names: list[str]
    is_padded: bool  # it has spaces around a name, as in `id, prompt`


class _Cells(NamedTuple):
    exact: list[str]
    trimmed: list[str]  # the same, but without the white space around unquoted cells


def read_header(line: str, columns: Sequence[str]) -> Header | None:
    """Parse the line as a header, or return None if it does not name all of `columns`."""
    wanted, found = set(map(normalize_name, columns)), []
    for delimiter in _NO_DELIMITER + _DELIMITERS:
        with suppress(csv.Error):
            row = next(csv.reader([line.strip("\ufeff\r\n")], delimiter=delimiter), [])
            names = list(map(_as_name, row))
            if wanted <= set(map(normalize_name, names)):
                is_padded = any(name != name.strip(PADDING) for name in row)
                found.append(Header(delimiter, names, is_padded))
    return max(found, key=lambda header: len(header.names), default=None)


def table_rows(
    path: Path, lines: Iterator[str], columns: Sequence[str], warn: Warn
) -> Iterator[Record | RecordError]:
    """Yield each row, or its error. Under a padded header, unquoted cells are trimmed."""
    header_line, (delimiter, names, is_padded) = _find_header(path, lines, columns, warn)
    plain = list(map(normalize_name, names))
    for name in names:
        if normalize_name(name) and plain.count(normalize_name(name)) > 1:
            raise RecordError(path, header_line, f"two columns are named {name!r}")
    repeats, first_repeat = 0, 0
    for line, row in _split_rows(path, lines, delimiter, header_line + 1):
        if isinstance(row, RecordError):
            yield row
            continue
        exact, trimmed = row
        if not any(trimmed):
            continue
        if _as_name(trimmed[0]) == names[0] and list(map(_as_name, trimmed)) == names:
            # Files that were joined repeat their header.
            repeats, first_repeat = repeats + 1, first_repeat or line
        elif _is_totals(trimmed):
            yield RecordError(path, line, "this is a spreadsheet's row of totals; delete it")
        elif any(cell and not name for cell, name in _cells_with_names(trimmed, names)):
            cause = f"there are more cells than columns; quote a cell that holds {delimiter!r}"
            yield RecordError(path, line, cause)
        else:
            cells = trimmed if is_padded else exact
            yield Record(path, line, dict(zip(names, cells, strict=False)))
    if repeats:
        more = f" with {repeats - 1} more like it" if repeats > 1 else ""
        warn(f"{path}: line {first_repeat} repeats the header, and is skipped{more}.")


def _find_header(
    path: Path, lines: Iterator[str], columns: Sequence[str], warn: Warn
) -> tuple[int, Header]:
    """Consume the lines up to the header, and return its line number with it."""
    titles: list[int] = []
    for number, line in enumerate(lines, 1):
        if header := read_header(line, columns):
            if NOT_TEXT.search(line):
                raise RecordError(path, number, BAD_BYTES)
            if titles:
                which = f"lines {titles[0]} to {titles[-1]}" if titles[1:] else f"line {titles[0]}"
                warn(f"{path}: skipped {which} as a title, above the header on line {number}.")
            return number, header
        if line.strip(PADDING + _DELIMITERS + '"'):
            titles.append(number)
        if len(titles) >= MAX_TITLE_ROWS:
            break
    raise RecordError(path, 1, f"no header row has {', '.join(map(repr, columns))}")


def _split_rows(
    path: Path, lines: Iterator[str], delimiter: str, line: int
) -> Iterator[tuple[int, _Cells | RecordError]]:
    """Yield each row's cells, or its error, with the number of its first line."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    lines, copies = itertools.tee(lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    done = 0
    while True:
        try:
            row: list[str] | None = next(reader)
        except StopIteration:
            return
        except csv.Error:  # a cell is over the limit, because its quote is still open
            row = None
        count, done = reader.line_num - done, reader.line_num
        source = "".join(itertools.islice(copies, count))
        if row is None or (cells := _match_source(row, source, delimiter)) is None:
            reach = f", so nothing up to line {line + count - 1} was read" if count > 1 else ""
            cause = f'a quote is not closed{reach}; write a quote in a cell as ""'
            yield line, RecordError(path, line, cause)
        else:
            yield line, RecordError(path, line, BAD_BYTES) if NOT_TEXT.search(source) else cells
        line += count


def _match_source(row: list[str], source: str, delimiter: str) -> _Cells | None:
    """Find each cell in the row's text, since the csv module does not say which were quoted.

    Returns None if a quoted cell does not end at its closing quote.
    """
    if '"' not in source:
        exact = source.rstrip("\r\n").split(delimiter)
        return _Cells(exact, [text.strip(PADDING) for text in exact])
    cells, position = _Cells([], []), 0
    for value in row:
        spaces = _SPACES.match(source, position)
        assert spaces
        start = spaces.end()
        if not source.startswith('"', start):
            cells.exact.append(spaces[0] + value)
            cells.trimmed.append(value.strip(PADDING))
            position = start + len(value) + 1
            continue
        if not (quoted := _QUOTED.match(source, start)):
            return None
        text = quoted[1].replace('""', '"')
        after = value[len(text) :]  # the csv module appends what follows the closing quote
        if after.strip(PADDING):
            return None
        cells.exact.append(text)
        cells.trimmed.append(text)
        position = quoted.end() + len(after) + 1
    return cells


def _as_name(cell: str) -> str:
    return cell.strip(PADDING + "\"'")


def _is_totals(cells: list[str]) -> bool:
    is_label = len(cells) > 1 and _TOTAL.fullmatch(cells[0])
    return bool(is_label) and not any(map(_LETTER.search, cells[1:]))


def _cells_with_names(cells: list[str], names: list[str]) -> Iterator[tuple[str, str]]:
    """Pair cells with column names, except the first, which pandas leaves unnamed for its index."""
    return itertools.zip_longest(cells[1:], names[1:], fillvalue="")
