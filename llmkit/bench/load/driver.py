"""Hands each request to a reader process once it is due and a concurrency slot is free."""

import asyncio
import time
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from llmkit.bench.load.bodies import BodyBuilder, Message
from llmkit.bench.load.messages import FinishedRequest, SendOrder
from llmkit.bench.load.pool import ReaderPool
from llmkit.bench.workloads.base import Turn, WorkloadItem

# A reader receives each request this long before it is due, and holds it until then. The driver can
# therefore run this late without delaying the request.
_LEAD_SECONDS = 0.05


class LoadJob(NamedTuple):
    """A request or conversation to send, with its planned send time if it has one."""

    item: WorkloadItem
    model: str
    planned: float | None = None
    image_parts: tuple[msgspec.Raw, ...] = ()  # the item's images, encoded


class SentRequest(NamedTuple):
    """The turn and the messages that a request carried."""

    turn: Turn
    messages: list[Message]


@dataclass(frozen=True, kw_only=True)
class LoadPlan:
    """The jobs of a warm-up or a measurement, and the limits on sending them."""

    jobs: Iterable[LoadJob]
    bodies: BodyBuilder
    id_prefix: str
    max_concurrency: int | None
    deadline: float | None = None  # for requests that have no planned time
    turn_delay: float = 0.0


class LoadDriver:
    """Runs one plan. A conversation keeps its slot from its first turn to its last."""

    def __init__(
        self,
        plan: LoadPlan,
        pool: ReaderPool,
        on_ended: Callable[[FinishedRequest, SentRequest], None],
    ) -> None:
        self.origin = time.monotonic()
        self.may_send = asyncio.Event()  # cleared while the server is suspected to be dead
        self.may_send.set()
        self.finished = 0  # jobs
        self.send_lags = array("d")
        self._plan, self._pool, self._on_ended = plan, pool, on_ended
        self._open: dict[
            int, tuple[SentRequest, float | None, asyncio.Future[FinishedRequest]]
        ] = {}
        self._busy_since = self.origin
        self._freed: asyncio.Queue[float] = asyncio.Queue()  # when each free slot became free
        pool.on_ended = self._receive

    @property
    def open(self) -> int:
        """The number of requests that were handed to a reader and have not ended."""
        return len(self._open)

    def seconds_without_a_token(self) -> float:
        """Return how long the open requests have gone without any token.

        The time is measured up to the readers' last heartbeat, so that a slow reader is not
        mistaken for a hung server.
        """
        if not self._open:
            return 0.0
        return self._pool.last_heartbeat_at - max(self._busy_since, self._pool.last_token_at)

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
                tasks.create_task(self._run_job(index, job, due))

    def _is_late(self) -> bool:
        return self._plan.deadline is not None and self.now() >= self._plan.deadline

    async def _run_job(self, index: int, job: LoadJob, due: float | None) -> None:
        system = job.item.system
        history = [{"role": "system", "content": system}] if system else []
        for number, turn in enumerate(job.item.turns):
            if number:
                await asyncio.sleep(self._plan.turn_delay)
                if self._is_late():
                    break
            history = [*history, {"role": "user", "content": turn.text}]
            ended = await self._send(index, number, job, SentRequest(turn, history), due)
            if not ended.record.ok:
                break
            history = [*history, {"role": "assistant", "content": ended.answer}]
            due = ended.record.ended + self._plan.turn_delay
        self.finished += 1
        if self._plan.max_concurrency:
            self._freed.put_nowait(ended.record.ended)

    def _send(
        self, index: int, number: int, job: LoadJob, sent: SentRequest, due: float | None
    ) -> asyncio.Future[FinishedRequest]:
        if not self._open:
            self._busy_since = self.origin + max(self.now(), due or 0.0)
        future = asyncio.get_running_loop().create_future()
        self._open[index] = sent, due, future
        order = SendOrder(
            id=f"{self._plan.id_prefix}{index}" + (f"-{number}" if number else ""),
            index=index,
            turn=number,
            body=self._plan.bodies.write(
                job.model, sent.messages, sent.turn.output_len, sent.turn.more, job.image_parts
            ),
            origin=self.origin,
            planned=None if number else job.planned,
        )
        self._pool.send(order)
        return future

    def _receive(self, ended: FinishedRequest) -> None:
        """Handle a finished request, or one that was abandoned after `run` was cancelled."""
        sent, due, future = self._open.pop(ended.record.index)
        if due is not None:
            self.send_lags.append(max(ended.record.sent - due, 0.0))
        self._on_ended(ended, sent)
        if not future.done():
            future.set_result(ended)
