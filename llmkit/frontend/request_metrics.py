"""`RequestOutput.metrics`, read from the times that the engine keeps for every request."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from llmkit.frontend.generation import Choice


class Arrival(NamedTuple):
    """The moment of a call, on both clocks."""

    wall: float
    monotonic: float

    @classmethod
    def now(cls) -> Self:
        return cls(time.time(), time.monotonic())


@dataclass(kw_only=True)
class RequestStateStats:
    """The counts and times of one prompt, over all its choices, with vLLM's names.

    Each `*_ts` is on the clock of `time.monotonic`. It is 0.0 until its event has happened.
    """

    num_generation_tokens: int
    num_preemptions: int
    arrival_time: float  # on the clock of `time.time`
    queued_ts: float
    scheduled_ts: float
    first_token_ts: float
    last_token_ts: float
    first_token_latency: float  # seconds from the arrival
    is_corrupted: bool = False  # a request with non-finite logits fails, and has no output
    is_watermarked: bool = False  # llmkit has no watermark
    is_watermark_skipped: bool = False


def measure(choices: Sequence[Choice], arrival: Arrival) -> RequestStateStats:
    """Returns the metrics so far. Call it on the service's loop, or once the choices have ended."""
    reports = [choice.report for choice in choices if choice.report]
    first_token = min((each.first_token for each in reports if each.first_token), default=0.0)
    scheduled = min((each.first_scheduled for each in reports if each.first_scheduled), default=0.0)
    return RequestStateStats(
        num_generation_tokens=sum(each.output_tokens for each in reports),
        num_preemptions=sum(each.preemptions for each in reports),
        arrival_time=arrival.wall,
        queued_ts=reports[0].queued,
        scheduled_ts=scheduled,
        first_token_ts=first_token,
        last_token_ts=max(each.last_token or 0.0 for each in reports),
        first_token_latency=first_token and first_token - arrival.monotonic,
    )
