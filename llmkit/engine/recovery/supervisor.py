"""Keeps one replica's requests running through worker failures.

The supervisor is a state machine with no clock or I/O. A `Replica` reports each event with the
time, and restarts the workers.
"""

import logging
import math
from collections.abc import Iterable
from typing import Literal

from llmkit.config.engine import RecoveryConfig
from llmkit.engine.limits import StepSize
from llmkit.engine.recovery.bad_logits import record_bad_logits
from llmkit.engine.recovery.blocklist import Blocklist
from llmkit.engine.recovery.incident import DAMAGED_WEIGHTS, UNREACHABLE, Cause
from llmkit.engine.recovery.isolation import IsolationResult
from llmkit.engine.recovery.records import RecoveryRecords
from llmkit.engine.recovery.search_runner import CONTROL_ID, SearchRunner
from llmkit.engine.recovery.supervisor_io import SupervisorIO
from llmkit.engine.recovery.throttle import SMALL_STEP, Throttle
from llmkit.engine.request import EngineOutput, Request
from llmkit.engine.scheduler.scheduler import Scheduler
from llmkit.engine.step import StepResult
from llmkit.errors import EngineError, UnavailableError
from llmkit.util.plural import counted

log = logging.getLogger(__name__)

State = Literal["ready", "recovering", "bisecting"]

_STABLE_AFTER = 600.0  # workers that stay up for this many seconds count as progress
# A request that moves to another replica is recomputed. With a context of this many tokens in the
# kept cache, it first waits this many seconds for its own replica.
_LONG_CONTEXT, _RESUME_WAIT = 128, 5.0


