"""The executor that runs ranks as child processes of the host."""

import asyncio
import contextlib
import functools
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
from llmkit.engine.messages import RankPlacement
from llmkit.engine.recovery.incident import Exit
from llmkit.util.children import child_environment
from llmkit.util.progress_board import BOARD_BYTES, Board, Mark, Phase

log = logging.getLogger(__name__)

_STDERR_LINES, _LINE_BYTES = 50, 2000
_STACK_BYTES = 2**16
_POLL = 0.01
_STACK_POLLS = 30
_SPARE_POLLS = 6000


class LocalExecutor:
    """Runs the ranks of one replica on this machine, and can keep a spare worker for each."""

    def __init__(self, ranks: int, *, spares: bool, replica: int = 0, replicas: int = 1) -> None:
        self._placements = [
            RankPlacement(device=replica * ranks + rank, ranks_on_node=replicas * ranks)
            for rank in range(ranks)
        ]
        self._ranks, self._wanted = ranks, ranks if spares else 0
        self._spares: list[LocalWorker] = []

    async def launch(self) -> list[Worker]:
        self._drop_broken_spares()
        self._start_spares(self._ranks)
        workers, self._spares = self._spares, []
        for worker, placement in zip(workers, self._placements, strict=True):
            worker.placement = placement
            worker.reset_oom_baseline()
        return list(workers)

    async def prepare(self) -> None:
        """Start the spare workers, and wait until they have finished their imports.

        Importing torch takes most of a worker's start-up time, so a spare starts much sooner.
        """
        self._drop_broken_spares()
        self._start_spares(self._wanted)
        for _ in range(_SPARE_POLLS):
            if not any(
                s.progress().phase == Phase.STARTING and s.is_healthy() for s in self._spares
            ):
                return
            await asyncio.sleep(5 * _POLL)

    async def close(self) -> None:
        spares, self._spares = self._spares, []
        for spare in spares:
            spare.discard()
        if spares:
            await asyncio.wait([spare.exited for spare in spares])

    def _start_spares(self, count: int) -> None:
        while len(self._spares) < count:
            self._spares.append(spare := LocalWorker())
            spare.exited.add_done_callback(functools.partial(self._replace_spare, spare))

    def _replace_spare(self, spare: "LocalWorker", _: object) -> None:
        # A spare that died during its imports is not replaced, since the next would die there too.
        if spare in self._spares and spare.progress().phase == Phase.IDLE:
            self._drop_broken_spares()
            self._start_spares(self._wanted)

    def _drop_broken_spares(self) -> None:
        for spare in [spare for spare in self._spares if not spare.is_healthy()]:
            spare.discard()
            self._spares.remove(spare)


class WorkerProcess:
    """A worker that runs as a child process.

    It inherits its sockets and two anonymous files, so nothing is left behind when it dies.
    """

    def __init__(
        self, steps: socket.socket, copies: socket.socket, environment: Mapping[str, str]
    ) -> None:
        self.reset_oom_baseline()
        self._stacks = anonymous_file()
        with anonymous_file() as board:
            board.truncate(BOARD_BYTES)
            self._board = Board(board.fileno())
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
        self.pid = self._process.pid
        self._lines: deque[str] = deque(maxlen=_STDERR_LINES)
        self._loop = asyncio.get_running_loop()
        self.exited: asyncio.Future[Exit] = self._loop.create_future()
        threading.Thread(target=self._watch, name="worker exit", daemon=True).start()

    def progress(self) -> Mark:
        return self._board.read()

    def is_stopped(self) -> bool:
        return self._status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)

    def is_healthy(self) -> bool:
        """Return whether the process is alive and not suspended."""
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
        # The board's memory map holds a file descriptor. Replace the board with a private copy, so
        # that the descriptor is closed without waiting for the garbage collector.
        shared, self._board = self._board, Board()
        self._board.cells[:] = shared.cells

    def reset_oom_baseline(self) -> None:
        """Ignore the OOM kills so far when deciding whether this process was OOM-killed."""
        self._oom_kills_before = _count_oom_kills()

    def _read_stacks(self) -> str:
        if self._stacks.closed:
            return ""
        size = os.fstat(self._stacks.fileno()).st_size
        tail = os.pread(self._stacks.fileno(), _STACK_BYTES, max(size - _STACK_BYTES, 0))
        return tail.decode(errors="replace")

    def _status(self) -> str | None:
        with contextlib.suppress(psutil.Error):
            if self._process.returncode is None:
                return psutil.Process(self.pid).status()
        return None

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


class LocalWorker(WorkerProcess):
    """A worker process that is connected to the host by two Unix socket pairs."""

    def __init__(self) -> None:
        self.host, self.placement = socket.gethostname(), RankPlacement()
        self.connection, steps = socket.socketpair()
        self.copy_connection, copies = socket.socketpair()
        with steps, copies:
            super().__init__(steps, copies, {})

    def discard(self) -> None:
        """Kill a worker that will not be used, and close its sockets."""
        self.kill()
        self.connection.close()
        self.copy_connection.close()


def anonymous_file() -> IO[bytes]:
    """Open a temporary file that has no path, in memory where the system allows it."""
    if hasattr(os, "memfd_create"):  # needs no folder, so a full disk cannot stop a recovery
        return os.fdopen(os.memfd_create("llmkit"), "w+b")
    return tempfile.TemporaryFile()


def _count_oom_kills() -> int:
    """Count the kernel's OOM kills in this container, or else on this machine."""
    for path in ("/sys/fs/cgroup/memory.events", "/proc/vmstat"):
        with contextlib.suppress(OSError):
            if found := re.search(r"^oom_kill (\d+)", Path(path).read_text(), re.MULTILINE):
                return int(found[1])
    return 0
