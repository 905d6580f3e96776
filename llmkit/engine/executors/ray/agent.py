"""The agent in a rank's Ray actor, which starts workers and reports their state to the host.

A worker is a process that the actor starts, and not an actor itself. So the agent outlives a worker
that crashes or hangs, keeps its memory, reports its progress, stacks and exit status, and replaces
it with no call to Ray.
"""

import asyncio
import functools
import logging
import socket

import ray
from msgspec.structs import replace

from llmkit.checkpoint.spec import Checkpoint
from llmkit.engine.executors.message_stream import MessageStream
from llmkit.engine.executors.process import WorkerProcess, WorkerSpawner
from llmkit.engine.executors.ray.auth import AuthListener, set_peer_timeout
from llmkit.engine.executors.ray.compatibility import differences, find_models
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
from llmkit.engine.weight_guard import WeightGuard
from llmkit.engine.wire import encode, frame
from llmkit.errors import LLMKitError


class RankActor:
    """Runs the `Agent` of one rank on a node."""

    def handshake(self, build: dict[str, str]) -> bytes | str:
        """Return an encoded `AgentInfo`, or a text that says how this node's build differs.

        Hosts with other builds of llmkit call this too, so its signature must not change.
        """
        if found := differences(build):
            return ", ".join(found)
        node = Node(
            id=ray.get_runtime_context().get_node_id(), address=ray.util.get_node_ip_address()
        )
        gpu = next(map(str, ray.get_gpu_ids()), None)
        self._listener = AuthListener(node.address)
        auth_token = self._listener.auth_token
        return encode(
            AgentInfo(node=node, hostname=socket.gethostname(), gpu=gpu, auth_token=auth_token)
        )

    def serve(self, peer_timeout: float) -> None:
        """Wait for the host to connect, and run the agent until that connection ends."""

        async def run() -> None:
            connection = await self._listener.accept()
            await Agent(self._listener.auth_token.address).serve(connection, peer_timeout)

        asyncio.run(run())


class Agent(logging.Handler):
    """Serves one connection from the host, and kills its workers when that connection ends."""

    def __init__(self, address: str) -> None:
        super().__init__(logging.WARNING)
        self._address, self._loop = address, asyncio.get_running_loop()
        self._stream = MessageStream(AgentCall, self._on_call)
        self._tasks: set[asyncio.Task[None]] = set()
        self._listeners: dict[int, list[AuthListener]] = {}
        self._workers: dict[int, WorkerProcess] = {}
        self._sent_stderr: dict[int, str] = {}
        self._model: tuple[Checkpoint, WeightGuard] | None = None
        self._spawner: WorkerSpawner | None = None

    async def serve(self, connection: socket.socket, peer_timeout: float) -> None:
        set_peer_timeout(connection, peer_timeout)
        logging.getLogger("llmkit").addHandler(self)
        try:
            await self._stream.connect(connection)
            await self._stream.closed
        finally:
            logging.getLogger("llmkit").removeHandler(self)
            for worker in self._workers.values():
                worker.kill()
            if self._spawner:
                await self._spawner.close()

    def emit(self, record: logging.LogRecord) -> None:
        """Forward a log record, such as a worker's warning or a download notice, to the host."""
        self._loop.call_soon_threadsafe(self._send, AgentLog(text=record.getMessage()))

    def _send(self, message: AgentMessage) -> None:
        self._stream.send(frame(message))

    def _on_call(self, call: AgentCall) -> None:
        self._tasks.add(task := asyncio.create_task(self._reply_to(call)))
        task.add_done_callback(self._tasks.discard)

    async def _reply_to(self, call: AgentCall) -> None:
        try:
            with detecting_shortage():
                reply = await self._handle(call.request)
        except LLMKitError as error:
            reply = AgentReply(refusal=str(error), is_shortage=isinstance(error, ShortageError))
        except Exception as error:  # without a reply, the host would wait for ever
            reply = AgentReply(refusal=f"{type(error).__name__}: {error}.")
        self._send(replace(reply, number=call.number))

    async def _handle(self, request: AgentRequest) -> AgentReply:
        match request:
            case CheckModel():
                own = await asyncio.to_thread(self._check_model, request)
                return AgentReply(checkpoint=own)
            case OpenPorts(worker=number):
                listeners = [AuthListener(self._address), AuthListener(self._address)]
                self._listeners[number] = listeners
                return AgentReply(auth_tokens=tuple(listener.auth_token for listener in listeners))
            case StartWorker():
                await self._start_worker(request)
            case ResetOomBaseline(worker=number) if number in self._workers:
                self._workers[number].reset_oom_baseline()
            case PollStates():
                for number in self._workers:
                    self._send_state(number)
            case GetStacks(worker=number):
                stacks = await self._workers[number].stacks()
                self._send_state(number)
                return AgentReply(text=stacks)
            case KillWorker(worker=number) if number in self._workers:
                self._workers[number].kill()
                await self._workers[number].exited
                self._send_state(number)
                del self._workers[number], self._sent_stderr[number]
        return AgentReply()

    def _check_model(self, request: CheckModel) -> Checkpoint:
        if not self._model:
            own = find_models(request.model, request.draft, request.checkpoint)
            self._model = own, WeightGuard(own)
        own, guard = self._model
        if not (self._spawner and self._spawner.store.has_weights):  # then no file will be read
            guard.check()
        return own

    async def _start_worker(self, request: StartWorker) -> None:
        listeners, visible = self._listeners.pop(request.worker), ",".join(request.gpus)
        steps, copies = await asyncio.gather(*(listener.accept() for listener in listeners))
        with steps, copies:
            steps.setblocking(True)
            copies.setblocking(True)
            self._spawner = self._spawner or WorkerSpawner({"CUDA_VISIBLE_DEVICES": visible})
            worker = WorkerProcess(self._spawner, steps, copies)
        self._workers[request.worker] = worker
        for event in (worker.forked, worker.exited):
            event.add_done_callback(functools.partial(self._send_state, request.worker))
        await worker.wait_for_fork()
        self._send_state(request.worker)

    def _send_state(self, number: int, _: object = None) -> None:
        if not (worker := self._workers.get(number)):
            return
        stderr = worker.stderr()
        self._send(
            WorkerState(
                worker=number,
                pid=worker.pid,
                progress=worker.progress(),
                stopped=worker.is_stopped(),
                stderr=None if stderr == self._sent_stderr.get(number) else stderr,
                exit=worker.exited.result() if worker.exited.done() else None,
            )
        )
        self._sent_stderr[number] = stderr
