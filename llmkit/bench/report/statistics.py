"""Confidence intervals over repeated runs, and whether two sets of runs differ."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# Student's t for a two-sided 95% interval, by degrees of freedom.
_T_95 = {
    math.inf: 1.960,
    60: 2.000,
    30: 2.042,
    20: 2.086,
    15: 2.131,
    10: 2.228,
    8: 2.306,
    6: 2.447,
    5: 2.571,
    4: 2.776,
    3: 3.182,
    2: 4.303,
    1: 12.706,
}


class Estimate(NamedTuple):
    """A mean with its 95% confidence interval."""

    mean: float
    margin: float | None  # half the width of the 95% interval; one run gives none


def t_95(freedom: float) -> float:
    """Return Student's t for a two-sided 95% interval with these degrees of freedom.

    The table is interpolated in 1 / freedom, where t is convex, so any error widens the interval.
    """
    return float(np.interp(1 / freedom, [1 / each for each in _T_95], list(_T_95.values())))


def estimate(values: Sequence[float]) -> Estimate:
    if len(values) < 2:
        return Estimate(values[0], None)
    error = statistics.stdev(values) / math.sqrt(len(values))
    return Estimate(statistics.fmean(values), t_95(len(values) - 1) * error)


def difference(before: Sequence[float], after: Sequence[float]) -> Estimate:
    """Estimate the difference of the means, by Welch's method.

    A side with only one run is assumed to have the other side's variance.
    """
    change = statistics.fmean(after) - statistics.fmean(before)
    repeated = [side for side in (before, after) if len(side) > 1]
    if not repeated:
        return Estimate(change, None)
    if len(repeated) == 1:
        [side] = repeated
        error = statistics.stdev(side) * math.sqrt(1 + 1 / len(side))
        return Estimate(change, t_95(len(side) - 1) * error)
    shares = [statistics.variance(side) / len(side) for side in repeated]
    if not (total := sum(shares)):
        return Estimate(change, 0.0)
    freedom = 1 / sum(
        (share / total) ** 2 / (len(side) - 1) for share, side in zip(shares, repeated, strict=True)
    )
    return Estimate(change, t_95(freedom) * math.sqrt(total))
