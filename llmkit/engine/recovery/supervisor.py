"""Keeps one replica's requests running through worker failures.

The supervisor is a state machine with no clock or I/O. A `Replica` reports each event with the
time, and restarts the workers.
"""

import logging
import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, Protocol

from llmkit.config.engine import RecoveryConfig
from llmkit.engine.limits import StepSize
from llmkit.engine.recovery.incident import Cause, Kind
from llmkit.engine.recovery.isolation import ControlTrial, IsolationResult, IsolationSearch
from llmkit.engine.recovery.records import RecoveryRecords
from llmkit.engine.recovery.throttle import SMALL_STEP, Throttle
from llmkit.engine.request import EngineOutput, Request, TokenParams
from llmkit.engine.scheduler.scheduler import CommitResult, InflightStep, Scheduler
from llmkit.engine.step import Step, StepResult
from llmkit.errors import EngineError, UnavailableError
from llmkit.util.plural import counted

log = logging.getLogger(__name__)

State = Literal["ready", "recovering", "bisecting"]

_CONTROL_ID = "llmkit control"
# Workers that stay up for this many seconds count as progress, since an idle server has no tokens
# to show.
_STABLE_AFTER = 600.0


class SupervisorIO(Protocol):
    """The I/O that the supervisor delegates: sending steps, emitting output, logging incidents."""

    def send(self, step: Step) -> None: ...

    def send_masks(self, inflight: InflightStep) -> None:
        """Compute and send the token masks that this step awaits. It may finish later."""

    def emit(self, output: EngineOutput) -> None: ...

    def record(self, kind: Kind, inflight: InflightStep, requests: Sequence[Request]) -> str:
        """Log and dump an incident that the workers survived, and return its id."""


class Suspicion(NamedTuple):
    """What another replica needs to know about a request that was in a failed step."""

    failed_at: int  # the position at which its span ended in that step
    failures_alone: int


