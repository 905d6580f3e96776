"""Gathers the signs of one failure, and tells the cause from its echoes."""

import dataclasses
import re
from collections.abc import Callable, Iterable

from llmkit.replay.logs.crash import LogCrash, LogRequest
from llmkit.replay.logs.error_patterns import Depth, ErrorPattern
from llmkit.replay.logs.record import Moment
from llmkit.replay.logs.secrets import Secrets

_MOST_EVENTS, _MOST_ECHOES = 200, 8
_STATS_LAG = 15  # seconds for which statistics may still count work from before a failure
_DYING = 120  # seconds within which a dead engine's processes have had their say
_SLOWEST_NOTICE = 900  # seconds; vLLM waits 300 for a worker, and NCCL 600
_LONGEST_WAIT = 3600  # no watchdog takes longer
_HANGS = ("hang", "collective-timeout")
_DIGITS = re.compile(r"\d+")


@dataclasses.dataclass(kw_only=True)
class Event:
    sign: ErrorPattern
    text: str
    line: int
    moment: Moment
    timed: bool = True  # False if the moment is that of an earlier line
    rank: int | None = None
    frame: str | None = None
    waited: float = 0  # seconds, if the message tells how long something has been stuck
    can_be_last: bool = True  # whether it is a crash if nothing follows, though not fatal


@dataclasses.dataclass
class ServerSetting:
    version: str | None = None
    model: str | None = None
    tensor_parallel_size: int | None = None
    dtype: str | None = None


class Evidence:
    def __init__(self) -> None:
        self._events: dict[tuple[ErrorPattern, str, int | None], Event] = {}
        self._noticed: Event | None = None
        self._last_heard = Moment()
        self._last_work: Moment | None = None
        self.requests: list[LogRequest] = []
        self.prompts: dict[str, str] = {}
        self.step_notes: list[str] | None = None  # None until a step has been logged
        self.pickle: str | None = None

    def add(self, event: Event) -> None:
        if event.timed:
            self._last_heard = event.moment
        if event.sign.noticed and not self._noticed:
            self._noticed = event
        if event.sign.fatal and not self.fatal:
            self._forget(lambda old: _is_stale(old, event.moment))
        key = (event.sign, _DIGITS.sub("", event.text[:200]), event.rank)
        if key not in self._events and len(self._events) >= _MOST_EVENTS:
            spare = next((k for k, e in self._events.items() if not e.sign.fatal), None)
            if spare is None:
                return
            del self._events[spare]
        known = self._events.get(key)
        if known and not known.sign.fatal and _is_stale(known, event.moment):
            del self._events[key]
        self._events.setdefault(key, event).can_be_last |= event.can_be_last

    @property
    def fatal(self) -> bool:
        return any(event.sign.fatal for event in self._events.values())

    @property
    def noticed(self) -> bool:
        return self._noticed is not None

    def is_over_by(self, sign: ErrorPattern, moment: Moment) -> bool:
        """Whether a sign belongs to another crash, in a log that does not show the restart."""
        if not self._noticed or (gap := moment.since(self._last_heard)) is None:
            return False
        if sign.depth == Depth.AFTERMATH:  # a dead engine may go on refusing requests for days
            return gap < -_DYING
        late_echo = sign.category in (*_HANGS, "native-crash", "process-died", "killed")
        return not -_DYING <= gap <= (_LONGEST_WAIT if late_echo else _DYING)

    def outlived_by(self, work: Moment) -> bool:
        gap = work.since(self._noticed.moment) if self._noticed else None
        return gap is not None and abs(gap) > _STATS_LAG

    def note_work(self, moment: Moment, *, unfinished: bool) -> None:
        """The engine made tokens, so it lived through what came well before."""

        def survived(event: Event) -> bool:
            age = moment.since(event.moment)
            if event.sign.fatal:
                return event.sign.category == "exception" and (age or 0) > _STATS_LAG
            return age is None or age > _STATS_LAG

        if not self._noticed:
            self._last_work = moment if unfinished else None
            self._forget(survived)

    def note_answer(self) -> None:
        """The server answered a request, so no exception so far has ended its process."""
        for event in self._events.values():
            event.can_be_last &= event.sign.category != "exception"

    def note_ready(self) -> None:
        self._forget(lambda event: not event.sign.fatal)

    def _forget(self, is_past: Callable[[Event], bool]) -> None:
        self._events = {key: event for key, event in self._events.items() if not is_past(event)}

    def conclude(self, setting: ServerSetting, secrets: Secrets) -> LogCrash | None:
        events = list(self._events.values())
        if not self.fatal:
            events = [e for e in events if e.can_be_last and e.sign.depth > Depth.AFTERMATH]
        if not events:
            return None
        cause = _find_cause(events)
        seconds, timing_notes = self._time_lost(cause, events)
        crash = LogCrash(
            kind="hang" if cause.sign.category in _HANGS else "crash",
            category=cause.sign.category,
            cause=secrets.quote(cause.text),
            rank=_rank_of(cause, events),
            line=cause.line,
            time=cause.moment.text if cause.timed else None,
            raised_in=cause.frame and secrets.quote(cause.frame),
            seconds_lost=seconds,
            vllm_version=setting.version,
            model=setting.model and secrets.hide(setting.model),
            tensor_parallel_size=setting.tensor_parallel_size,
            dtype=setting.dtype,
            requests=self.requests,
            echoes=[f"line {e.line}: {secrets.quote(e.text, 140)}" for e in _echoes(cause, events)],
            notes=[*_notes_on(cause, events), *timing_notes, *self._notes_on_step(secrets)],
        )
        if not self.fatal:
            crash.notes.append("The log ends or restarts here, without showing the engine's death.")
        crash.prompts.update({name: secrets.hide(text) for name, text in self.prompts.items()})
        return crash

    def _time_lost(self, cause: Event, events: list[Event]) -> tuple[float | None, list[str]]:
        died = next((e for e in events if e.sign.category == "process-died"), None)
        end = self._noticed or died
        stall = next((e for e in events if e.sign.depth == Depth.STALL), None)
        hang = cause.sign.category in _HANGS
        if stall and (hang or not cause.timed):
            gap = (end.moment if end else self._last_heard).since(stall.moment)
            if gap is not None:
                return max(gap, 0) + stall.waited, []
        if cause.waited:
            note = "The time lost is how long that operation waited; the engine gave up sooner."
            return cause.waited, [note] if end and end.line < cause.line else []
        start, note = cause.moment, ""
        if hang:
            start = self._last_work or Moment()
            note = "The time lost is counted from the last statistics that show work."
        elif not cause.timed:
            note = "The error has no time of its own: the time lost counts from the line before it."
        if not end or (gap := end.moment.since(start)) is None:
            return None, []
        return max(gap, 0), [note] if note and gap > 0 else []

    def _notes_on_step(self, secrets: Secrets) -> list[str]:
        if self.pickle:
            return [
                f"vLLM wrote the failed step to {secrets.quote(self.pickle)}. That is a pickle, "
                "and opening one runs whatever code it holds, so llmkit never does."
            ]
        return (
            ["The log does not hold the failed step."]
            if self.step_notes is None
            else self.step_notes
        )


