"""Handles a step whose logits were non-finite or had diverged, which needs no restart."""

from llmkit.engine.recovery.records import RecoveryRecords
from llmkit.engine.recovery.supervisor_io import SupervisorIO
from llmkit.engine.scheduler.results import CommitResult, InflightStep
from llmkit.errors import EngineError


def record_bad_logits(
    inflight: InflightStep, committed: CommitResult, records: RecoveryRecords, io: SupervisorIO
) -> list[tuple[str, EngineError]]:
    """Record the incident, and return the requests that are non-finite twice at the same length.

    The scheduler has already queued each request for a retry without the prefix cache.
    """
    if committed.diverged:
        io.record("diverged", inflight, committed.diverged)
    first_time, failed = [], []
    for request in committed.non_finite:
        length, incident_id = records.peek(request.id).non_finite or (-1, "")
        if length != len(request.tokens):
            first_time.append(request)
            continue
        message = f"The model computed non-finite values for this request (incident {incident_id})."
        failed.append((request.id, EngineError(message, incident_id)))
    if first_time:
        incident_id = io.record("non-finite", inflight, first_time)
        for request in first_time:
            records.ensure(request.id).non_finite = len(request.tokens), incident_id
    return failed
