"""Collects the error messages of one crash, and separates the root cause from secondary errors."""

import dataclasses
import re
from collections.abc import Callable, Iterable

from llmkit.replay.logs.crash import LogCrash, LogRequest
from llmkit.replay.logs.error_patterns import ErrorPattern, Specificity
from llmkit.replay.logs.line import Timestamp
from llmkit.util.redaction import Redactor

_MAX_EVENTS, _MAX_SECONDARY_ERRORS = 200, 8
_STATS_LAG = 15  # seconds for which statistics may still count work from before a failure
_SHUTDOWN_SECONDS = 120  # time in which a dead engine's processes log their last errors
_MAX_DETECTION_SECONDS = 900  # vLLM waits 300 s for a worker, and NCCL waits 600 s
_MAX_WATCHDOG_SECONDS = 3600  # no watchdog takes longer
_HANGS = ("hang", "collective-timeout")
_DIGITS = re.compile(r"\d+")
_USER_TEXT = re.compile(
    r"""\b((?:prompt|prompt_token_ids|messages|content|input_value)['"]?[=:] ?)['"\[{].*"""
)


@dataclasses.dataclass(kw_only=True)
class Event:
    """One recognised error message, with its position, time and rank."""

    pattern: ErrorPattern
    text: str
    line: int
    timestamp: Timestamp
    timed: bool = True  # False if the timestamp was taken from an earlier line
    rank: int | None = None
    frame: str | None = None
    waited: float = 0  # seconds, if the message tells how long something has been stuck
    fatal_if_last: bool = True  # a non-fatal error that counts as a crash if the log ends here


@dataclasses.dataclass
class LoggedConfig:
    """The vLLM version and options that the server logged."""

    version: str | None = None
    model: str | None = None
    tensor_parallel_size: int | None = None
    dtype: str | None = None


