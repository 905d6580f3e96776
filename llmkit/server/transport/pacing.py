"""Spreads a burst of work over turns of the event loop, so that probes and streams go on."""

import asyncio
import re
from collections import deque
from collections.abc import Callable

_JOBS_PER_TURN = 2  # each leads to over a millisecond of work, and a probe takes four turns
_PROBE = re.compile(rb"[A-Z]{3,4} \S{0,200}/(health|ready|ping|metrics) ")


def is_probe(first_bytes: bytes) -> bool:
    """Whether these bytes begin a health or metrics request, which is never delayed."""
    return bool(_PROBE.match(first_bytes))


class Pacer:
    """Runs jobs in order, and only a few in each turn of the event loop."""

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
