"""The engine's entry point: it accepts requests, runs the replicas and delivers their outputs."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from llmkit.checkpoint.spec import Checkpoint
from llmkit.config.engine import EngineConfig
from llmkit.config.tiers import plan_tiers
from llmkit.engine.audit import Auditor
from llmkit.engine.crops import check_crops
from llmkit.engine.executors import open_executors
from llmkit.engine.kv.tiers.stack import Tiers
from llmkit.engine.pooling import check_request_kind
from llmkit.engine.recovery.blocklist import Blocklist
from llmkit.engine.replica import Replica
from llmkit.engine.request import EngineOutput, Request
from llmkit.engine.request_tracker import Ending, Observer, RequestTracker
from llmkit.engine.router import Router
from llmkit.engine.stats import BlockedContent, EngineStats, EngineStatus, StartupProgress
from llmkit.errors import (
    ConfigError,
    EngineError,
    EngineStoppedError,
    LLMKitError,
    RequestError,
    UnavailableError,
)

log = logging.getLogger(__name__)

_AUDIT_WAIT = 10.0  # seconds, at shutdown

Sink = Callable[[EngineOutput], None]


class Engine:
    """Serves token requests on one or more replicas. All of it runs on one event loop."""

    max_model_len: int
    device_type: str

    def __init__(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        on_progress: Callable[[StartupProgress], None] = lambda progress: None,
    ) -> None:
        self._plan = plan_tiers(config.tiers)
        config.speculation.log_notices()
        if self._plan and not config.cache.enable_prefix_caching:
            log.warning("--no-enable-prefix-caching has no effect: KV tiers feed the prefix cache.")
            config = replace(config, cache=replace(config.cache, enable_prefix_caching=True))
        if config.device.pipeline_parallel_size > 1 and not config.scheduler.async_scheduling:
            log.warning("--no-async-scheduling has no effect: each stage needs a step in flight.")
        self._config, self._spec, self._on_progress = config, checkpoint.spec, on_progress
        self._loop = asyncio.get_running_loop()
        self.tracker = RequestTracker(config.scheduler)
        self.tiers: Tiers | None = None
        self.blocklist = Blocklist(config.recovery.blocklist_ttl)
        self.replicas = [
            Replica(index, config, checkpoint, executor, self)
            for index, executor in enumerate(open_executors(config, checkpoint))
        ]
        self._router = Router([])
        self.auditor = Auditor(config.recovery.audit_rate, self._live_replicas, self._loop.time)
        self._sinks: dict[str, Sink] = {}
        self._state: str | None = "starting"  # None while the replicas' state is the engine's
        self._failed: asyncio.Future[EngineError] = self._loop.create_future()
        self._drained = asyncio.Event()
        self._replica_tasks: list[asyncio.Task[None]] = []
        self._handovers: set[asyncio.Task[None]] = set()
        self._closing: asyncio.Task[None] | None = None

    @property
    def state(self) -> str:
        return self._state or self._router.state

    async def start(self) -> None:
        """Return once every replica can serve."""
        try:
            if self._plan:
                self.tiers = Tiers(self._plan)
                log.info("KV tiers: %s.", self._plan.describe())
            self.replicas[0].recorder.announce()
            self._replica_tasks = [
                asyncio.create_task(self._run_replica(each)) for each in self.replicas
            ]
            await self._until_started()
            launchers = [replica.launcher for replica in self.replicas]
            if self._config.recovery.audit_rate and not all(x.batch_invariant for x in launchers):
                raise ConfigError(
                    "--audit-rate compares two runs bit for bit, and with these kernels or this "
                    "model the logits depend on the batch. Drop --audit-rate."
                )
        except BaseException:
            await self.close()
            raise
        if not all(launcher.batch_invariant for launcher in launchers):
            log.warning(
                "Logits here depend on the batch, so checksums are not compared, and tokens "
                "after a recovery may differ from an undisturbed run's."
            )
        elif len({launcher.hash_root for launcher in launchers}) > 1:
            log.warning(
                "The replicas' hardware differs, so a request that moves may change tokens."
            )
        self._router = Router([replica.supervisor for replica in self.replicas])
        self.max_model_len = min(each.limits.max_model_len for each in launchers if each.limits)
        self.device_type = launchers[0].devices[0].name.partition(":")[0]
        self._state = None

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
        """Fail the open requests, and stop the workers."""
        if self._state not in ("failed", "stopped"):
            self._end("stopped", UnavailableError("The engine is shutting down."))
        self._closing = self._closing or asyncio.create_task(self._shut_down())
        await asyncio.wait([self._closing])

    async def wait_failed(self) -> EngineError:
        """Wait until the engine can no longer serve, for any reason other than `close`."""
        return await asyncio.shield(self._failed)

    def submit(self, requests: Sequence[Request], sink: Sink, n: int = 1) -> None:
        """Queue all of `requests`, of which there are `n` per prompt, or raise and queue none.

        `sink` gets their outputs, and must not block.
        """
        if self._state:
            message = f"The engine takes no requests: it is {self._state}."
            if self._failed.done():
                failure = self._failed.result()
                raise EngineStoppedError(f"{message} {failure}", failure.incident_id)
            raise UnavailableError(message)
        for request in requests:
            check_request_kind(self._spec, request)
            if request.params.pooling:
                if request.prompt_len > self.max_model_len:
                    raise RequestError(
                        f"The input has {request.prompt_len} tokens, and may have at most "
                        f"{self.max_model_len}."
                    )
            elif request.prompt_len + max(request.params.max_tokens, 1) > self.max_model_len:
                raise RequestError(
                    f"The request could never fit: prompt and output may have "
                    f"{self.max_model_len} tokens together.",
                    "max_tokens",
                )
            if request.adapter and not self._config.lora.enable_lora:
                raise RequestError("The request has an adapter, which needs --enable-lora.")
            if request.crops:
                check_crops(request.crops, self.replicas[0].supervisor.scheduler.limits)
            if request.priority and self._config.scheduler.scheduling_policy != "priority":
                raise RequestError(
                    "priority must be 0, unless the engine runs with --scheduling-policy priority.",
                    "priority",
                )
        self.tracker.admit(requests, n, self._loop.time())
        for request in requests:
            self._sinks[request.id] = sink
            self._router.add(request, self._loop.time())
            self.auditor.consider(request)
        self._loop.call_soon(self._pump)  # so that requests that arrive together share a step

    def abort(self, request_id: str, reason: Ending = "abort") -> None:
        if request_id in self._sinks:
            # No replica has it if its last output is on the way. Two do if an abandoned suspect
            # has the same id.
            holders = [each for each in self.replicas if request_id in each.supervisor.scheduler]
            self._forget(request_id, reason, (holders or self.replicas)[0])
            for replica in holders:
                replica.supervisor.abort(request_id, self._loop.time())
                self._loop.call_soon(replica.pump)

    async def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_external: bool = False
    ) -> bool:
        """Empty the prefix cache, and also the tiers if `reset_external`.

        Returns False and does nothing if requests are running and may not be preempted.
        """
        schedulers = [replica.supervisor.scheduler for replica in self.replicas]
        if any(scheduler.running for scheduler in schedulers) and not reset_running_requests:
            return False
        for scheduler in schedulers:
            scheduler.reset_prefix_cache()
        self._loop.call_soon(self._pump)
        if reset_external:
            await self._clear_tiers()
        return True

    def reset_encoder_cache(self) -> None:
        """Have later requests encode their images again."""
        for replica in self.replicas:
            if cache := replica.supervisor.scheduler.encoder_cache:
                cache.invalidate()

    def blocked_content(self) -> list[BlockedContent]:
        return self.blocklist.describe(self._loop.time())

    def observe(self, *observers: Observer) -> None:
        """Set the metrics observers, one for each replica."""
        self.tracker.observers = observers

    def stats(self, replica: int = 0) -> EngineStats:
        return self.replicas[replica].stats()

    def status(self) -> EngineStatus:
        incidents = [each for replica in self.replicas for each in replica.recorder.incidents]
        return EngineStatus(
            state=self.state,
            workers=[worker for replica in self.replicas for worker in replica.workers()],
            standby=[each for replica in self.replicas for each in replica.workers(standby=True)],
            incidents=sorted(incidents, key=lambda incident: incident.time),
        )

    # The methods of ReplicaOwner.

    def deliver(self, output: EngineOutput, replica: Replica) -> None:
        if output.request_id not in self._sinks:
            self.auditor.on_output(output)
            return
        if output.token_id is not None:
            self.tracker.note_token(output.request_id, replica.result_time)
        if output.finish_reason and self._plan and self._plan.role == "kv_producer":
            self._handovers.add(task := asyncio.create_task(self._hand_over(output, replica)))
            task.add_done_callback(self._handovers.discard)
        else:
            self._emit(output, replica)

    def rebalance(self) -> None:
        if self._router.rebalance(self._loop.time()):
            self._pump()

    def report_progress(self, progress: StartupProgress) -> None:
        self._on_progress(progress)

    async def on_damaged_weights(self) -> None:
        for replica in self._live_replicas():
            replica.check_weights()
        await self._clear_tiers()

    async def _clear_tiers(self) -> None:
        if self.tiers:
            await asyncio.gather(
                *map(self.tiers.clear, {r.launcher.namespace for r in self.replicas})
            )

    def _live_replicas(self) -> list[Replica]:
        return [each for each in self.replicas if each.started.is_set() and not each.has_ended]

    async def _hand_over(self, output: EngineOutput, replica: Replica) -> None:
        """Emit a KV producer's last output only after its blocks are stored in the tiers.

        The consumer gets the request as soon as the producer has answered, and must find them.
        """
        await replica.flush()
        self._emit(output, replica)

    def _emit(self, output: EngineOutput, replica: Replica) -> None:
        request_id = output.request_id
        if not (sink := self._sinks.get(request_id)):
            return
        try:
            if output.finish_reason or output.error:
                self._forget(request_id, output.finish_reason or "error", replica)
            sink(output)
        except Exception:  # the step's other outputs must still be delivered
            log.exception("The output of request %r could not be delivered.", request_id)
            error = EngineError("llmkit could not process this request's output. Its log has more.")
            with contextlib.suppress(Exception):  # the first exception is in the log
                self.abort(request_id, "error")
            with contextlib.suppress(Exception):
                sink(EngineOutput(request_id=request_id, error=output.error or error))

    def _forget(self, request_id: str, reason: Ending, replica: Replica) -> None:
        del self._sinks[request_id]
        self.tracker.note_end(request_id, reason, replica.index)
        self.auditor.on_request_end(request_id, failed=reason == "error")
        if not self._sinks:
            self._drained.set()

    def _pump(self) -> None:
        for replica in self.replicas:
            replica.pump()

    async def _until_started(self) -> None:
        async def all_started() -> None:
            for replica in self.replicas:
                await replica.started.wait()

        started = asyncio.create_task(all_started())
        try:
            done, _ = await asyncio.wait(
                [started, *self._replica_tasks], return_when="FIRST_COMPLETED"
            )
        finally:
            started.cancel()
        for task in done:
            task.result()

    async def _run_replica(self, replica: Replica) -> None:
        try:
            await replica.run()
        except Exception as error:
            if not isinstance(error, LLMKitError):
                log.exception("The engine failed with an internal error.")
            if self._state == "starting":
                raise
            # The open requests are not at fault, and another server may take them.
            incidents = replica.recorder.incidents
            self._retire(
                replica, EngineStoppedError(str(error), incidents[-1].id if incidents else None)
            )
        finally:
            await replica.close()

    def _retire(self, replica: Replica, failure: UnavailableError) -> None:
        self._router.retire(replica.supervisor, self._loop.time())
        if not self._router.supervisors:
            self._end("failed", failure)
            self._failed.set_result(failure)
            return
        log.error("Replica %d has stopped, and the others go on. %s", replica.index, failure)
        for request in replica.supervisor.scheduler.requests:
            replica.supervisor.abort(request.id, self._loop.time())
            self.deliver(EngineOutput(request_id=request.id, error=failure), replica)
        self._pump()

    def _end(self, state: str, error: EngineError) -> None:
        self._state = state
        for request_id, sink in list(self._sinks.items()):
            if request_id in self._sinks:
                self.abort(request_id, "error")
                try:
                    sink(EngineOutput(request_id=request_id, error=error))
                except Exception:  # the other requests must still get the error
                    log.exception("The error of request %r could not be delivered.", request_id)

    async def _shut_down(self) -> None:
        await self.auditor.finish(_AUDIT_WAIT)
        await asyncio.gather(*(replica.flush() for replica in self.replicas))
        for replica, task in zip(self.replicas, self._replica_tasks, strict=False):
            if not replica.has_ended:  # otherwise it is already shutting down
                task.cancel()
        await asyncio.gather(*self._replica_tasks, return_exceptions=True)
        if self.tiers:
            await self.tiers.close()
