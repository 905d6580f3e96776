"""Keeps each replica placed on the cluster, and places it again when one of its nodes is lost.

Ray would move a lost node's bundles itself, but only after its health checks have failed, and it
could choose a node that cannot run the model. So llmkit asks for a new placement group that
excludes such nodes.
"""

import asyncio
import functools
import itertools
import logging
from collections import Counter

from llmkit.checkpoint import draft_config
from llmkit.checkpoint.spec import Checkpoint
from llmkit.config.engine import EngineConfig
from llmkit.engine.executors.interface import Worker
from llmkit.engine.executors.ray.agent_client import (
    AgentGroup,
    NodeRefused,
    NodeUnreachable,
    gather_or_cancel,
)
from llmkit.engine.executors.ray.compatibility import build
from llmkit.engine.executors.ray.driver_client import RayDriver, find_address, require_ray
from llmkit.engine.executors.ray.messages import (
    CheckModel,
    DriverReply,
    Node,
    NodeReturned,
    NoRoom,
    PlacementFailed,
    PlaceReplica,
    ReplicaPlaced,
)
from llmkit.engine.executors.shortage import ShortageError, detecting_shortage
from llmkit.errors import ConfigError, EngineError

log = logging.getLogger(__name__)

# Seconds before a wait is reported, since Ray needs a moment to free the resources of the previous
# ranks.
_REPORT_WAIT_AFTER = 2.0
_RETRY_WAIT = 1.0
_LOST_REMEMBERED = 64


class NotPlaced(Exception):
    """The ranks could not be placed, but a retry may succeed."""


class RayCluster:
    """The state that all replicas share: the driver, and the lists of lost and unusable nodes."""

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        self.config, self.gpu = config, _wants_gpu(config)
        require_ray()
        model, draft = config.model.without_secrets(), draft_config(config)
        self.check = CheckModel(
            model=model, draft=draft and draft.without_secrets(), checkpoint=checkpoint
        )
        self.executors = [RayExecutor(self) for _ in range(config.scaling.data_parallel_size)]
        self.lost: list[Node] = []
        self.unusable: list[Node] = []
        self.placement_ids = itertools.count()
        self._address = find_address(config.scaling.ray_address)
        self._driver: RayDriver | None = None
        self._first_placement: asyncio.Task[None] | None = None

    def driver(self) -> RayDriver:
        """Return the driver, and start a new one if none is running."""
        if not self._driver or self._driver.has_ended:
            where = (
                f"the Ray cluster at {self._address}" if self._address else "a local Ray cluster"
            )
            log.info("%s %s", "Joining" if self._address else "Starting", where)
            device, replicas = self.config.device, self.config.scaling.data_parallel_size
            self._driver = RayDriver(
                self._address, replicas * device.ranks * (device.cpu_threads or 1)
            )
        return self._driver

    async def place_all_once(self) -> None:
        """Place every replica on the first call. Later calls wait for that same placement.

        A rank's share of its node's cores is known only once every replica has been placed.
        """
        self._first_placement = self._first_placement or asyncio.create_task(self._place_all())
        await asyncio.shield(self._first_placement)

    def count_ranks(self) -> Counter[Node]:
        return Counter(node for each in self.executors if each.agents for node in each.agents.nodes)

    def note_lost(self, nodes: list[Node]) -> None:
        self.lost = list(dict.fromkeys(self.lost + nodes))[-_LOST_REMEMBERED:]

    async def leave(self, executor: "RayExecutor") -> None:
        """Release one replica's agents, and close the driver after the last replica."""
        if self._first_placement:
            self._first_placement.cancel()
            await asyncio.wait([self._first_placement])
        executor.release_agents()
        self.executors = [each for each in self.executors if each is not executor]
        if self._driver and not self.executors:
            await self._driver.close()

    async def _place_all(self) -> None:
        await gather_or_cancel(each.place(each.deadline()) for each in self.executors)


