"""Lays out a report's table for the terminal."""

from rich import box
from rich.table import Table
from rich.text import Text

from llmkit.bench.report.tables import ReportTable, Value
from llmkit.util.display import Display, as_line
from llmkit.util.text import printable

_STYLES = {"bad": "red", "good": "green", "quiet": "dim"}
_WRAPPED_WIDTH = 18


def show_table(display: Display, table: ReportTable) -> None:
    display.heading(table.title)
    for column in table.optional:
        if _least_width(table) > display.width:
            table = table.without(column)
    drawn = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column in table.columns:
        heading = Text(printable(column.removeprefix(">")))
        if column[0] == ">" and _least_width(table) <= display.width:
            drawn.add_column(heading, justify="right", no_wrap=True)
        else:
            drawn.add_column(heading, overflow="fold")
    for row in table.rows:
        drawn.add_row(*map(_text, row.values), style=_STYLES.get(row.tone))
    if table.rows:
        display.draw(drawn)
    for note in table.notes:
        display.line(note, "dim")


def _least_width(table: ReportTable) -> int:
    """Return the width that the table needs if text is wrapped and numbers are not."""
    total = 0
    for index, column in enumerate(table.columns):
        texts = [*column.lstrip(">").split("\n"), *(str(row.values[index]) for row in table.rows)]
        widest = max(map(len, texts))
        total += 2 + (widest if column[0] == ">" else min(widest, _WRAPPED_WIDTH))
    return total - 2


def _text(value: Value) -> Text:
    return as_line(value) if isinstance(value, str) else Text("\n").join(map(as_line, value))
