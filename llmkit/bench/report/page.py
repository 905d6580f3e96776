"""Renders the report as one HTML file that needs no network.

Its content security policy lets only its own two scripts run.
"""

import base64
import hashlib
import os
import shlex
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from urllib.parse import quote

import jinja2
from plotly.offline import get_plotlyjs  # type: ignore[import-untyped]

import llmkit
from llmkit.bench.report.charts import Chart
from llmkit.bench.report.tables import Report
from llmkit.util.plural import counted
from llmkit.util.text import printable


def render_page(report: Report, charts: Sequence[Chart], folder: Path) -> bytes:
    """Return the page. Its links are relative to `folder`, where it will be saved."""
    files = resources.files(__package__)
    scripts = [get_plotlyjs(), files.joinpath("page.js").read_text("utf-8")]
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, finalize=_shown
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters["link"] = lambda path: _link(path, folder)
    page = environment.from_string(files.joinpath("page.html").read_text("utf-8")).render(
        title=" against ".join(source.name for source in [*report.sources[1:], report.sources[0]]),
        summary=_summary(report),
        version=llmkit.__version__,
        findings=report.findings(),
        tables=report.measurements(),
        charts=charts,
        figures=[list(chart.views.values()) for chart in charts],
        commands=[
            (report.name(cell), run.number, details.seed, shlex.join(details.command))
            for cell in report.cells
            for run in cell.runs
            if (details := run.result.details)
        ],
        scripts=scripts,
        script_hashes=" ".join(map(_hash, scripts)),
    )
    return page.encode()


def _shown(value: object) -> object:
    return value if hasattr(value, "__html__") else printable(value)


def _summary(report: Report) -> str:
    cells = [cell for cell in report.cells if not cell.record.is_derived]
    runs = sum(len(cell.runs) for cell in report.cells)
    marked = sum(bool(cell.mark) for cell in report.cells)
    parts = [counted(len(cells), "cell"), counted(runs, "run"), f"{marked or 'none'} marked"]
    if skipped := sum(bool(cell.record.skipped) for cell in cells):
        parts.append(f"{skipped} skipped")
    return ", ".join(parts)


def _link(path: Path, folder: Path) -> str:
    """Return a quoted, relative link, so that a server's path cannot name a scheme or a host."""
    relative = os.path.relpath(printable(path), folder)
    return f"./{quote(relative)}"


def _hash(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