class Evidence:
    """The events that may belong to one crash, collected until `conclude` is called."""

    def __init__(self) -> None:
        self._events: dict[tuple[ErrorPattern, str, int | None], Event] = {}
        self._engine_death: Event | None = None
        self._last_error_time = Timestamp()
        self._last_work: Timestamp | None = None
        self.requests: list[LogRequest] = []
        self.prompts: dict[str, str] = {}
        self.step_notes: list[str] | None = None  # None until a step has been logged
        self.pickle: str | None = None

    def add(self, event: Event) -> None:
        """Record an event. Messages of one rank that differ only in their numbers count once."""
        if event.timed:
            self._last_error_time = event.timestamp
        if event.pattern.engine_died and not self._engine_death:
            self._engine_death = event
        if event.pattern.fatal and not self.fatal:
            self._forget(lambda old: _is_stale(old, event.timestamp))
        key = (event.pattern, _DIGITS.sub("", event.text[:200]), event.rank)
        if key not in self._events and len(self._events) >= _MAX_EVENTS:
            spare = next((k for k, e in self._events.items() if not e.pattern.fatal), None)
            if spare is None:
                return
            del self._events[spare]
        known = self._events.get(key)
        if known and not known.pattern.fatal and _is_stale(known, event.timestamp):
            del self._events[key]
        self._events.setdefault(key, event).fatal_if_last |= event.fatal_if_last

    @property
    def fatal(self) -> bool:
        return any(event.pattern.fatal for event in self._events.values())

    @property
    def engine_died(self) -> bool:
        return self._engine_death is not None

    def ended_before(self, pattern: ErrorPattern, timestamp: Timestamp) -> bool:
        """Whether an error belongs to a later crash, in a log that does not show the restart."""
        if not self._engine_death or (gap := timestamp.since(self._last_error_time)) is None:
            return False
        if pattern.specificity == Specificity.AFTERMATH:
            # A dead engine may go on refusing requests for days.
            return gap < -_SHUTDOWN_SECONDS
        may_come_late = pattern.category in (*_HANGS, "native-crash", "process-died", "killed")
        longest = _MAX_WATCHDOG_SECONDS if may_come_late else _SHUTDOWN_SECONDS
        return not -_SHUTDOWN_SECONDS <= gap <= longest

    def outlived_by(self, work: Timestamp) -> bool:
        """Whether tokens were generated so long after the engine died that it must be a new one."""
        gap = work.since(self._engine_death.timestamp) if self._engine_death else None
        return gap is not None and abs(gap) > _STATS_LAG

    def note_work(self, timestamp: Timestamp, *, unfinished: bool) -> None:
        """Record that the engine generated tokens, and forget the older errors that it survived."""

        def survived(event: Event) -> bool:
            age = timestamp.since(event.timestamp)
            if event.pattern.fatal:
                return event.pattern.category == "exception" and (age or 0) > _STATS_LAG
            return age is None or age > _STATS_LAG

        if not self._engine_death:
            self._last_work = timestamp if unfinished else None
            self._forget(survived)

    def note_answer(self) -> None:
        """Record that the server answered a request, so no earlier exception ended its process."""
        for event in self._events.values():
            event.fatal_if_last &= event.pattern.category != "exception"

    def note_ready(self) -> None:
        """Record that the server finished starting, and forget the non-fatal errors so far."""
        self._forget(lambda event: not event.pattern.fatal)

    def _forget(self, is_past: Callable[[Event], bool]) -> None:
        self._events = {key: event for key, event in self._events.items() if not is_past(event)}

    def conclude(self, config: LoggedConfig, redactor: Redactor) -> LogCrash | None:
        """Return the crash that the events describe, or None if they do not amount to one."""
        events = list(self._events.values())
        if not self.fatal:
            events = [
                e
                for e in events
                if e.fatal_if_last and e.pattern.specificity > Specificity.AFTERMATH
            ]
        if not events:
            return None
        cause = _find_cause(events)
        seconds, timing_notes = self._time_lost(cause, events)
        crash = LogCrash(
            kind="hang" if cause.pattern.category in _HANGS else "crash",
            category=cause.pattern.category,
            cause=_quote(redactor, cause.text),
            rank=_rank_of(cause, events),
            line=cause.line,
            time=cause.timestamp.text if cause.timed else None,
            raised_in=cause.frame and _quote(redactor, cause.frame),
            seconds_lost=seconds,
            vllm_version=config.version,
            model=config.model and redactor.message(config.model),
            tensor_parallel_size=config.tensor_parallel_size,
            dtype=config.dtype,
            requests=self.requests,
            echoes=[
                f"line {e.line}: {_quote(redactor, e.text, 140)}"
                for e in _secondary_errors(cause, events)
            ],
            notes=[*_notes_on(cause, events), *timing_notes, *self._notes_on_step(redactor)],
        )
        if not self.fatal:
            crash.notes.append("The log ends or restarts here, without showing the engine's death.")
        crash.prompts.update({name: redactor.message(text) for name, text in self.prompts.items()})
        return crash

    def _time_lost(self, cause: Event, events: list[Event]) -> tuple[float | None, list[str]]:
        """Return the seconds between the failure and its detection, and notes on that estimate."""
        died = next((e for e in events if e.pattern.category == "process-died"), None)
        end = self._engine_death or died
        stall = next((e for e in events if e.pattern.specificity == Specificity.STALL), None)
        hang = cause.pattern.category in _HANGS
        if stall and (hang or not cause.timed):
            gap = (end.timestamp if end else self._last_error_time).since(stall.timestamp)
            if gap is not None:
                return max(gap, 0) + stall.waited, []
        if cause.waited:
            note = "The time lost is how long that operation waited; the engine gave up sooner."
            return cause.waited, [note] if end and end.line < cause.line else []
        start, note = cause.timestamp, ""
        if hang:
            start = self._last_work or Timestamp()
            note = "The time lost is counted from the last statistics that show work."
        elif not cause.timed:
            note = "The error has no time of its own: the time lost counts from the line before it."
        if not end or (gap := end.timestamp.since(start)) is None:
            return None, []
        return max(gap, 0), [note] if note and gap > 0 else []

    def _notes_on_step(self, redactor: Redactor) -> list[str]:
        if self.pickle:
            return [
                f"vLLM wrote the failed step to {_quote(redactor, self.pickle)}. That is a pickle, "
                "and opening one runs whatever code it holds, so llmkit never does."
            ]
        return (
            ["The log does not hold the failed step."]
            if self.step_notes is None
            else self.step_notes
        )


