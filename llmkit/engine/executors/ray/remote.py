"""The host's side of an agent, and of the workers that it runs."""

import asyncio
import contextlib
import itertools
import logging
import socket

from llmkit.config.engine import RecoveryConfig
from llmkit.engine.executors.link import Link
from llmkit.engine.executors.ray.auth import AuthToken, enter
from llmkit.engine.executors.ray.messages import (
    Answer,
    Call,
    Examine,
    Greeting,
    Invite,
    Kill,
    Look,
    Remark,
    Report,
    Request,
    Start,
    State,
)
from llmkit.engine.messages import RankPlacement
from llmkit.engine.recovery.incident import Exit
from llmkit.engine.recovery.watchdog import Watchdog
from llmkit.engine.wire import frame
from llmkit.util.progress_board import Mark

log = logging.getLogger(__name__)

_KILL_PATIENCE = 10.0  # under a long --step-timeout, a cut link must not pass for a stuck worker
_SHORTEST_CONNECT_WAIT = 5.0  # TCP takes a second to repeat a lost first packet


class Unreachable(Exception):
    pass


class Refused(Exception):
    """The node answers, and cannot do what was asked."""


class RemoteAgent:
    """It asks for its workers' states a few times a second, and so learns of a silent node too."""

    def __init__(self, greeting: Greeting, config: RecoveryConfig) -> None:
        self.node, self.gpu = greeting.node, greeting.gpu
        self.name = f"{greeting.hostname} ({greeting.node.address})"
        self.lost: str | None = None  # how it showed
        self._ticket, self._loop = greeting.ticket, asyncio.get_running_loop()
        self._patience, self._interval = config.step_timeout, Watchdog(config).interval
        self._link = Link(Report, self._on_report)
        self._connection: socket.socket | None = None
        self._numbers = itertools.count(1)
        self._answers: dict[int, asyncio.Future[Answer | None]] = {}
        self._workers: dict[int, RemoteWorker] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._silence = 0.0

    async def connect(self) -> None:
        self._connection = await self._enter(self._ticket)
        await self._link.connect(self._connection)
        self._link.closed.add_done_callback(lambda _: self.close("its connection broke"))
        self._look()

    def close(self, why: str) -> None:
        """Its workers count as ended from now on. The agent ends them as soon as it notices."""
        if self.lost:
            return
        self.lost = why
        if self._timer:
            self._timer.cancel()
        if self._connection:
            self._link.close(self._connection)
        for answer in self._answers.values():
            if not answer.done():
                answer.set_result(None)
        for number in list(self._workers):
            self._on_report(State(worker=number, exit=Exit(unreachable=why)))

    def tell(self, request: Request) -> int:
        self._link.send(frame(Call(number := next(self._numbers), request)))
        return number

    async def ask(self, request: Request) -> Answer:
        answer = None
        if not self.lost:
            number = self.tell(request)
            self._answers[number] = self._loop.create_future()
            try:
                answer = await self._answers[number]
            finally:
                del self._answers[number]
        if not answer:
            raise Unreachable(f"Node {self.name} cannot be reached: {self.lost}.")
        if answer.refusal:
            raise Refused(f"Node {self.name} cannot run its rank. {answer.refusal}")
        return answer

    async def start_worker(self, gpus: list[str]) -> "RemoteWorker":
        number = next(self._numbers)
        tickets = (await self.ask(Invite(worker=number))).tickets
        with contextlib.ExitStack() as on_error:
            steps, copies = [on_error.enter_context(await self._enter(t)) for t in tickets]
            worker = self._workers[number] = RemoteWorker(self, number, steps, copies)
            worker.pid = (await self.ask(Start(worker=number, gpus=gpus))).pid
            on_error.pop_all()
        return worker

    async def _enter(self, ticket: AuthToken) -> socket.socket:
        try:
            async with asyncio.timeout(max(self._patience, _SHORTEST_CONNECT_WAIT)):
                return await enter(ticket)
        except OSError as error:
            self.close(f"its port {ticket.port} takes no connection ({str(error) or 'no answer'})")
            raise Unreachable(f"Node {self.name} cannot be reached: {self.lost}.") from None

    def _look(self) -> None:
        """Silence is counted in looks, so that a pause of the host adds only one."""
        killing = any(worker.killed for worker in self._workers.values())
        patience = min(self._patience, _KILL_PATIENCE) if killing else self._patience
        if self._silence >= patience:
            self.close(f"no answer for {patience:g} s")
        elif not self.lost:
            self._silence += self._interval
            self.tell(Look())
            self._timer = self._loop.call_later(self._interval, self._look)

    def _on_report(self, report: Report) -> None:
        self._silence = 0.0
        if isinstance(report, Remark):
            log.warning("On %s: %s", self.name, report.text)
        elif isinstance(report, State):
            if worker := self._workers.get(report.worker):
                worker.update(report)
                if report.exit:
                    del self._workers[report.worker]
        elif (answer := self._answers.get(report.number)) and not answer.done():
            answer.set_result(report)


class RemoteWorker:
    def __init__(
        self, agent: RemoteAgent, number: int, steps: socket.socket, copies: socket.socket
    ) -> None:
        self.host, self.pid, self.seat, self.killed = agent.name, 0, RankPlacement(), False
        self.connection, self.copy_connection = steps, copies
        self.exited: asyncio.Future[Exit] = asyncio.get_running_loop().create_future()
        self._agent, self._number = agent, number
        self._mark, self._stopped, self._stderr = Mark(), False, ""

    def update(self, state: State) -> None:
        if not (state.exit and state.exit.unreachable):  # or the last that is known stays
            self._mark, self._stopped = state.mark, state.stopped
        if state.stderr is not None:
            self._stderr = state.stderr
        if state.exit:
            self.exited.set_result(state.exit)

    def mark(self) -> Mark:
        return self._mark

    def is_stopped(self) -> bool:
        return self._stopped

    def is_well(self) -> bool:
        return not (self._stopped or self.exited.done())

    def stderr(self) -> str:
        return self._stderr

    async def stacks(self) -> str:
        """Afterwards its state is fresh, or else it is known to be out of reach."""
        try:
            return (await self._agent.ask(Examine(worker=self._number))).text
        except (Unreachable, Refused):
            return ""

    def kill(self) -> None:
        if not self.killed:
            self.killed = True
            self._agent.tell(Kill(worker=self._number))

    def discard(self) -> None:
        self.kill()
        self.connection.close()
        self.copy_connection.close()
