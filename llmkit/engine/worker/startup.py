"""A rank's start-up: load the model, join the other ranks, profile memory, allocate, warm up."""

import gc
from typing import cast

import msgspec
import torch

from llmkit.config.faults import parse_faults
from llmkit.engine.memory_store import StoreClient
from llmkit.engine.messages import Allocate, Loaded, LoadModel, Measure, Ready
from llmkit.engine.sizing import size_cache_entries
from llmkit.engine.worker import warmup
from llmkit.engine.worker.assembly import build_runner
from llmkit.engine.worker.copier import KVCopier
from llmkit.engine.worker.device import describe, device_memory, open_kernels
from llmkit.engine.worker.faults import FaultyKernels
from llmkit.engine.worker.kept_cache import KeptCache
from llmkit.engine.worker.loading import NOT_KEPT, RankModels
from llmkit.engine.worker.runner import ModelRunner
from llmkit.engine.worker.tracing import TracingKernels
from llmkit.kernels.collectives import Collectives, Neighbours, init_process_group, open_rendezvous
from llmkit.kernels.interface import Kernels
from llmkit.models import NativeModel, source_digest
from llmkit.models.caches import allocate_private
from llmkit.models.decoder import Decoder
from llmkit.util.machine import usable_cores
from llmkit.util.progress_board import Phase, ProgressBoard

_GRAPH_BYTES = 512 * 2**20  # the driver's copies of the graphs, and of kernels loaded later
_CONTEXT_BYTES = 640 * 2**20  # a process's CUDA context, which exists before it can be measured


