"""Keeps each replica placed on the cluster, and places it again when one of its nodes is lost."""

import asyncio
import functools
import itertools
import logging
from collections import Counter

from llmkit.checkpoint import draft_config
from llmkit.checkpoint.spec import Checkpoint
from llmkit.config.engine import EngineConfig
from llmkit.engine.executors.interface import Worker
from llmkit.engine.executors.ray.agent_group import AgentGroup
from llmkit.engine.executors.ray.cluster import RayDriver, find_address, require_ray
from llmkit.engine.executors.ray.compatibility import build
from llmkit.engine.executors.ray.messages import (
    Check,
    News,
    Node,
    NoRoom,
    Place,
    Placed,
    Returned,
    Setback,
)
from llmkit.engine.executors.ray.remote import Refused, Unreachable
from llmkit.errors import ConfigError, EngineError

log = logging.getLogger(__name__)

_QUIET_WAIT = 2.0  # Ray needs a moment to free the room of the ranks before
_RETRY_WAIT = 1.0
_LOST_REMEMBERED = 64


class NotPlaced(Exception):
    """Another try may succeed."""


class RayCluster:
    """What the replicas share: the driver, and what is known of the nodes."""

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        self.config, self.gpu = config, _wants_gpu(config)
        require_ray()
        model, draft = config.model.without_secrets(), draft_config(config)
        self.check = Check(
            model=model, draft=draft and draft.without_secrets(), checkpoint=checkpoint
        )
        self.executors = [RayExecutor(self) for _ in range(config.scaling.data_parallel_size)]
        self.lost: list[Node] = []
        self.unfit: list[Node] = []
        self.orders = itertools.count()
        self._address = find_address(config.scaling.ray_address)
        self._driver: RayDriver | None = None
        self._first: asyncio.Task[None] | None = None

    def driver(self) -> RayDriver:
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
        """No rank knows its share of a node before every replica has its place."""
        self._first = self._first or asyncio.create_task(self._place_all())
        await asyncio.shield(self._first)

    def count_ranks(self) -> Counter[Node]:
        return Counter(node for each in self.executors if each.crew for node in each.crew.nodes)

    def note_lost(self, nodes: list[Node]) -> None:
        self.lost = list(dict.fromkeys(self.lost + nodes))[-_LOST_REMEMBERED:]

    async def leave(self, executor: "RayExecutor") -> None:
        if self._first:
            self._first.cancel()
            await asyncio.wait([self._first])
        executor.disband()
        self.executors = [each for each in self.executors if each is not executor]
        if self._driver and not self.executors:
            await self._driver.close()

    async def _place_all(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                for executor in self.executors:
                    tasks.create_task(executor.place(executor.deadline()))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None


class RayExecutor:
    def __init__(self, site: RayCluster) -> None:
        self.crew: AgentGroup | None = None
        self._site, self._config = site, site.config
        # At the start someone is watching, and a fault is better shown than worked around.
        self._has_launched = False

    async def launch(self) -> list[Worker]:
        site = self._site
        await site.place_all_once()
        deadline = self.deadline()
        while True:
            if self.crew and self.crew.lost:
                self.disband()
            crew = self.crew or await self.place(deadline)
            try:
                workers = await crew.launch(site.check, site.count_ranks())
            except (Unreachable, Refused) as error:
                if isinstance(error, Refused) and crew.unfit:
                    site.unfit.append(crew.unfit)
                self.disband()
                await self._put_up_with(error, deadline)
            else:
                self._has_launched = True
                return list(workers)

    async def prepare(self) -> None:
        if self.crew and self._config.recovery.spare_workers:
            await self.crew.prepare()

    async def close(self) -> None:
        await self._site.leave(self)

    def deadline(self) -> float:
        return asyncio.get_running_loop().time() + self._config.scaling.placement_timeout

    def disband(self) -> None:
        if self.crew:
            self._site.note_lost(self.crew.lost)
            self.crew.close()
            self.crew = None

    async def place(self, deadline: float) -> AgentGroup:
        while True:
            try:
                if crew := await self._try_to_place(deadline):
                    self.crew = crew
                    await crew.connect()
                    addresses = ", ".join(node.address for node in crew.nodes)
                    log.info("Ray placed the ranks on %s", addresses)
                    return crew
            except (NotPlaced, Unreachable, Refused) as error:
                self.disband()
                await self._put_up_with(error, deadline)

    async def _put_up_with(self, error: Exception, deadline: float) -> None:
        is_late = asyncio.get_running_loop().time() >= deadline
        if is_late or not (self._has_launched or isinstance(error, Unreachable)):
            raise EngineError(str(error)) from None
        log.warning("%s Placing the ranks again.", error)
        await asyncio.sleep(_RETRY_WAIT if isinstance(error, NotPlaced) else 0)

    async def _try_to_place(self, deadline: float) -> AgentGroup | None:
        """None if a lost node has come back, so that there is more room to ask for."""
        site, config = self._site, self._config
        order = Place(
            order=next(site.orders),
            ranks=config.device.ranks,
            cpus=config.device.cpu_threads or 1,
            gpu=site.gpu,
            build=await asyncio.to_thread(build),
            patience=2 * config.recovery.step_timeout,  # so that the host is the first to tell
            lost=site.lost,
            unfit=site.unfit,
        )
        driver, crew = site.driver(), None
        release = functools.partial(driver.release, order.order)
        try:
            match await self._follow(await driver.place(order), deadline):
                case Placed(greetings=greetings):
                    site.gpu = greetings[0].gpu is not None  # a rank never changes its device
                    crew = AgentGroup(greetings, config.recovery, release)
                case Returned(node=returned):
                    log.info("Node %s answers again.", returned.address)
                    site.lost = [node for node in site.lost if node != returned]
                case Setback(text=text, unfit=unfit):
                    site.unfit += [unfit] if unfit else []
                    raise (Refused if unfit else NotPlaced)(text)
        finally:
            if not crew:
                release()
        return crew

    async def _follow(self, queue: asyncio.Queue[News], deadline: float) -> News:
        """The news that ends an order's wait."""
        loop, shown = asyncio.get_running_loop(), ""
        began, load_timeout = None, self._config.recovery.load_timeout
        while True:
            try:
                async with asyncio.timeout(load_timeout):
                    news = await queue.get()
            except TimeoutError:
                raise NotPlaced(f"Ray gave no answer for {load_timeout:g} s.") from None
            if isinstance(news, NoRoom):
                began = began or loop.time()
                if loop.time() - began < _QUIET_WAIT:
                    continue
                if (left := deadline - loop.time()) <= 0:
                    raise EngineError(
                        f"The Ray cluster had no room within "
                        f"{self._config.scaling.placement_timeout:g} s (--ray-placement-timeout): "
                        f"{news.text}. Add a node, or use fewer ranks."
                    )
                if shown != news.text:
                    shown = news.text
                    log.warning(
                        "Waiting up to %.0f s for room in the Ray cluster: %s.", left, shown
                    )
            else:
                return news


def _wants_gpu(config: EngineConfig) -> bool | None:
    """None leaves it to what the cluster has."""
    device = config.device.device
    if device not in ("auto", "cpu", "cuda"):
        raise ConfigError(
            f"Ray chooses each rank's device, so --device cannot be {device!r}: "
            "use auto, cpu or cuda."
        )
    if device == "auto":
        return False if config.device.kernels == "cpu" else None
    return device == "cuda"
