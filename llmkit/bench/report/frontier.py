"""Finds the Pareto frontier: cells that no other cell beats on both throughput and latency."""

from collections.abc import Iterable

from llmkit.bench.report.metrics import OUTPUT_THROUGHPUT, Metric
from llmkit.bench.report.runs import ResultCell


def frontiers(cells: Iterable[ResultCell], latency: Metric) -> list[list[ResultCell]]:
    """Return each workload's frontier, from the lowest latency up. Marked cells are left out."""
    groups: dict[object, list[tuple[float, float, ResultCell]]] = {}
    for cell in cells:
        delay, throughput = latency.estimate(cell), OUTPUT_THROUGHPUT.estimate(cell)
        if cell.mark is None and delay and throughput:
            groups.setdefault(cell.shape, []).append((delay.mean, throughput.mean, cell))
    found = []
    for points in groups.values():
        frontier, best = [], -1.0
        for _, rate, cell in sorted(points, key=lambda point: (point[0], -point[1])):
            if rate > best:
                frontier.append(cell)
                best = rate
        found.append(frontier)
    return found
