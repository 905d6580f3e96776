"""When each request of an open loop is due."""

import itertools
import math
import random
from array import array
from collections.abc import Iterator

from llmkit.bench.options.serve import LoadConfig


def planned_count(load: LoadConfig) -> int | None:
    """None if it cannot be known before the run."""
    if load.duration and math.isfinite(load.request_rate):
        in_time = max(round(load.duration * load.request_rate), 1)
        return min(in_time, load.num_prompts or in_time)
    return load.count


def arrival_times(load: LoadConfig, generator: random.Random) -> Iterator[float]:
    """Seconds from the start. The first request waits a gap too."""
    gaps = _unit_gaps(load.burstiness, generator)
    if load.ramp_up_strategy:
        return _ramp(load, gaps)
    count = planned_count(load)
    assert count
    times = array("d", itertools.accumulate(itertools.islice(gaps, count)))
    # Stretched to end on time, so that chance does not change the rate that is offered.
    scale = count / load.request_rate / (times[-1] or 1.0)
    return (time * scale for time in times)


def ramp_rate(load: LoadConfig, progress: float) -> float:
    start, end = load.ramp_up_start_rps, load.ramp_up_end_rps
    assert start and end
    if load.ramp_up_strategy == "linear":
        return start + (end - start) * progress
    return float(start * (end / start) ** progress)


def ramp_progress(load: LoadConfig, index: int, time: float) -> float:
    """By the count of requests, as in vLLM, unless only a duration is given."""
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
    """In small steps, since the rate changes during a gap. At a slow start it changes a lot."""
    assert load.duration
    step = load.duration / 1000
    while time <= load.duration:
        rate = ramp_rate(load, ramp_progress(load, 0, time))
        if gap <= rate * step:
            return time + gap / rate
        time, gap = time + step, gap - rate * step
    return time
