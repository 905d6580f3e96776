"""One generation of workers. They start together, and when one fails all are stopped."""

import asyncio
import contextlib
import functools
import itertools
import traceback
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from llmkit.checkpoint.lora.adapter import Adapter
from llmkit.config.engine import RecoveryConfig
from llmkit.engine.crops import Crop
from llmkit.engine.executors.interface import Worker
from llmkit.engine.executors.message_stream import MessageStream
from llmkit.engine.messages import Command, Failure, LoadAdapter, LoadCrops, Reply
from llmkit.engine.recovery.diagnosis import diagnose
from llmkit.engine.recovery.incident import Cause, RankReport
from llmkit.engine.recovery.watchdog import Watchdog
from llmkit.engine.step import Step
from llmkit.engine.wire import frame
from llmkit.util.progress_board import Phase

T = TypeVar("T")

# An error in a collective may be a secondary error, so the rank that caused it gets this long to
# show its own failure.
_ROOT_CAUSE_WAIT = 0.05
_EXIT_WAIT = 5.0  # for the exit status of a process that has closed its socket
_REAP_WAIT = 30.0


class WorkersFailed(Exception):
    """A worker has crashed, raised an error or hung. `diagnose_failure` finds the cause."""


class WorkerGroup:
    """Sends commands to the workers of one replica, and collects their replies.

    While it waits, it also watches every worker for an exit, an error or a lack of progress.
    """

    def __init__(
        self,
        workers: Sequence[Worker],
        config: RecoveryConfig,
        on_progress_check: Callable[[], None],
    ) -> None:
        self.workers = workers
        self.starting = True  # while true, the watchdog applies the timeout for loading
        self.waiting_for_host = False  # true while the workers await masks, which is not a hang
        self._loop = asyncio.get_running_loop()
        self._watchdog, self._on_progress_check = Watchdog(config), on_progress_check
        self._timer: asyncio.TimerHandle | None = None
        self._streams = [
            MessageStream(
                Reply,
                functools.partial(self._on_reply, rank),
                functools.partial(self._on_host_error, rank),
            )
            for rank in range(len(workers))
        ]
        self._replies: list[deque[Reply]] = [deque() for _ in workers]
        self._reply_callbacks: deque[Callable[[list[Any]], None]] = deque()
        self._non_reply_waits = 0
        self._adapters: dict[int, str] = {}  # the digest of what each slot holds
        self._crops: set[int] = set()  # the keys of those that the workers hold
        self._failures: dict[int, Failure] = {}
        self._failed_ranks: dict[int, None] = {}  # in the order in which they failed
        self._hung_for: float | None = None
        self._abort_error: BaseException | None = None
        self.failed: asyncio.Future[None] = self._loop.create_future()

    async def connect(self) -> None:
        for rank, (worker, stream) in enumerate(zip(self.workers, self._streams, strict=True)):
            await stream.connect(worker.connection)
            for ended in (stream.closed, worker.exited):
                ended.add_done_callback(functools.partial(self._on_rank_failed, rank))

    def send(
        self, commands: Command | Sequence[Command], on_replies: Callable[[list[Any]], None]
    ) -> None:
        """Send one command to all ranks, or one to each. `on_replies` gets the ranks' replies."""
        if isinstance(commands, Sequence):
            for stream, command in zip(self._streams, commands, strict=True):
                stream.send(frame(command))
        else:
            self.broadcast(commands)
        self._reply_callbacks.append(on_replies)
        self._start_watchdog()

    def load_adapters(self, step: Step, by_span: Iterable[Adapter | None]) -> None:
        """Send the adapters that the workers lack for a step, which must be sent next."""
        if step.checks_weights:  # that check does not cover adapters, so they are sent again
            self._adapters.clear()
        for slot, adapter in zip(step.adapter_slots.tolist(), by_span, strict=True):
            if adapter and self._adapters.get(slot) != adapter.record.digest:
                self._adapters[slot] = adapter.record.digest
                self.broadcast(
                    LoadAdapter(slot=slot, modules=adapter.modules, size=len(adapter.data))
                )
                for stream in self._streams:
                    stream.send(adapter.data)

    def load_crops(self, crops: Mapping[int, Crop], cached: Collection[int] = ()) -> None:
        """Send those of a step's crops, by key, that the workers lack. The step must be sent next.

        To make room, the workers free all others that are not `cached`.
        """
        if new := {key: crop for key, crop in crops.items() if key not in self._crops}:
            freed = [key for key in self._crops if key not in crops and key not in cached]
            self._crops = self._crops.difference(freed).union(new)
            sizes = [(key, crop.height, crop.width) for key, crop in new.items()]
            self.broadcast(LoadCrops(crops=sizes, freed=freed))
            for stream, crop in itertools.product(self._streams, new.values()):
                stream.send(crop.pixels)

    @contextlib.contextmanager
    def watching_for_hangs(self) -> Iterator[None]:
        """Watch for hangs while the host waits for something other than a reply, such as a copy."""
        self._non_reply_waits += 1
        self._start_watchdog()
        try:
            yield
        finally:
            self._non_reply_waits -= 1
            if not self._reply_callbacks:
                self._watchdog.reset()

    def is_healthy(self) -> bool:
        return not self.failed.done() and all(worker.is_healthy() for worker in self.workers)

    def fail_rank(self, rank: int) -> None:
        """Fail the group, because the copy socket of `rank` has broken."""
        self._on_rank_failed(rank, None)

    def fail_with(self, error: BaseException) -> None:
        """Fail the group after an exception in a host task. Every wait then raises `error`."""
        self._abort_error = self._abort_error or error
        self._fail()

    def broadcast(self, command: Command) -> None:
        """Send all ranks a command, and expect no reply."""
        data = frame(command)
        for stream in self._streams:
            stream.send(data)

    async def ask(self, commands: Command | Sequence[Command]) -> list[Any]:
        """Like `send`, but wait for the ranks' replies and return them."""
        replies: asyncio.Future[list[Any]] = self._loop.create_future()
        self.send(commands, replies.set_result)
        return await self.unless_failed(asyncio.shield(replies))

    async def unless_failed(self, work: Awaitable[T]) -> T:
        """Await `work`. If the group fails first, cancel `work` and raise."""
        task = asyncio.ensure_future(work)
        try:
            either: list[asyncio.Future[Any]] = [task, self.failed]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if self.failed.done():
                raise self._abort_error or WorkersFailed
            return task.result()
        finally:
            task.cancel()

    async def diagnose_failure(self) -> tuple[Cause, list[RankReport]]:
        """Return the cause of a failure, and every rank's state, stacks and last output."""
        only_errors = self._failures and len(self._failures) == len(self._failed_ranks)
        if only_errors and len(self.workers) > 1:
            await asyncio.sleep(_ROOT_CAUSE_WAIT)
        exits = [self.workers[r].exited for r in self._failed_ranks if r not in self._failures]
        if exits:
            await asyncio.wait(exits, timeout=_EXIT_WAIT)
        stacks = await asyncio.gather(*(worker.stacks() for worker in self.workers))
        reports = [self.report(rank, stack) for rank, stack in enumerate(stacks)]
        order = self._failed_ranks | dict.fromkeys(range(len(reports)))
        return diagnose([reports[rank] for rank in order], self._hung_for), reports

    def report(self, rank: int, stack: str = "") -> RankReport:
        """Describe one rank for an incident. replay/dumps/scrub.py clears its private fields."""
        worker = self.workers[rank]
        progress = worker.progress()
        return RankReport(
            rank=rank,
            host=worker.host,
            pid=worker.pid,
            phase=progress.label,
            step=progress.step,
            collectives=progress.collectives,
            in_collective=progress.phase.is_communication,
            between_stages=progress.phase == Phase.HANDING_OVER,
            finished=len(self._replies[rank]) >= len(self._reply_callbacks),
            stopped=worker.is_stopped(),
            exit=worker.exited.result() if worker.exited.done() else None,
            failure=self._failures.get(rank),
            stack=stack,
            stderr=worker.stderr(),
        )

    async def stop(self) -> list[int]:
        """Kill and reap every worker. Return the ranks that did not exit in time."""
        self._fail()
        for worker, stream in zip(self.workers, self._streams, strict=True):
            worker.kill()
            stream.close(worker.connection)
            worker.copy_connection.close()
        await asyncio.wait([worker.exited for worker in self.workers], timeout=_REAP_WAIT)
        return [rank for rank, worker in enumerate(self.workers) if not worker.exited.done()]

    def _on_reply(self, rank: int, reply: Reply) -> None:
        if isinstance(reply, Failure):
            self._failures[rank] = reply
            self._on_rank_failed(rank, None)
            return
        self._replies[rank].append(reply)
        if all(self._replies) and not self.failed.done():
            self._reply_callbacks.popleft()([replies.popleft() for replies in self._replies])

    def _on_host_error(self, rank: int, error: Exception) -> None:
        """Handle an exception that the host raised while it processed a reply.

        The step is lost, so recovery follows as after a crash. The report says that the host
        failed.
        """
        failure = Failure(
            error=type(error).__name__,
            message=str(error),
            traceback="".join(traceback.format_exception(error)),
            in_host=True,
        )
        self._failures.setdefault(rank, failure)
        self._on_rank_failed(rank, None)

    def _on_rank_failed(self, rank: int, _: object) -> None:
        self._failed_ranks[rank] = None
        self._fail()

    def _fail(self) -> None:
        if self._timer:
            self._timer.cancel()
        if not self.failed.done():
            self.failed.set_result(None)

    def _start_watchdog(self) -> None:
        if not self._timer and not self.failed.done():
            self._watchdog.reset()
            self._timer = self._loop.call_later(self._watchdog.interval, self._check_progress)

    def _check_progress(self) -> None:
        if not (self._reply_callbacks or self._non_reply_waits):
            self._timer = None  # an idle engine has no timers
            return
        self._timer = self._loop.call_later(self._watchdog.interval, self._check_progress)
        if self.waiting_for_host:
            self._watchdog.reset()
        self._hung_for = self._watchdog.check(
            self._loop.time(),
            [worker.progress() for worker in self.workers],
            starting=self.starting,
            any_stopped=self.starting and any(worker.is_stopped() for worker in self.workers),
        )
        if self._hung_for:
            self._fail()
        else:
            self._on_progress_check()
