"""Prints untrusted text from dumps, logs, servers and files, with control characters escaped."""

import io
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from llmkit.util.text import printable

_WIDTH_IN_A_FILE = 240


def as_line(text: object, style: str = "") -> Text:
    """Return the text as one escaped line, so that it cannot forge a line of llmkit's output."""
    return Text(printable(str(text).replace("\n", " ")), style)


class Display:
    """Prints lines, lists and tables. Escape codes and markup in the text have no effect."""

    def __init__(self, *, stderr: bool = False, min_width: int = 0) -> None:
        self._console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
        if isinstance(stream := self._console.file, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # the locale may lack a character
        if not self._console.is_terminal:
            self._console.width = _WIDTH_IN_A_FILE
        elif self._console.width < min_width:
            self._console.width = min_width

    @property
    def width(self) -> int:
        return self._console.width

    def heading(self, title: str) -> None:
        self._console.print()
        self.line(title, "bold")

    def line(self, text: str, style: str = "") -> None:
        self._console.print(as_line(text, style), soft_wrap=True)

    def block(self, text: str) -> None:
        for line in text.rstrip().split("\n"):
            self.line(f"  {line}", "dim")

    def bullets(self, items: Iterable[str]) -> None:
        for item in items:
            self.line(f"  - {item}")

    def table(self, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        cells = [list(row) for row in rows]
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for index, column in enumerate(columns):
            numeric = all(isinstance(row[index], int | float) for row in cells)
            table.add_column(column, justify="right" if numeric else "left", overflow="fold")
        for row in cells:
            table.add_row(*map(as_line, row))
        self.draw(Padding.indent(table, 2))

    def draw(self, drawing: RenderableType) -> None:
        """Print a Rich object. Any untrusted text in it must have gone through `as_line`."""
        self._console.print(drawing)
