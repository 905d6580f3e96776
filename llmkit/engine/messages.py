"""What the host and a worker say to each other, besides steps and their results.

In order: `LoadModel` and `Loaded`; at a GPU's first start, `Measure` and `Loaded` again;
`Allocate` and `Ready`; then steps. `Failure` can be the reply to any of them. `Masks` has no reply.
"""

from typing import Literal

import msgspec

from llmkit.checkpoint.spec import Checkpoint
from llmkit.config.engine import EngineConfig
from llmkit.engine.limits import Limits
from llmkit.engine.masks import Masks
from llmkit.engine.step import Step, StepResult


class Message(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    pass


class RankPlacement(msgspec.Struct, frozen=True, kw_only=True):
    """A rank's place on its machine, which only its executor knows."""

    address: str = "127.0.0.1"  # at which the other ranks reach it
    device: int = 0  # counted from the one that --device names
    sharers: int = 1  # the ranks of all replicas that divide the machine's cores and memory
    checkpoint: Checkpoint | None = None  # the machine's own copy, if it is not the host's


class LoadModel(Message, frozen=True, kw_only=True):
    config: EngineConfig
    checkpoint: Checkpoint
    rank: int
    seat: RankPlacement = RankPlacement()
    trace: bool = False  # check each kernel call against the reference


class Device(msgspec.Struct, frozen=True, kw_only=True):
    name: str  # PyTorch's, such as "cpu" or "cuda:1"
    model: str = ""
    uuid: str | None = None

    @property
    def is_cuda(self) -> bool:
        return self.name.startswith("cuda")


class Loaded(Message, frozen=True, kw_only=True):
    device: Device
    block_bytes: int  # of one block, over all of this rank's layers
    state_bytes: int = 0  # of one request's recurrent state
    weight_bytes: int  # with all else but the cache
    free_bytes: int  # what the cache could have now
    total_bytes: int  # this rank's share of its device
    rendezvous_port: int | None = None  # where the first of several ranks awaits the others

    def cache_bytes(self, limits: Limits) -> int:
        return limits.num_blocks * self.block_bytes + limits.states * self.state_bytes


class Measure(Message, frozen=True, kw_only=True):
    """Run the worst step of these limits, and say how much memory is left."""

    limits: Limits
    rendezvous: tuple[str, int] | None = None


class Allocate(Message, frozen=True, kw_only=True):
    limits: Limits
    rendezvous: tuple[str, int] | None = None


class Ready(Message, frozen=True, kw_only=True):
    kernels: str
    threads: int
    build: str  # differs between builds and hardware that may round differently
    assured: bool  # whether logits are bit-identical in any batch
    padded_sizes: tuple[int, ...] = ()  # the rows of its CUDA graphs
    torch: str = ""
    # Of its part of a tier's entry.
    block_bytes: int = 0
    state_bytes: int = 0


class Copying(msgspec.Struct, frozen=True, kw_only=True):
    """On the copy socket. The entries' bytes follow it, and one byte answers; or they answer."""

    part: Literal["block", "state"]
    places: list[int]
    inward: bool


class TraceFinding(msgspec.Struct, frozen=True, kw_only=True):
    """The kernel call at which a traced rank stopped, and the first row that was wrong."""

    kernel: str
    weight: str
    what: str
    slot: int
    position: int


class Failure(Message, frozen=True, kw_only=True):
    """An exception, after which the worker does no more."""

    error: str  # the exception's class
    message: str
    traceback: str
    out_of_memory: bool = False
    finding: TraceFinding | None = None
    in_host: bool = False  # the host raised it, while it handled this rank's reply


class Passed(Message, frozen=True, kw_only=True):
    """The answer to a step from a stage that is not the last."""


Command = LoadModel | Measure | Allocate | Step | Masks
Reply = Loaded | Ready | StepResult | Passed | Failure
