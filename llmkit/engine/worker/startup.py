"""The start of a rank: load, meet the others, measure, allocate and warm up."""

import gc
from typing import cast

import msgspec
import torch

from llmkit.checkpoint import footprint
from llmkit.checkpoint.sharding import shard_of
from llmkit.config.faults import parse_faults
from llmkit.engine.messages import Allocate, Load, Loaded, Measure, Ready
from llmkit.engine.sizing import WORKING_BYTES, format_bytes
from llmkit.engine.worker import warmup
from llmkit.engine.worker.device import describe, device_memory, open_kernels
from llmkit.engine.worker.faults import FaultyKernels
from llmkit.engine.worker.runner import Runner
from llmkit.engine.worker.tracing import TracingKernels
from llmkit.errors import ConfigError
from llmkit.kernels.collectives import Collectives, Neighbours, meet, open_rendezvous
from llmkit.kernels.interface import Kernels
from llmkit.machine import usable_cores
from llmkit.models import open_model, source_digest
from llmkit.models.decoder import Decoder
from llmkit.models.interface import Model
from llmkit.progress import Board, Phase

_GRAPH_BYTES = 512 * 2**20  # the driver's copies of the graphs, and of kernels loaded later


class Startup:
    """Making it loads the model. `measure` may follow, and then `allocate`."""

    def __init__(self, load: Load, board: Board) -> None:
        self._load, self._board, config = load, board, load.config
        ranks, seat = config.device.ranks, load.seat
        board.enter(Phase.LOADING)
        self._threads = config.device.cpu_threads or max(usable_cores() // seat.sharers, 1)
        torch.set_num_threads(self._threads)
        dtype = getattr(torch, load.checkpoint.spec.dtype)
        self.kernels = open_kernels(config.device, dtype, seat.device, self._threads, board)
        self.kernels.check_block_size(config.cache.block_size)
        # It serves for as long as it is referenced.
        self._store = open_rendezvous(seat.address, ranks) if ranks > 1 and not load.rank else None
        self._model, self.loaded = self._load_model()
        self._prepared = False

    def _load_model(self) -> tuple[Model, Loaded]:
        load, device = self._load, self.kernels.device
        spec = load.checkpoint.spec
        layout = load.config.device
        shard = shard_of(
            spec, load.rank, layout.tensor_parallel_size, layout.pipeline_parallel_size
        )
        total, done = footprint.parameter_count(spec, shard), 0
        needed = footprint.weight_bytes(spec, shard) + WORKING_BYTES
        sharers = load.seat.sharers if device.type == "cpu" else 1
        free, device_bytes = (size // sharers for size in device_memory(device))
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

        model = open_model(load.checkpoint, load.config.model, self.kernels, shard, count)
        return model, Loaded(
            device=describe(device),
            block_bytes=footprint.token_bytes(spec, shard) * load.config.cache.block_size,
            state_bytes=footprint.state_bytes(spec, shard),
            weight_bytes=needed,
            free_bytes=free - needed,
            total_bytes=device_bytes,
            rendezvous_port=self._store.port if self._store else None,
        )

    def measure(self, command: Measure) -> Loaded:
        """What is left for the cache once the worst legal step has had all that it needs."""
        self._prepare(command)
        limits, loaded = command.limits, self.loaded
        _release_memory()
        runner = Runner(self._model, self.kernels, limits, eager=True)
        warmup.run_worst_step(runner, limits, self._model.spec.vocab_size)
        left = device_memory(self.kernels.device)[0] + loaded.cache_bytes(limits)
        del runner
        _release_memory()
        free = left - _GRAPH_BYTES
        taken = loaded.weight_bytes + loaded.free_bytes - free
        return msgspec.structs.replace(loaded, weight_bytes=taken, free_bytes=free)

    def allocate(self, command: Allocate) -> tuple[Runner, Ready]:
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
        runner = Runner(self._model, kernels, command.limits, eager=eager)
        if not load.trace:  # the tracer cannot follow a pass that is all padding
            runner.prepare(self._show_compiling)
        self._board.enter(Phase.WARMING_UP)
        warmup.run_one_request(runner, command.limits)
        if not load.trace:
            kernels.begin_serving()
        return runner, Ready(
            kernels=kernels.name,
            threads=self._threads,
            build=f"{kernels.build_id()}, models {source_digest()}",
            assured=kernels.invariant
            and self._model.invariant
            and load.config.device.deterministic,
            padded_sizes=runner.padded_sizes,
        )

    def _prepare(self, command: Measure | Allocate) -> None:
        if self._prepared:
            return
        self._prepared, kernels, config = True, self.kernels, self._load.config
        kernels.compile(self._show_compiling)
        self._board.enter(Phase.WARMING_UP)
        if command.rendezvous:
            self._meet(command.rendezvous)
        if kernels.peers:
            warmup.exercise_collectives(kernels, cast(Decoder, self._model), command.limits)
        if not isinstance(self._model, Decoder):
            return  # it was checked as it loaded, against transformers
        # A trace is there to find a faulty kernel, and must not find it replaced.
        if kernels.name == "triton" and kernels.device.type == "cuda" and not self._load.trace:
            from llmkit.engine.worker.selftest import mend_kernels
            from llmkit.kernels.triton import TritonKernels

            self._board.enter(Phase.COMPILING)
            mend_kernels(self._model, cast(TritonKernels, kernels), config.cache.block_size)
            _release_memory()

    def _meet(self, rendezvous: tuple[str, int]) -> None:
        load, kernels, layout = self._load, self.kernels, self._load.config.device
        shards = layout.tensor_parallel_size
        with self._board.meeting():
            meet(load.rank, layout.ranks, load.seat.address, rendezvous, kernels.device)
            if shards > 1:
                kernels.peers = Collectives(shards, kernels.device, ordered=layout.deterministic)
        if layout.pipeline_parallel_size > 1:
            kernels.neighbours = Neighbours(shards)

    def _show_compiling(self, done: int, total: int) -> None:
        self._board.enter(Phase.COMPILING, done, total)


def _release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
