"""The messages between the host and a worker, other than steps and their results.

The host sends `LoadModel`, and the worker answers `Loaded`. At the first start on a GPU, the host
then sends `Measure`, which gets another `Loaded`. Next, `Allocate` gets `Ready`, and steps follow.
`Failure` can be the reply to any of these. `Masks` and `LoadAdapter` have no reply.
"""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from llmkit.checkpoint.cache_specs import ONE_FULL_GROUP, Windows
from llmkit.checkpoint.lora.adapter import LoraModule
from llmkit.checkpoint.spec import Checkpoint
from llmkit.config.engine import EngineConfig
from llmkit.engine.limits import Limits
from llmkit.engine.masks import Masks
from llmkit.engine.step import NO_SUMS, Longs, Step, StepResult


class Message(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    pass


class RankPlacement(msgspec.Struct, frozen=True, kw_only=True):
    """A rank's place on its machine, which only its executor knows."""

    address: str = "127.0.0.1"  # where the other ranks can reach it
    device: int = 0  # counted from the one that --device names
    ranks_on_node: int = 1  # how many ranks, of all replicas, share the machine's cores and memory
    checkpoint: Checkpoint | None = None  # the machine's own copy, if it is not the host's


# What a worker does with the memory that earlier workers have left. It maps it and replaces what
# it cannot map, only maps it because other workers are using it, or replaces all of it.
KeptMemory = Literal["map-or-replace", "map", "replace"]


class LoadModel(Message, frozen=True, kw_only=True):
    """Tells a worker which rank it is, and to load its part of the model."""

    config: EngineConfig
    checkpoint: Checkpoint
    rank: int
    placement: RankPlacement = RankPlacement()
    windows: Windows = ONE_FULL_GROUP  # the cache groups, which decide the size of a block
    trace: bool = False  # check each kernel call against the reference
    kept_memory: KeptMemory = "map-or-replace"
    cache_bytes: int = 0  # at a restart, the size of the cache that the rank had


class Device(msgspec.Struct, frozen=True, kw_only=True):
    """The device that a rank runs on."""

    name: str  # as PyTorch names it, such as "cpu" or "cuda:1"
    model: str = ""
    uuid: str | None = None

    @property
    def is_cuda(self) -> bool:
        return self.name.startswith("cuda")


class Loaded(Message, frozen=True, kw_only=True):
    """A rank's memory use after loading, from which the host sizes the KV cache."""

    device: Device
    block_bytes: int  # the size of this rank's part of one block
    state_bytes: int = 0  # the size of one request's recurrent state
    weight_bytes: int  # the weights, and everything else except the cache
    free_bytes: int  # the memory that is now available for the cache
    total_bytes: int  # this rank's share of its device
    rendezvous_port: int | None = None  # where the first of several ranks awaits the others
    read_files: bool = True  # false if it mapped the weights that an earlier worker packed
    has_cache: bool = False  # an earlier worker's KV cache was kept, so no memory is needed for it
    has_mixed_heads: bool = False  # see `cache_specs.has_mixed_heads`

    def cache_bytes(self, limits: Limits) -> int:
        return limits.num_blocks * self.block_bytes + limits.states * self.state_bytes


class Measure(Message, frozen=True, kw_only=True):
    """Tells a worker to run the largest step of these limits, and report the memory left."""

    limits: Limits
    rendezvous: tuple[str, int] | None = None


class Allocate(Message, frozen=True, kw_only=True):
    """Tells a worker to allocate its KV cache and warm up."""

    limits: Limits
    rendezvous: tuple[str, int] | None = None


class Ready(Message, frozen=True, kw_only=True):
    """A rank can take steps. It describes the kernels and hardware that determine its logits."""

    kernels: str
    threads: int
    build: str  # differs between builds and hardware that may round differently
    assured: bool  # whether it is batch-invariant: logits are bit-identical in any batch
    padded_sizes: tuple[int, ...] = ()  # the row counts that it has CUDA graphs for
    torch: str = ""
    # The sizes of this rank's part of an entry in a KV tier.
    block_bytes: int = 0
    state_bytes: int = 0
    weights_generation: int = 0  # equal for workers that map the same copy; 0 if it is private
    # Why the weights were loaded, and why the KV cache is new. Empty if they were taken over.
    reload_reason: str = ""
    new_cache_reason: str = ""
    unshared_reason: str = ""  # why they will not outlive this worker, if they will not


class LoadAdapter(Message, frozen=True, kw_only=True):
    """Puts an adapter in a slot, for the steps that follow. Its bytes follow the message."""

    slot: int
    modules: tuple[LoraModule, ...]
    size: int


class LoadCrops(Message, frozen=True, kw_only=True):
    """Gives a worker the next step's new crops, and frees others. Their pixels follow it."""

    crops: list[tuple[int, int, int]]  # the key, height and width of each
    freed: list[int]

    @property
    def size(self) -> int:
        return sum(3 * height * width for _, height, width in self.crops)


class CopyRequest(msgspec.Struct, frozen=True, kw_only=True):
    """A request on the copy socket to move KV entries into or out of a worker.

    If `to_worker`, the entries' bytes follow it, and the worker answers with one byte. Otherwise
    the worker answers with the entries' bytes.
    """

    part: Literal["block", "state"]
    places: list[int]
    to_worker: bool


class TraceFinding(msgspec.Struct, frozen=True, kw_only=True):
    """The kernel call at which a traced rank stopped, and the first row that was wrong."""

    kernel: str
    weight: str
    what: str
    slot: int
    position: int


class Failure(Message, frozen=True, kw_only=True):
    """Reports an exception. The worker does no more work after it."""

    error: str  # the exception's class
    message: str
    traceback: str
    out_of_memory: bool = False
    finding: TraceFinding | None = None
    in_host: bool = False  # the host raised it, while it handled this rank's reply


class StepForwarded(Message, frozen=True, kw_only=True, eq=False):
    """The answer to a step from a stage that is not the last."""

    cache_sums: Longs = NO_SUMS


def merge_results(replies: Sequence[Any]) -> StepResult:
    """Combine the ranks' answers to a step. A cache entry's checksum is the sum of its parts'."""
    result: StepResult = replies[-1]
    if len(replies) == 1 or not len(result.cache_sums):
        return result
    return msgspec.structs.replace(result, cache_sums=sum(each.cache_sums for each in replies))


Command = LoadModel | Measure | Allocate | LoadAdapter | LoadCrops | Step | Masks
Reply = Loaded | Ready | StepResult | StepForwarded | Failure
