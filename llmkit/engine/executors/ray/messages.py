"""What the host says to the driver and to an agent, and what they say back."""

import msgspec

from llmkit.checkpoint.spec import Checkpoint
from llmkit.config.engine import ModelConfig
from llmkit.engine.executors.ray.auth import AuthToken
from llmkit.engine.messages import Message
from llmkit.engine.recovery.incident import Exit
from llmkit.util.progress_board import Mark


class Node(msgspec.Struct, frozen=True, kw_only=True):
    id: str  # Ray's, which is new each time a machine joins
    address: str


class Greeting(msgspec.Struct, frozen=True, kw_only=True):
    """How to reach a new agent. It passes through Ray, as bytes."""

    node: Node
    hostname: str
    gpu: str | None  # the one that Ray gave it, as CUDA_VISIBLE_DEVICES names it
    ticket: AuthToken


# To the driver.


class Place(Message, frozen=True, kw_only=True):
    """Start an agent for each rank of one replica, and keep them until `Release`."""

    order: int
    ranks: int
    cpus: int  # of each rank
    gpu: bool | None  # None takes GPUs if the cluster has any
    build: dict[str, str]
    patience: float  # seconds after which an agent counts the host as cut off
    lost: list[Node]  # avoided until they answer again
    unfit: list[Node]  # avoided for good


class Release(Message, frozen=True, kw_only=True):
    order: int


# From the driver.


class NoRoom(Message, frozen=True, kw_only=True):
    order: int
    text: str  # what is needed, and what there is


class Returned(Message, frozen=True, kw_only=True):
    """A lost node has answered."""

    order: int
    node: Node


class Placed(Message, frozen=True, kw_only=True):
    order: int
    greetings: list[Greeting]


class Setback(Message, frozen=True, kw_only=True):
    order: int
    text: str
    unfit: Node | None = None  # the node that can never serve, if that is the cause


Order = Place | Release
News = NoRoom | Returned | Placed | Setback


# To an agent. Each request gets one answer. The host numbers the workers.


class Check(Message, frozen=True, kw_only=True):
    """Find the model and see that it is the host's. The answer has that copy."""

    model: ModelConfig
    draft: ModelConfig | None
    checkpoint: Checkpoint


class Invite(Message, frozen=True, kw_only=True):
    """The answer has the tickets of the worker's two sockets."""

    worker: int


class Start(Message, frozen=True, kw_only=True):
    """The answer has its pid."""

    worker: int
    gpus: list[str]  # those that it may see


class Look(Message, frozen=True, kw_only=True):
    """Send each worker's state. It is also the host's test of the link."""


class Examine(Message, frozen=True, kw_only=True):
    """Send this worker's state. The answer is its stacks."""

    worker: int


class Kill(Message, frozen=True, kw_only=True):
    worker: int


Request = Check | Invite | Start | Look | Examine | Kill


class Call(msgspec.Struct, frozen=True):
    number: int
    request: Request


# From an agent.


class Answer(Message, frozen=True, kw_only=True):
    number: int = 0
    text: str = ""
    refusal: str | None = None
    tickets: tuple[AuthToken, ...] = ()
    pid: int = 0
    checkpoint: Checkpoint | None = None


class State(Message, frozen=True, kw_only=True):
    worker: int
    mark: Mark = Mark()
    stopped: bool = False
    stderr: str | None = None  # None if it has not changed
    exit: Exit | None = None


class Remark(Message, frozen=True, kw_only=True):
    """A line for the host's log."""

    text: str


Report = Answer | State | Remark
