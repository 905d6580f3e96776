"""Hands each request to a reader when it is due and has a slot."""

import asyncio
import time
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from llmkit.bench.load.bodies import Bodies, Message
from llmkit.bench.load.messages import Ended, Order
from llmkit.bench.load.pool import ReaderPool
from llmkit.bench.workloads.item import Item, Turn

# A reader gets an order this early and keeps it until it is due, so the driver may be this late.
_LEAD_SECONDS = 0.05


class LoadJob(NamedTuple):
    item: Item
    model: str
    planned: float | None = None


class Sent(NamedTuple):
    """What was asked in a request that has ended."""

    turn: Turn
    messages: list[Message]


@dataclass(frozen=True, kw_only=True)
class LoadPlan:
    jobs: Iterable[LoadJob]
    bodies: Bodies
    id_prefix: str
    max_concurrency: int | None
    deadline: float | None = None  # for requests that have no planned time
    turn_delay: float = 0.0


class LoadDriver:
    """Runs one plan. A conversation keeps its slot from its first turn to its last."""

    def __init__(
        self, plan: LoadPlan, pool: ReaderPool, on_ended: Callable[[Ended, Sent], None]
    ) -> None:
        self.origin = time.monotonic()
        self.may_send = asyncio.Event()  # cleared while it is in doubt whether the server lives
        self.may_send.set()
        self.finished = 0  # jobs
        self.send_lags = array("d")
        self._plan, self._pool, self._on_ended = plan, pool, on_ended
        self._open: dict[int, tuple[Sent, float | None, asyncio.Future[Ended]]] = {}
        self._busy_since = self.origin
        self._freed: asyncio.Queue[float] = asyncio.Queue()  # when each free slot became free
        pool.on_ended = self._receive

    @property
    def open(self) -> int:
        return len(self._open)

    def seconds_without_a_token(self) -> float:
        """As far as the readers have told, so that their own delay is no hang of the server's."""
        if not self._open:
            return 0.0
        return self._pool.heard_at - max(self._busy_since, self._pool.last_token_at)

    def now(self) -> float:
        return time.monotonic() - self.origin

    async def run(self) -> None:
        cap = self._plan.max_concurrency
        async with asyncio.TaskGroup() as tasks:
            for index, job in enumerate(self._plan.jobs):
                due = job.planned
                await asyncio.sleep(0 if due is None else due - _LEAD_SECONDS - self.now())
                if cap and index >= cap:
                    due = max(await self._freed.get(), due or 0.0)
                await self.may_send.wait()
                if job.planned is None and self._is_late():
                    break
                tasks.create_task(self._converse(index, job, due))

    def _is_late(self) -> bool:
        return self._plan.deadline is not None and self.now() >= self._plan.deadline

    async def _converse(self, index: int, job: LoadJob, due: float | None) -> None:
        system = job.item.system
        history = [{"role": "system", "content": system}] if system else []
        for number, turn in enumerate(job.item.turns):
            if number:
                await asyncio.sleep(self._plan.turn_delay)
                if self._is_late():
                    break
            history = [*history, {"role": "user", "content": turn.text}]
            ended = await self._send(index, number, job, Sent(turn, history), due)
            if not ended.record.ok:
                break
            history = [*history, {"role": "assistant", "content": ended.answer}]
            due = ended.record.ended + self._plan.turn_delay
        self.finished += 1
        if self._plan.max_concurrency:
            self._freed.put_nowait(ended.record.ended)

    def _send(
        self, index: int, number: int, job: LoadJob, sent: Sent, due: float | None
    ) -> asyncio.Future[Ended]:
        if not self._open:
            self._busy_since = self.origin + max(self.now(), due or 0.0)
        future = asyncio.get_running_loop().create_future()
        self._open[index] = sent, due, future
        order = Order(
            id=f"{self._plan.id_prefix}{index}" + (f"-{number}" if number else ""),
            index=index,
            turn=number,
            body=self._plan.bodies.write(job.model, sent.messages, sent.turn.output_len),
            origin=self.origin,
            planned=None if number else job.planned,
        )
        self._pool.send(order)
        return future

    def _receive(self, ended: Ended) -> None:
        """Also after `run` was cancelled, for the requests that were abandoned."""
        sent, due, future = self._open.pop(ended.record.index)
        if due is not None:
            self.send_lags.append(max(ended.record.sent - due, 0.0))
        self._on_ended(ended, sent)
        if not future.done():
            future.set_result(ended)
