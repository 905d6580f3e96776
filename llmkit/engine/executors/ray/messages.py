"""The messages between the host and the driver, and between the host and an agent."""

import msgspec

from llmkit.checkpoint.spec import Checkpoint
from llmkit.config.engine import ModelConfig
from llmkit.engine.executors.ray.auth import AuthToken
from llmkit.engine.messages import Message
from llmkit.engine.recovery.incident import Exit
from llmkit.util.progress_board import RankProgress


class Node(msgspec.Struct, frozen=True, kw_only=True):
    """A machine in the Ray cluster."""

    id: str  # Ray's node id, which is new each time a machine joins
    address: str


class AgentInfo(msgspec.Struct, frozen=True, kw_only=True):
    """How to reach a new agent. It passes through Ray, as bytes."""

    node: Node
    hostname: str
    gpu: str | None  # the GPU that Ray assigned, as CUDA_VISIBLE_DEVICES names it
    auth_token: AuthToken


# To the driver.


class PlaceReplica(Message, frozen=True, kw_only=True):
    """Start an agent for each rank of one replica, and keep them until `ReleaseReplica`."""

    placement_id: int
    ranks: int
    cpus: int  # for each rank
    gpu: bool | None  # None takes GPUs if the cluster has any
    build: dict[str, str]
    peer_timeout: float  # seconds after which an agent counts the host as cut off
    lost: list[Node]  # avoided until they answer again
    unusable: list[Node]  # avoided permanently


class ReleaseReplica(Message, frozen=True, kw_only=True):
    """End the agents of a placement, and free its resources."""

    placement_id: int


# From the driver.


class NoRoom(Message, frozen=True, kw_only=True):
    """The placement is still waiting for resources."""

    placement_id: int
    text: str  # describes what is needed, and what the cluster has


class NodeReturned(Message, frozen=True, kw_only=True):
    """A lost node has answered."""

    placement_id: int
    node: Node


class ReplicaPlaced(Message, frozen=True, kw_only=True):
    """Every rank has an agent, which is waiting for the host to connect."""

    placement_id: int
    infos: list[AgentInfo]


class PlacementFailed(Message, frozen=True, kw_only=True):
    """The placement has failed, for the reason in `text`."""

    placement_id: int
    text: str
    unusable: Node | None = None  # the node that can never serve, if that is the cause


DriverRequest = PlaceReplica | ReleaseReplica
DriverReply = NoRoom | NodeReturned | ReplicaPlaced | PlacementFailed


# To an agent. Each request gets one reply. The host numbers the workers.


class CheckModel(Message, frozen=True, kw_only=True):
    """Find the model and check that it matches the host's. The reply has the node's copy."""

    model: ModelConfig
    draft: ModelConfig | None
    checkpoint: Checkpoint


class OpenPorts(Message, frozen=True, kw_only=True):
    """Listen for a new worker's two connections. The reply has their auth tokens."""

    worker: int


class StartWorker(Message, frozen=True, kw_only=True):
    """Start the worker on those connections, and send its state."""

    worker: int
    gpus: list[str]  # the GPUs that the worker may see


class PollStates(Message, frozen=True, kw_only=True):
    """Send each worker's state. The host also uses this as a heartbeat."""


class GetStacks(Message, frozen=True, kw_only=True):
    """Send this worker's state. The reply has its stacks."""

    worker: int


class KillWorker(Message, frozen=True, kw_only=True):
    """Kill this worker, and send its final state."""

    worker: int


class ResetOomBaseline(Message, frozen=True, kw_only=True):
    """This worker takes over, so no earlier OOM kill on the node was its own."""

    worker: int


AgentRequest = (
    CheckModel | OpenPorts | StartWorker | PollStates | GetStacks | KillWorker | ResetOomBaseline
)


class AgentCall(msgspec.Struct, frozen=True):
    """A request, with the number that its reply will carry."""

    number: int
    request: AgentRequest


# From an agent.


class AgentReply(Message, frozen=True, kw_only=True):
    """The reply to a `AgentCall`. If the request failed, `refusal` says why."""

    number: int = 0
    text: str = ""
    refusal: str | None = None
    is_shortage: bool = False  # the refusal is a `ShortageError`'s, so the node stays usable
    auth_tokens: tuple[AuthToken, ...] = ()
    checkpoint: Checkpoint | None = None


class WorkerState(Message, frozen=True, kw_only=True):
    """One worker's progress, output and exit status."""

    worker: int
    pid: int = 0
    progress: RankProgress = RankProgress()
    stopped: bool = False
    stderr: str | None = None  # None if it has not changed
    exit: Exit | None = None


class AgentLog(Message, frozen=True, kw_only=True):
    """A line for the host's log."""

    text: str


AgentMessage = AgentReply | WorkerState | AgentLog
