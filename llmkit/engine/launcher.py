"""Starts a group of workers: loads the model, sizes and allocates the KV cache, and warms up."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from llmkit.checkpoint.fallback import FALLBACK
from llmkit.checkpoint.spec import Checkpoint
from llmkit.config.engine import EngineConfig
from llmkit.engine.executors.group import WorkerGroup
from llmkit.engine.executors.interface import Worker
from llmkit.engine.limits import Limits
from llmkit.engine.messages import Allocate, Device, KeptMemory, Loaded, LoadModel, Measure, Ready
from llmkit.engine.pooling import check_pooling_options
from llmkit.engine.recovery.dumps.format import RankRecord
from llmkit.engine.recovery.incident import RankReport
from llmkit.engine.request import Request, TokenParams
from llmkit.engine.scheduler.scheduler import Scheduler
from llmkit.engine.sizing import (
    check_layout,
    check_speculation,
    format_bytes,
    plan_cache_groups,
    plan_limits,
    probe_limits,
)
from llmkit.engine.stats import RankInfo, StartupProgress
from llmkit.engine.weight_guard import WeightGuard
from llmkit.engine.wire import encode
from llmkit.errors import EngineError
from llmkit.util.progress_board import Phase

log = logging.getLogger(__name__)

_START_PHASES = (Phase.STARTING, Phase.LOADING, Phase.COMPILING, Phase.WARMING_UP)


class StartTimes(NamedTuple):
    """The seconds that the two phases of a start took."""

    load: float
    warm_up: float

    def last(self, seconds: float) -> "StartTimes":
        """The part that fell in the last `seconds`. A standby did the rest before it was needed."""
        warm_up = min(self.warm_up, seconds)
        return StartTimes(seconds - warm_up, warm_up)


class WorkerLauncher:
    """Starts each successive group of workers of one replica, always with the same limits."""

    def __init__(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        limits: Limits | None = None,
        *,
        trace: bool = False,
    ) -> None:
        check_layout(config, checkpoint.spec)
        check_pooling_options(config, checkpoint)
        check_speculation(config, checkpoint)
        self.config = EngineConfig(
            **{name: getattr(config, name).without_secrets() for name in config.sections()}
        )
        self.checkpoint, self._trace = checkpoint, trace
        # What the workers last reported. The limits come from the first start, and then stay.
        self.limits = limits
        planned = plan_cache_groups(config, checkpoint)
        self._windows = limits.windows if limits else planned
        self.devices: dict[int, Device] = {}
        self.ready: dict[int, Ready] = {}
        self._last_workers: list[tuple[str, int]] = []  # the host and pid of each rank
        self._cache_bytes: dict[int, int] = {}  # by rank
        self._fallback_inputs = _fallback_inputs(config, checkpoint)
        self._weights = WeightGuard(checkpoint)
        self._has_run_a_step = False
        # What has computed the kept KV cache: each rank's generation of weights, and a hash root.
        self._cache_weights: list[int] = []
        self._cache_root = b""

    @property
    def batch_invariant(self) -> bool:
        """Whether every rank is batch-invariant."""
        return bool(self.ready) and all(ready.assured for ready in self.ready.values())

    @property
    def unshared_reason(self) -> str:
        """Why some rank's weights or KV cache will not outlive it. Empty if all of them will."""
        return next(
            (each.unshared_reason for each in self.ready.values() if each.unshared_reason), ""
        )

    @property
    def recorded_config(self) -> dict[str, dict[str, Any]]:
        return dict(msgspec.to_builtins(self.config))

    @property
    def hash_root(self) -> bytes:
        """The root of all block hashes. It covers the weights, build, hardware and layout."""
        config, checkpoint = self.config, self.checkpoint
        builds = [(ready.build, ready.torch) for ready in self.ready.values()]
        seed = None if checkpoint.weights else config.model.seed  # dummy weights depend on it
        model = (checkpoint.spec, sorted(checkpoint.weights.values()), seed, self._fallback_inputs)
        layout = (config.device.tensor_parallel_size, config.device.deterministic)
        # With one cache group, a block has every layer, whether or not a window frees it.
        blocks = (config.cache.block_size, self._windows if len(self._windows) > 1 else ())
        # The room for adapters chooses kernels and tiles, and so may change how the model rounds.
        lora = (
            self.limits and self.limits.lora and msgspec.structs.replace(self.limits.lora, slots=0)
        )
        # A block also holds a draft head's layer, and a state has room for draft tokens.
        head = checkpoint.draft if checkpoint.draft_head else None
        rollback = checkpoint.spec.delta and self.limits and self.limits.max_drafts
        drafting = (head and (head.spec, sorted(head.weights.values())), rollback)
        return hashlib.sha256(encode((model, builds, layout, blocks, lora, drafting))).digest()

    @property
    def namespace(self) -> bytes:
        """The prefix of the tiers' keys.

        A scheduler keeps its first hash root, but this changes if a rank moves to other hardware.
        """
        return self.hash_root[:8]

    def records(self, reports: Sequence[RankReport]) -> list[RankRecord]:
        return [
            RankRecord(report=r, device=self.devices.get(r.rank), ready=self.ready.get(r.rank))
            for r in reports
        ]

    def describe_ranks(self) -> list[RankInfo]:
        return [
            RankInfo(
                rank=rank,
                device=self.devices[rank].name,
                device_model=self.devices[rank].model,
                kernels=ready.kernels,
                assured=ready.assured,
            )
            for rank, ready in self.ready.items()
        ]

    def name_device(self, rank: int, host: str) -> str:
        device = self.devices.get(rank)
        name = f"{device.name} {device.uuid or ''}".strip() if device else "the device"
        return f"{name} of rank {rank} on {host}"

    async def bring_up(
        self,
        group: WorkerGroup,
        kept_memory: KeptMemory = "map-or-replace",
        on_loaded: Callable[[], None] = lambda: None,
    ) -> StartTimes:
        """Take new workers to the point where they can run steps.

        Raises WorkersFailed, or an LLMKitError if a retry would not help.
        """
        started = time.monotonic()
        await group.connect()
        ranks = range(len(group.workers))
        loads = [
            LoadModel(
                config=self.config,
                checkpoint=worker.placement.checkpoint or self.checkpoint,
                rank=rank,
                placement=worker.placement,
                windows=self._windows,
                trace=self._trace,
                kept_memory=kept_memory,
                cache_bytes=self._cache_bytes.get(rank, 0),
            )
            for rank, worker in enumerate(group.workers)
        ]
        loaded: list[Loaded] = await group.ask(loads)
        on_loaded()
        # Check after the load, so that a change during the load is detected too.
        if any(each.read_files for each in loaded):
            await group.unless_failed(asyncio.to_thread(self._weights.check))
        self.devices = {rank: loaded[rank].device for rank in ranks}
        spec, port = self.checkpoint.spec, loaded[0].rendezvous_port
        rendezvous = (group.workers[0].placement.address, port) if port else None
        if not self.limits and loaded[0].device.is_cuda:
            probe = probe_limits(self.config, spec, self._windows, loaded)
            loaded = await group.ask(Measure(limits=probe, rendezvous=rendezvous))
        self.limits = limits = self.limits or plan_limits(self.config, spec, self._windows, loaded)
        for rank in range(len(self._last_workers)):
            self._check_room(rank, group.workers[rank].host, loaded[rank], limits)
        self._last_workers = [(worker.host, worker.pid) for worker in group.workers]
        self._cache_bytes = {rank: loaded[rank].cache_bytes(limits) for rank in ranks}

        allocating = time.monotonic()
        allocate = Allocate(limits=limits, rendezvous=rendezvous)
        before, self.ready = self.ready, dict(enumerate(await group.ask(allocate)))
        self._warn_of_changes(before, group.workers)
        if not self._has_run_a_step:
            await _run_test_step(group, limits)
            self._has_run_a_step = True
        group.starting = False
        return StartTimes(allocating - started, time.monotonic() - allocating)

    def take_over(self) -> tuple[str, str]:
        """Note that the last workers begin to serve.

        Returns why they have loaded the weights, and why they cannot use the kept KV cache. Each
        is empty if they have taken that memory over.
        """
        ranks = self.ready.values()
        weights_before, root_before = self._cache_weights, self._cache_root
        self._cache_weights = [each.weights_generation for each in ranks]
        self._cache_root = self.hash_root
        weights = next((each.reload_reason for each in ranks if each.reload_reason), "")
        cache = next((each.new_cache_reason for each in ranks if each.new_cache_reason), "")
        if not cache and self._cache_weights != weights_before:  # they may have been damaged
            cache = "the weights that computed it have been replaced"
        elif not cache and self._cache_root != root_before:
            cache = "other kernels have computed it"
        return weights, cache if self._windows else ""

    def _warn_of_changes(self, before: dict[int, Ready], workers: Sequence[Worker]) -> None:
        """Warn if a rank came back on different hardware. Continuing is better than stopping."""
        for rank, earlier in before.items():
            was, now = _build_of(earlier), _build_of(self.ready[rank])
            if now != was:
                log.warning(
                    "Rank %d on %s has other hardware or kernels than before, so tokens may "
                    "differ from an undisturbed run's. It has %s; it had %s.",
                    *(rank, workers[rank].host, now, was),
                )

    def _check_room(self, rank: int, host: str, loaded: Loaded, limits: Limits) -> None:
        missing = loaded.cache_bytes(limits) - loaded.free_bytes
        # A CPU's free memory varies with other programs, and its cache takes memory only when used.
        if missing <= 0 or loaded.has_cache or loaded.device.name == "cpu":
            return
        device, (last_host, pid) = self.name_device(rank, host), self._last_workers[rank]
        if host != last_host:
            raise EngineError(
                f"The memory of {device} is {format_bytes(missing)} short of the cache that the "
                f"rank had on {last_host}. Use equal devices, or --num-gpu-blocks-override."
            )
        raise EngineError(
            f"The memory of {device} was not freed when pid {pid} ended: "
            f"{format_bytes(missing)} is missing. Reset the device, or end what holds it."
        )


