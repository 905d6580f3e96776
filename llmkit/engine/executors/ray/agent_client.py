"""The host's side of an agent, and of the workers that it runs."""

import asyncio
import contextlib
import itertools
import logging
import socket
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from llmkit.config.engine import RecoveryConfig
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
    StartWorker,
    WorkerState,
)
from llmkit.engine.messages import RankPlacement
from llmkit.engine.recovery.incident import Exit
from llmkit.engine.recovery.watchdog import Watchdog
from llmkit.engine.wire import frame
from llmkit.util.progress_board import Mark, Phase

log = logging.getLogger(__name__)

T = TypeVar("T")

_POLL = 0.05
_SPARE_POLLS = 6000
# The timeout while a worker is being killed, so that under a long --step-timeout a cut link is not
# mistaken for a worker that will not exit.
_KILL_TIMEOUT = 10.0
_SHORTEST_CONNECT_WAIT = 5.0  # TCP takes a second to repeat a lost first packet


class NodeUnreachable(Exception):
    """The node does not answer, or its connection has broken."""


class NodeRefused(Exception):
    """The node answers, but cannot do what was asked."""


class RemoteAgent:
    """The host's connection to one agent.

    It polls the workers' states a few times a second, which also detects a node that is silent.
    """

    def __init__(self, info: AgentInfo, config: RecoveryConfig) -> None:
        self.node, self.gpu = info.node, info.gpu
        self.name = f"{info.hostname} ({info.node.address})"
        self.lost: str | None = None  # why the agent counts as lost, if it does
        self._auth_token, self._loop = info.auth_token, asyncio.get_running_loop()
        self._peer_timeout, self._interval = config.step_timeout, Watchdog(config).interval
        self._stream = MessageStream(AgentMessage, self._on_report)
        self._connection: socket.socket | None = None
        self._numbers = itertools.count(1)
        self._answers: dict[int, asyncio.Future[AgentReply | None]] = {}
        self._workers: dict[int, RemoteWorker] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._silence = 0.0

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
        for answer in self._answers.values():
            if not answer.done():
                answer.set_result(None)
        for number in list(self._workers):
            self._on_report(WorkerState(worker=number, exit=Exit(unreachable=why)))

    def send(self, request: AgentRequest) -> int:
        """Send a request without waiting for its answer, and return its number."""
        self._stream.send(frame(AgentCall(number := next(self._numbers), request)))
        return number

    async def ask(self, request: AgentRequest) -> AgentReply:
        """Send a request and return its answer. Raises `NodeUnreachable` or `NodeRefused`."""
        answer = None
        if not self.lost:
            number = self.send(request)
            self._answers[number] = self._loop.create_future()
            try:
                answer = await self._answers[number]
            finally:
                del self._answers[number]
        if not answer:
            raise NodeUnreachable(f"Node {self.name} cannot be reached: {self.lost}.")
        if answer.refusal:
            raise NodeRefused(f"Node {self.name} cannot run its rank. {answer.refusal}")
        return answer

    async def start_worker(self, gpus: list[str]) -> "RemoteWorker":
        number = next(self._numbers)
        auth_tokens = (await self.ask(OpenPorts(worker=number))).auth_tokens
        with contextlib.ExitStack() as on_error:
            steps, copies = [
                on_error.enter_context(await self._connect_with_token(t)) for t in auth_tokens
            ]
            worker = self._workers[number] = RemoteWorker(self, number, steps, copies)
            worker.pid = (await self.ask(StartWorker(worker=number, gpus=gpus))).pid
            on_error.pop_all()
        return worker

    async def _connect_with_token(self, auth_token: AuthToken) -> socket.socket:
        try:
            async with asyncio.timeout(max(self._peer_timeout, _SHORTEST_CONNECT_WAIT)):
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
        if self._silence >= peer_timeout:
            self.close(f"no answer for {peer_timeout:g} s")
        elif not self.lost:
            self._silence += self._interval
            self.send(PollStates())
            self._timer = self._loop.call_later(self._interval, self._poll)

    def _on_report(self, report: AgentMessage) -> None:
        self._silence = 0.0
        if isinstance(report, AgentLog):
            log.warning("On %s: %s", self.name, report.text)
        elif isinstance(report, WorkerState):
            if worker := self._workers.get(report.worker):
                worker.update(report)
                if report.exit:
                    del self._workers[report.worker]
        elif (answer := self._answers.get(report.number)) and not answer.done():
            answer.set_result(report)


class RemoteWorker:
    """A worker on a Ray node, with the state that its agent last reported."""

    def __init__(
        self, agent: RemoteAgent, number: int, steps: socket.socket, copies: socket.socket
    ) -> None:
        self.host, self.pid, self.placement, self.killed = agent.name, 0, RankPlacement(), False
        self.connection, self.copy_connection = steps, copies
        self.exited: asyncio.Future[Exit] = asyncio.get_running_loop().create_future()
        self._agent, self._number = agent, number
        self._mark, self._stopped, self._stderr = Mark(), False, ""

    def update(self, state: WorkerState) -> None:
        # An unreachable worker keeps its last known state.
        if not (state.exit and state.exit.unreachable):
            self._mark, self._stopped = state.mark, state.stopped
        if state.stderr is not None:
            self._stderr = state.stderr
        if state.exit:
            self.exited.set_result(state.exit)

    def progress(self) -> Mark:
        return self._mark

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

    def discard(self) -> None:
        self.kill()
        self.connection.close()
        self.copy_connection.close()


