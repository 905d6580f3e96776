"""Keeps requests going whatever the workers do. A state machine, fed with events and the time."""

import logging
import math
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, Protocol

from llmkit.config.engine import RecoveryConfig
from llmkit.engine.limits import StepSize
from llmkit.engine.recovery.incident import Cause, Kind
from llmkit.engine.recovery.isolation import ControlTrial, IsolationResult, IsolationSearch
from llmkit.engine.recovery.throttle import SMALL_STEP, Throttle
from llmkit.engine.request import EngineOutput, Request, TokenParams
from llmkit.engine.scheduler.scheduler import CommitResult, InflightStep, Scheduler
from llmkit.engine.step import Step, StepResult
from llmkit.errors import EngineError, UnavailableError
from llmkit.util.plural import counted

log = logging.getLogger(__name__)

State = Literal["ready", "recovering", "bisecting"]

_CONTROL_ID = "llmkit control"
_STABLE_AFTER = 600.0  # seconds; an idle server makes no tokens, and must not be given up for it


class SupervisorIO(Protocol):
    """The supervisor's hands."""

    def send(self, step: Step) -> None: ...

    def send_masks(self, inflight: InflightStep) -> None:
        """The masks that this step awaits can now be computed. They may take a while."""

    def emit(self, output: EngineOutput) -> None: ...

    def record(self, kind: Kind, inflight: InflightStep, requests: Sequence[Request]) -> str:
        """Log and dump an incident that the workers survived, and return its id."""


class Suspicion(NamedTuple):
    """What another replica must know of a request that was in a failed step."""

    failed_at: int
    failures_alone: int