class Supervisor:
    """Keeps `depth` steps in flight, and decides what to retry, isolate or fail after a failure."""

    def __init__(
        self,
        scheduler: Scheduler,
        config: RecoveryConfig,
        io: SupervisorIO,
        *,
        depth: int,
        vocab_size: int,
        blocklist: Blocklist,
    ) -> None:
        self.scheduler = scheduler
        self._config, self._io, self._depth = config, io, depth
        self._vocab_size, self._blocklist = vocab_size, blocklist
        self._throttle = Throttle(scheduler.step_size)
        self._records = RecoveryRecords()
        self._up_since: float | None = None  # None while there are no workers
        self._awaits_diagnosis = False  # true between `halt` and `on_failure`
        self._masks_requested_for = -1  # the id of the latest step whose masks were requested
        self._refused: dict[str, str] = {}  # new requests that `pump` will fail, and the incidents
        # The latest failure. During a search, the failure that started it.
        self._incident_id, self._signature = "", ""
        self._resume_deadline = 0.0
        self._search: SearchRunner | None = None
        self._restarts_without_progress = 0
        self._fewest_suspects = math.inf

    @property
    def state(self) -> State:
        if self._search:
            return "bisecting"
        return "recovering" if self._up_since is None else "ready"

    @property
    def rebuilding(self) -> bool:
        """Whether the KV cache of a request that ran before a failure is still being rebuilt."""
        if not self._records or self._search:
            return False
        return any(record.rebuild_to for record in self._records.values())

    @property
    def is_last_restart(self) -> bool:
        return self._restarts_without_progress == self._config.max_restarts > 1

    def add(self, request: Request, now: float, failed_at: int = 0) -> None:
        """Queue a request. `failed_at` is where its span ended, if it failed on another replica."""
        if self._records.peek(request.id).abandoned:  # its id is free, and is being used again
            self._remove(request.id)
        self.scheduler.add(request)
        if incident_id := self._blocklist.check(request, now):
            self._refused[request.id] = incident_id
        if self.state != "ready" and not request.output_len:
            self._records.ensure(request.id).queued_at = now
        if failed_at:
            record = self._records.ensure(request.id)
            record.failed_at, record.adopted = failed_at, True

    def is_searching_for(self, request: Request) -> bool:
        """Whether a request with the same content is a suspect in a search on this replica."""
        return bool(self._search and self._search.has_suspect_like(request))

    def take_movable_requests(self, now: float) -> list[tuple[Request, int]]:
        """Remove and return the requests that may move to another replica, with their `failed_at`.

        A suspect moves only once, and not while it is part of an isolation search.
        """
        if self._awaits_diagnosis:  # it is not yet known which requests are suspects
            return []
        leaving, may_wait = [], now < self._resume_deadline
        for request in self.scheduler.requests:
            record = self._records.peek(request.id)
            stays = request.id == CONTROL_ID or record.adopted or record.isolate_at
            if stays or self.is_searching_for(request):
                continue
            if may_wait and self.scheduler.count_resumable(request.id) >= _LONG_CONTEXT:
                continue
            leaving.append((request, record.failed_at))
            self._remove(request.id)
        return leaving

    def abort(self, request_id: str, now: float) -> None:
        """End a request that its client no longer wants. It gets no more outputs."""
        record = self._records.peek(request_id)
        if record.isolate_at and self._search and request_id in self._search.suspects:
            record.abandoned = True  # otherwise a client's timeout would end every search
            return
        if record.failed_at:
            self._blocklist.suspect(self.scheduler[request_id], now)
        self._remove(request_id)

    def on_ready(self, now: float, *, has_cache: bool) -> None:
        """Start sending steps to new workers. `has_cache` if they took over the KV cache."""
        if not has_cache:
            self.scheduler.reset_prefix_cache()
        self._up_since = now
        self.pump(now)

    def on_result(self, result: StepResult, now: float) -> None:
        """Commit the result of the oldest in-flight step, send more steps, and emit the outputs."""
        inflight = self.scheduler.inflight_steps[0]
        if self._records:
            self._records.advance(inflight.spans)
        if self._search:
            self._search.note_step(inflight.step)
        committed = self.scheduler.commit(result)
        if committed.outputs:
            self._restarts_without_progress, self._fewest_suspects = 0, math.inf
        if committed.non_finite or committed.diverged:
            for request_id, error in record_bad_logits(
                inflight, committed, self._records, self._io
            ):
                self._fail([request_id], error)
        outputs = committed.outputs
        if self._records:
            outputs = [
                each for each in outputs if not self._records.peek(each.request_id).abandoned
            ]
            for output in committed.outputs:
                if output.finish_reason or output.error:
                    self._records.pop(output.request_id, None)
        self.pump(now)  # before emitting, so that the workers need not wait for the clients
        for output in outputs:
            self._io.emit(output)

    def halt(self, now: float, *, diagnosis_follows: bool = True) -> None:
        """Stop sending steps, because the workers have failed.

        If `diagnosis_follows`, the caller will pass the cause to `on_failure`.
        """
        if self._up_since is not None:
            # An idle server generates no tokens, so reaching the ready state counts as progress.
            is_idle = not (self.scheduler.load or self.scheduler.inflight_steps)
            if is_idle or now - self._up_since > _STABLE_AFTER:
                self._restarts_without_progress = 0
        self._up_since, self._awaits_diagnosis = None, diagnosis_follows

    def expected_incident(self, cause: Cause) -> str | None:
        """If a trial has only repeated the failure that is being isolated, return its incident."""
        is_repeat = self._search and self._search.in_trial and cause.signature == self._signature
        return self._incident_id if is_repeat and not cause.outside else None

    def on_failure(self, cause: Cause, incident_id: str, now: float) -> bool:
        """Preempt every request, and return whether another restart is worth trying."""
        spans = [span for inflight in self.scheduler.inflight_steps for span in inflight.spans]
        ends: dict[Request, int] = {}
        for span in spans:  # after a preemption, a request's later span may end earlier
            request = span.placement.request
            ends[request] = max(ends.get(request, 0), span.reach)
        sizes = [inflight.size for inflight in self.scheduler.inflight_steps]
        for request in self.scheduler.running:
            if request.output_len:
                self._records.ensure(request.id).rebuild_to = len(request.tokens)
        self.scheduler.reset()
        is_cache_lost = cause.signature in (UNREACHABLE, DAMAGED_WEIGHTS)
        self._resume_deadline = now if is_cache_lost else now + _RESUME_WAIT
        self._awaits_diagnosis = False
        if not self._search:
            self._incident_id, self._signature = incident_id, cause.signature
        if cause.signature == DAMAGED_WEIGHTS:
            self._on_damaged_weights(now)
        elif ends and not cause.outside:
            size = StepSize(max(s.tokens for s in sizes), max(s.seqs for s in sizes))
            self._handle_suspects(ends, size, cause.out_of_memory, now)
        elif self._search:
            self._search.on_round_interrupted(now)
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
        if self._search and self._search.is_overdue(now):
            suspects = self._search.suspects
            self._end_search(IsolationResult(), now)
            message = "Workers kept failing on a step of this request, and the cause was not found"
            self._fail(suspects, self._error(UnavailableError, f"{message} in time. Try again."))
            self.pump(now)

    def pump(self, now: float) -> None:
        """Schedule and send steps until `depth` are in flight, or nothing can advance."""
        scheduler = self.scheduler
        while self._refused:
            self._refuse(*self._refused.popitem())
        if self._up_since is None:
            return
        self._request_masks()  # first, since the workers may be waiting for them
        while self._search and self._search.is_round_over:
            if scheduler.inflight_steps:
                return  # these steps still belong to the round, and may yet fail
            self._search.on_round_passed(now)
            self._after_round(now)
        if not self._search:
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

    def _handle_suspects(
        self, ends: dict[Request, int], size: StepSize, out_of_memory: bool, now: float
    ) -> None:
        """Handle a failure that a request may have caused. `ends` has each span's end."""
        if self._search:
            self._search.on_round_failed(self._mark_suspects(ends), size, now)
            self._after_round(now)
            return
        if self._refuse_blocked(ends, now):
            return  # another replica has isolated the cause since that request arrived
        retried = [each for each in ends if self._blocklist.is_suspected(each, now)]
        repeated = retried or any(self._records.peek(each.id).failed_at for each in ends)
        for request in ends:
            if request.id not in self.scheduler:
                self._blocklist.suspect(request, now)
        is_indivisible = self.scheduler.limits.whole_prompts and size.seqs == 1
        can_shrink = size.tokens > SMALL_STEP and not is_indivisible
        if out_of_memory and (can_shrink or not repeated):
            self._mark_suspects(ends)
            if limit := self._shrink_steps(size, now):
                log.warning("No request is blamed. %s", limit)
            if can_shrink:  # halving is progress, and it stops at SMALL_STEP
                self._restarts_without_progress = 0
            return
        for request in retried:  # a client that gives up before the failure is detected
            if request.id not in self.scheduler and not request.is_finished:
                self.scheduler.add(request)
                self._records.ensure(request.id).abandoned = True
        if (suspects := self._mark_suspects(ends)) and repeated:
            self._begin_search(suspects, size, now)

    def _on_damaged_weights(self, now: float) -> None:
        """Forget all that was computed with them. They also explain any recent failure."""
        self.scheduler.reset_prefix_cache()
        self._records.clear_suspicion()
        if self._search:
            self._end_search(
                IsolationResult(), now, "No request is blamed: the weights had changed."
            )

    def _mark_suspects(self, ends: dict[Request, int]) -> dict[str, int]:
        """Record the failure for the requests that are still here, and return their spans' ends."""
        alive = {each.id: end for each, end in ends.items() if each.id in self.scheduler}
        self._records.mark_suspects(alive, alone=len(ends) == 1)
        return alive

    def _begin_search(self, suspects: dict[str, int], size: StepSize, now: float) -> None:
        message = "Incident %s repeats a failure. Searching %s for the cause."
        log.warning(message, self._incident_id, counted(len(suspects), "request"))
        if len(suspects) == 1:  # its first trial cannot narrow the search, and is not counted
            self._restarts_without_progress -= 1
        self._search = SearchRunner(
            self.scheduler,
            self._records,
            suspects,
            failed_size=size,
            vocab_size=self._vocab_size,
            deadline=now + self._config.blame_timeout,
        )
        self._after_round(now)

    def _after_round(self, now: float) -> None:
        """Count a drop in the number of suspects as progress, and act on a search's result."""
        assert self._search
        count = len(self._search.suspects)
        if count < self._fewest_suspects < math.inf:
            self._restarts_without_progress = 0
        self._fewest_suspects = min(count, self._fewest_suspects)
        if result := self._search.result:
            self._end_search(result, now)

    def _end_search(
        self, result: IsolationResult, now: float, conclusion: str = "The cause was not found."
    ) -> None:
        assert self._search
        search, self._search = self._search, None
        # If a suspect has finished, its trials may have passed only for that reason.
        ids = [id_ for id_ in search.suspects if self._records.peek(id_).isolate_at]
        remaining = [self.scheduler[id_] for id_ in ids]
        if result.faulty and remaining:
            conclusion = f"Request {result.faulty!r} fails alone. Its content is now refused."
            self._throttle = Throttle(self._throttle.full)
            self._blocklist.block(remaining[0], self._incident_id, now)
            message = "This request makes the worker fail, and was removed."
            self._fail([result.faulty], self._error(EngineError, message))
        elif result.pair:
            first, second = result.pair
            conclusion = f"Requests {first!r} and {second!r} fail only together, and now run apart."
            for request in remaining:
                request.apart_from |= {first, second} - {request.id}
        elif result.too_large and remaining:
            conclusion = f"No request is blamed. {self._shrink_steps(search.failed_size, now)}"
        if result.passed_fresh and remaining:
            self.scheduler.discard_prefix(remaining[0])
        search.close()
        self._refuse_blocked(self.scheduler.requests, now)
        by_request = bool(result.faulty or result.pair)
        self._io.conclude(self._incident_id, conclusion.strip(), by_request=by_request)

    def _shrink_steps(self, failed: StepSize, now: float) -> str:
        """Halve the limit on steps. Returns a sentence for the log, if the limit has changed."""
        before, size = self.scheduler.step_size, self._throttle.halve(failed, now)
        self.scheduler.step_size = size
        if size == before:
            return ""
        for record in self._records.values():
            record.failures_alone = 0  # the step size may have caused those failures
        tokens, requests = counted(size.tokens, "token"), counted(size.seqs, "request")
        return f"For now, a step has at most {tokens} of {requests}."

    def _refuse_blocked(self, requests: Iterable[Request], now: float) -> bool:
        """Fail those of `requests` whose content is blocked, and return whether there were any."""
        blocked = [(each.id, id_) for each in requests if (id_ := self._blocklist.check(each, now))]
        for request_id, incident_id in blocked:
            self._refuse(request_id, incident_id)
        return bool(blocked)

    def _refuse(self, request_id: str, incident_id: str) -> None:
        message = "A request with this content made the worker fail, so it is refused."
        self._fail([request_id], EngineError(f"{message} See incident {incident_id}.", incident_id))

    def _error(self, kind: type[EngineError], message: str) -> EngineError:
        return kind(f"{message} See incident {self._incident_id}.", self._incident_id)

    def _fail(self, request_ids: Iterable[str], error: EngineError) -> None:
        for request_id in request_ids:
            if request_id in self.scheduler:
                has_client = not self._records.peek(request_id).abandoned
                self._remove(request_id)
                if has_client:
                    self._io.emit(EngineOutput(request_id=request_id, error=error))

    def _remove(self, request_id: str) -> None:
        self.scheduler.abort(request_id)
        self._records.pop(request_id, None)
        self._refused.pop(request_id, None)
