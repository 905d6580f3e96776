"""Runs the trials of an isolation search on a scheduler, and the other requests between them.

The search proceeds in rounds. A round is either one trial, or a turn in which the requests that
are not suspects generate a few tokens. No step of one round is in flight during the next, so a
failure always belongs to one round.
"""

from collections.abc import Mapping

from llmkit.engine.limits import StepSize
from llmkit.engine.recovery.isolation import (
    ControlTrial,
    IsolationResult,
    IsolationSearch,
    SubsetTrial,
)
from llmkit.engine.recovery.records import RecoveryRecords
from llmkit.engine.request import Request, TokenParams
from llmkit.engine.scheduler.scheduler import Scheduler
from llmkit.engine.step import Step

CONTROL_ID = "llmkit control"
_DECODE_STEPS_PER_TURN = 8
_DECODE_STEPS_PER_SHORT_TURN = 2  # while there are several suspects, since the innocent ones wait


class SearchRunner:
    """One search in progress. The supervisor reports how each round ends, until it has a result."""

    def __init__(
        self,
        scheduler: Scheduler,
        records: RecoveryRecords,
        failed_at: Mapping[str, int],
        *,
        failed_size: StepSize,
        vocab_size: int,
        deadline: float,
    ) -> None:
        """`failed_at` has the end of each suspect's span in the failed step."""
        self.failed_size = failed_size  # of the last failed step that had suspects in it
        self._most_tokens = failed_size.tokens  # of any such step, since a later one may be a fluke
        self._scheduler, self._records = scheduler, records
        self._vocab_size, self._deadline = vocab_size, deadline
        for request_id, end in failed_at.items():
            records.ensure(request_id).isolate_at = end
        # Streams that were decoding without trouble are seldom at fault, and should not wait.
        prefilling = {each for each in failed_at if not scheduler[each].output_len}
        self._search = IsolationSearch(
            list(failed_at), prefilling, lambda request_id: records.peek(request_id).failures_alone
        )
        self._others: set[str] = set()  # the requests whose turn it is; empty during a trial
        self._others_may_run = True
        self._turn_began, self._decode_steps = 0.0, 0
        self._begin_trial()

    @property
    def suspects(self) -> list[str]:
        return self._search.suspects

    @property
    def result(self) -> IsolationResult | None:
        return self._search.next if isinstance(self._search.next, IsolationResult) else None

    @property
    def in_trial(self) -> bool:
        return not self._others

    @property
    def is_round_over(self) -> bool:
        """Whether the round needs no more steps. Those in flight may still fail."""
        if self.in_trial:
            return not any(record.trial_goal for record in self._records.values())
        remain = any(request_id in self._scheduler for request_id in self._others)
        steps = _DECODE_STEPS_PER_SHORT_TURN if len(self.suspects) > 1 else _DECODE_STEPS_PER_TURN
        return not remain or self._decode_steps >= steps

    def is_overdue(self, now: float) -> bool:
        return self.in_trial and now >= self._deadline

    def has_suspect_like(self, request: Request) -> bool:
        """Whether a suspect has the request's content, so that it must await the result."""
        return request.content_hash in self._suspect_contents()

    def note_step(self, step: Step) -> None:
        """Count a finished step that only decoded, which shows that the prefills are done."""
        self._decode_steps += bool(step.samples.all() and not step.token_counts.any())

    def on_round_passed(self, now: float) -> None:
        if self.in_trial:
            self._report(now, failed=False)
        else:
            self._end_turn(now)

    def on_round_failed(self, failed_at: Mapping[str, int], size: StepSize, now: float) -> None:
        """Handle a failure that one of the requests in `failed_at` may have caused."""
        if not self.in_trial:
            # There is a second cause. The next search will find it, and until then the others wait.
            self._others_may_run = False
            self._end_turn(now)
            return
        if not isinstance(self._search.next, ControlTrial):
            self.failed_size = size
            self._most_tokens = max(self._most_tokens, size.tokens)
        for request_id in failed_at:
            record = self._records[request_id]
            record.isolate_at = record.failed_at
        self._report(now, failed=True)

    def on_round_interrupted(self, now: float) -> None:
        """Handle a failure that says nothing about the requests, such as a kill from outside."""
        if self.in_trial:
            self._begin_trial()
        else:
            self._end_turn(now)

    def close(self) -> None:
        """Let every request run again."""
        self._remove_unneeded(keep=set())
        self._records.end_isolation()
        self._scheduler.restrict(None)

    def _report(self, now: float, *, failed: bool) -> None:
        self._search.report(failed=failed)
        if self.result:
            return
        self._remove_unneeded(keep=set(self.suspects))
        if self._others_may_run:
            contents = self._suspect_contents()
            requests = self._scheduler.requests
            self._others = {each.id for each in requests if each.content_hash not in contents}
        if self._others:
            self._turn_began, self._decode_steps = now, 0
            self._scheduler.restrict(self._others)
        else:
            self._begin_trial()

    def _end_turn(self, now: float) -> None:
        self._deadline += now - self._turn_began  # the timeout limits only the trials
        self._others = set()
        self._begin_trial()

    def _begin_trial(self) -> None:
        self._remove_unneeded(keep=set(self.suspects))
        trial = self._search.next
        assert not isinstance(trial, IsolationResult)
        if isinstance(trial, ControlTrial):
            self._scheduler.add(control := self._control_for(trial))
            self._scheduler.checks_weights |= not trial.full_size
            goals = {control.id: control.prompt_len}
        else:
            # A suspect that has finished since the failure has no record, and is left out.
            ends = {id_: self._records.peek(id_).isolate_at for id_ in trial.request_ids}
            goals = {id_: end for id_, end in ends.items() if end}
        self._records.begin_trial(goals)
        self._scheduler.restrict(set(goals), full_steps=True)
        for request_id in goals:
            if isinstance(trial, SubsetTrial) and trial.fresh:
                self._scheduler.recompute(request_id)
            elif not self._records.peek(request_id).failed_at:  # it is past its failed span
                self._scheduler.rewind(request_id)

    def _control_for(self, trial: ControlTrial) -> Request:
        """Build a request from a token that the suspect lacks. If it fails, neither is at fault."""
        requests = self._scheduler.requests
        used = {token for each in requests if each.id == trial.suspect for token in each.tokens}
        token = next((token for token in range(self._vocab_size) if token not in used), 0)
        longest = self._scheduler.limits.max_model_len - 1
        length = min(self._most_tokens, longest) if trial.full_size else 1
        control = Request(CONTROL_ID, [token] * length, TokenParams(max_tokens=1))
        control.avoid_cache = True
        return control

    def _remove_unneeded(self, keep: set[str]) -> None:
        """Remove the control request, and the requests that were kept only as suspects."""
        abandoned = {id_ for id_, record in self._records.items() if record.abandoned}
        for request_id in (abandoned - keep) | {CONTROL_ID}:
            self._scheduler.abort(request_id)
            self._records.pop(request_id, None)

    def _suspect_contents(self) -> set[bytes]:
        suspects = set(self.suspects)
        return {each.content_hash for each in self._scheduler.requests if each.id in suspects}
