"""A pool of daemon threads for blocking calls.

`ThreadPoolExecutor` is not used, because it joins its threads at exit even if they are stuck, and
it refuses work that an exit handler submits.
"""

import asyncio
import contextlib
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

Outcome = asyncio.Future[Exception | None]  # the exception that the work raised, if any


class Abandoned(Exception):
    """Nobody waits for this work any more."""


@dataclass(eq=False)
class _Job:
    work: Callable[[], object] | None
    outcome: Outcome
    limit: float | None
    started: float | None = None
    has_ended: bool = False
    timer: asyncio.TimerHandle | None = None


class IOThreadPool:
    """Starts work in the order of submission. Call its methods only from the event loop."""

    def __init__(self, name: str, size: int) -> None:
        self._loop = asyncio.get_running_loop()
        self._size = size
        self._queue: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._jobs: dict[Outcome, _Job] = {}
        for _ in range(size):
            threading.Thread(target=self._serve, name=name, daemon=True).start()

    def submit(self, work: Callable[[], object], limit: float | None) -> Outcome:
        """Queue `work`, and return a future for its outcome.

        If it runs for `limit` seconds, not counting its time in the queue, the outcome is a
        `TimeoutError`.
        """
        job = _Job(work, self._loop.create_future(), limit)
        self._jobs[job.outcome] = job
        self._queue.put(job)
        self._watch(job)
        return job.outcome

    def withdraw(self, outcome: Outcome) -> bool:
        """Drop the work if it has not started, and return whether it was dropped."""
        job = self._jobs.get(outcome)
        if job is None or job.started is not None:
            return False
        self._finish(job, Abandoned())
        return True

    def abandon(self) -> None:
        """End the outcome of every job with `Abandoned`. Running work is not interrupted."""
        for job in list(self._jobs.values()):
            self._finish(job, Abandoned())

    def close(self, last_work: Callable[[], object] | None = None) -> None:
        """Abandon all jobs, queue `last_work`, and let the threads exit without joining them."""
        self.abandon()
        if last_work:
            self.submit(last_work, None)
        for _ in range(self._size):
            self._queue.put(None)

    def _watch(self, job: _Job) -> None:
        if job.limit is None or job.has_ended:
            return
        left = job.limit - (0 if job.started is None else time.monotonic() - job.started)
        if left > 0:
            job.timer = self._loop.call_later(max(left, 0.001), self._watch, job)
        else:
            self._finish(job, TimeoutError(f"no answer in {job.limit:g} s"))

    def _finish(self, job: _Job, error: Exception | None) -> None:
        job.work = None  # frees its payloads, even if it is queued behind a stuck thread
        if job.timer:
            job.timer.cancel()
        if self._jobs.pop(job.outcome, None) and not job.outcome.done():
            job.outcome.set_result(error)

    def _serve(self) -> None:
        while job := self._queue.get():
            self._perform(job)

    def _perform(self, job: _Job) -> None:
        job.started = time.monotonic()
        failure = None
        try:
            if work := job.work:
                work()
        except Exception as error:
            failure = error.with_traceback(None)  # the frames would keep payloads alive
        job.has_ended = True
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._finish, job, failure)
