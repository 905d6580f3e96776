"""The host's side of a replica's agents, and of the workers that they run.

The host detects a lost node itself. Ray's health checks are set for the whole cluster, so they
cannot follow --step-timeout, and they test the node's link to the head, not its link to the host.
"""

import asyncio
import contextlib
import itertools
import logging
import socket
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any, TypeVar

from llmkit.config.engine import RecoveryConfig
from llmkit.engine.executors.interface import Worker
from llmkit.engine.executors.message_stream import MessageStream
from llmkit.engine.executors.ray.auth import AuthToken, connect_with_token
from llmkit.engine.executors.ray.messages import (
    AgentCall,
    AgentInfo,
    AgentLog,
    AgentMessage,
    AgentReply,
    AgentRequest,
    CheckModel,
    GetStacks,
    KillWorker,
    Node,
    OpenPorts,
    PollStates,
    ResetOomBaseline,
    StartWorker,
    WorkerState,
)
from llmkit.engine.executors.shortage import ShortageError, detecting_shortage
from llmkit.engine.messages import RankPlacement
from llmkit.engine.recovery.incident import Exit
from llmkit.engine.recovery.watchdog import Watchdog
from llmkit.engine.wire import frame
from llmkit.util.progress_board import RankProgress

log = logging.getLogger(__name__)

T = TypeVar("T")

# The timeout while a worker is being killed, so that under a long --step-timeout a cut link is not
# mistaken for a worker that will not exit.
_KILL_TIMEOUT = 10.0
_SHORTEST_CONNECT_WAIT = 5.0  # TCP takes a second to repeat a lost first packet


class NodeUnreachable(Exception):
    """The node does not answer, or its connection has broken."""


class NodeRefused(Exception):
    """The node answers, but cannot do what was asked."""

    def __init__(self, text: str, node: Node) -> None:
        super().__init__(text)
        self.node = node


class RemoteAgent:
    """The host's connection to one agent.

    It polls the workers' states a few times a second, which also detects a node that is silent.
    """

    def __init__(self, info: AgentInfo, visible_gpus: list[str], config: RecoveryConfig) -> None:
        self.node, self._visible_gpus = info.node, visible_gpus
        self.device = visible_gpus.index(info.gpu) if info.gpu else 0
        self.name = f"{info.hostname} ({info.node.address})"
        self.lost: str | None = None  # why the agent counts as lost, if it does
        self._auth_token, self._loop = info.auth_token, asyncio.get_running_loop()
        self._peer_timeout, self._interval = config.step_timeout, Watchdog(config).interval
        self._stream = MessageStream(AgentMessage, self._on_message)
        self._connection: socket.socket | None = None
        self._numbers = itertools.count(1)
        self._replies: dict[int, asyncio.Future[AgentReply | None]] = {}
        self._workers: dict[int, RemoteWorker] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._silent_for = 0.0

    async def connect(self) -> None:
        self._connection = await self._connect_with_token(self._auth_token)
        await self._stream.connect(self._connection)
        self._stream.closed.add_done_callback(lambda _: self.close("its connection broke"))
        self._poll()

    def close(self, why: str) -> None:
        """Disconnect, and count the workers as exited. The agent kills them once it notices."""
        if self.lost:
            return
        self.lost = why
        if self._timer:
            self._timer.cancel()
        if self._connection:
            self._stream.close(self._connection)
        for reply in self._replies.values():
            if not reply.done():
                reply.set_result(None)
        for number in list(self._workers):
            self._on_message(WorkerState(worker=number, exit=Exit(unreachable=why)))

    def send(self, request: AgentRequest) -> int:
        """Send a request without waiting for its reply, and return its number."""
        self._stream.send(frame(AgentCall(number := next(self._numbers), request)))
        return number

    async def ask(self, request: AgentRequest) -> AgentReply:
        """Send a request and return its reply.

        Raises `NodeUnreachable`, `NodeRefused` or `ShortageError`.
        """
        reply = None
        if not self.lost:
            number = self.send(request)
            self._replies[number] = self._loop.create_future()
            try:
                reply = await self._replies[number]
            finally:
                del self._replies[number]
        if not reply:
            raise NodeUnreachable(f"Node {self.name} cannot be reached: {self.lost}.")
        if reply.is_shortage:
            raise ShortageError(f"On {self.name}: {reply.refusal}")
        if reply.refusal:
            raise NodeRefused(f"Node {self.name} cannot run its rank. {reply.refusal}", self.node)
        return reply

    async def start_worker(self) -> "RemoteWorker":
        number = next(self._numbers)
        auth_tokens = (await self.ask(OpenPorts(worker=number))).auth_tokens
        with contextlib.ExitStack() as on_error:
            steps, copies = [
                on_error.enter_context(await self._connect_with_token(t)) for t in auth_tokens
            ]
            worker = self._workers[number] = RemoteWorker(self, number, steps, copies)
            on_error.callback(worker.kill)
            await self.ask(StartWorker(worker=number, gpus=self._visible_gpus))
            on_error.pop_all()
        return worker

    async def _connect_with_token(self, auth_token: AuthToken) -> socket.socket:
        try:
            async with asyncio.timeout(max(self._peer_timeout, _SHORTEST_CONNECT_WAIT)):
                with detecting_shortage():  # the host's own, for which the node is not lost
                    return await connect_with_token(auth_token)
        except OSError as error:
            self.close(
                f"its port {auth_token.port} takes no connection ({str(error) or 'no answer'})"
            )
            raise NodeUnreachable(f"Node {self.name} cannot be reached: {self.lost}.") from None

    def _poll(self) -> None:
        """Ask for the workers' states, or give up on an agent that has been silent too long.

        Silence is counted in polls and not by the clock, so a pause of the host adds only one
        interval.
        """
        killing = any(worker.killed for worker in self._workers.values())
        peer_timeout = min(self._peer_timeout, _KILL_TIMEOUT) if killing else self._peer_timeout
        if self._silent_for >= peer_timeout:
            self.close(f"no answer for {peer_timeout:g} s")
        elif not self.lost:
            self._silent_for += self._interval
            self.send(PollStates())
            self._timer = self._loop.call_later(self._interval, self._poll)

    def _on_message(self, message: AgentMessage) -> None:
        self._silent_for = 0.0
        if isinstance(message, AgentLog):
            log.warning("On %s: %s", self.name, message.text)
        elif isinstance(message, WorkerState):
            if worker := self._workers.get(message.worker):
                worker.update(message)
                if message.exit:
                    del self._workers[message.worker]
        elif (reply := self._replies.get(message.number)) and not reply.done():
            reply.set_result(message)


