"""Spare workers, which are started before they are needed.

Importing torch takes most of a worker's start-up time, so a spare replaces a failed worker much
sooner than a new process could.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from llmkit.engine.executors.interface import Worker
from llmkit.util.progress_board import Phase

W = TypeVar("W", bound=Worker)

_POLL = 0.05
_IMPORT_POLLS = 6000


class SpareWorker(Generic[W]):
    """Holds the worker that one rank will use next, and replaces it if it dies meanwhile."""

    def __init__(self, start_worker: Callable[[], Awaitable[W]]) -> None:
        self._start_worker = start_worker
        self._worker: W | None = None
        self._starting: asyncio.Task[None] | None = None

    async def get(self) -> W:
        """Return the spare worker, and first start one if there is no healthy one.

        The start continues if the caller is cancelled, so that no worker is left without an owner.
        """
        if not (self._worker and self._worker.is_healthy()):
            self._replace()
        while self._starting:
            await asyncio.shield(self._starting)
        assert self._worker
        return self._worker

    async def take(self) -> W:
        """Like `get`, but the caller owns the worker from now on."""
        worker = await self.get()
        self._worker = None
        return worker

    def close(self) -> W | None:
        """Kill the spare worker, if there is one, and return it."""
        if self._starting:
            self._starting.cancel()
        return self._discard()

    def _discard(self) -> W | None:
        worker, self._worker = self._worker, None
        if worker:
            worker.discard()
        return worker

    def _replace(self) -> None:
        self._discard()
        if not self._starting:
            self._starting = asyncio.create_task(self._start())
            # The exception is ignored here, because the next caller that needs a worker gets the
            # same error.
            self._starting.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def _start(self) -> None:
        try:
            self._worker = worker = await self._start_worker()
        finally:
            self._starting = None
        worker.exited.add_done_callback(lambda _: self._on_exit(worker))

    def _on_exit(self, worker: W) -> None:
        # A spare that died during its imports is not replaced, since the next would die there too.
        if worker is self._worker and worker.progress().phase == Phase.IDLE:
            self._replace()


async def prepare_spares(spares: Sequence[SpareWorker[W]]) -> None:
    """Start the spare workers, and wait until they have finished their imports."""
    workers = await asyncio.gather(*(spare.get() for spare in spares))
    for _ in range(_IMPORT_POLLS):
        if not any(w.progress().phase == Phase.STARTING and w.is_healthy() for w in workers):
            return
        await asyncio.sleep(_POLL)
