"""Runs in a rank's Ray actor: starts workers as child processes, and tells the host of them."""

import asyncio
import functools
import logging
import socket

from msgspec.structs import replace

from llmkit.checkpoint.spec import Checkpoint
from llmkit.engine.executors.link import Link
from llmkit.engine.executors.local import WorkerProcess
from llmkit.engine.executors.ray.auth import AuthListener, break_when_cut
from llmkit.engine.executors.ray.compatibility import find_models
from llmkit.engine.executors.ray.messages import (
    Answer,
    Call,
    Check,
    Examine,
    Invite,
    Kill,
    Look,
    Remark,
    Report,
    Request,
    Start,
    State,
)
from llmkit.engine.weight_guard import WeightGuard
from llmkit.engine.wire import frame
from llmkit.errors import LLMKitError


class Agent(logging.Handler):
    """It serves one connection. When that closes or is cut, its workers end."""

    def __init__(self, address: str) -> None:
        super().__init__(logging.WARNING)
        self._address, self._loop = address, asyncio.get_running_loop()
        self._link = Link(Call, self._on_call)
        self._tasks: set[asyncio.Task[None]] = set()
        self._doors: dict[int, list[AuthListener]] = {}
        self._workers: dict[int, WorkerProcess] = {}
        self._told_stderr: dict[int, str] = {}
        self._model: tuple[Checkpoint, WeightGuard] | None = None

    async def serve(self, connection: socket.socket, patience: float) -> None:
        break_when_cut(connection, patience)
        logging.getLogger("llmkit").addHandler(self)
        try:
            await self._link.connect(connection)
            await self._link.closed
        finally:
            logging.getLogger("llmkit").removeHandler(self)
            for worker in self._workers.values():
                worker.kill()

    def emit(self, record: logging.LogRecord) -> None:
        """A worker's warnings, and news of a download, belong in the host's log."""
        self._loop.call_soon_threadsafe(self._send, Remark(text=record.getMessage()))

    def _send(self, report: Report) -> None:
        self._link.send(frame(report))

    def _on_call(self, call: Call) -> None:
        self._tasks.add(task := asyncio.create_task(self._answer(call)))
        task.add_done_callback(self._tasks.discard)

    async def _answer(self, call: Call) -> None:
        try:
            answer = await self._do(call.request)
        except LLMKitError as error:
            answer = Answer(refusal=str(error))
        except Exception as error:  # or the host would wait for ever
            answer = Answer(refusal=f"{type(error).__name__}: {error}.")
        self._send(replace(answer, number=call.number))

    async def _do(self, request: Request) -> Answer:
        match request:
            case Check():
                own = await asyncio.to_thread(self._check, request)
                for worker in self._workers.values():
                    worker.forget_oom_kills()
                return Answer(checkpoint=own)
            case Invite(worker=number):
                doors = self._doors[number] = [
                    AuthListener(self._address),
                    AuthListener(self._address),
                ]
                return Answer(tickets=tuple(door.ticket for door in doors))
            case Start():
                return Answer(pid=await self._start(request))
            case Look():
                for number in self._workers:
                    self._tell(number)
            case Examine(worker=number):
                stacks = await self._workers[number].stacks()
                self._tell(number)
                return Answer(text=stacks)
            case Kill(worker=number) if number in self._workers:
                self._workers[number].kill()
                await self._workers[number].exited
                self._tell(number)
                del self._workers[number], self._told_stderr[number]
        return Answer()

    def _check(self, request: Check) -> Checkpoint:
        if not self._model:
            own = find_models(request.model, request.draft, request.checkpoint)
            self._model = own, WeightGuard(own)
        own, guard = self._model
        guard.check()
        return own

    async def _start(self, request: Start) -> int:
        doors, visible = self._doors.pop(request.worker), ",".join(request.gpus)
        steps, copies = await asyncio.gather(*(door.admit() for door in doors))
        with steps, copies:
            steps.setblocking(True)
            copies.setblocking(True)
            worker = WorkerProcess(steps, copies, {"CUDA_VISIBLE_DEVICES": visible})
        self._workers[request.worker] = worker
        worker.exited.add_done_callback(functools.partial(self._tell, request.worker))
        return worker.pid

    def _tell(self, number: int, _: object = None) -> None:
        if not (worker := self._workers.get(number)):
            return
        stderr = worker.stderr()
        self._send(
            State(
                worker=number,
                mark=worker.mark(),
                stopped=worker.is_stopped(),
                stderr=None if stderr == self._told_stderr.get(number) else stderr,
                exit=worker.exited.result() if worker.exited.done() else None,
            )
        )
        self._told_stderr[number] = stderr
