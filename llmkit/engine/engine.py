"""Connects the supervisor to real workers, real time and readers, on one asyncio loop."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence

import msgspec

from llmkit.checkpoint.spec import Checkpoint
from llmkit.config.engine import EngineConfig
from llmkit.engine.dumps.format import StepSummary
from llmkit.engine.dumps.recorder import Recorder
from llmkit.engine.executors import open_executors
from llmkit.engine.group import Group, WorkersFailed
from llmkit.engine.launcher import Launcher, StartTimes
from llmkit.engine.ledger import Ending, Ledger, Observer
from llmkit.engine.masks import compute_masks, pack_masks
from llmkit.engine.padding import PaddingLog
from llmkit.engine.recovery.diagnosis import bad_logits, start_error
from llmkit.engine.recovery.incident import Kind
from llmkit.engine.recovery.supervisor import Supervisor
from llmkit.engine.request import Output, Request
from llmkit.engine.scheduler import Flight, Scheduler
from llmkit.engine.stats import EngineStats, EngineStatus, Progress, WorkerStatus
from llmkit.engine.step import Step, StepResult
from llmkit.errors import EngineError, LLMKitError, RequestError, UnavailableError
from llmkit.progress import Phase

log = logging.getLogger(__name__)

Sink = Callable[[Output], None]

_MASK_SLICE = 0.01  # seconds
_START_PHASES = (Phase.STARTING, Phase.LOADING, Phase.COMPILING, Phase.WARMING_UP)


class Engine:
    max_model_len: int
    device_type: str
    _supervisor: Supervisor
    _group: Group

    def __init__(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        on_progress: Callable[[Progress], None] = lambda progress: None,
    ) -> None:
        self._config, self._on_progress = config, on_progress
        self._launcher = Launcher(config, checkpoint)
        self._recorder = Recorder(self._launcher)
        self._executor = open_executors(config, checkpoint)[0]
        self._loop = asyncio.get_running_loop()
        self._sinks: dict[str, Sink] = {}
        self._ledger = Ledger(config.scheduler)
        self._restarts = 0
        self._down_since: float | None = None
        self._state: str | None = "starting"  # None while the supervisor's state is the engine's
        self._started: asyncio.Future[None] = self._loop.create_future()
        self._failed: asyncio.Future[EngineError] = self._loop.create_future()
        self._drained = asyncio.Event()
        self._rebuilt = asyncio.Event()
        self._life: asyncio.Task[None] | None = None
        self._step_began = self._result_time = 0.0
        self._padding: PaddingLog | None = None

    @property
    def state(self) -> str:
        return self._state or self._supervisor.state

    async def start(self) -> None:
        """Return once requests can be served."""
        self._life = asyncio.create_task(self._live())
        try:
            await self._started
        except BaseException:
            await self.close()
            raise

    async def drain(self, timeout: float) -> None:
        """Refuse new requests, and wait up to `timeout` for the open ones. Recovery goes on."""
        self._state = self._state or "draining"
        if self._sinks:
            self._drained.clear()
            await asyncio.wait(
                [waiting := asyncio.create_task(self._drained.wait())], timeout=timeout
            )
            waiting.cancel()

    async def close(self) -> None:
        if self._state not in ("failed", "stopped"):
            self._end("stopped", UnavailableError("The engine is shutting down."))
            if self._life:
                self._life.cancel()
        if self._life:
            await asyncio.wait([self._life])

    async def wait_failed(self) -> EngineError:
        """Return when the engine can serve no more, for any reason but `close`."""
        return await asyncio.shield(self._failed)

    def submit(self, requests: Sequence[Request], sink: Sink, n: int = 1) -> None:
        """Queue all of `requests`, which are `n` for each prompt, or none.

        `sink` gets their outputs, and must not block.
        """
        if self._state:
            why = f" {self._failed.result()}" if self._failed.done() else ""
            raise UnavailableError(f"The engine takes no requests: it is {self._state}.{why}")
        for request in requests:
            if request.prompt_len + max(request.params.max_tokens, 1) > self.max_model_len:
                raise RequestError(
                    f"The request could never fit: prompt and output may have "
                    f"{self.max_model_len} tokens together.",
                    "max_tokens",
                )
            if request.priority and self._config.scheduler.scheduling_policy != "priority":
                raise RequestError(
                    "priority must be 0, unless the engine runs with --scheduling-policy priority.",
                    "priority",
                )
        self._ledger.admit(requests, n, self._loop.time())
        for request in requests:
            self._sinks[request.id] = sink
            self._supervisor.add(request, self._loop.time())
        self._loop.call_soon(self._pump)  # so that arrivals of the same turn share a step

    def abort(self, request_id: str, reason: Ending = "abort") -> None:
        if self._sinks.pop(request_id, None):
            self._ledger.note_end(request_id, reason)
            self._supervisor.abort(request_id)
            self._loop.call_soon(self._pump)

    async def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        """Forget every cached prefix. Returns False, having done nothing, if requests are running
        and may not be preempted."""
        scheduler = self._supervisor.scheduler
        if scheduler.running and not reset_running_requests:
            return False
        scheduler.reset_prefix_cache()
        self._loop.call_soon(self._pump)
        return True

    def observe(self, observer: Observer) -> None:
        self._ledger.observer = observer

    def stats(self) -> EngineStats:
        scheduler = self._supervisor.scheduler
        return EngineStats(
            **msgspec.structs.asdict(scheduler.stats()),
            block_size=scheduler.limits.block_size,
            num_blocks=scheduler.limits.num_blocks,
            prefix_caching=scheduler.limits.prefix_caching,
            restarts=self._restarts,
            incidents=dict(self._recorder.by_kind),
            step_age=self._loop.time() - self._step_began if scheduler.flights else 0.0,
            ranks=self._launcher.describe_ranks(),
        )

    def status(self) -> EngineStatus:
        workers = [
            WorkerStatus(rank=rank, pid=worker.pid, phase=worker.mark().label)
            for rank, worker in enumerate(self._group.workers)
            if not worker.exited.done()
        ]
        return EngineStatus(
            state=self.state, workers=workers, incidents=list(self._recorder.incidents)
        )

    # The supervisor's driver.

    def send(self, step: Step) -> None:
        now, flights = self._loop.time(), self._supervisor.scheduler.flights
        if len(flights) == 1:
            self._step_began = now
        self._group.send(step, self._on_results)
        for admitted in step.token_counts.nonzero()[0]:
            self._ledger.note_scheduled(flights[-1].spans[admitted].placement.request.id, now)

    def send_masks(self, flight: Flight) -> None:
        group, pending, done = self._group, compute_masks(flight.spans), list[bytes | None]()

        def work() -> None:
            # In slices on the loop: most masks take less time than the handover to a thread would.
            if group.failed.done():
                return
            deadline = time.monotonic() + _MASK_SLICE
            for mask in pending:
                done.append(mask)
                if time.monotonic() > deadline:
                    self._loop.call_soon(work)
                    return
            self._recorder.masks = pack_masks(flight.step.id, done)
            group.tell(self._recorder.masks)
            group.held_up = False

        group.held_up = True
        work()

    def emit(self, output: Output) -> None:
        request_id = output.request_id
        if not (sink := self._sinks.get(request_id)):
            return
        if output.token_id is not None:
            self._ledger.note_token(request_id, self._result_time)
        if output.finish_reason or output.error:
            del self._sinks[request_id]
            self._ledger.note_end(request_id, output.finish_reason or "error")
        sink(output)

    def record(self, kind: Kind, flight: Flight, requests: Sequence[Request]) -> str:
        reports = [self._group.report(rank) for rank in range(len(self._group.workers))]
        ids = [request.id for request in requests]
        cause = bad_logits(kind, ids, len(reports))
        return self._recorder.record(cause, reports, self._supervisor.scheduler, [flight], ids)

    # The workers' life.

    async def _live(self) -> None:
        try:
            self._recorder.announce()
            while True:
                await self._run_group()
        except Exception as error:
            if not isinstance(error, LLMKitError):
                log.exception("The engine has a fault of its own.")
            if self._started.done():
                # The open requests are not at fault, and another server may take them.
                failure = UnavailableError(str(error), getattr(error, "incident_id", None))
                self._end("failed", failure)
                self._failed.set_result(failure)
            else:
                self._state = "failed"
                self._started.set_exception(error)
        finally:
            if self._padding:
                self._padding.flush()
            await self._executor.close()
            await self._recorder.close()

    async def _run_group(self) -> None:
        """Start workers, let them serve until they fail, and clear them away."""
        group = self._group = Group(
            await self._executor.launch(), self._config.recovery, self._on_look
        )
        try:
            await (self._restart(group) if self._started.done() else self._first_start(group))
            await asyncio.shield(group.failed)
            raise WorkersFailed
        except WorkersFailed:
            await self._handle_failure(group)
        finally:
            for rank in await group.stop():
                worker = group.workers[rank]
                raise EngineError(
                    f"The worker with pid {worker.pid} cannot be ended, and still holds "
                    f"{self._launcher.name_device(rank, worker.host)}. It may take a reboot."
                )

    async def _first_start(self, group: Group) -> None:
        self._on_progress(Progress(Phase.STARTING.label))
        launcher, spares = self._launcher, asyncio.create_task(self._executor.prepare())
        try:
            # A quick load could pass unseen between two looks.
            await launcher.bring_up(group, lambda: self._on_progress(Progress(Phase.LOADING.label)))
            await group.unless_failed(spares)
        finally:
            spares.cancel()
        assert launcher.limits
        if not launcher.assured:
            log.warning(
                "Logits here depend on the batch, so checksums are not compared, and tokens "
                "after a recovery may differ from an undisturbed run's."
            )
        if self._config.device.cudagraph_metrics:
            self._padding = PaddingLog(launcher.ready[0].padded_sizes, self._loop.time())
        scheduler = Scheduler(
            launcher.limits, launcher.hash_root, compare_checksums=launcher.assured
        )
        depth = 2 if self._config.scheduler.async_scheduling else 1
        depth = depth if launcher.limits.stages == 1 else launcher.limits.stages
        self._supervisor = Supervisor(scheduler, self._config.recovery, self, depth)
        self._supervisor.on_ready(self._loop.time())
        self.max_model_len = launcher.limits.max_model_len
        self.device_type = launcher.devices[0].name.partition(":")[0]
        self._state = None
        self._started.set_result(None)

    async def _restart(self, group: Group) -> None:
        self._restarts += 1
        times = await self._launcher.bring_up(group)
        began = self._loop.time()
        self._rebuilt.clear()
        self._supervisor.on_ready(began)
        self._note_changes()
        await group.unless_failed(self._rebuilt.wait())
        self._note_restart(times, self._loop.time() - began)
        await group.unless_failed(self._executor.prepare())  # only now: it competes for cores

    def _note_restart(self, times: StartTimes, rebuild: float) -> None:
        message = "Restarted in %.2f s: load %.2f s, warm-up %.2f s, rebuild %.2f s."
        log.info(message, sum(times) + rebuild, *times, rebuild)
        down_since, self._down_since = self._down_since, None
        if self._ledger.observer and down_since:
            self._ledger.observer.on_recovery(self._loop.time() - down_since)

    async def _handle_failure(self, group: Group) -> None:
        """Return if the workers should be started again."""
        supervisor = self._supervisor if self._started.done() else None
        if supervisor:
            supervisor.halt(self._loop.time())
            self._down_since = self._down_since or self._loop.time()
        cause, reports = await group.examine()
        if not supervisor:
            if error := start_error(reports):
                raise error
            incident = self._recorder.record(cause, reports, None, [])
            if (
                cause.outside
                and len(self._recorder.incidents) <= self._config.recovery.max_restarts
            ):
                return
            raise EngineError(f"The workers could not start: {cause.text}.", incident)
        scheduler = supervisor.scheduler
        incident = self._recorder.record(cause, reports, scheduler, scheduler.flights)
        if not supervisor.on_failure(cause, incident, self._loop.time()):
            where = [r for r in reports if cause.rank in (None, r.rank)]
            places = [f"{self._launcher.name_device(r.rank, r.host)}, pid {r.pid}" for r in where]
            raise EngineError(
                f"Giving up after {self._config.recovery.max_restarts} restarts without progress "
                f"(--max-restarts): {cause.text}. "
                f"See {'; '.join(places)}, and incident {incident}.",
                incident,
            )

    def _on_look(self) -> None:
        if self._started.done():
            self._supervisor.tick(self._loop.time())
            self._note_changes()
            return
        marks = [worker.mark() for worker in self._group.workers]
        if starting := [mark for mark in marks if mark.phase in _START_PHASES]:
            slowest = min(starting, key=lambda mark: (mark.phase, mark.done))
            self._on_progress(Progress(slowest.phase.label, slowest.done, slowest.total))

    def _on_results(self, results: list[StepResult]) -> None:
        now, scheduler = self._loop.time(), self._supervisor.scheduler
        step, size = scheduler.flights[0].step, scheduler.flights[0].size
        summary = StepSummary(
            step.id, size.seqs, size.tokens, scheduler.pool.held, now - self._step_began
        )
        self._step_began = self._result_time = now
        self._supervisor.on_result(results[-1], now)
        self._ledger.note_step(size.tokens)
        self._recorder.history.append(summary)
        if self._padding:
            self._padding.count(size.tokens, now)
        self._note_changes()

    def _pump(self) -> None:
        self._supervisor.pump(self._loop.time())
        self._note_changes()

    def _note_changes(self) -> None:
        if not self._supervisor.rebuilding:
            self._rebuilt.set()
        if not self._sinks:
            self._drained.set()

    def _end(self, state: str, error: EngineError) -> None:
        self._state = state
        for request_id in list(self._sinks):
            self._supervisor.abort(request_id)
            self.emit(Output(request_id=request_id, error=error))
        self._drained.set()
