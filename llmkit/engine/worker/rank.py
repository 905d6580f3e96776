"""A rank's main loop: start up, then run steps until the host closes the connection."""

import gc
import socket
import time
import traceback
from collections import deque
from typing import NoReturn, TypeVar

import torch

from llmkit.engine.masks import Masks
from llmkit.engine.memory_store import StoreClient
from llmkit.engine.messages import (
    Allocate,
    Command,
    Failure,
    LoadAdapter,
    LoadCrops,
    LoadModel,
    Measure,
)
from llmkit.engine.step import Step
from llmkit.engine.worker.channel import Channel
from llmkit.engine.worker.launched import ForwardedStep, LaunchedStep
from llmkit.engine.worker.startup import Startup
from llmkit.engine.worker.tracing import TraceStop
from llmkit.errors import EngineError
from llmkit.util.progress_board import GRACE, Phase, ProgressBoard

C = TypeVar("C", bound=Command)

_POLL_SECONDS = 1e-4  # seconds between polls of a busy device


def serve(
    connection: socket.socket, copies: socket.socket, store: socket.socket, board: ProgressBoard
) -> NoReturn:
    """Run a rank. After an error, report it to the host and wait to be stopped."""
    host: Channel[Command] = Channel(connection, Command)
    try:
        with torch.inference_mode():
            Rank(host, board).run(copies, StoreClient(store))
    except Exception as error:
        host.send(_describe_failure(error))
        # Exiting now would cause secondary errors on the other ranks, and hide what they were
        # doing.
        host.discard_until_closed()


class Rank:
    """Executes the host's commands, and sends back each step's result when it is ready."""

    def __init__(self, host: Channel[Command], board: ProgressBoard) -> None:
        self._host, self._board = host, board
        self._launched: deque[LaunchedStep | ForwardedStep] = deque()
        self._early: deque[Command] = deque()  # these arrived before the current step's masks
        self._payloads: deque[bytearray] = deque()  # of each `LoadAdapter` or `LoadCrops` to run

    def run(self, copies: socket.socket, store: StoreClient) -> NoReturn:
        self._startup = startup = Startup(_checked(self._receive(), LoadModel), self._board, store)
        self._host.send(startup.loaded)
        while isinstance(command := self._receive(), Measure):
            self._host.send(startup.measure(command))
        runner, copier, ready = startup.allocate(_checked(command, Allocate))
        copier.start(copies, lambda error: self._host.send(_describe_failure(error)))
        gc.freeze()  # a full collection of torch's objects would stall a step
        self._host.send(ready)
        while True:
            if self._early:
                self._send_finished_results()
            command = self._early.popleft() if self._early else self._receive()
            if isinstance(command, LoadAdapter):
                self._finish_launched()  # its copies would block this loop until they had ended
                runner.load_adapter(command, self._payloads.popleft())
            elif isinstance(command, LoadCrops):
                assert runner.images
                runner.images.load(command, self._payloads.popleft())
            elif runner.samples or not isinstance(command, Masks):
                if (step := _checked(command, Step)).checks_weights:
                    startup.weights.verify()
                self._launched.append(runner.launch(step, self._wait_for_masks))

    def _wait_for_masks(self) -> Masks:
        while isinstance(command := self._receive(), Step | LoadAdapter | LoadCrops):
            self._early.append(command)
        return _checked(command, Masks)

    def _receive(self) -> Command:
        """Wait for the next command, and meanwhile send the result of each step that finishes."""
        while self._launched:
            self._startup.kernels.show_progress()
            self._send_finished_results()
            if self._launched and self._host.has_message(within=_POLL_SECONDS):
                break
        else:
            self._board.enter(Phase.IDLE)
        if isinstance(command := self._host.receive(), LoadAdapter | LoadCrops):
            self._payloads.append(self._host.receive_bytes(command.size, self._board.advance))
        return command

    def _finish_launched(self) -> None:
        while self._launched:
            self._startup.kernels.show_progress()
            self._send_finished_results()
            time.sleep(_POLL_SECONDS)

    def _send_finished_results(self) -> None:
        launched = self._launched
        while launched and launched[0].fence.passed():
            self._host.send(launched.popleft().result())
            self._board.cells[GRACE] = max((each.grace for each in launched), default=0)


def _checked(command: Command, kind: type[C]) -> C:
    if not isinstance(command, kind):
        raise EngineError(f"Expected {kind.__name__}, and got {type(command).__name__}.")
    return command


def _describe_failure(error: Exception) -> Failure:
    # PyTorch's CPU allocator raises a plain RuntimeError.
    starved = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return Failure(
        error=type(error).__name__,
        message=str(error),
        traceback=traceback.format_exc(),
        out_of_memory=starved or "allocate memory" in str(error),
        finding=error.finding if isinstance(error, TraceStop) else None,
    )
