"""Tracks each request from its arrival to its end, to bound the queue and to feed metrics."""

from collections.abc import Sequence
from typing import Literal, Protocol

import msgspec

from llmkit.config.engine import SchedulerConfig
from llmkit.engine.request import Request
from llmkit.errors import RequestError, UnavailableError

Ending = Literal["stop", "length", "abort", "error"]


class RequestReport(msgspec.Struct, kw_only=True, gc=False):
    """The sizes and times of one choice of one prompt.

    Times are on the event loop's clock, and are None for events that did not happen.
    """

    prompt_tokens: int
    max_tokens: int
    queued: float
    first_scheduled: float | None = None
    first_token: float | None = None
    last_token: float | None = None
    output_tokens: int = 0
    cached_tokens: int = 0
    preemptions: int = 0
    finish_reason: Ending = "abort"  # a stop string counts as "stop"


class Observer(Protocol):
    """Receives events for metrics. It is called on the engine's event loop, so it must be quick."""

    def on_step(self, tokens: int, first_waits: Sequence[float], gaps: Sequence[float]) -> None:
        """A step has computed `tokens` tokens.

        Each token that it sampled has one entry, in seconds: in `first_waits` the time since its
        request was queued, if it is the first, and otherwise in `gaps` the time since the previous
        token.
        """

    def on_request_end(self, report: RequestReport) -> None: ...

    def on_prompt_end(self, n: int, longest_output: int) -> None:
        """The last of a prompt's `n` choices has ended."""

    def on_recovery(self, seconds: float) -> None:
        """Streams have resumed, `seconds` after the workers failed."""


class _Choices(msgspec.Struct):
    n: int
    open: int
    longest_output: int = 0


class RequestTracker:
    """Enforces the queue's limits, and reports each request's timings to the observers."""

    def __init__(self, config: SchedulerConfig) -> None:
        self.observers: Sequence[Observer] = ()  # none, or one for each replica
        self._config = config
        self._reports: dict[str, RequestReport] = {}
        self._choices: dict[str, _Choices] = {}
        self._queued_tokens = 0  # the prompt tokens of requests with no output yet
        self._first_waits: list[float] = []
        self._gaps: list[float] = []

    def admit(self, requests: Sequence[Request], n: int, now: float) -> None:
        """Accept all of `requests`, of which there are `n` per prompt, or raise and accept none."""
        config, tokens = self._config, sum(request.prompt_len for request in requests)
        _check_room("reqs", len(self._reports), len(requests), config.max_num_queued_reqs)
        _check_room("tokens", self._queued_tokens, tokens, config.max_num_queued_tokens)
        self._queued_tokens += tokens
        for first in range(0, len(requests), n):
            choices = _Choices(n, n)
            for request in requests[first : first + n]:
                self._choices[request.id] = choices
                request.report = self._reports[request.id] = RequestReport(
                    prompt_tokens=request.prompt_len,
                    max_tokens=request.params.max_tokens,
                    queued=now,
                )

    def note_scheduled(self, request_id: str, now: float) -> None:
        report = self._reports.get(request_id)  # the supervisor's own requests have none
        if report and report.first_scheduled is None:
            report.first_scheduled = now

    def note_token(self, request_id: str, now: float) -> None:
        report = self._reports[request_id]
        if report.last_token is None:
            report.first_token = now
            self._queued_tokens -= report.prompt_tokens
            self._first_waits.append(now - report.queued)
        else:
            self._gaps.append(now - report.last_token)
        report.last_token = now
        report.output_tokens += 1

    def note_step(self, tokens: int, replica: int = 0) -> None:
        first_waits, gaps = self._first_waits, self._gaps
        self._first_waits, self._gaps = [], []
        if self.observers:
            self.observers[replica].on_step(tokens, first_waits, gaps)

    def note_recovery(self, seconds: float, replica: int) -> None:
        if self.observers:
            self.observers[replica].on_recovery(seconds)

    def note_end(self, request_id: str, reason: Ending, replica: int = 0) -> None:
        report, choices = self._reports.pop(request_id), self._choices.pop(request_id)
        report.finish_reason = reason
        if report.first_token is None:
            self._queued_tokens -= report.prompt_tokens
        choices.open -= 1
        choices.longest_output = max(choices.longest_output, report.output_tokens)
        if self.observers:
            self.observers[replica].on_request_end(report)
            if not choices.open:
                self.observers[replica].on_prompt_end(choices.n, choices.longest_output)


def _check_room(unit: Literal["reqs", "tokens"], held: int, more: int, limit: int | None) -> None:
    if limit is None or held + more <= limit:
        return
    what = "sequences" if unit == "reqs" else "prompt tokens"
    bound = f"{limit} {what} (--max-num-queued-{unit})"
    if more > limit:  # a retry could never succeed
        raise RequestError(f"The request has {more} {what}, and the queue holds at most {bound}.")
    raise UnavailableError(f"The queue is full: it holds at most {bound}. Try again.")
