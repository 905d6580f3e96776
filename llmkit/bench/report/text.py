"""Formats numbers and server descriptions, for both the terminal and the HTML page."""

from collections import Counter

from llmkit.bench.report.metrics import OUTPUT_THROUGHPUT, Metric, latency
from llmkit.bench.report.runs import ResultCell, Run
from llmkit.bench.results import ServerDescription

_SPELLINGS = {"llamacpp": "llama.cpp", "vllm": "vLLM", "sglang": "SGLang"}


def format_number(value: float) -> str:
    """Format a number with about three significant digits, and no exponent."""
    size = abs(value)
    digits = 0 if size >= 99.95 or not size else 1 if size >= 9.995 else 2 if size >= 0.1 else 3
    return f"{value:,.{digits}f}"


def format_metric(metric: Metric, cell: ResultCell) -> str:
    """Format a cell's metric as its mean, its margin, and a `*` if it has too few samples."""
    found = metric.estimate(cell)
    if found is None:
        return ""
    margin = (
        f" ±{100 * found.margin / found.mean:.0f}%"
        if found.margin is not None and found.mean
        else ""
    )
    return f"{format_number(found.mean)}{margin}{'*' if metric.has_too_few_samples(cell) else ''}"


def format_run(run: Run) -> str:
    """Summarize a run in one line: output throughput, and median TTFT and TPOT."""
    metrics = (OUTPUT_THROUGHPUT, latency("ttft", 50), latency("tpot", 50))
    values = ((metric, metric.of(run)) for metric in metrics)
    return ", ".join(
        f"{m.label} {format_number(value)} {m.unit}" for m, value in values if value is not None
    )


def format_engine(server: ServerDescription) -> str:
    if not server.engine:
        return "unknown engine"
    return f"{_SPELLINGS.get(server.engine, server.engine)} {server.version or '(unknown version)'}"


def format_devices(server: ServerDescription) -> str:
    counts = Counter(server.devices).items()
    return ", ".join(f"{n}x {name}" if n > 1 else name for name, n in counts) or "unknown devices"
