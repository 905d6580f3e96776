"""Draws the `engines` sweep of two or more servers as a PNG, and prints its figures.

usage: python -m benchmarks.sweep_plot FOLDER FOLDER... [-o docs/images/sweep.png]

Each folder is the -o of `llmkit bench sweep engines`. It needs Chromium.
"""

import argparse
import tempfile
from pathlib import Path

import plotly.io

from llmkit.bench.report.chart_style import COLOURS, build_figure, escape_label
from llmkit.bench.report.metrics import OUTPUT_THROUGHPUT, Metric, latency
from llmkit.bench.report.runs import ResultCell, ResultSet, load_result_set
from llmkit.bench.report.tables import Report
from llmkit.bench.report.text import format_metric, format_number
from tests.bench.report.browser import CHROMIUM, open_page

LOADS = ("solo", "batch", "prefill", "mixed")
CURVE = ("batch of 1", "batch of 4", "batch")
WIDTH, HEIGHT = 1100, 360

# This includes the one output token, which adds a thousandth to the prompt's tokens.
PROMPT_THROUGHPUT = Metric("total_token_throughput", "Prompt", "tokens/s")


def cells_of(source: ResultSet, names: tuple[str, ...]) -> list[ResultCell]:
    by_name = {cell.record.bench_name: cell for cell in source.cells}
    for name in names:
        if name not in by_name or by_name[name].mark or not by_name[name].measured:
            raise SystemExit(f"{source.name}: {name} is missing or marked. Use --resume.")
    return [by_name[name] for name in names]


def metric_of(cell: ResultCell) -> Metric:
    return PROMPT_THROUGHPUT if cell.shape.output_len == 1 else OUTPUT_THROUGHPUT


def traces(source: ResultSet, colour: str) -> list[dict]:
    loads, curve = cells_of(source, LOADS), cells_of(source, CURVE)
    rates = [metric_of(cell).estimate(cell) for cell in loads]
    bars = {
        "type": "bar",
        "name": escape_label(source.name),
        "x": [f"<b>{c.record.bench_name}</b><br>{c.pace}<br>{c.shape}" for c in loads],
        "y": [rate.mean for rate in rates],
        "error_y": {"array": [rate.margin for rate in rates], "thickness": 1, "color": "#60646c"},
        "text": [format_number(rate.mean) for rate in rates],
        "textposition": "auto",
        "insidetextanchor": "start",
        "marker": {"color": colour},
    }
    line = {
        "type": "scatter",
        "mode": "lines+markers+text",
        "x": [latency("tpot", 50).estimate(cell).mean for cell in curve],
        "y": [OUTPUT_THROUGHPUT.estimate(cell).mean for cell in curve],
        "text": [str(cell.pace.concurrency) for cell in curve],
        "textposition": "top left",
        "textfont": {"color": colour},
        "marker": {"color": colour, "size": 8},
        "cliponaxis": False,
        "showlegend": False,
        "xaxis": "x2",
        "yaxis": "y2",
    }
    return [bars, line]


def draw(sources: list[ResultSet], output: Path) -> None:
    data = [trace for pair in zip(sources, COLOURS, strict=False) for trace in traces(*pair)]
    from_zero = {"rangemode": "tozero"}
    shape = cells_of(sources[0], CURVE)[0].shape
    plot = build_figure(
        Report(sources),
        data,
        HEIGHT,
        xaxis={"domain": [0, 0.56], "tickangle": 0, "showgrid": False},
        yaxis={"title": "Output tokens/s (prefill: prompt tokens/s)"},
        xaxis2={
            "title": f"Median TPOT, ms ({shape}; 1, 4 and 16 at once)",
            "domain": [0.65, 1],
            "anchor": "y2",
        }
        | from_zero,
        yaxis2={"title": "Output tokens/s", "anchor": "x2"} | from_zero,
        legend={"orientation": "h", "y": 1.08},
        template={},
        width=WIDTH,
    )
    height = plot["layout"]["height"]
    chart = plotly.io.to_html(plot, {"staticPlot": True}, full_html=False, validate=False)
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder, "plot.html")
        page.write_text(f'<meta charset="utf-8"><body style="margin:0">{chart}', "utf-8")
        output.parent.mkdir(parents=True, exist_ok=True)
        size = f"--window-size={WIDTH},{height}"
        open_page(page, size, "--force-device-scale-factor=1.5", f"--screenshot={output.resolve()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("-o", "--output", type=Path, default=Path("docs/images/sweep.png"))
    args = parser.parse_args()
    sources = [load_result_set(folder) for folder in args.folders]
    for cells in zip(*(cells_of(source, LOADS) for source in sources), strict=True):
        first, *others = (metric_of(cell).estimate(cell).mean for cell in cells)
        rates = "  ".join(f"{cell.source} {format_metric(metric_of(cell), cell)}" for cell in cells)
        ratio = f"  ratio to the best other {first / max(others):.2f}" if others else ""
        print(f"{cells[0].record.bench_name:8} tokens/s  {rates}{ratio}")
    if not CHROMIUM:
        raise SystemExit("Install Chromium to draw the plot.")
    draw(sources, args.output)
    print(f"Wrote {args.output}")


if __name__ == "__main__":
    main()
