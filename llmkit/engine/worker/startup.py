"""A rank's start-up: load the model, join the other ranks, profile memory, allocate, warm up."""

import gc
from typing import cast

import msgspec
import torch

from llmkit.checkpoint import footprint
from llmkit.checkpoint.sharding import shard_of
from llmkit.config.faults import parse_faults
from llmkit.engine.messages import Allocate, Loaded, LoadModel, Measure, Ready
from llmkit.engine.sizing import WORKING_BYTES, format_bytes
from llmkit.engine.worker import warmup
from llmkit.engine.worker.copier import KVCopier
from llmkit.engine.worker.device import describe, device_memory, open_kernels
from llmkit.engine.worker.faults import FaultyKernels
from llmkit.engine.worker.runner import ModelRunner
from llmkit.engine.worker.tracing import TracingKernels
from llmkit.errors import ConfigError
from llmkit.kernels.collectives import Collectives, Neighbours, init_process_group, open_rendezvous
from llmkit.kernels.interface import Kernels
from llmkit.models import open_model, source_digest
from llmkit.models.decoder import Decoder
from llmkit.models.interface import Model
from llmkit.util.machine import usable_cores
from llmkit.util.progress_board import Phase, ProgressBoard

_GRAPH_BYTES = 512 * 2**20  # the driver's copies of the graphs, and of kernels loaded later


class Startup:
    """The stages of start-up: the constructor loads, then `measure` (optional), then `allocate`."""

    def __init__(self, load: LoadModel, board: ProgressBoard) -> None:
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
        # The rendezvous store runs for as long as this reference is kept.
        self._store = (
            open_rendezvous(placement.address, ranks) if ranks > 1 and not load.rank else None
        )
        self._model, self._draft, self.loaded = self._load_models()
        self._prepared = False

    def _load_models(self) -> tuple[Model, Model | None, Loaded]:
        load, device, layout = self._load, self.kernels.device, self._load.config.device
        spec, sizes = (
            load.checkpoint.spec,
            (layout.tensor_parallel_size, layout.pipeline_parallel_size),
        )
        checkpoints = [each for each in (load.checkpoint, load.checkpoint.draft) if each]
        parts = [(each.spec, shard_of(each.spec, load.rank, *sizes)) for each in checkpoints]
        total, done = sum(footprint.parameter_count(*part) for part in parts), 0
        needed = sum(footprint.weight_bytes(*part) for part in parts) + WORKING_BYTES
        ranks_on_node = load.placement.ranks_on_node if device.type == "cpu" else 1
        free, device_bytes = (size // ranks_on_node for size in device_memory(device))
        if needed > free:
            kind = spec.quantization.scheme if spec.quantization else spec.dtype
            raise ConfigError(
                f"A rank of the model needs {format_bytes(needed)} of memory in {kind}, "
                f"and has {format_bytes(free)}. Free some, or use a smaller model."
            )

        def count(size: int) -> None:
            nonlocal done
            done += size
            self._board.enter(Phase.LOADING, min(done, total), total)

        model, *draft = (
            open_model(checkpoint, load.config.model, self.kernels, shard, count)
            for checkpoint, (_, shard) in zip(checkpoints, parts, strict=True)
        )
        token_bytes = sum(footprint.token_bytes(*part, load.windows) for part in parts)
        return (
            model,
            draft[0] if draft else None,
            Loaded(
                device=describe(device),
                block_bytes=token_bytes * load.config.cache.block_size,
                state_bytes=footprint.state_bytes(*parts[0]),
                weight_bytes=needed,
                free_bytes=free - needed,
                total_bytes=device_bytes,
                rendezvous_port=self._store.port if self._store else None,
            ),
        )

    def measure(self, command: Measure) -> Loaded:
        """Run the largest step that the limits allow, and report the memory left for the cache."""
        self._prepare(command)
        limits, loaded = command.limits, self.loaded
        _release_memory()
        runner = ModelRunner(self._model, self.kernels, limits, eager=True)
        if self._draft:
            runner.add_draft_model(self._draft, self.kernels, eager=True)
        warmup.run_worst_step(runner, limits, self._model.spec.vocab_size)
        left = device_memory(self.kernels.device)[0] + loaded.cache_bytes(limits)
        del runner
        _release_memory()
        free = left - _GRAPH_BYTES
        taken = loaded.weight_bytes + loaded.free_bytes - free
        return msgspec.structs.replace(loaded, weight_bytes=taken, free_bytes=free)

    def allocate(self, command: Allocate) -> tuple[ModelRunner, KVCopier, Ready]:
        """Allocate the cache, compile and record the kernels, and warm up."""
        self._prepare(command)
        load, kernels = self._load, self.kernels
        faults = parse_faults(load.config.recovery.inject_fault)
        if own := [fault for fault in faults if fault.rank == load.rank]:
            kernels = cast(
                Kernels, FaultyKernels(kernels, own, self._model.shard.layers.kept.start)
            )
        if load.trace:
            kernels = cast(Kernels, TracingKernels(kernels))
        eager = load.config.device.enforce_eager or load.trace
        runner = ModelRunner(self._model, kernels, command.limits, eager=eager)
        if self._draft:  # fault injection and tracing do not apply to the draft model
            runner.add_draft_model(self._draft, self.kernels, eager=eager)
        if not load.trace:  # the tracer cannot follow a pass that is all padding
            runner.prepare(self._show_compiling)
        self._board.enter(Phase.WARMING_UP)
        warmup.run_one_request(runner, command.limits)
        if not load.trace:
            kernels.begin_serving()
        copier = KVCopier(self.kernels, runner.caches, command.limits)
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
        if not isinstance(self._model, Decoder):
            return  # a transformers fallback model was checked when it loaded
        # A trace looks for a faulty kernel, so the self-test must not replace that kernel first.
        if kernels.name == "triton" and kernels.device.type == "cuda" and not self._load.trace:
            from llmkit.engine.worker.selftest import replace_failing_kernels
            from llmkit.kernels.triton import TritonKernels

            self._board.enter(Phase.COMPILING)
            replace_failing_kernels(
                self._model, cast(TritonKernels, kernels), config.cache.block_size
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
