"""One copy of the model: connects a supervisor to real workers and real time."""

import asyncio
import itertools
import logging
from collections.abc import Sequence
from typing import Protocol

import msgspec

from llmkit.checkpoint.spec import Checkpoint
from llmkit.config.engine import EngineConfig
from llmkit.engine.executors.group import WorkerGroup, WorkersFailed
from llmkit.engine.executors.interface import Executor
from llmkit.engine.executors.retry import launch_with_retries
from llmkit.engine.kv.tiers.copy_client import KVCopyClient
from llmkit.engine.kv.tiers.stack import Tiers
from llmkit.engine.kv.tiers.transfer_worker import KVTransferWorker
from llmkit.engine.launcher import StartTimes, WorkerLauncher, startup_progress
from llmkit.engine.mask_sender import send_masks
from llmkit.engine.messages import KeptMemory, merge_results
from llmkit.engine.padding import PaddingLog
from llmkit.engine.recovery.blocklist import Blocklist
from llmkit.engine.recovery.diagnosis import bad_logits, start_error
from llmkit.engine.recovery.dumps.format import StepSummary
from llmkit.engine.recovery.dumps.mismatch import step_at
from llmkit.engine.recovery.dumps.recorder import IncidentRecorder
from llmkit.engine.recovery.incident import DAMAGED_WEIGHTS, Cause, Kind
from llmkit.engine.recovery.supervisor import Supervisor
from llmkit.engine.request import EngineOutput, Request, TokenParams
from llmkit.engine.request_tracker import RequestTracker
from llmkit.engine.scheduler.encoder_cache import crops_by_key
from llmkit.engine.scheduler.results import InflightStep
from llmkit.engine.scheduler.scheduler import Scheduler
from llmkit.engine.speculation import open_proposer
from llmkit.engine.standby import Standby, StartingGroup
from llmkit.engine.stats import EngineStats, StartupProgress, WorkerStatus
from llmkit.engine.step import Step, StepResult
from llmkit.errors import EngineError
from llmkit.util.plural import counted
from llmkit.util.progress_board import Phase

log = logging.getLogger(__name__)

_checks = itertools.count()


class ReplicaOwner(Protocol):
    """What a replica needs from the engine, which all replicas share."""

    tracker: RequestTracker
    tiers: Tiers | None
    blocklist: Blocklist

    def deliver(self, output: EngineOutput, replica: "Replica") -> None: ...

    def rebalance(self) -> None:
        """Move requests between replicas, because one has gone down or come up."""

    def report_progress(self, progress: StartupProgress) -> None: ...

    async def on_damaged_weights(self) -> None:
        """Empty the tiers, and have every replica verify its weights, since it may share them."""


