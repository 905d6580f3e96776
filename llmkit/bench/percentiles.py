"""When a percentile rests on too few samples."""

TOO_FEW = (
    "* Too few samples: a percentile needs five beyond it, so p95 needs 100 and p99 needs 500."
)


def samples_needed(percentile: float | None) -> int:
    """For five to lie beyond a percentile: 100 for p95, and 500 for p99. None is the mean."""
    tail = 50 if percentile is None else min(percentile, 100 - percentile)
    return round(500 / tail) if tail else 1


def is_thin(percentile: float | None, samples: float) -> bool:
    """Whether a table marks the figure. It marks no median."""
    return percentile != 50 and samples < samples_needed(percentile)