class Startup:
    """The stages of start-up: the constructor loads, then `measure` (optional), then `allocate`."""

    def __init__(self, load: LoadModel, board: ProgressBoard, store: StoreClient) -> None:
        self._load, self._board, config = load, board, load.config
        ranks, placement = config.device.ranks, load.placement
        board.enter(Phase.LOADING)
        self._threads = config.device.cpu_threads or max(
            usable_cores() // placement.ranks_on_node, 1
        )
        torch.set_num_threads(self._threads)
        dtype = getattr(torch, load.checkpoint.spec.dtype)
        self.kernels = open_kernels(config.device, dtype, placement.device, self._threads, board)
        self.kernels.check_block_size(config.cache.block_size)
        # The rendezvous server runs for as long as this reference is kept.
        self._rendezvous = (
            open_rendezvous(placement.address, ranks) if ranks > 1 and not load.rank else None
        )
        if load.kept_memory == "replace":
            store.drop_all()
        self._cache = KeptCache(
            store,
            f"{placement.device} {load.rank}",
            board.advance,
            may_replace=load.kept_memory != "map",
        )
        self._models = models = RankModels(load, self.kernels, store, has_cache=self._cache.exists)
        self._model, self._draft, self.weights = models.model, models.draft, models.weights
        chunked = self.kernels.chunks_recurrence
        entries = size_cache_entries(
            config, load.checkpoint, load.windows, load.rank, chunked=chunked
        )
        self.loaded = Loaded(
            device=describe(self.kernels.device),
            **entries._asdict(),
            weight_bytes=models.weight_bytes,
            free_bytes=models.free_bytes,
            total_bytes=models.total_bytes,
            rendezvous_port=self._rendezvous.port if self._rendezvous else None,
            read_files=bool(self.weights.missing),
            has_cache=self._cache.exists,
        )
        self._prepared = False

    def measure(self, command: Measure) -> Loaded:
        """Run the largest step that the limits allow, and report the memory left for the cache."""
        self._prepare(command)
        limits, loaded = command.limits, self.loaded
        _release_memory()
        runner = build_runner(self._model, self._draft, self.kernels, limits, eager=True)
        warmup.run_worst_step(runner, limits, self._model.spec.vocab_size)
        if runner.images and (vision := self._model.spec.vision):
            runner.images.warm_up(min(vision.most_tokens, limits.max_model_len))
        left = device_memory(self.kernels.device)[0] + loaded.cache_bytes(limits)
        if runner.images and self._model.shard.is_first:
            left -= self._load.config.cache.encoder_cache_bytes
        del runner
        _release_memory()
        free = left - _GRAPH_BYTES
        taken = loaded.weight_bytes + loaded.free_bytes - free
        if self.weights.is_shared and self._load.config.recovery.spare_workers:
            standby = max(taken - self._models.packed_bytes, 0) + _CONTEXT_BYTES
            taken, free = taken + standby, free - standby
        return msgspec.structs.replace(loaded, weight_bytes=taken, free_bytes=free)

    def allocate(self, command: Allocate) -> tuple[ModelRunner, KVCopier, Ready]:
        """Allocate the cache, compile and record the kernels, and warm up."""
        self._prepare(command)
        load, kernels = self._load, self.kernels
        faults = parse_faults(load.config.recovery.inject_fault)
        if own := [fault for fault in faults if fault.rank == load.rank]:
            faulty = FaultyKernels(kernels, own, self._model, self.weights, lambda: runner.cache)
            kernels = cast(Kernels, faulty)
        if load.trace:
            kernels = cast(Kernels, TracingKernels(kernels))
        eager = load.config.device.enforce_eager or load.trace
        keeps, cache, weights = load.config.recovery.keep_memory, self._cache, self.weights
        allocate = cache if keeps else allocate_private
        runner = build_runner(
            self._model,
            self._draft,
            self.kernels,
            command.limits,
            eager=eager,
            allocate=allocate,
            wrapped=kernels,
        )
        if not load.trace:  # the tracer cannot follow a pass that is all padding
            runner.prepare(self._show_compiling)
        self._board.enter(Phase.WARMING_UP)
        warmup.run_one_request(runner, command.limits)
        if vision := self._model.spec.vision:
            row_counts = kernels.row_classes if kernels.device.type != "cpu" else [1]
            warmup.run_encoder(runner, command.limits, vision, row_counts)
        if not load.trace:
            kernels.begin_serving()
        copier = KVCopier(self.kernels, runner.cache, command.limits, runner.note_imported)
        reasons = (each.missing for each in (weights, cache) if not each.is_shared)
        return (
            runner,
            copier,
            Ready(
                kernels=kernels.name,
                threads=self._threads,
                build=f"{kernels.build_id()}, models {source_digest()}",
                assured=kernels.invariant
                and self._model.invariant
                and load.config.device.deterministic,
                padded_sizes=runner.padded_sizes,
                torch=str(torch.__version__),
                block_bytes=copier.blocks.entry_bytes,
                state_bytes=copier.states.entry_bytes,
                weights_generation=weights.generation,
                reload_reason=weights.missing,
                new_cache_reason=cache.missing if keeps else NOT_KEPT,
                unshared_reason=next(reasons, ""),
            ),
        )

    def _prepare(self, command: Measure | Allocate) -> None:
        if self._prepared:
            return
        self._prepared, kernels, config = True, self.kernels, self._load.config
        kernels.compile(self._show_compiling)
        self._board.enter(Phase.WARMING_UP)
        if command.rendezvous:
            self._join_ranks(command.rendezvous)
        if kernels.peers:
            warmup.exercise_collectives(kernels, cast(Decoder, self._model), command.limits)
        if not isinstance(self._model, NativeModel):
            return  # a transformers fallback model was checked when it loaded
        # A trace looks for a faulty kernel, so the self-test must not replace that kernel first.
        if kernels.name == "triton" and kernels.device.type == "cuda" and not self._load.trace:
            from llmkit.engine.worker.selftest import replace_failing_kernels
            from llmkit.kernels.triton import TritonKernels

            self._board.enter(Phase.COMPILING)
            block_size, lora = config.cache.block_size, command.limits.lora
            replace_failing_kernels(
                self._model, cast(TritonKernels, kernels), block_size, lora=lora
            )
            _release_memory()

    def _join_ranks(self, rendezvous: tuple[str, int]) -> None:
        load, kernels, layout = self._load, self.kernels, self._load.config.device
        shards = layout.tensor_parallel_size
        with self._board.communicating():
            init_process_group(
                load.rank, layout.ranks, load.placement.address, rendezvous, kernels.device
            )
            if shards > 1:
                kernels.peers = Collectives(shards, kernels.device, ordered=layout.deterministic)
        if layout.pipeline_parallel_size > 1:
            kernels.neighbours = Neighbours(shards)

    def _show_compiling(self, done: int, total: int) -> None:
        self._board.enter(Phase.COMPILING, done, total)


def _release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
