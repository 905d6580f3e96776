"""Gives a rank its model and draft model: from kept memory, or else from the checkpoint."""

import time
from typing import cast

from llmkit.checkpoint import footprint
from llmkit.checkpoint.fallback import FALLBACK
from llmkit.checkpoint.lora.spec import plan_lora, slot_bytes
from llmkit.engine.memory_store import StoreClient, StoreKey
from llmkit.engine.messages import LoadModel
from llmkit.engine.sizing import WORKING_BYTES, format_bytes
from llmkit.engine.worker.device import device_memory
from llmkit.engine.worker.kept_weights import KeptWeights
from llmkit.errors import ConfigError
from llmkit.kernels.interface import Kernels
from llmkit.models import NativeModel, build_model, open_model
from llmkit.models.interface import Model
from llmkit.models.loader.catalog import CatalogLoader, WeightCatalog
from llmkit.util.progress_board import Phase

NOT_KEPT = "--no-keep-memory is set"
_RELEASE_SECONDS = 10.0  # how long a GPU's driver may take to free an ended process's memory
_POLL_SECONDS = 0.05


class RankModels:
    """A rank's part of the model and of any draft model, and the memory that they leave."""

    def __init__(
        self, load: LoadModel, kernels: Kernels, store: StoreClient, *, has_cache: bool
    ) -> None:
        self._has_cache = has_cache
        self._load, self._kernels, config = load, kernels, load.config
        sizes = (config.device.tensor_parallel_size, config.device.pipeline_parallel_size)
        self._checkpoints = [each for each in (load.checkpoint, load.checkpoint.draft) if each]
        self.parts = footprint.parts_of(load.checkpoint, load.rank, *sizes)
        self.packed_bytes = sum(
            footprint.weight_bytes(*part, packs_gguf=kernels.packs_gguf) for part in self.parts
        )
        (spec, shard), self._private_bytes = self.parts[0], WORKING_BYTES
        if lora := plan_lora(config.lora, spec, config.scheduler.max_num_seqs):
            self._private_bytes += slot_bytes(lora, spec, shard.layers.kept)
        key = StoreKey("weights", f"{kernels.device} {load.rank}")
        self.weights = KeptWeights(store, key, kernels)
        if not config.recovery.keep_memory:
            self.weights.missing = NOT_KEPT
        elif any(spec.family == FALLBACK for spec, _ in self.parts):
            self.weights.missing = "transformers owns this model's weights"
        else:
            self.model, *self._drafts = self._open_kept()
            return
        self._measure_memory(to_load=self.packed_bytes, sharers=1)
        self.model, *self._drafts = self._read()

    @property
    def draft(self) -> Model | None:
        return self._drafts[0] if self._drafts else None

    def _open_kept(self) -> list[Model]:
        def read() -> list[WeightCatalog]:
            return [cast(NativeModel, model).catalog for model in self._read()]

        catalogs = self.weights.map(may_replace=self._load.kept_memory != "map")
        scaling = self._load.config.scaling
        is_local = scaling.distributed_executor_backend != "ray"
        sharers = scaling.data_parallel_size if is_local and self._is_cpu else 1
        self._measure_memory(to_load=0 if catalogs else self.packed_bytes, sharers=sharers)
        catalogs = catalogs or self.weights.pack(read, self.packed_bytes)
        pairs = zip(catalogs, self.parts, strict=True)
        return [build_model(CatalogLoader(catalog), *part) for catalog, part in pairs]

    @property
    def _is_cpu(self) -> bool:
        return self._kernels.device.type == "cpu"

    def _measure_memory(self, *, to_load: int, sharers: int) -> None:
        """Compute this rank's share of its device. `sharers` replicas use one copy of weights."""
        ranks = self._load.placement.ranks_on_node if self._is_cpu else 1
        needed = to_load // sharers + self._private_bytes
        if self._load.cache_bytes and self._kernels.device.type == "cuda":
            self._await_release(needed + (0 if self._has_cache else self._load.cache_bytes))
        free, self.total_bytes = (size // ranks for size in device_memory(self._kernels.device))
        self.weight_bytes = self.packed_bytes // sharers + self._private_bytes
        self.free_bytes = max(free - needed, 0)
        if to_load and needed > free:
            kind = self._load.checkpoint.spec.precision
            fewer = ", or lower --max-loras or --max-lora-rank" * self._load.config.lora.enable_lora
            raise ConfigError(
                f"A rank of the model needs {format_bytes(needed)} of memory in {kind}, "
                f"and has {format_bytes(free)}. Free some, or use a smaller model{fewer}."
            )

    def _await_release(self, needed: int) -> None:
        """At a restart, wait until the last worker's memory is free, or the time is up."""
        deadline = time.monotonic() + _RELEASE_SECONDS
        while device_memory(self._kernels.device)[0] < needed and time.monotonic() < deadline:
            self._kernels.board.advance()
            time.sleep(_POLL_SECONDS)

    def _read(self) -> list[Model]:
        total, done = sum(footprint.parameter_count(*part) for part in self.parts), 0

        def count(size: int) -> None:
            nonlocal done
            done += size
            self._kernels.board.enter(Phase.LOADING, min(done, total), total)

        return [
            open_model(checkpoint, self._load.config.model, self._kernels, shard, count)
            for checkpoint, (_, shard) in zip(self._checkpoints, self.parts, strict=True)
        ]