def _is_stale(suspect: Event, now: Moment) -> bool:
    """Whether something that a server can live through is too old to explain a failure now."""
    return suspect.sign.depth != Depth.STALL and (now.since(suspect.moment) or 0) > _SLOWEST_NOTICE


def _find_cause(events: list[Event]) -> Event:
    if any(event.sign.fatal and event.sign.depth > Depth.SILENCE for event in events):
        events = [e for e in events if e.sign.fatal or e.sign.category != "exception"]
    cause = events[0]
    for event in events[1:]:
        if _explains(event, cause):
            cause = event
    return cause


def _explains(later: Event, cause: Event) -> bool:
    """Whether a later line is nearer to the cause. Buffers, and Ray, deliver lines out of order."""
    new, old = later.sign, cause.sign
    gap = later.moment.since(cause.moment) if later.timed and cause.timed else None
    if new.depth >= old.depth and gap is not None and gap < -1:
        return True
    if (old.category, new.category) == ("nccl-error", "shared-memory"):
        return True  # NCCL gives its reason last
    if old.category == "exception" and not old.fatal:
        # Of a chain of exceptions, the last ends the process. One long before is unrelated.
        return new.depth == Depth.ERROR or (new.depth > Depth.AFTERMATH and (gap or 0) > _DYING)
    if old.category in _HANGS and old.depth > Depth.STALL:
        # Giving up tears the workers down, with errors and signals of their own.
        teardown = new.category in ("exception", "native-crash", "killed", "nccl-error")
        return new.depth > old.depth and not teardown and old.category == "hang"
    if old.category == "process-died" and new.category == "collective-timeout":
        return cause.rank is not None and later.rank == cause.rank  # others wait for the dead one
    if old.depth >= Depth.SILENCE and not new.fatal and new.category == "exception":
        return False
    if new.depth == old.depth == Depth.AFTERMATH:
        return new.fatal and not old.fatal
    return new.depth > old.depth


def _rank_of(cause: Event, events: list[Event]) -> int | None:
    """A driver's or the kernel's line names no rank, but the rank that it struck then fails."""
    if cause.rank is not None or cause.sign.category in _HANGS:
        return cause.rank
    struck = (e for e in events if e.sign.category not in (*_HANGS, "unknown"))
    return next((e.rank for e in struck if e.rank is not None), None)


def _echoes(cause: Event, events: Iterable[Event]) -> list[Event]:
    distinct: dict[str, Event] = {}
    for event in events:
        telling = event.sign.fatal or event.sign.depth > Depth.AFTERMATH
        unrelated = event.line < cause.line and event.sign.category == "exception"
        if telling and not unrelated and cause.text not in event.text:
            distinct.setdefault(_DIGITS.sub("", event.text), event)
    return list(distinct.values())[:_MOST_ECHOES]


def _notes_on(cause: Event, events: list[Event]) -> list[str]:
    alike = (e for e in events if e.sign.category == cause.sign.category)
    ranks = sorted({e.rank for e in alike if e.rank is not None})
    if len(ranks) < 2:
        return []
    return [f"Ranks {', '.join(map(str, ranks))} all report it; the first to do so is named."]
