"""A replica's next group of workers, which is started and warmed up before it is needed."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from llmkit.engine.executors.group import WorkerGroup, WorkersFailed
from llmkit.engine.executors.interface import Executor
from llmkit.engine.launcher import StartTimes, WorkerLauncher
from llmkit.engine.recovery.incident import DAMAGED_WEIGHTS
from llmkit.errors import LLMKitError

log = logging.getLogger(__name__)

_ATTEMPTS = 3  # starts in a row that may fail, before it waits for the next restart
_RETRY_WAIT = 0.25


class StartingGroup(NamedTuple):
    """A group of workers, and the task that brings it up."""

    group: WorkerGroup
    ready: asyncio.Task[StartTimes]

    @property
    def is_ready(self) -> bool:
        return self.ready.done() and not self.group.failed.done() and not self.ready.exception()

    async def stop(self) -> list[int]:
        """Like `WorkerGroup.stop`."""
        self.ready.cancel()
        await asyncio.gather(self.ready, return_exceptions=True)
        return await self.group.stop()


class Standby:
    """Holds the standby group, and replaces it if it fails. Its failure is no incident."""

    def __init__(
        self,
        executor: Executor,
        launcher: WorkerLauncher,
        on_poll: Callable[[], None],
        on_damaged_weights: Callable[[], Awaitable[None]],
    ) -> None:
        self.next: StartingGroup | None = None
        self._executor, self._launcher = executor, launcher
        self._on_poll, self._on_damaged_weights = on_poll, on_damaged_weights
        self._maintaining: asyncio.Task[None] | None = None
        self._settled = asyncio.Event()

    async def start(self) -> None:
        """Start a standby, and return once it is ready or has failed."""
        self._settled.clear()
        self._maintaining = asyncio.create_task(self._maintain())
        self._maintaining.add_done_callback(lambda _: self._settled.set())
        await self._settled.wait()

    async def take(self) -> StartingGroup | None:
        """Return the standby, which may still be starting, unless it cannot take over."""
        if maintaining := self._maintaining:
            self._maintaining = None
            maintaining.cancel()
            await asyncio.wait([maintaining])
        if self.next and not self.next.group.is_healthy():
            await self._stop_next()
        taken, self.next = self.next, None
        if taken:
            for worker in taken.group.workers:
                worker.reset_oom_baseline()
        return taken

    async def discard(self) -> None:
        if taken := await self.take():
            await taken.stop()

    async def _maintain(self) -> None:
        failures = 0
        while failures < _ATTEMPTS:
            try:
                await self._start_next()
                failures = 0
                self._settled.set()
                assert self.next
                await self.next.group.unless_failed(asyncio.Future())
            except WorkersFailed:
                assert self.next
                cause, _ = await self.next.group.diagnose_failure()
                problem = f"{cause.text.rstrip('.')}."
                if cause.signature == DAMAGED_WEIGHTS:
                    await self._on_damaged_weights()  # the running workers map the same ones
                    failures = _ATTEMPTS
            except (LLMKitError, OSError) as error:
                problem = str(error)
            await self._stop_next()
            self._settled.set()
            failures += 1
            await asyncio.sleep(_RETRY_WAIT)
        log.warning("There is no standby, so a restart will be slower: %s", problem)

    async def _start_next(self) -> None:
        workers = await self._executor.launch_standby()
        group = WorkerGroup(workers, self._launcher.config.recovery, self._on_poll)
        self.next = StartingGroup(group, asyncio.create_task(self._launcher.bring_up(group, "map")))
        await asyncio.shield(self.next.ready)

    async def _stop_next(self) -> None:
        if self.next:
            await self.next.stop()
            self.next = None