class RankAgent:
    """One rank's agent, and the worker that it will use next."""

    def __init__(self, agent: RemoteAgent, gpus: list[str]) -> None:
        self.agent, self.gpus = agent, gpus
        self._spare: RemoteWorker | None = None
        self._starting: asyncio.Task[None] | None = None

    async def spare(self) -> RemoteWorker:
        """Return a healthy spare worker, and start one if there is none.

        The start continues if the caller is cancelled, so that no worker is left without an owner.
        """
        if not (self._spare and self._spare.is_healthy()):
            self._begin()
        while self._starting:
            await asyncio.shield(self._starting)
        assert self._spare
        return self._spare

    def take_spare(self) -> RemoteWorker:
        """Return the spare worker, which the caller owns from now on."""
        assert self._spare
        worker, self._spare = self._spare, None
        return worker

    def close(self) -> None:
        if self._spare:
            self.take_spare().discard()
        if self._starting:
            self._starting.cancel()
        self.agent.close("it was released")

    def _begin(self) -> None:
        if self._spare:
            self.take_spare().discard()
        if not self._starting:
            self._starting = asyncio.create_task(self._start())
            # The exception is ignored here, because the next caller that needs a worker gets the
            # same error.
            self._starting.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def _start(self) -> None:
        try:
            self._spare = spare = await self.agent.start_worker(self.gpus)
        finally:
            self._starting = None
        spare.exited.add_done_callback(lambda _: self._replace(spare))

    def _replace(self, spare: RemoteWorker) -> None:
        # A spare that died during its imports is not replaced, since the next would die there too.
        if spare is self._spare and spare.progress().phase == Phase.IDLE and not self.agent.lost:
            self._begin()


class AgentGroup:
    """The agents of one placement of a replica. When one is lost, the whole group is replaced."""

    def __init__(
        self, infos: Sequence[AgentInfo], config: RecoveryConfig, release: Callable[[], None]
    ) -> None:
        self.unusable: Node | None = None  # the node that refused a request
        self._release = release
        self._ranks = [
            RankAgent(RemoteAgent(info, config), gpus) for info, gpus in assign_ranks(infos)
        ]

    @property
    def nodes(self) -> list[Node]:
        """The node of each rank, in rank order."""
        return [rank.agent.node for rank in self._ranks]

    @property
    def lost(self) -> list[Node]:
        return [rank.agent.node for rank in self._ranks if rank.agent.lost]

    async def connect(self) -> None:
        await self._on_each(lambda rank: rank.agent.connect())

    async def launch(self, check: CheckModel, ranks_by_node: Counter[Node]) -> list[RemoteWorker]:
        """Check the model on every node, and return a worker for each rank.

        Raises `NodeUnreachable` or `NodeRefused`.
        """

        async def get_ready(rank: RankAgent) -> RemoteWorker:
            await rank.spare()  # started first, so that its imports overlap with the model check
            own = (await rank.agent.ask(check)).checkpoint
            await rank.spare()
            worker, agent = rank.take_spare(), rank.agent
            on_error.callback(worker.discard)
            worker.placement = RankPlacement(
                address=agent.node.address,
                device=rank.gpus.index(agent.gpu) if agent.gpu else 0,
                ranks_on_node=ranks_by_node[agent.node],
                checkpoint=own,
            )
            return worker

        with contextlib.ExitStack() as on_error:
            workers = await self._on_each(get_ready)
            on_error.pop_all()
        return workers

    async def prepare(self) -> None:
        """Start the spare workers, and wait until they have finished their imports."""
        with contextlib.suppress(NodeUnreachable, NodeRefused):  # the next launch deals with it
            spares = await self._on_each(RankAgent.spare)
            for _ in range(_SPARE_POLLS):
                if not any(s.progress().phase == Phase.STARTING and s.is_healthy() for s in spares):
                    return
                await asyncio.sleep(_POLL)

    def close(self) -> None:
        for rank in self._ranks:
            rank.close()
        self._release()

    async def _on_each(self, work: Callable[[RankAgent], Awaitable[T]]) -> list[T]:
        async def run(rank: RankAgent) -> T:
            try:
                return await work(rank)
            except NodeRefused:
                self.unusable = rank.agent.node
                raise

        tasks = [asyncio.create_task(run(rank)) for rank in self._ranks]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()


def assign_ranks(infos: Sequence[AgentInfo]) -> list[tuple[AgentInfo, list[str]]]:
    """Sort the agents into rank order, and pair each with the GPUs that it may see.

    The ranks of a node are consecutive, so that a pipeline stage stays on one node where it can.
    They see each other's GPUs, which NCCL needs in order to use the links between them.
    """
    sizes = Counter(info.node for info in infos)
    ordered = sorted(infos, key=lambda g: (-sizes[g.node], g.node.address, g.node.id, g.gpu or ""))
    return [(info, [g.gpu for g in ordered if g.gpu and g.node == info.node]) for info in ordered]