class Supervisor:
    """Keeps `depth` steps in flight, and decides what to retry, isolate or fail after a failure."""

    def __init__(
        self, scheduler: Scheduler, config: RecoveryConfig, io: SupervisorIO, depth: int
    ) -> None:
        self.scheduler = scheduler
        self._config, self._io, self._depth = config, io, depth
        self._throttle = Throttle(scheduler.step_size)
        self._records = RecoveryRecords()
        self._up_since: float | None = None  # None while there are no workers
        self._awaits_diagnosis = False  # true between `halt` and `on_failure`
        self._masks_requested_for = -1  # the id of the latest step whose masks were requested
        self._incident_id = ""  # the id of the latest failure
        # The size of the last failed step that a request may have caused.
        self._failed_size = StepSize(0, 0)

        self._isolation: IsolationSearch | None = None
        self._isolation_deadline = math.inf

        self._restarts_without_progress = 0
        self._fewest_suspects = math.inf

    @property
    def state(self) -> State:
        if self._isolation:
            return "bisecting"
        return "recovering" if self._up_since is None else "ready"

    @property
    def rebuilding(self) -> bool:
        """Whether the KV cache of a request that ran before a failure is still being rebuilt."""
        if not self._records or self._isolation:
            return False
        return any(record.rebuild_to for record in self._records.values())

    def add(self, request: Request, now: float, suspicion: Suspicion | None = None) -> None:
        """Queue a request. `suspicion` is given if it was in a failed step on another replica."""
        self.scheduler.add(request)
        if self.state != "ready" and not request.output_len:
            self._records.ensure(request.id).queued_at = now
        if suspicion:
            record = self._records.ensure(request.id)
            record.failed_at, record.failures_alone = suspicion
            record.adopted = True

    def take_movable_requests(self) -> list[tuple[Request, Suspicion | None]]:
        """Remove and return the requests that may move to another replica.

        A suspect moves only once, and not while it is part of an isolation search.
        """
        if self._awaits_diagnosis:  # it is not yet known which requests are suspects
            return []
        leaving = []
        for request in self.scheduler.requests:
            record = self._records.peek(request.id)
            if request.id == _CONTROL_ID or record.adopted or record.isolate_at:
                continue
            suspicion = Suspicion(record.failed_at, record.failures_alone)
            leaving.append((request, suspicion if record.failed_at else None))
            self.abort(request.id)
        return leaving

    def abort(self, request_id: str) -> None:
        self.scheduler.abort(request_id)
        self._records.pop(request_id, None)

    def on_ready(self, now: float) -> None:
        """Start sending steps to a new group of workers."""
        self._up_since = now
        self.pump(now)

    def on_result(self, result: StepResult, now: float) -> None:
        """Commit the result of the oldest in-flight step, send more steps, and emit the outputs."""
        inflight = self.scheduler.inflight_steps[0]
        if self._records:
            self._records.advance(inflight.spans)
        committed = self.scheduler.commit(result)
        if committed.outputs:
            self._restarts_without_progress, self._fewest_suspects = 0, math.inf
        if committed.non_finite or committed.diverged:
            self._handle_bad_logits(inflight, committed)
        if self._records:
            for output in committed.outputs:
                if output.finish_reason or output.error:
                    self._records.pop(output.request_id, None)
        self.pump(now)  # before emitting, so that the workers need not wait for the clients
        for output in committed.outputs:
            self._io.emit(output)

    def halt(self, now: float, *, diagnosis_follows: bool = True) -> None:
        """Stop sending steps, because the workers have failed.

        If `diagnosis_follows`, the caller will pass the cause to `on_failure`.
        """
        if self._up_since is not None and now - self._up_since > _STABLE_AFTER:
            self._restarts_without_progress = 0
        self._up_since, self._awaits_diagnosis = None, diagnosis_follows

    def on_failure(self, cause: Cause, incident_id: str, now: float) -> bool:
        """Preempt every request, and return whether another restart is worth trying."""
        spans = [span for inflight in self.scheduler.inflight_steps for span in inflight.spans]
        ends = {s.placement.request.id: s.start + s.length for s in spans}
        sizes = [inflight.size for inflight in self.scheduler.inflight_steps]
        for request in self.scheduler.running:
            if request.output_len:
                self._records.ensure(request.id).rebuild_to = len(request.tokens)
        self.scheduler.reset()
        self._incident_id, self._awaits_diagnosis = incident_id, False
        if ends and not cause.outside:
            size = StepSize(max(s.tokens for s in sizes), max(s.seqs for s in sizes))
            self._handle_suspects(ends, size, cause.out_of_memory, now)
        elif self._isolation:
            self._next_trial(now)  # this failure says nothing about the trial, so repeat it
        self._restarts_without_progress += 1
        return self._restarts_without_progress <= self._config.max_restarts

    def tick(self, now: float) -> None:
        """Enforce the queue and isolation timeouts. Only needed while the state is not ready."""
        if self.state == "ready":
            return
        timeout = self._config.recovery_queue_timeout
        expired = [
            request_id
            for request_id, record in self._records.items()
            if record.queued_at is not None and now - record.queued_at >= timeout
        ]
        message = f"The engine has been recovering from a failure for over {timeout:g} s."
        self._fail(expired, self._error(UnavailableError, f"{message} Try again."))
        if self._isolation and now >= self._isolation_deadline:
            suspects = self._isolation.suspects
            self._end_isolation(IsolationResult(), now)
            message = "Workers kept failing on a step of this request, and the cause was not found"
            self._fail(suspects, self._error(UnavailableError, f"{message} in time. Try again."))
            self.pump(now)

    def pump(self, now: float) -> None:
        """Schedule and send steps until `depth` are in flight, or nothing can advance."""
        scheduler = self.scheduler
        if self._up_since is None:
            return
        self._request_masks()  # first, since the workers may be waiting for them
        while self._isolation and not any(r.trial_goal for r in self._records.values()):
            if scheduler.inflight_steps:
                return  # these steps still belong to the trial, and may yet fail
            self._isolation.report(failed=False)
            self._next_trial(now)
        if not self._isolation:
            if self._records:
                self._records.end_queueing()
            scheduler.step_size = self._throttle.size(now)
        while len(scheduler.inflight_steps) < self._depth and (step := scheduler.schedule()):
            self._io.send(step)
            self._request_masks()

    def _request_masks(self) -> None:
        """Request masks for the oldest in-flight step, whose earlier tokens are all committed."""
        inflight_steps = self.scheduler.inflight_steps
        if (
            inflight_steps
            and inflight_steps[0].step.awaits_masks
            and inflight_steps[0].step.id != self._masks_requested_for
        ):
            self._masks_requested_for = inflight_steps[0].step.id
            self._io.send_masks(inflight_steps[0])

    def _handle_bad_logits(self, inflight: InflightStep, committed: CommitResult) -> None:
        """Record the incident, and fail any request that is non-finite twice at the same length.

        The scheduler has already queued each request for a retry without the prefix cache.
        """
        if committed.diverged:
            self._io.record("diverged", inflight, committed.diverged)
        first_time = []
        for request in committed.non_finite:
            length, incident_id = self._records.peek(request.id).non_finite or (-1, "")
            if length != len(request.tokens):
                first_time.append(request)
                continue
            message = (
                f"The model computed non-finite values for this request (incident {incident_id})."
            )
            self._fail([request.id], EngineError(message, incident_id))
        if first_time:
            incident_id = self._io.record("non-finite", inflight, first_time)
            for request in first_time:
                self._records.ensure(request.id).non_finite = len(request.tokens), incident_id

    def _handle_suspects(
        self, ends: dict[str, int], size: StepSize, out_of_memory: bool, now: float
    ) -> None:
        """Handle a failure that a request may have caused. `ends` has each span's end."""
        repeated = any(self._records.peek(id_).failed_at for id_ in ends)
        alive = {id_: end for id_, end in ends.items() if id_ in self.scheduler}
        if not (self._isolation and isinstance(self._isolation.next, ControlTrial)):
            self._failed_size = size
        for request_id, end in alive.items():
            record = self._records.ensure(request_id)
            record.failed_at = max(end, record.isolate_at)
            if len(ends) == 1:
                record.failures_alone += 1
            if self._isolation:
                record.isolate_at = record.failed_at

        if self._isolation:
            self._isolation.report(failed=True)
            self._next_trial(now)
            return
        if out_of_memory and (size.tokens > SMALL_STEP or not repeated):
            self._shrink_steps(now)
            if size.tokens > SMALL_STEP:  # halving is progress, and it stops at SMALL_STEP
                self._restarts_without_progress = 0
        elif repeated and alive:
            log.warning(
                "The failure repeats. Searching %s for the cause.", counted(len(alive), "request")
            )
            for request_id, end in alive.items():
                self._records[request_id].isolate_at = end
            self._isolation = IsolationSearch(
                list(alive), lambda id_: self._records.peek(id_).failures_alone
            )
            self._isolation_deadline = now + self._config.blame_timeout
            self._next_trial(now)

    def _note_suspect_count(self, count: int) -> None:
        """Count a drop in the number of suspects as progress."""
        if count < self._fewest_suspects < math.inf:
            self._restarts_without_progress = 0
        self._fewest_suspects = min(count, self._fewest_suspects)

    def _next_trial(self, now: float) -> None:
        """Start the trial that the isolation search asks for next, or act on its result."""
        assert self._isolation
        self._note_suspect_count(len(self._isolation.suspects))
        self.abort(_CONTROL_ID)
        wanted = self._isolation.next
        if isinstance(wanted, IsolationResult):
            self._end_isolation(wanted, now)
            return
        if isinstance(wanted, ControlTrial):
            control = self._control_for(wanted)
            self.scheduler.add(control)
            goals = {control.id: control.prompt_len}
        else:
            # A suspect that has ended since the failure has no record, and is left out.
            ends = {id_: self._records.peek(id_).isolate_at for id_ in wanted.request_ids}
            goals = {id_: end for id_, end in ends.items() if end}
        self._records.begin_trial(goals)
        self.scheduler.restrict(set(goals))

    def _control_for(self, wanted: ControlTrial) -> Request:
        """Build a request from a token that the suspect lacks. If it fails, neither is at fault."""
        used = {t for r in self.scheduler.requests if r.id == wanted.suspect for t in r.tokens}
        token = next((t for t in range(max(used, default=0)) if t not in used), 0)
        longest = self.scheduler.limits.max_model_len - 1
        length = min(self._failed_size.tokens, longest) if wanted.full_size else 1
        control = Request(_CONTROL_ID, [token] * length, TokenParams(max_tokens=1))
        control.avoid_cache = True
        return control

    def _end_isolation(self, result: IsolationResult, now: float) -> None:
        assert self._isolation
        suspects = self._isolation.suspects
        self._isolation = None
        self._records.end_isolation()
        self.abort(_CONTROL_ID)
        self.scheduler.restrict(None)
        if result.faulty:
            log.error("Request %r fails alone (incident %s).", result.faulty, self._incident_id)
            self._throttle = Throttle(self._throttle.full)
            message = "This request makes the worker fail, and was removed."
            self._fail([result.faulty], self._error(EngineError, message))
        elif result.pair:
            log.warning("Requests %r and %r fail only together, and now run apart.", *result.pair)
            for request in self.scheduler.requests:
                if request.id in result.pair:
                    request.apart_from |= set(result.pair) - {request.id}
        # If every suspect has ended, the trials may have passed only for that reason.
        elif result.too_large and any(id_ in self.scheduler for id_ in suspects):
            self._shrink_steps(now)

    def _shrink_steps(self, now: float) -> None:
        before, size = self.scheduler.step_size, self._throttle.halve(self._failed_size, now)
        self.scheduler.step_size = size
        if size != before:
            for record in self._records.values():
                record.failures_alone = 0  # the step size may have caused those failures
            log.warning(
                "No request is blamed. For now, a step has at most %s of %s.",
                counted(size.tokens, "token"),
                counted(size.seqs, "request"),
            )

    def _error(self, kind: type[EngineError], message: str) -> EngineError:
        return kind(f"{message} See incident {self._incident_id}.", self._incident_id)

    def _fail(self, request_ids: Iterable[str], error: EngineError) -> None:
        for request_id in request_ids:
            if request_id in self.scheduler:
                self.abort(request_id)
                self._io.emit(EngineOutput(request_id=request_id, error=error))