class RayExecutor:
    """Runs the ranks of one replica on a Ray cluster."""

    def __init__(self, cluster: RayCluster) -> None:
        self.agents: AgentGroup | None = None
        self._cluster, self._config = cluster, cluster.config
        # Until the first launch, most placement errors are raised and not retried. Someone is
        # watching the start-up, so it is better to show a fault than to work around it.
        self._has_launched = False

    async def launch(self) -> list[Worker]:
        try:
            with detecting_shortage():
                return await self._launch()
        except ShortageError:
            # New agents have all their file descriptors free, and may be on a node with more room.
            self.release_agents()
            raise

    async def _launch(self) -> list[Worker]:
        cluster = self._cluster
        await cluster.place_all_once()
        deadline = self.deadline()
        while True:
            if self.agents and self.agents.lost:
                self.release_agents()
            agents = self.agents or await self.place(deadline)
            try:
                workers = await agents.launch(cluster.check, cluster.count_ranks())
            except (NodeUnreachable, NodeRefused) as error:
                await self._retry_or_raise(error, deadline)
            else:
                self._has_launched = True
                return workers

    async def launch_standby(self) -> list[Worker]:
        assert self.agents, "the running workers have agents"
        try:
            return await self.agents.launch(self._cluster.check, self._cluster.count_ranks())
        except (NodeUnreachable, NodeRefused) as error:
            raise EngineError(str(error)) from None

    async def close(self) -> None:
        await self._cluster.leave(self)

    def deadline(self) -> float:
        """Return the event loop's time at which a placement that starts now times out."""
        return asyncio.get_running_loop().time() + self._config.scaling.placement_timeout

    def release_agents(self) -> None:
        if self.agents:
            self._cluster.note_lost(self.agents.lost)
            self.agents.close()
            self.agents = None

    async def place(self, deadline: float) -> AgentGroup:
        """Place the replica and connect to its agents, with retries until `deadline`."""
        while True:
            try:
                if agents := await self._try_to_place(deadline):
                    self.agents = agents
                    await agents.connect()
                    addresses = ", ".join(node.address for node in agents.nodes)
                    log.info("Ray placed the ranks on %s", addresses)
                    return agents
            except (NotPlaced, NodeUnreachable, NodeRefused) as error:
                await self._retry_or_raise(error, deadline)

    async def _retry_or_raise(self, error: Exception, deadline: float) -> None:
        """Release the agents after `error`. Return only if another placement should be tried."""
        self.release_agents()
        if isinstance(error, NodeRefused):
            self._cluster.unusable.append(error.node)
        is_late = asyncio.get_running_loop().time() >= deadline
        if is_late or not (self._has_launched or isinstance(error, NodeUnreachable)):
            raise EngineError(str(error)) from None
        log.warning("%s Placing the ranks again.", error)
        await asyncio.sleep(_RETRY_WAIT if isinstance(error, NotPlaced) else 0)

    async def _try_to_place(self, deadline: float) -> AgentGroup | None:
        """Make one placement request.

        Returns None if a lost node has come back, so that the caller can ask again with that node
        included.
        """
        cluster, config = self._cluster, self._config
        request = PlaceReplica(
            placement_id=next(cluster.placement_ids),
            ranks=config.device.ranks,
            cpus=config.device.cpu_threads or 1,
            gpu=cluster.gpu,
            build=await asyncio.to_thread(build),
            # Longer than the host's timeout, so that the host notices a cut link first.
            peer_timeout=2 * config.recovery.step_timeout,
            lost=cluster.lost,
            unusable=cluster.unusable,
        )
        driver, agents = cluster.driver(), None
        release = functools.partial(driver.release, request.placement_id)
        try:
            match await self._await_reply(await driver.place(request), deadline):
                case ReplicaPlaced(infos=infos):
                    cluster.gpu = infos[0].gpu is not None  # a rank never changes its device
                    agents = AgentGroup(infos, config.recovery, release)
                case NodeReturned(node=returned):
                    log.info("Node %s answers again.", returned.address)
                    cluster.lost = [node for node in cluster.lost if node != returned]
                case PlacementFailed(text=text, unusable=unusable):
                    raise NodeRefused(text, unusable) if unusable else NotPlaced(text)
        finally:
            if not agents:
                release()
        return agents

    async def _await_reply(self, queue: asyncio.Queue[DriverReply], deadline: float) -> DriverReply:
        """Return the driver's final reply to a placement request, and log any wait for room."""
        loop, shown = asyncio.get_running_loop(), ""
        began, load_timeout = None, self._config.recovery.load_timeout
        while True:
            try:
                async with asyncio.timeout(load_timeout):
                    reply = await queue.get()
            except TimeoutError:
                raise NotPlaced(f"Ray gave no answer for {load_timeout:g} s.") from None
            if isinstance(reply, NoRoom):
                began = began or loop.time()
                if loop.time() - began < _REPORT_WAIT_AFTER:
                    continue
                if (left := deadline - loop.time()) <= 0:
                    raise EngineError(
                        f"The Ray cluster had no room within "
                        f"{self._config.scaling.placement_timeout:g} s (--ray-placement-timeout): "
                        f"{reply.text}. Add a node, or use fewer ranks."
                    )
                if shown != reply.text:
                    shown = reply.text
                    log.warning(
                        "Waiting up to %.0f s for room in the Ray cluster: %s.", left, shown
                    )
            else:
                return reply


def _wants_gpu(config: EngineConfig) -> bool | None:
    """Return whether each rank needs a GPU. None means to use GPUs if the cluster has any."""
    device = config.device.device
    if device not in ("auto", "cpu", "cuda"):
        raise ConfigError(
            f"Ray chooses each rank's device, so --device cannot be {device!r}: "
            "use auto, cpu or cuda."
        )
    if device == "auto":
        return False if config.device.kernels == "cpu" else None
    return device == "cuda"