def startup_progress(group: WorkerGroup) -> StartupProgress | None:
    """Return the progress of the slowest rank that is still starting."""
    progress = [worker.progress() for worker in group.workers]
    if not (starting := [each for each in progress if each.phase in _START_PHASES]):
        return None
    slowest = min(starting, key=lambda each: (each.phase, each.done))
    return StartupProgress(slowest.phase.label, slowest.done, slowest.total)


async def _run_test_step(group: WorkerGroup, limits: Limits) -> None:
    """Schedule, send and commit one step, so that a bug that fails every step stops the start.

    A worker's own warm-up does not cover the encoding of steps and results, or the host's side.
    """
    scheduler = Scheduler(limits, b"", compare_checksums=False)
    scheduler.add(Request("test step", [0], TokenParams(max_tokens=1)))
    step = scheduler.schedule()
    assert step, "an empty cache has room for one token"
    # Injected faults skip a step with a negative id. Only the last stage returns a result.
    *_, result = await group.ask(msgspec.structs.replace(step, id=-1))
    scheduler.commit(msgspec.structs.replace(result, step_id=step.id))


def _build_of(ready: Ready) -> str:
    return f"{ready.build}, PyTorch {ready.torch}"


def _fallback_inputs(config: EngineConfig, checkpoint: Checkpoint) -> list[object]:
    """Return what determines the logits of a transformers fallback model, besides its spec."""
    if checkpoint.spec.family != FALLBACK:
        return []
    folder = Path(checkpoint.folder)
    files = [path.read_bytes() for path in (folder / "config.json", *sorted(folder.glob("*.py")))]
    return [
        version("transformers"),
        config.model.hf_overrides,
        hashlib.sha256(encode(files)).digest(),
    ]
