"""Spreads a burst of work over turns of the event loop, so that probes and streams go on."""

import asyncio
import re
from collections import deque
from collections.abc import Callable

_JOBS_PER_TURN = 2  # over a millisecond each, with all that follows; a probe takes four turns
_PROBE = re.compile(rb"[A-Z]{3,4} \S{0,200}/(health|ready|ping|metrics) ")


def is_probe(first_bytes: bytes) -> bool:
    """Whether a request need not wait for its turn."""
    return bool(_PROBE.match(first_bytes))


class Pacer:
    """Runs jobs in order: at once, unless this turn has had its share."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[Callable[[], object]] = deque()
        self._begun = 0  # in this turn

    def run(self, job: Callable[[], object]) -> None:
        if self._begun == _JOBS_PER_TURN:
            self._waiting.append(job)
            return
        if not self._begun:
            self._loop.call_soon(self._next_turn)
        self._begun += 1
        job()

    def _next_turn(self) -> None:
        self._begun = 0
        while self._waiting and self._begun < _JOBS_PER_TURN:
            self.run(self._waiting.popleft())