class Supervisor:
    def __init__(
        self, scheduler: Scheduler, config: RecoveryConfig, driver: SupervisorIO, depth: int
    ) -> None:
        self.scheduler = scheduler
        self._config, self._driver, self._depth = config, driver, depth
        self._throttle = Throttle(scheduler.step_size)
        self._up_since: float | None = None
        self._unexamined = False  # between `halt` and `on_failure`
        self._masked_step = -1  # the latest whose masks the driver was asked for
        self._incident_id = ""  # of the latest failure
        self._queued: OrderedDict[str, float] = OrderedDict()  # arrived in a recovery, and when
        self._lost: dict[str, int] = {}  # the positions that each request has to get back to
        self._retried: dict[str, tuple[int, str]] = {}  # non-finite at this length, in an incident

        # The last failure that a request may have caused.
        self._failed_size = StepSize(0, 0)
        self._failed_at: dict[str, int] = {}  # the end of each request's span in it
        # Those of any failure that have not been past that point since. Requests may take turns.
        self._unproven: dict[str, int] = {}
        self._failures_alone: Counter[str] = Counter()
        self._adopted: set[str] = set()  # of the unproven, those that failed on another replica

        self._investigation: IsolationSearch | None = None
        self._investigation_ends = math.inf
        self._goals: dict[str, int] = {}  # where the requests of the current trial have to get

        self._fruitless_restarts = 0
        self._fewest_suspects = math.inf

    @property
    def state(self) -> State:
        if self._investigation:
            return "bisecting"
        return "recovering" if self._up_since is None else "ready"

    @property
    def rebuilding(self) -> bool:
        """Whether a request that ran before the last failure is yet to get its cache back."""
        return bool(self._lost) and not self._investigation

    def add(self, request: Request, now: float, suspicion: Suspicion | None = None) -> None:
        self.scheduler.add(request)
        if self.state != "ready" and not request.output_len:
            self._queued[request.id] = now
        if suspicion:
            self._unproven[request.id], self._failures_alone[request.id] = suspicion
            self._adopted.add(request.id)

    def release(self) -> list[tuple[Request, Suspicion | None]]:
        """Give up the requests that may go to another replica. A suspect moves only once."""
        kept = {_CONTROL_ID, *self._adopted, *(self._failed_at if self._investigation else ())}
        leaving = []
        # Until a failure is examined, nobody knows which requests are suspects.
        for request in [] if self._unexamined else self.scheduler.requests:
            if request.id not in kept:
                at, alone = self._unproven.get(request.id), self._failures_alone[request.id]
                leaving.append((request, Suspicion(at, alone) if at else None))
                self.abort(request.id)
        return leaving

    def abort(self, request_id: str) -> None:
        self.scheduler.abort(request_id)
        self._forget(request_id)

    def on_ready(self, now: float) -> None:
        """A new group of workers can take steps."""
        self._up_since = now
        self.pump(now)

    def on_result(self, result: StepResult, now: float) -> None:
        inflight = self.scheduler.inflight_steps[0]
        if self._unproven or self._goals or self._lost:
            self._note_passed(inflight)
        committed = self.scheduler.commit(result)
        if committed.outputs:
            self._fruitless_restarts, self._fewest_suspects = 0, math.inf
        if committed.non_finite or committed.diverged:
            self._handle_bad_logits(inflight, committed)
        for output in committed.outputs:
            if output.finish_reason or output.error:
                self._forget(output.request_id)
        self.pump(now)  # first, so that the workers need not wait for the readers
        for output in committed.outputs:
            self._driver.emit(output)

    def halt(self, now: float, *, examined_later: bool = True) -> None:
        """The workers have failed. Send nothing more; `on_failure` follows with the cause."""
        if self._up_since is not None and now - self._up_since > _STABLE_AFTER:
            self._fruitless_restarts = 0
        self._up_since, self._unexamined = None, examined_later

    def on_failure(self, cause: Cause, incident_id: str, now: float) -> bool:
        """Preempt every request, and return whether another restart is worth trying."""
        spans = [span for inflight in self.scheduler.inflight_steps for span in inflight.spans]
        ends = {s.placement.request.id: s.start + s.length for s in spans}
        sizes = [inflight.size for inflight in self.scheduler.inflight_steps]
        self._lost |= {r.id: len(r.tokens) for r in self.scheduler.running if r.output_len}
        self.scheduler.reset()
        self._incident_id, self._unexamined = incident_id, False
        if ends and not cause.outside:
            size = StepSize(max(s.tokens for s in sizes), max(s.seqs for s in sizes))
            self._suspect(ends, size, cause.out_of_memory, now)
        elif self._investigation:
            self._follow(now)  # this says nothing of the trial, so it runs again
        self._fruitless_restarts += 1
        return self._fruitless_restarts <= self._config.max_restarts

    def tick(self, now: float) -> None:
        """Enforce deadlines. It is needed only while the state is not ready."""
        if self.state == "ready":
            return
        patience = self._config.recovery_queue_timeout
        expired = [id_ for id_, since in self._queued.items() if now - since >= patience]
        message = f"The engine has been recovering from a failure for over {patience:g} s."
        self._fail(expired, self._error(UnavailableError, f"{message} Try again."))
        if self._investigation and now >= self._investigation_ends:
            suspects = self._investigation.suspects
            self._conclude(IsolationResult(), now)
            message = "Workers kept failing on a step of this request, and the cause was not found"
            self._fail(suspects, self._error(UnavailableError, f"{message} in time. Try again."))
            self.pump(now)

    def pump(self, now: float) -> None:
        """Keep `depth` steps in flight."""
        scheduler = self.scheduler
        if self._up_since is None:
            return
        self._release_masks()  # first, since the workers may be waiting for them
        while self._investigation and not self._goals:
            if scheduler.inflight_steps:
                return  # they still belong to this trial
            self._investigation.report(failed=False)
            self._follow(now)
        if not self._investigation:
            self._queued.clear()
            scheduler.step_size = self._throttle.size(now)
        while len(scheduler.inflight_steps) < self._depth and (step := scheduler.schedule()):
            self._driver.send(step)
            self._release_masks()

    def _release_masks(self) -> None:
        """Only the oldest step in flight is sure to follow nothing but committed tokens."""
        inflight_steps = self.scheduler.inflight_steps
        if (
            inflight_steps
            and inflight_steps[0].step.awaits_masks
            and inflight_steps[0].step.id != self._masked_step
        ):
            self._masked_step = inflight_steps[0].step.id
            self._driver.send_masks(inflight_steps[0])

    def _note_passed(self, inflight: InflightStep) -> None:
        for span in inflight.spans:
            request_id, end = span.placement.request.id, span.start + span.length
            for table in (self._goals, self._lost):
                if end >= table.get(request_id, math.inf):
                    del table[request_id]
            if end >= self._unproven.get(request_id, math.inf):
                del self._unproven[request_id]
                self._failures_alone.pop(request_id, None)
                self._adopted.discard(request_id)

    def _handle_bad_logits(self, inflight: InflightStep, committed: CommitResult) -> None:
        """The scheduler gives each a second try, without the prefix cache. There is no third."""
        if committed.diverged:
            self._driver.record("diverged", inflight, committed.diverged)
        first_time = []
        for request in committed.non_finite:
            length, incident_id = self._retried.get(request.id, (-1, ""))
            if length != len(request.tokens):
                first_time.append(request)
                continue
            message = (
                f"The model computed non-finite values for this request (incident {incident_id})."
            )
            self._fail([request.id], EngineError(message, incident_id))
        if first_time:
            incident_id = self._driver.record("non-finite", inflight, first_time)
            self._retried |= {r.id: (len(r.tokens), incident_id) for r in first_time}

    def _suspect(
        self, ends: dict[str, int], size: StepSize, out_of_memory: bool, now: float
    ) -> None:
        repeated = not self._unproven.keys().isdisjoint(ends)
        alive = {id_: end for id_, end in ends.items() if id_ in self.scheduler}
        if len(ends) == 1:
            self._failures_alone.update(alive.keys())
        if not (self._investigation and isinstance(self._investigation.next, ControlTrial)):
            self._failed_size = size
        if not self._investigation:
            self._failed_at = {}
        for request_id, end in alive.items():
            self._failed_at[request_id] = max(end, self._failed_at.get(request_id, 0))
            self._unproven[request_id] = self._failed_at[request_id]

        if self._investigation:
            self._investigation.report(failed=True)
            self._follow(now)
            return
        if out_of_memory and (size.tokens > SMALL_STEP or not repeated):
            self._shrink_steps(now)
            if size.tokens > SMALL_STEP:  # there are few such halvings, and each is progress
                self._fruitless_restarts = 0
        elif repeated and alive:
            log.warning(
                "The failure repeats. Searching %s for the cause.", counted(len(alive), "request")
            )
            self._investigation = IsolationSearch(list(alive), self._failures_alone)
            self._investigation_ends = now + self._config.blame_timeout
            self._follow(now)

    def _count_suspects(self, count: int) -> None:
        if count < self._fewest_suspects < math.inf:
            self._fruitless_restarts = 0
        self._fewest_suspects = min(count, self._fewest_suspects)

    def _follow(self, now: float) -> None:
        """Do what the investigation asks next."""
        assert self._investigation
        self._count_suspects(len(self._investigation.suspects))
        self.abort(_CONTROL_ID)
        wanted = self._investigation.next
        if isinstance(wanted, IsolationResult):
            self._conclude(wanted, now)
            return
        if isinstance(wanted, ControlTrial):
            control = self._control_for(wanted)
            self.scheduler.add(control)
            self._goals = {control.id: control.prompt_len}
        else:
            alive = [id_ for id_ in wanted.request_ids if id_ in self.scheduler]
            self._goals = {id_: self._failed_at[id_] for id_ in alive}
        self.scheduler.restrict(set(self._goals))

    def _control_for(self, wanted: ControlTrial) -> Request:
        """A request that shares nothing with the suspect but, perhaps, the size of its step."""
        used = {t for r in self.scheduler.requests if r.id == wanted.suspect for t in r.tokens}
        token = next((t for t in range(max(used, default=0)) if t not in used), 0)
        longest = self.scheduler.limits.max_model_len - 1
        length = min(self._failed_size.tokens, longest) if wanted.full_size else 1
        control = Request(_CONTROL_ID, [token] * length, TokenParams(max_tokens=1))
        control.avoid_cache = True
        return control

    def _conclude(self, finding: IsolationResult, now: float) -> None:
        assert self._investigation
        suspects = self._investigation.suspects
        self._investigation, self._goals = None, {}
        self.abort(_CONTROL_ID)
        self.scheduler.restrict(None)
        if finding.guilty:
            log.error("Request %r fails alone (incident %s).", finding.guilty, self._incident_id)
            self._throttle = Throttle(self._throttle.full)
            message = "This request makes the worker fail, and was removed."
            self._fail([finding.guilty], self._error(EngineError, message))
        elif finding.pair:
            log.warning("Requests %r and %r fail only together, and now run apart.", *finding.pair)
            for request in self.scheduler.requests:
                if request.id in finding.pair:
                    request.apart_from |= set(finding.pair) - {request.id}
        # A suspect that has left may have taken the fault with it.
        elif finding.too_large and any(id_ in self.scheduler for id_ in suspects):
            self._shrink_steps(now)

    def _shrink_steps(self, now: float) -> None:
        before, size = self.scheduler.step_size, self._throttle.halve(self._failed_size, now)
        self.scheduler.step_size = size
        if size != before:
            self._failures_alone.clear()  # they may have been the size's doing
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
                self._driver.emit(EngineOutput(request_id=request_id, error=error))

    def _forget(self, request_id: str) -> None:
        for table in (
            self._queued,
            self._lost,
            self._retried,
            self._unproven,
            self._failures_alone,
            self._goals,
        ):
            table.pop(request_id, None)
        self._adopted.discard(request_id)
