"""The agents of one replica, and their spare workers."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from llmkit.config.engine import RecoveryConfig
from llmkit.engine.executors.ray.messages import AgentInfo, CheckModel, Node
from llmkit.engine.executors.ray.remote import (
    NodeRefused,
    NodeUnreachable,
    RemoteAgent,
    RemoteWorker,
)
from llmkit.engine.messages import RankPlacement
from llmkit.util.progress_board import Phase

T = TypeVar("T")

_POLL = 0.05
_SPARE_POLLS = 6000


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
