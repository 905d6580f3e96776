"""Ranks as child processes of the host."""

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
    def __init__(self, ranks: int, *, spares: bool, replica: int = 0, replicas: int = 1) -> None:
        self._seats = [
            RankPlacement(device=replica * ranks + rank, sharers=replicas * ranks)
            for rank in range(ranks)
        ]
        self._ranks, self._wanted = ranks, ranks if spares else 0
        self._spares: list[LocalWorker] = []

    async def launch(self) -> list[Worker]:
        self._drop_broken_spares()
        self._start_spares(self._ranks)
        workers, self._spares = self._spares, []
        for worker, seat in zip(workers, self._seats, strict=True):
            worker.seat = seat
            worker.forget_oom_kills()
        return list(workers)

    async def prepare(self) -> None:
        """Most of a worker's start is importing torch, which a spare has behind it."""
        self._drop_broken_spares()
        self._start_spares(self._wanted)
        for _ in range(_SPARE_POLLS):
            if not any(s.mark().phase == Phase.STARTING and s.is_well() for s in self._spares):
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
        # One that died in its imports would only do so again.
        if spare in self._spares and spare.mark().phase == Phase.IDLE:
            self._drop_broken_spares()
            self._start_spares(self._wanted)

    def _drop_broken_spares(self) -> None:
        for spare in [spare for spare in self._spares if not spare.is_well()]:
            spare.discard()
            self._spares.remove(spare)


class WorkerProcess:
    """It inherits its sockets and two nameless files, so a death leaves nothing behind."""

    def __init__(
        self, steps: socket.socket, copies: socket.socket, environment: Mapping[str, str]
    ) -> None:
        self.forget_oom_kills()
        self._stacks = nameless_file()
        with nameless_file() as board:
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

    def mark(self) -> Mark:
        return self._board.read()

    def is_stopped(self) -> bool:
        return self._status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)

    def is_well(self) -> bool:
        return self._status() not in (None, psutil.STATUS_ZOMBIE) and not self.is_stopped()

    def stderr(self) -> str:
        return "\n".join(list(self._lines))

    async def stacks(self) -> str:
        # faulthandler answers the signal from C, even while another thread holds the GIL.
        if self.mark().work and self.is_well():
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
        # The mapping holds a descriptor, which must not wait for the garbage collector.
        shared, self._board = self._board, Board()
        self._board.cells[:] = shared.cells

    def forget_oom_kills(self) -> None:
        """Those so far say nothing of how this process ends."""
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
        starved = code == -signal.SIGKILL and _count_oom_kills() > self._oom_kills_before
        return Exit(signal=name, by_oom_killer=starved)

    def _read_stderr(self) -> None:
        assert self._process.stdout
        with self._process.stdout as stream:
            while raw := stream.readline(_LINE_BYTES):
                line = raw.decode(errors="replace").rstrip()
                self._lines.append(line)
                if line.startswith("llmkit: "):
                    log.warning("%s", line.removeprefix("llmkit: "))


class LocalWorker(WorkerProcess):
    def __init__(self) -> None:
        self.host, self.seat = socket.gethostname(), RankPlacement()
        self.connection, steps = socket.socketpair()
        self.copy_connection, copies = socket.socketpair()
        with steps, copies:
            super().__init__(steps, copies, {})

    def discard(self) -> None:
        self.kill()
        self.connection.close()
        self.copy_connection.close()


def nameless_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):  # needs no folder, so a full disk cannot stop a recovery
        return os.fdopen(os.memfd_create("llmkit"), "w+b")
    return tempfile.TemporaryFile()


def _count_oom_kills() -> int:
    """Kills by the kernel for lack of memory: in this container, or else on this machine."""
    for path in ("/sys/fs/cgroup/memory.events", "/proc/vmstat"):
        with contextlib.suppress(OSError):
            if found := re.search(r"^oom_kill (\d+)", Path(path).read_text(), re.MULTILINE):
                return int(found[1])
    return 0
