"""What the supervisor remembers about each request that a failure has affected."""

from collections.abc import Iterable
from dataclasses import dataclass

from llmkit.engine.scheduler.placement import Span


@dataclass(slots=True)
class RecoveryRecord:
    """One request's recovery state. A position of 0 means that the field does not apply."""

    # When the request arrived, if that was during a recovery and it has not run yet.
    queued_at: float | None = None
    # The position up to which its KV cache must be rebuilt after a restart.
    rebuild_to: int = 0
    # Its length when it last produced non-finite logits, and the id of that incident.
    non_finite: tuple[int, str] | None = None

    # The end of its span in a failed step. The request is a suspect until it advances that far.
    # This outlasts later failures of other requests, because requests may take turns to fail.
    failed_at: int = 0
    failures_alone: int = 0  # failures on this replica in which no other request was in flight
    adopted: bool = False  # it was already a suspect when it came from another replica

    # While it is part of an isolation search: the furthest position at which it has failed.
    isolate_at: int = 0
    # The position that it must reach for the current trial of that search to pass.
    trial_goal: int = 0
    abandoned: bool = False  # its client has left, and it runs only so that the search can end

    def advance(self, end: int) -> None:
        """Note that a step has computed the request up to position `end` without failing."""
        self.queued_at = None
        if end >= self.rebuild_to:
            self.rebuild_to = 0
        if end >= self.trial_goal:
            self.trial_goal = 0
        if end >= self.failed_at:
            self.failed_at, self.failures_alone, self.adopted = 0, 0, False


_EMPTY = RecoveryRecord()


class RecoveryRecords(dict[str, RecoveryRecord]):
    """Records by request id. Empty records are deleted, so a healthy engine has none."""

    def peek(self, request_id: str) -> RecoveryRecord:
        """Return the request's record for reading only, or an empty one if it has none."""
        return self.get(request_id, _EMPTY)

    def ensure(self, request_id: str) -> RecoveryRecord:
        """Return the request's record for writing, and create it if it has none."""
        return self.setdefault(request_id, RecoveryRecord())

    def advance(self, spans: Iterable[Span]) -> None:
        """Note that a step has computed these spans without failing."""
        for span in spans:
            request_id = span.placement.request.id
            if record := self.get(request_id):
                record.advance(span.start + span.length)
                self._delete_if_empty(request_id)

    def mark_suspects(self, failed_at: dict[str, int], *, alone: bool) -> None:
        """Note that a step has failed, in which the requests' spans ended at these positions."""
        for request_id, end in failed_at.items():
            record = self.ensure(request_id)
            record.failed_at = max(end, record.isolate_at)
            record.failures_alone += alone

    def clear_suspicion(self) -> None:
        for request_id, record in list(self.items()):
            record.failed_at, record.failures_alone, record.adopted = 0, 0, False
            self._delete_if_empty(request_id)

    def end_queueing(self) -> None:
        """The recovery is over, so the requests that arrived during it can no longer time out."""
        for request_id in [id_ for id_, record in self.items() if record.queued_at is not None]:
            self[request_id].queued_at = None
            self._delete_if_empty(request_id)

    def begin_trial(self, goals: dict[str, int]) -> None:
        """Replace the goals of the previous isolation trial."""
        for record in self.values():
            record.trial_goal = 0
        for request_id, goal in goals.items():
            self.ensure(request_id).trial_goal = goal

    def end_isolation(self) -> None:
        for request_id, record in list(self.items()):
            record.isolate_at = record.trial_goal = 0
            self._delete_if_empty(request_id)

    def _delete_if_empty(self, request_id: str) -> None:
        if self[request_id] == _EMPTY:
            del self[request_id]
