"""The executor that runs ranks as child processes of the host."""

import asyncio
import contextlib
import logging
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import psutil

from llmkit.engine.executors.interface import Worker
from llmkit.engine.executors.shortage import ShortageError, detecting_shortage
from llmkit.engine.executors.spares import SpareWorker, prepare_spares
from llmkit.engine.messages import RankPlacement
from llmkit.engine.recovery.incident import Exit
from llmkit.util.children import child_environment
from llmkit.util.progress_board import BOARD_BYTES, ProgressBoard, RankProgress

log = logging.getLogger(__name__)

_STDERR_LINES, _LINE_BYTES = 50, 2000
_STACK_BYTES = 2**16
_POLL = 0.01
_STACK_POLLS = 30


class LocalExecutor:
    """Runs the ranks of one replica on this machine, and can keep a spare worker for each."""

    def __init__(self, ranks: int, *, spares: bool, replica: int = 0, replicas: int = 1) -> None:
        self._placements = [
            RankPlacement(device=replica * ranks + rank, ranks_on_node=replicas * ranks)
            for rank in range(ranks)
        ]
        self._keep_spares = spares
        self._spares = [SpareWorker(_start_worker) for _ in range(ranks)]

    async def launch(self) -> list[Worker]:
        for spare in self._spares:  # first, so that a failure keeps the workers that did start
            await spare.get()
        workers: list[Worker] = []
        with contextlib.ExitStack() as on_error:
            for spare, placement in zip(self._spares, self._placements, strict=True):
                workers.append(worker := await spare.take())
                on_error.callback(worker.discard)
                worker.placement = placement
                worker.reset_oom_baseline()
            on_error.pop_all()
        return workers

    async def prepare(self) -> None:
        if self._keep_spares:
            try:
                await prepare_spares(self._spares)
            except ShortageError as error:
                log.warning("There is no spare worker, so a restart will be slower. %s", error)

    async def close(self) -> None:
        if exits := [worker.exited for spare in self._spares if (worker := spare.close())]:
            await asyncio.wait(exits)


class WorkerProcess:
    """A worker that runs as a child process.

    It inherits its sockets and two anonymous files, so nothing is left behind when it dies.
    """

    def __init__(
        self, steps: socket.socket, copies: socket.socket, environment: Mapping[str, str]
    ) -> None:
        self.reset_oom_baseline()
        with contextlib.ExitStack() as on_error, anonymous_file() as board:
            self._stacks = on_error.enter_context(anonymous_file())
            board.truncate(BOARD_BYTES)
            self._board = ProgressBoard(board.fileno())
            on_error.callback(self._unmap_board)
            inherited = [each.fileno() for each in (steps, copies, board, self._stacks)]
            arguments = map(str, (os.getpid(), *inherited))
            self._process = subprocess.Popen(
                # -P: a file in the user's folder must not shadow a module.
                [sys.executable, "-P", "-m", "llmkit.engine.worker", *arguments],
                pass_fds=inherited,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={**child_environment(), **environment},
                start_new_session=True,  # Ctrl-C is the host's to handle
            )
            on_error.pop_all()
        self.pid = self._process.pid
        self._lines: deque[str] = deque(maxlen=_STDERR_LINES)
        self._loop = asyncio.get_running_loop()
        self.exited: asyncio.Future[Exit] = self._loop.create_future()
        threading.Thread(target=self._watch, name="worker exit", daemon=True).start()

    def progress(self) -> RankProgress:
        return self._board.read()

    def is_stopped(self) -> bool:
        return self._status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)

    def is_healthy(self) -> bool:
        return self._status() not in (None, psutil.STATUS_ZOMBIE) and not self.is_stopped()

    def stderr(self) -> str:
        return "\n".join(list(self._lines))

    async def stacks(self) -> str:
        # faulthandler answers the signal from C, even while another thread holds the GIL.
        if self.progress().work and self.is_healthy():
            before = seen = self._read_stacks()
            self._process.send_signal(signal.SIGUSR1)
            for _ in range(_STACK_POLLS):
                await asyncio.sleep(_POLL)
                previous, seen = seen, self._read_stacks()
                if before != seen == previous:
                    break
            return seen.removeprefix(before)
        return self._read_stacks()

    def kill(self) -> None:
        self._process.kill()
        self._stacks.close()
        self._unmap_board()

    def reset_oom_baseline(self) -> None:
        """Ignore the OOM kills so far when deciding whether this process was OOM-killed."""
        self._oom_kills_before = _count_oom_kills()

    def _unmap_board(self) -> None:
        """Replace the board with a private copy, since its memory map holds a file descriptor."""
        shared, self._board = self._board, ProgressBoard()
        self._board.cells[:] = shared.cells

    def _read_stacks(self) -> str:
        return "" if self._stacks.closed else read_tail(self._stacks, _STACK_BYTES)

    def _status(self) -> str | None:
        try:
            return psutil.Process(self.pid).status() if self._process.returncode is None else None
        except psutil.Error:
            return None
        except OSError:  # reading the status takes a file descriptor, and there may be none
            return psutil.STATUS_RUNNING

    def _watch(self) -> None:
        reader = threading.Thread(target=self._read_stderr, name="worker stderr", daemon=True)
        reader.start()
        code = self._process.wait()
        reader.join(2 * _POLL)  # a grandchild may hold the pipe open
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self.exited.set_result, self._describe(code))

    def _describe(self, code: int) -> Exit:
        if code >= 0:
            return Exit(code=code)
        name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
        oom_killed = code == -signal.SIGKILL and _count_oom_kills() > self._oom_kills_before
        return Exit(signal=name, by_oom_killer=oom_killed)

    def _read_stderr(self) -> None:
        assert self._process.stdout
        with self._process.stdout as stream:
            while raw := stream.readline(_LINE_BYTES):
                line = raw.decode(errors="replace").rstrip()
                self._lines.append(line)
                if line.startswith("llmkit: "):
                    log.warning("%s", line.removeprefix("llmkit: "))


class LocalWorker(WorkerProcess, Worker):
    """A worker process that is connected to the host by two Unix socket pairs."""

    def __init__(self) -> None:
        self.host, self.placement = socket.gethostname(), RankPlacement()
        with contextlib.ExitStack() as on_error:
            self.connection, steps = map(on_error.enter_context, socket.socketpair())
            self.copy_connection, copies = map(on_error.enter_context, socket.socketpair())
            with steps, copies:
                super().__init__(steps, copies, {})
            on_error.pop_all()


async def _start_worker() -> LocalWorker:
    with detecting_shortage():
        return LocalWorker()


def anonymous_file() -> IO[bytes]:
    """Open a temporary file that has no path, in memory where the system allows it."""
    if hasattr(os, "memfd_create"):  # needs no folder, so a full disk cannot stop a recovery
        return os.fdopen(os.memfd_create("llmkit"), "w+b")
    return tempfile.TemporaryFile()


def read_tail(file: IO[bytes], count: int) -> str:
    """Return the text of a file's last `count` bytes, without moving its writer's position."""
    size = os.fstat(file.fileno()).st_size
    return os.pread(file.fileno(), count, max(size - count, 0)).decode(errors="replace")


def _count_oom_kills() -> int:
    """Count the kernel's OOM kills in this container, or else on this machine."""
    for path in ("/sys/fs/cgroup/memory.events", "/proc/vmstat"):
        with contextlib.suppress(OSError):
            if found := re.search(r"^oom_kill (\d+)", Path(path).read_text(), re.MULTILINE):
                return int(found[1])
    return 0