class RemoteWorker(Worker):
    """A worker on a Ray node, with the state that its agent last reported."""

    def __init__(
        self, agent: RemoteAgent, number: int, steps: socket.socket, copies: socket.socket
    ) -> None:
        self.host, self.pid, self.placement = agent.name, 0, RankPlacement()
        self.killed = False
        self.connection, self.copy_connection = steps, copies
        self.exited: asyncio.Future[Exit] = asyncio.get_running_loop().create_future()
        self._agent, self._number = agent, number
        self._progress, self._stopped, self._stderr = RankProgress(), False, ""

    def update(self, state: WorkerState) -> None:
        # An unreachable worker keeps its last known state.
        if not (state.exit and state.exit.unreachable):
            self.pid, self._progress, self._stopped = state.pid, state.progress, state.stopped
        if state.stderr is not None:
            self._stderr = state.stderr
        if state.exit:
            self.exited.set_result(state.exit)

    def progress(self) -> RankProgress:
        return self._progress

    def is_stopped(self) -> bool:
        return self._stopped

    def is_healthy(self) -> bool:
        return not (self._stopped or self.exited.done())

    def stderr(self) -> str:
        return self._stderr

    async def stacks(self) -> str:
        """Fetch the stacks. This also refreshes the state, or finds the node unreachable."""
        try:
            return (await self._agent.ask(GetStacks(worker=self._number))).text
        except (NodeUnreachable, NodeRefused):
            return ""

    def kill(self) -> None:
        if not self.killed:
            self.killed = True
            self._agent.send(KillWorker(worker=self._number))

    def reset_oom_baseline(self) -> None:
        self._agent.send(ResetOomBaseline(worker=self._number))


class AgentGroup:
    """The agents of one placement of a replica. When one is lost, the whole group is replaced."""

    def __init__(
        self, infos: Sequence[AgentInfo], config: RecoveryConfig, release: Callable[[], None]
    ) -> None:
        self._agents = [RemoteAgent(info, gpus, config) for info, gpus in assign_ranks(infos)]
        self._release = release

    @property
    def nodes(self) -> list[Node]:
        """The node of each rank, in rank order."""
        return [agent.node for agent in self._agents]

    @property
    def lost(self) -> list[Node]:
        return [agent.node for agent in self._agents if agent.lost]

    async def connect(self) -> None:
        await gather_or_cancel(agent.connect() for agent in self._agents)

    async def launch(self, check: CheckModel, ranks_by_node: Counter[Node]) -> list[Worker]:
        """Check the model on every node, and return a worker for each rank.

        Raises `NodeUnreachable`, `NodeRefused` or `ShortageError`.
        """

        async def launch_rank(agent: RemoteAgent) -> Worker:
            worker = await agent.start_worker()  # first, so that imports overlap with the check
            on_error.callback(worker.discard)
            checkpoint = (await agent.ask(check)).checkpoint
            worker.placement = RankPlacement(
                address=agent.node.address,
                device=agent.device,
                ranks_on_node=ranks_by_node[agent.node],
                checkpoint=checkpoint,
            )
            return worker

        with contextlib.ExitStack() as on_error:
            workers = await gather_or_cancel(map(launch_rank, self._agents))
            on_error.pop_all()
        return workers

    def close(self) -> None:
        for agent in self._agents:
            agent.close("it was released")
        self._release()


async def gather_or_cancel(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `asyncio.gather`, but the first exception also cancels the other coroutines."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


def assign_ranks(infos: Sequence[AgentInfo]) -> list[tuple[AgentInfo, list[str]]]:
    """Sort the agents into rank order, and pair each with the GPUs that it may see.

    The ranks of a node are consecutive, so that a pipeline stage stays on one node where it can.
    They see each other's GPUs, which NCCL needs in order to use the links between them.
    """
    sizes = Counter(info.node for info in infos)
    ordered = sorted(infos, key=lambda g: (-sizes[g.node], g.node.address, g.node.id, g.gpu or ""))
    return [(info, [g.gpu for g in ordered if g.gpu and g.node == info.node]) for info in ordered]
