"""Reads the ranks' reports, and separates the cause of a failure from secondary errors."""

import re
from collections.abc import Sequence

from llmkit.engine.messages import Failure
from llmkit.engine.recovery.incident import UNREACHABLE, Cause, Kind, RankReport
from llmkit.errors import ConfigError, LLMKitError, ModelError

# These signals come from outside the process, never from its own bugs.
_OUTSIDE_SIGNALS = ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")
_MAX_MESSAGE_LEN = 300
_TRACEBACK_HEADING = "Traceback (most recent call last):"
_ABORT_REASON = re.compile(r"what\(\):|CUDA error:|NCCL error|Assertion .* failed|LLVM ERROR")
# How a failing device or link reaches Python. The warm-up raises EngineError for a wrong result.
_DEVICE_ERROR = re.compile(
    r"(AcceleratorError|Dist\w*Error|EngineError|DamagedWeightsError):"
    r"|RuntimeError:.*(CUDA|CUBLAS|CUDNN|cuDNN|NCCL)"
)


def diagnose(reports: Sequence[RankReport], waited: float | None = None) -> Cause:
    """Return the cause of a failure.

    `reports` are in the order in which the ranks failed. For a hang, `waited` is its length.
    """
    if cut_off := [report for report in reports if report.exit and report.exit.unreachable]:
        return _unreachable(cut_off)
    failed = [report for report in reports if report.exit or report.failure]
    if not failed:
        return _hang(reports, waited) if waited else _disconnected(reports[0])
    # When one rank crashes, the others fail in their next collective. Report the one that crashed.
    first = min(failed, key=lambda report: bool(report.failure and report.in_collective))
    return _exception(first) if first.failure else _exit(first)


def _exception(report: RankReport) -> Cause:
    assert report.failure
    failure = report.failure
    message = " ".join(failure.message.split())[:_MAX_MESSAGE_LEN]
    if failure.in_host:
        what = f"the host raised {failure.error} on a reply from rank {report.rank}"
    else:
        what = f"rank {report.rank} raised {failure.error} ({report.phase})"
    return Cause(
        kind="crash",
        rank=report.rank,
        text=f"{what}: {message}",
        signature=failure.error,
        out_of_memory=failure.out_of_memory,
    )


def _exit(report: RankReport) -> Cause:
    assert report.exit
    code, signal, oom = report.exit.code, report.exit.signal, report.exit.by_oom_killer
    outside = signal in _OUTSIDE_SIGNALS and not oom
    if oom:
        what = "was killed by the kernel for lack of memory"
    elif outside:
        what = f"was killed from outside by {signal}"
    else:
        what = f"died of {signal}" if signal else f"exited with status {code}"
    reason = "" if outside or oom else _reason_in(report.stderr, exited=bool(code))
    return Cause(
        kind="crash",
        rank=report.rank,
        text=f"rank {report.rank} {what} ({report.phase}){reason and ': ' + reason}",
        signature="OOM killer" if oom else signal or f"exit {code}",
        outside=outside,
        out_of_memory=oom,
    )


def _reason_in(stderr: str, *, exited: bool) -> str:
    """The line that says why a process ended. A signal leaves one only if native code aborted."""
    lines = stderr.strip().splitlines()
    reasons = lines if exited else [line for line in lines if _ABORT_REASON.search(line)]
    return reasons[-1].strip()[:_MAX_MESSAGE_LEN] if reasons else ""


def _unreachable(reports: Sequence[RankReport]) -> Cause:
    """A lost node is the cause. Whether other ranks raised, aborted or waited is secondary."""
    first = reports[0]
    assert first.exit
    others = "".join(f", nor can rank {r.rank} on {r.host}" for r in reports[1:])
    text = f"rank {first.rank} on {first.host} cannot be reached{others}: {first.exit.unreachable}"
    return Cause(kind="crash", rank=first.rank, text=text, signature=UNREACHABLE, outside=True)


def _disconnected(report: RankReport) -> Cause:
    """The rank's socket closed but it has not exited, as when it is stuck in a driver."""
    text = f"rank {report.rank} broke its connection, and has not exited ({report.phase})"
    return Cause(kind="crash", rank=report.rank, text=text, signature="lost")


def _hang(reports: Sequence[RankReport], waited: float) -> Cause:
    stall = f"no progress for {waited:g} s"
    if stopped := [report for report in reports if report.stopped]:
        first = stopped[0]
        others = "".join(f", and so is rank {report.rank}" for report in stopped[1:])
        text = f"rank {first.rank} is stopped ({first.phase}){others}: {stall}"
        return Cause(kind="hang", rank=first.rank, text=text, signature="stopped", outside=True)

    late = _furthest_behind(reports)
    if len(late) != 1:
        phases = ", ".join(f"rank {report.rank}: {report.phase}" for report in reports)
        text = f"{stall}, and the ranks cannot be told apart ({phases})"
        return Cause(kind="hang", rank=None, text=text, signature="hang")
    waiting = ", and the others wait for it" if len(reports) > 1 else ""
    text = f"rank {late[0].rank} hangs ({late[0].phase}){waiting}: {stall}"
    return Cause(kind="hang", rank=late[0].rank, text=text, signature="hang")


def _furthest_behind(reports: Sequence[RankReport]) -> list[RankReport]:
    """Return the ranks that are furthest behind.

    Of two ranks with the same count of collectives, one that is still inside the last is behind.
    """
    busy = [report for report in reports if not report.finished]
    # A stage that waits for another stage is not at fault: it is done, or has no input yet.
    busy = [report for report in busy if not report.between_stages] or busy
    places = [(report.collectives, not report.in_collective) for report in busy]
    return [report for report, place in zip(busy, places, strict=True) if place == min(places)]


def bad_logits(kind: Kind, request_ids: Sequence[str], ranks: int) -> Cause:
    """Describe non-finite or diverged logits as a cause."""
    what = "non-finite values" if kind == "non-finite" else "logits unlike the recorded ones"
    more = f" and {len(request_ids) - 1} more" if len(request_ids) > 1 else ""
    text = f"the model gave {what} for request {request_ids[0]!r}{more}"
    # Every rank sees the sum over all ranks, so a bad value does not show which rank made it.
    return Cause(kind=kind, rank=0 if ranks == 1 else None, text=text, signature=kind)


def software_traceback(cause: Cause, reports: Sequence[RankReport]) -> str | None:
    """The traceback of a failure that Python code caused, or None if a device may be at fault."""
    report = next((each for each in reports if each.rank == cause.rank), None)
    if not report or cause.kind != "crash" or cause.outside or cause.out_of_memory:
        return None
    if report.failure:
        failure = report.failure
        return None if _is_device_error(report, failure) else failure.traceback.rstrip()
    # An exception from before the worker could report one, such as an ImportError.
    _, heading, frames = report.stderr.rpartition(_TRACEBACK_HEADING)
    exited = report.exit and report.exit.code == 1
    return (heading + frames).rstrip() if heading and exited else None


def _is_device_error(report: RankReport, failure: Failure) -> bool:
    if failure.in_host:
        return False
    link_failed = report.in_collective and failure.error == "RuntimeError"
    return link_failed or bool(_DEVICE_ERROR.match(f"{failure.error}: {failure.message}"))


def start_error(reports: Sequence[RankReport]) -> LLMKitError | None:
    """Return the error of a rank that rejected the options or the model. It is no incident."""
    for report in reports:
        for kind in (ConfigError, ModelError):
            if report.failure and report.failure.error == kind.__name__:
                return kind(report.failure.message)
    return None