class Replica:
    """Runs workers for one supervisor, restarts them when they fail, and does its I/O."""

    supervisor: Supervisor  # set by the first start

    def __init__(
        self,
        index: int,
        config: EngineConfig,
        checkpoint: Checkpoint,
        executor: Executor,
        owner: ReplicaOwner,
    ) -> None:
        self.index, self._config, self._executor, self._owner = index, config, executor, owner
        self.launcher = WorkerLauncher(config, checkpoint)
        several = config.scaling.data_parallel_size > 1
        self.recorder = IncidentRecorder(self.launcher, index if several else None)
        self.started = asyncio.Event()
        self.has_ended = False
        self.result_time = 0.0
        self.hash_root = b""  # of the workers that serve
        self._kept_memory: KeptMemory = "map-or-replace"  # for the next workers
        self._name = f"Replica {index} restarted" if several else "Restarted"
        self._loop = asyncio.get_running_loop()
        self._group: WorkerGroup | None = None
        self.standby = Standby(executor, self.launcher, self._on_poll, owner.on_damaged_weights)
        self._transfer_worker: KVTransferWorker | None = None
        self._restarts = 0
        self._down_since: float | None = None
        self._rebuilt = asyncio.Event()
        self._step_began = 0.0
        self._padding: PaddingLog | None = None

    async def run(self) -> None:
        """Serve until cancelled. Raises an exception if the replica gives up."""
        try:
            while True:
                await self._run_group()
        finally:
            self.has_ended = True
            if self.started.is_set():
                self.supervisor.halt(self._loop.time(), diagnosis_follows=False)
            if self._padding:
                self._padding.flush()

    async def close(self) -> None:
        await self.standby.discard()
        await self._executor.close()
        await self.recorder.close()

    async def flush(self) -> None:
        """Wait until the computed blocks are stored in the tiers."""
        if self._transfer_worker:
            await self._transfer_worker.flush()

    def pump(self) -> None:
        """Send more steps, if there is work and room for them."""
        self.supervisor.pump(self._loop.time())
        self._after_event()

    def add_own(self, request: Request) -> None:
        """Queue a request of llmkit's own. This may be called while a result is being handled."""
        self.supervisor.add(request, self._loop.time())
        self._loop.call_soon(self.pump)

    def check_weights(self) -> None:
        """Have the workers verify their weights before the next step. They fail on a change."""
        self.supervisor.scheduler.checks_weights = True
        if not self.supervisor.scheduler.load:  # then there would be no next step
            request = Request(f"llmkit check {next(_checks)}", [0], TokenParams(max_tokens=0))
            request.cached_tokens = 0  # keeps it out of the statistics of prompts
            self.add_own(request)

    def name_devices(self) -> list[str]:
        assert self._group
        workers = enumerate(self._group.workers)
        return [self.launcher.name_device(rank, worker.host) for rank, worker in workers]

    def record_mismatch(self, text: str, request: Request, position: int) -> None:
        """Record an incident for a request whose checksum at `position` an audit found wrong."""
        assert self._group
        rank = 0 if len(self._group.workers) == 1 else None
        cause = Cause(kind="diverged", rank=rank, text=text, signature="audit")
        step = step_at(request, position, self.supervisor.scheduler.limits)
        self._record_survived(cause, step, [request.id])

    def _record_survived(self, cause: Cause, inflight: InflightStep, ids: list[str]) -> str:
        assert self._group
        reports = [self._group.report(rank) for rank in range(len(self._group.workers))]
        incident = self.recorder.record(cause, reports, self.supervisor.scheduler, [inflight], ids)
        self.recorder.warn_of_repeats()
        return incident

    def stats(self) -> EngineStats:
        scheduler = self.supervisor.scheduler
        return EngineStats(
            **msgspec.structs.asdict(scheduler.stats()),
            ready=self.supervisor.state == "ready",
            block_size=scheduler.limits.block_size,
            num_blocks=scheduler.limits.blocks_per_group,
            prefix_caching=scheduler.limits.prefix_caching,
            restarts=self._restarts,
            incidents=dict(self.recorder.by_kind),
            step_age=self._loop.time() - self._step_began if scheduler.inflight_steps else 0.0,
            ranks=self.launcher.describe_ranks(),
        )

    def workers(self, *, standby: bool = False) -> list[WorkerStatus]:
        group, waiting = self._group, self.standby.next
        if standby:
            group = waiting.group if waiting and waiting.is_ready else None
        return [
            WorkerStatus(
                rank=rank, pid=worker.pid, phase=worker.progress().label, replica=self.index
            )
            for rank, worker in enumerate(group.workers if group else ())
            if not worker.exited.done()
        ]

    # The methods of SupervisorIO.

    def send(self, step: Step) -> None:
        assert self._group
        now, inflight_steps = self._loop.time(), self.supervisor.scheduler.inflight_steps
        if len(inflight_steps) == 1:
            self._step_began = now
        spans = inflight_steps[-1].spans
        if self._config.lora.enable_lora:
            self._group.load_adapters(step, (span.placement.request.adapter for span in spans))
        if encoder_cache := self.supervisor.scheduler.encoder_cache:
            self._group.load_crops(crops_by_key(spans), encoder_cache.keys)
        self._group.send(step, self._on_results)
        for admitted in step.token_counts.nonzero()[0]:
            request = spans[admitted].placement.request
            request.replicas.add(self.index)
            request.hash_roots.add(self.hash_root)
            self._owner.tracker.note_scheduled(request.id, now)

    def send_masks(self, inflight: InflightStep) -> None:
        assert self._group
        send_masks(self._group, inflight, self.recorder, self.pump)

    def emit(self, output: EngineOutput) -> None:
        self._owner.deliver(output, self)

    def record(self, kind: Kind, inflight: InflightStep, requests: Sequence[Request]) -> str:
        assert self._group
        ids = [request.id for request in requests]
        return self._record_survived(bad_logits(kind, ids, len(self._group.workers)), inflight, ids)

    def conclude(self, incident_id: str, conclusion: str, *, by_request: bool) -> None:
        self.recorder.conclude(incident_id, conclusion, by_request=by_request)

    # Starting and restarting the workers.

    async def _run_group(self) -> None:
        """Start a group of workers, serve until it fails, and then stop its processes."""
        starting = await self.standby.take() or await self._launch()
        group = self._group = starting.group
        try:
            await (self._restart if self.started.is_set() else self._first_start)(starting)
            await group.unless_failed(asyncio.Future())
        except WorkersFailed:
            self._stop_transfer_worker()
            await self._handle_failure(group)
        finally:
            self._stop_transfer_worker()
            for rank in await starting.stop():
                worker = group.workers[rank]
                raise EngineError(
                    f"The worker with pid {worker.pid} cannot be ended, and still holds "
                    f"{self.launcher.name_device(rank, worker.host)}. It may take a reboot."
                )

    async def _launch(self) -> StartingGroup:
        if self.started.is_set():
            workers = await launch_with_retries(self._executor, self._on_poll)
        else:
            workers = await self._executor.launch()
        group = WorkerGroup(workers, self._config.recovery, self._on_poll)
        kept_memory, self._kept_memory = self._kept_memory, "map-or-replace"
        bring_up = self.launcher.bring_up(group, kept_memory, self._on_loaded)
        return StartingGroup(group, asyncio.create_task(bring_up))

    async def _first_start(self, starting: StartingGroup) -> None:
        group, config, launcher = starting.group, self._config, self.launcher
        self._owner.report_progress(StartupProgress(Phase.STARTING.label))
        await starting.ready
        if config.recovery.keep_memory and launcher.unshared_reason:
            message = "Some memory cannot outlive the workers, so a restart will be slower: %s."
            log.warning(message, launcher.unshared_reason)
        await group.unless_failed(self._start_standby())
        assert launcher.limits
        if config.device.cudagraph_metrics:
            self._padding = PaddingLog(launcher.ready[0].padded_sizes, self._loop.time())
        scheduler = Scheduler(
            launcher.limits,
            launcher.hash_root,
            compare_checksums=launcher.batch_invariant,
            tiered=bool(self._owner.tiers),
            keeps_cache=config.recovery.keep_memory,
            proposer=open_proposer(config.speculation, launcher.checkpoint),
        )
        overlap = 2 if config.scheduler.async_scheduling else 1
        depth = launcher.limits.stages if launcher.limits.stages > 1 else overlap
        self.supervisor = Supervisor(
            scheduler,
            config.recovery,
            self,
            depth=depth,
            vocab_size=launcher.checkpoint.spec.vocab_size,
            blocklist=self._owner.blocklist,
        )
        launcher.take_over()
        self._begin_serving(group, has_cache=False)
        self.started.set()

    async def _restart(self, starting: StartingGroup) -> None:
        self._restarts += 1
        group, taken_at = starting.group, self._loop.time()
        times = await starting.ready
        began = self._loop.time()
        self._rebuilt.clear()
        weights_lost, cache_lost = self.launcher.take_over()
        if weights_lost:
            log.warning("The weights were not kept, and have been loaded again: %s.", weights_lost)
        if cache_lost:
            log.warning("The KV cache was not kept, so it is recomputed: %s.", cache_lost)
        self._begin_serving(group, has_cache=not cache_lost)
        self._owner.rebalance()
        await group.unless_failed(self._rebuilt.wait())
        self._note_restart(times.last(began - taken_at), self._loop.time() - began)
        await group.unless_failed(self._start_standby())  # last, since it competes for cores

    async def _start_standby(self) -> None:
        # Without shared memory, a standby would need a second copy of the weights or the cache.
        if self._config.recovery.spare_workers and not self.launcher.unshared_reason:
            await self.standby.start()

    def _begin_serving(self, group: WorkerGroup, *, has_cache: bool) -> None:
        self.hash_root = self.launcher.hash_root
        tiers, transfers = self._owner.tiers, self.supervisor.scheduler.kv_cache.transfers
        if tiers and transfers:
            client = KVCopyClient(group, list(self.launcher.ready.values()))
            namespace = self.launcher.namespace
            self._transfer_worker = KVTransferWorker(
                tiers, client, transfers, namespace, self.pump, group.fail_with
            )
        self.supervisor.on_ready(self._loop.time(), has_cache=has_cache)
        self._after_event()

    def _stop_transfer_worker(self) -> None:
        transfer_worker, self._transfer_worker = self._transfer_worker, None
        if transfer_worker:
            transfer_worker.stop()

    def _note_restart(self, times: StartTimes, rebuild: float) -> None:
        message = "%s in %.2f s: load %.2f s, warm-up %.2f s, rebuild %.2f s."
        log.info(message, self._name, sum(times) + rebuild, *times, rebuild)
        down_since, self._down_since = self._down_since, None
        if down_since:
            self._owner.tracker.note_recovery(self._loop.time() - down_since, self.index)

    async def _handle_failure(self, group: WorkerGroup) -> None:
        """Record the incident. Returns if the workers should be restarted, and raises if not."""
        supervisor = self.supervisor if self.started.is_set() else None
        if supervisor:
            supervisor.halt(self._loop.time())
            self._down_since = self._down_since or self._loop.time()
        cause, reports = await group.diagnose_failure()
        if not supervisor:
            if error := start_error(reports):
                raise error
            first = self.recorder.record(cause, reports, None, [])
            if cause.outside and len(self.recorder.incidents) <= self._config.recovery.max_restarts:
                return
            raise EngineError(f"The workers could not start: {cause.text}.", first)
        scheduler = supervisor.scheduler
        if incident := supervisor.expected_incident(cause):
            log.info("Incident %s: a trial of its search has failed.", incident)
        else:
            incident = self.recorder.record(cause, reports, scheduler, scheduler.inflight_steps)
        should_restart = supervisor.on_failure(cause, incident, self._loop.time())
        if supervisor.state != "bisecting" or not should_restart:
            self.recorder.warn_of_repeats()
        if not should_restart:
            raise self.recorder.final_error(cause, reports, incident)
        if cause.signature == DAMAGED_WEIGHTS:
            await self.standby.discard()
            await self._owner.on_damaged_weights()
        elif self._config.recovery.keep_memory and (
            cause.is_memory_fault or supervisor.is_last_restart
        ):
            log.warning("The kept memory may be faulty, so the next workers replace it.")
            await self.standby.discard()
            self._kept_memory = "replace"
        self._owner.rebalance()

    def _on_loaded(self) -> None:
        if not self.started.is_set():  # a quick load could fall between two polls
            self._owner.report_progress(StartupProgress(Phase.LOADING.label))

    def _on_poll(self) -> None:
        """On each poll of the workers, enforce timeouts, or report the first start's progress."""
        if self.started.is_set():
            self._owner.rebalance()
            self.supervisor.tick(self._loop.time())
            self._after_event()
            return
        assert self._group
        if progress := startup_progress(self._group):
            self._owner.report_progress(progress)

    def _on_results(self, results: list[StepResult]) -> None:
        now, scheduler = self._loop.time(), self.supervisor.scheduler
        inflight, seconds = scheduler.inflight_steps[0], now - self._step_began
        size = inflight.size
        summary = StepSummary(
            inflight.step.id, size.seqs, size.tokens, scheduler.pool.held, seconds
        )
        self._step_began = self.result_time = now
        if scheduler.proposer:
            scheduler.proposer.costs.note(inflight.step, seconds)
        damaged = scheduler.counters.damaged_entries
        self.supervisor.on_result(merge_results(results), now)
        if damaged := scheduler.counters.damaged_entries - damaged:
            log.warning("Recomputing from %s that the failure damaged.", counted(damaged, "block"))
        self._owner.tracker.note_step(size.tokens, self.index)
        self.recorder.history.append(summary)
        if self._padding:
            self._padding.count(size.tokens, now)
        self._after_event()

    def _after_event(self) -> None:
        if not self.supervisor.rebuilding:
            self._rebuilt.set()
        if self._transfer_worker:
            self._transfer_worker.poll()