def _quote(redactor: Redactor, message: str, longest: int = 600) -> str:
    """Return a log message without secrets or users' text, cut to `longest` characters."""
    text = redactor.message(_USER_TEXT.sub(rf"\1{redactor.placeholder}", message))
    return text if len(text) <= longest else f"{text[: longest - 3]}..."


def _is_stale(suspect: Event, now: Timestamp) -> bool:
    """Whether a non-fatal error is too old to explain a failure at `now`."""
    return (
        suspect.pattern.specificity != Specificity.STALL
        and (now.since(suspect.timestamp) or 0) > _MAX_DETECTION_SECONDS
    )


def _find_cause(events: list[Event]) -> Event:
    if any(
        event.pattern.fatal and event.pattern.specificity > Specificity.UNRESPONSIVE
        for event in events
    ):
        events = [e for e in events if e.pattern.fatal or e.pattern.category != "exception"]
    cause = events[0]
    for event in events[1:]:
        if _explains(event, cause):
            cause = event
    return cause


def _explains(later: Event, cause: Event) -> bool:
    """Whether a later line is a better root cause than `cause`.

    Buffering and Ray deliver lines out of order, so the first error is not always the cause.
    """
    new, old = later.pattern, cause.pattern
    gap = later.timestamp.since(cause.timestamp) if later.timed and cause.timed else None
    if new.specificity >= old.specificity and gap is not None and gap < -1:
        return True
    if (old.category, new.category) == ("nccl-error", "shared-memory"):
        return True  # NCCL gives its reason last
    if old.category == "exception" and not old.fatal:
        # In a chain of exceptions the last one ends the process. A much older one is unrelated.
        return new.specificity == Specificity.ERROR or (
            new.specificity > Specificity.AFTERMATH and (gap or 0) > _SHUTDOWN_SECONDS
        )
    if old.category in _HANGS and old.specificity > Specificity.STALL:
        # After a hang the engine stops its workers, which causes further errors and signals.
        teardown = new.category in ("exception", "native-crash", "killed", "nccl-error")
        return new.specificity > old.specificity and not teardown and old.category == "hang"
    if old.category == "process-died" and new.category == "collective-timeout":
        return cause.rank is not None and later.rank == cause.rank  # others wait for the dead one
    if (
        old.specificity >= Specificity.UNRESPONSIVE
        and not new.fatal
        and new.category == "exception"
    ):
        return False
    if new.specificity == old.specificity == Specificity.AFTERMATH:
        return new.fatal and not old.fatal
    return new.specificity > old.specificity


def _rank_of(cause: Event, events: list[Event]) -> int | None:
    """Return the rank that failed.

    A message from the driver or from Linux names no rank, so the first rank to report an error is
    used.
    """
    if cause.rank is not None or cause.pattern.category in _HANGS:
        return cause.rank
    affected = (e for e in events if e.pattern.category not in (*_HANGS, "unknown"))
    return next((e.rank for e in affected if e.rank is not None), None)


def _secondary_errors(cause: Event, events: Iterable[Event]) -> list[Event]:
    distinct: dict[str, Event] = {}
    for event in events:
        informative = event.pattern.fatal or event.pattern.specificity > Specificity.AFTERMATH
        unrelated = event.line < cause.line and event.pattern.category == "exception"
        if informative and not unrelated and cause.text not in event.text:
            distinct.setdefault(_DIGITS.sub("", event.text), event)
    return list(distinct.values())[:_MAX_SECONDARY_ERRORS]


def _notes_on(cause: Event, events: list[Event]) -> list[str]:
    alike = (e for e in events if e.pattern.category == cause.pattern.category)
    ranks = sorted({e.rank for e in alike if e.rank is not None})
    if len(ranks) < 2:
        return []
    return [f"Ranks {', '.join(map(str, ranks))} all report it; the first to do so is named."]
