"""The agents of one replica, for as long as none of them is lost, and their spare workers."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from llmkit.config.engine import RecoveryConfig
from llmkit.engine.executors.ray.messages import Check, Greeting, Node
from llmkit.engine.executors.ray.remote import Refused, RemoteAgent, RemoteWorker, Unreachable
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
        """A start goes on if its caller is cancelled, so that no worker is left unowned."""
        if not (self._spare and self._spare.is_well()):
            self._begin()
        while self._starting:
            await asyncio.shield(self._starting)
        assert self._spare
        return self._spare

    def hand_over(self) -> RemoteWorker:
        assert self._spare
        worker, self._spare = self._spare, None
        return worker

    def close(self) -> None:
        if self._spare:
            self.hand_over().discard()
        if self._starting:
            self._starting.cancel()
        self.agent.close("it was released")

    def _begin(self) -> None:
        if self._spare:
            self.hand_over().discard()
        if not self._starting:
            self._starting = asyncio.create_task(self._start())
            # Whoever next needs a worker meets the same error.
            self._starting.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def _start(self) -> None:
        try:
            self._spare = spare = await self.agent.start_worker(self.gpus)
        finally:
            self._starting = None
        spare.exited.add_done_callback(lambda _: self._replace(spare))

    def _replace(self, spare: RemoteWorker) -> None:
        # One that died in its imports would only do so again.
        if spare is self._spare and spare.mark().phase == Phase.IDLE and not self.agent.lost:
            self._begin()


class AgentGroup:
    def __init__(
        self, greetings: Sequence[Greeting], config: RecoveryConfig, release: Callable[[], None]
    ) -> None:
        self.unfit: Node | None = None  # the one that refused
        self._release = release
        self._berths = [
            RankAgent(RemoteAgent(greeting, config), gpus) for greeting, gpus in line_up(greetings)
        ]

    @property
    def nodes(self) -> list[Node]:
        """One for each rank."""
        return [berth.agent.node for berth in self._berths]

    @property
    def lost(self) -> list[Node]:
        return [berth.agent.node for berth in self._berths if berth.agent.lost]

    async def connect(self) -> None:
        await self._on_each(lambda berth: berth.agent.connect())

    async def launch(self, check: Check, ranks_by_node: Counter[Node]) -> list[RemoteWorker]:
        """Raises Unreachable or Refused."""

        async def get_ready(berth: RankAgent) -> RemoteWorker:
            await berth.spare()  # first, so that it imports while the model is checked
            own = (await berth.agent.ask(check)).checkpoint
            await berth.spare()
            worker, agent = berth.hand_over(), berth.agent
            on_error.callback(worker.discard)
            worker.seat = RankPlacement(
                address=agent.node.address,
                device=berth.gpus.index(agent.gpu) if agent.gpu else 0,
                sharers=ranks_by_node[agent.node],
                checkpoint=own,
            )
            return worker

        with contextlib.ExitStack() as on_error:
            workers = await self._on_each(get_ready)
            on_error.pop_all()
        return workers

    async def prepare(self) -> None:
        with contextlib.suppress(Unreachable, Refused):  # the next launch deals with it
            spares = await self._on_each(RankAgent.spare)
            for _ in range(_SPARE_POLLS):
                if not any(s.mark().phase == Phase.STARTING and s.is_well() for s in spares):
                    return
                await asyncio.sleep(_POLL)

    def close(self) -> None:
        for berth in self._berths:
            berth.close()
        self._release()

    async def _on_each(self, work: Callable[[RankAgent], Awaitable[T]]) -> list[T]:
        async def run(berth: RankAgent) -> T:
            try:
                return await work(berth)
            except Refused:
                self.unfit = berth.agent.node
                raise

        tasks = [asyncio.create_task(run(berth)) for berth in self._berths]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()


def line_up(greetings: Sequence[Greeting]) -> list[tuple[Greeting, list[str]]]:
    """In the order of ranks, each with the GPUs that it may see.

    A node's ranks are neighbours, so that a stage stays on one node where it can. They see each
    other's GPUs, which NCCL needs to use the links between them.
    """
    sizes = Counter(greeting.node for greeting in greetings)
    ordered = sorted(
        greetings, key=lambda g: (-sizes[g.node], g.node.address, g.node.id, g.gpu or "")
    )
    return [
        (greeting, [g.gpu for g in ordered if g.gpu and g.node == greeting.node])
        for greeting in ordered
    ]
