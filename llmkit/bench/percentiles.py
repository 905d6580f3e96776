"""Names percentiles, and decides whether one has too few samples to be reliable."""

TOO_FEW_SAMPLES_NOTE = (
    "* Too few samples: a percentile needs five beyond it, so p95 needs 100 and p99 needs 500."
)


def percentile_name(percentile: float) -> str:
    """Format a percentile as result keys do: "99" for 99.0, as in `p99_ttft_ms`."""
    return str(int(percentile)) if percentile == int(percentile) else str(percentile)


def samples_needed(percentile: float | None) -> int:
    """Return the sample count that puts five samples beyond a percentile.

    That is 100 for p95, and 500 for p99. None stands for the mean.
    """
    tail = 50 if percentile is None else min(percentile, 100 - percentile)
    return round(500 / tail) if tail else 1


def is_undersampled(percentile: float | None, samples: float) -> bool:
    """Whether tables mark this percentile as having too few samples. A median is never marked."""
    return percentile != 50 and samples < samples_needed(percentile)
