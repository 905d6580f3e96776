"""Reads CSV and its kin, as spreadsheets save them."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from llmkit.records.record import (
    BAD_BYTES,
    NOT_TEXT,
    PADDING,
    Record,
    RecordError,
    plain_name,
)

MOST_TITLE_ROWS = 50

_LONGEST_CELL = 2**26
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # in a table of one column, a comma is text
_TOTAL = re.compile(r"(grand |sub)?totals?:?", re.IGNORECASE)


def read_header(line: str, columns: Sequence[str]) -> tuple[str, list[str]] | None:
    """The delimiter and the names, if the line is a header."""
    readings = []
    for delimiter in _NO_DELIMITER + _DELIMITERS:
        with suppress(csv.Error):
            row = next(csv.reader([line.strip("\ufeff\n")], delimiter=delimiter), [])
            readings.append((delimiter, [name.strip(PADDING + "\"'") for name in row]))
    wanted = set(map(plain_name, columns))
    found = [each for each in readings if wanted <= set(map(plain_name, each[1]))]
    return max(found, key=lambda each: len(each[1]), default=None)


def table_rows(
    path: Path, lines: Iterator[str], columns: Sequence[str]
) -> Iterator[Record | RecordError]:
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip(PADDING))
    top = itertools.islice(filled, MOST_TITLE_ROWS)
    headers = ((number, found) for number, line in top if (found := read_header(line, columns)))
    if (header := next(headers, None)) is None:
        raise RecordError(path, 1, f"no header row has {', '.join(map(repr, columns))}")
    header_line, (delimiter, names) = header
    plain = [plain_name(name) for name in names]
    for name in names:
        if plain_name(name) and plain.count(plain_name(name)) > 1:
            raise RecordError(path, header_line, f"two columns are named {name!r}")
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        line = header_line + reader.line_num + 1
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error:
            last = header_line + reader.line_num
            reach = f", so nothing up to line {last} was read" if last > line else ""
            cause = f'a quote is not closed{reach}; write a quote in a cell as ""'
            yield RecordError(path, line, cause)
            continue
        cells = [cell.strip(PADDING) for cell in row]
        if not any(cells) or cells == names:  # joined files repeat their header
            continue
        if any(map(NOT_TEXT.search, cells)):
            yield RecordError(path, line, BAD_BYTES)
        elif len(cells) > 1 and _TOTAL.fullmatch(cells[0]):
            yield RecordError(path, line, "this is a spreadsheet's row of totals; delete it")
        elif any(cell and not name for cell, name in _past_the_names(cells, names)):
            cause = f"there are more cells than columns; quote a cell that holds {delimiter!r}"
            yield RecordError(path, line, cause)
        else:
            yield Record(path, line, dict(zip(names, cells, strict=False)))


def _past_the_names(cells: list[str], names: list[str]) -> Iterator[tuple[str, str]]:
    """Without the first column, which pandas leaves unnamed for its index."""
    return itertools.zip_longest(cells[1:], names[1:], fillvalue="")
