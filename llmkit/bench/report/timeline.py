"""Charts a run's throughput, open requests and failures over time."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np

from llmkit.bench.report.chart_style import (
    COLOURS,
    FAILURE_COLOUR,
    Figure,
    build_figure,
    escape_label,
    shorten_label,
)
from llmkit.bench.report.runs import ResultCell, Run
from llmkit.bench.report.tables import Report
from llmkit.bench.request_log import MeasuredRequest

_MAX_BINS, _MIN_BINS = 150, 30
_MAX_TIMELINES = 60
# Distinct token times; with fewer, the rate depends on where the bin edges fall.
_TIMES_PER_BIN = 5


class Timeline(NamedTuple):
    """One run's activity, in bins of time."""

    edges: list[float]  # of the bins
    tokens_per_second: list[float]
    open_requests: list[float]
    failures: list[float]
    events: list[tuple[float, str]]


class _Detailed(msgspec.Struct):
    """What vLLM's --save-detailed keeps."""

    start_times: list[float]
    ttfts: list[float]
    itls: list[list[float]]
    output_lens: list[int]
    errors: list[str]


def timeline_views(report: Report) -> dict[str, Figure]:
    """Return a figure for every marked run, and for each cell's first run, up to a limit."""
    runs: list[tuple[ResultCell, Run]] = [
        (c, run) for c in report.cells for run in c.runs if run.mark
    ]
    runs += [(cell, cell.runs[0]) for cell in report.cells if cell.runs and not cell.runs[0].mark]
    views = {}
    for cell, run in runs[:_MAX_TIMELINES]:
        if timeline := timeline_of(run):
            name = f"{report.name(cell)}, run {run.number}" + (f" ({run.mark})" if run.mark else "")
            views[name] = _figure(report, timeline)
    return views


def _figure(report: Report, timeline: Timeline) -> Figure:
    steps = {"type": "scatter", "mode": "lines", "x": timeline.edges}
    data: list[dict[str, Any]] = [
        {
            **steps,
            "name": "output tokens/s",
            "y": [0, *timeline.tokens_per_second],
            "fill": "tozeroy",
            "line": {"color": COLOURS[0], "width": 1.5, "shape": "vh"},
            "fillcolor": "#0072b222",
        },
        {
            **steps,
            "name": "open requests",
            "y": [0, *timeline.open_requests],
            "yaxis": "y2",
            "line": {"color": COLOURS[1], "width": 2, "shape": "vh"},
        },
    ]
    if timeline.failures:
        data.append(
            {
                "type": "scatter",
                "mode": "markers",
                "name": "failed requests",
                "cliponaxis": False,
                "x": timeline.failures,
                "y": [0] * len(timeline.failures),
                "yaxis": "y2",
                "marker": {"symbol": "x", "size": 9, "color": FAILURE_COLOUR},
                "hoverinfo": "x+name",
            }
        )
    dashed = {"color": FAILURE_COLOUR, "width": 1.5, "dash": "dash"}
    shapes = [
        {"type": "line", "x0": time, "x1": time, "y0": 0, "y1": 1, "yref": "paper", "line": dashed}
        for time, _ in timeline.events
    ]
    labels = [
        {
            "x": time,
            "y": 1,
            "yref": "paper",
            "yshift": 16 - 18 * (index % 4),
            "showarrow": False,
            "text": escape_label(shorten_label(text)),
            "font": {"color": FAILURE_COLOUR, "size": 12},
            "bgcolor": "#ffffffdd",
        }
        for index, (time, text) in enumerate(timeline.events)
    ]
    return build_figure(
        report,
        data,
        380,
        xaxis={"title": "Seconds", "anchor": "y2", "rangemode": "tozero"},
        yaxis={"title": "Tokens/s", "rangemode": "tozero", "domain": [0.38, 1]},
        yaxis2={"title": "Requests", "rangemode": "tozero", "domain": [0, 0.3]},
        shapes=shapes,
        annotations=labels,
    )


def timeline_of(run: Run) -> Timeline | None:
    records = list(run.result.requests()) or list(_detailed_requests(run))
    events = _events(run, max((record.ended for record in records), default=0.0))
    end = max([record.ended for record in records] + [time for time, _ in events], default=0.0)
    if not records or not 0 < end < 1e9:
        return None
    times = [time for record in records for time in record.token_times]
    counts = [count for record in records for count in record.token_counts]
    bins = min(max(len(set(np.round(times, 2))) // _TIMES_PER_BIN, _MIN_BINS), _MAX_BINS)
    tokens, edges = np.histogram(times, bins=bins, range=(0, end), weights=counts)
    moments = np.linspace(0, end, bins * 8 + 1)[:-1] + end / bins / 16
    began = np.searchsorted(np.sort([record.sent for record in records]), moments)
    ended = np.searchsorted(np.sort([record.ended for record in records]), moments)
    return Timeline(
        edges=np.round(edges, 3).tolist(),
        tokens_per_second=np.round(tokens * bins / end, 1).tolist(),
        open_requests=np.round((began - ended).reshape(bins, 8).mean(axis=1), 1).tolist(),
        failures=sorted({round(record.ended, 2) for record in records if not record.ok})[:1000],
        events=events,
    )


def _events(run: Run, end: float) -> list[tuple[float, str]]:
    incidents = run.result.details.incidents if run.result.details else ()
    events = [(each.time, f"incident: {each.kind}") for each in incidents]
    if run.note and (chaos := run.note.chaos) and chaos.time is not None:
        events.append((chaos.time, f"fault: {chaos.kind}"))
    if run.mark in ("hang", "died", "interrupted"):
        events.append((end, run.mark))
    return sorted(events)


def _detailed_requests(run: Run) -> Iterator[MeasuredRequest]:
    try:
        found = msgspec.convert(run.result.flat, _Detailed)
    except msgspec.ValidationError:
        return
    origin = min(found.start_times, default=0.0)
    rows = zip(
        found.start_times, found.ttfts, found.itls, found.output_lens, found.errors, strict=False
    )
    for index, (start, ttft, gaps, length, error) in enumerate(rows):
        times = [] if error else list(itertools.accumulate([start - origin + ttft, *gaps]))
        # vLLM times chunks and not tokens, so spread the tokens evenly over the chunks.
        totals = [length * count // max(len(times), 1) for count in range(len(times) + 1)]
        yield MeasuredRequest(
            index=index,
            sent=start - origin,
            ended=times[-1] if times else start - origin,
            token_times=times,
            token_counts=[after - before for before, after in itertools.pairwise(totals)],
            error=error or None,
        )
