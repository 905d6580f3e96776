"""Computes the arrival time of each request in an open-loop run."""

import itertools
import math
import random
from array import array
from collections.abc import Iterator

from llmkit.bench.options.serve import LoadConfig


def planned_count(load: LoadConfig) -> int | None:
    """Return how many requests the run will send, or None if that is not known in advance."""
    if load.duration and math.isfinite(load.request_rate):
        in_time = max(round(load.duration * load.request_rate), 1)
        return min(in_time, load.num_prompts or in_time)
    return load.count


def arrival_times(load: LoadConfig, generator: random.Random) -> Iterator[float]:
    """Return each arrival time in seconds from the start, with a gap before the first too."""
    gaps = _unit_gaps(load.burstiness, generator)
    if load.ramp_up_strategy:
        return _ramp(load, gaps)
    count = planned_count(load)
    assert count
    times = array("d", itertools.accumulate(itertools.islice(gaps, count)))
    # Scale the gaps so that the last request is due at count / rate. Otherwise the offered rate
    # would vary by chance.
    scale = count / load.request_rate / (times[-1] or 1.0)
    return (time * scale for time in times)


def ramp_rate(load: LoadConfig, progress: float) -> float:
    """Return the request rate at `progress`, which runs from 0 to 1 over the ramp."""
    start, end = load.ramp_up_start_rps, load.ramp_up_end_rps
    assert start and end
    if load.ramp_up_strategy == "linear":
        return start + (end - start) * progress
    return float(start * (end / start) ** progress)


def ramp_progress(load: LoadConfig, index: int, time: float) -> float:
    """Return how far the ramp has come, from 0 to 1.

    Progress follows the request count, as in vLLM, or the time if only a duration is given.
    """
    if load.count:
        return index / max(load.count - 1, 1)
    assert load.duration
    return min(time / load.duration, 1.0)


def _unit_gaps(burstiness: float, generator: random.Random) -> Iterator[float]:
    while True:
        yield 1.0 if burstiness > 1e12 else generator.gammavariate(burstiness, 1 / burstiness)


def _ramp(load: LoadConfig, gaps: Iterator[float]) -> Iterator[float]:
    time = 0.0
    for index, gap in enumerate(itertools.islice(gaps, load.count)):
        if load.count:
            time += gap / ramp_rate(load, ramp_progress(load, index, time))
        else:
            time = _after_gap(load, time, gap)
        if load.duration and time > load.duration:
            return
        yield time


def _after_gap(load: LoadConfig, time: float, gap: float) -> float:
    """Return the time of the next arrival in a ramp that follows the time.

    It advances in small steps, because the rate changes during a gap, and changes a lot if the ramp
    starts slowly.
    """
    assert load.duration
    step = load.duration / 1000
    while time <= load.duration:
        rate = ramp_rate(load, ramp_progress(load, 0, time))
        if gap <= rate * step:
            return time + gap / rate
        time, gap = time + step, gap - rate * step
    return time
