"""The interfaces that the engine requires of an executor and of its workers."""

import asyncio
import socket
from typing import Protocol

from llmkit.engine.messages import RankPlacement
from llmkit.engine.recovery.incident import Exit
from llmkit.util.progress_board import RankProgress


class Worker(Protocol):
    """The host's handle on one worker process, which may be local or remote."""

    host: str
    pid: int  # only for display, since the process may be on another machine
    placement: RankPlacement
    connection: socket.socket  # for commands and their replies
    copy_connection: socket.socket  # for cache blocks, so that they never delay a step
    exited: asyncio.Future[Exit]  # done once the process is reaped, or is unreachable

    def progress(self) -> RankProgress:
        """Return the latest state of the worker's progress board."""

    def is_stopped(self) -> bool:
        """Return whether the process is suspended, as by SIGSTOP or a debugger."""

    def is_healthy(self) -> bool:
        """Return whether the process is alive and not suspended."""

    def stderr(self) -> str:
        """Return the last lines of the worker's output."""

    async def stacks(self) -> str:
        """Return the Python stacks, now or at the worker's death. Empty if they are unavailable."""

    def kill(self) -> None: ...

    def reset_oom_baseline(self) -> None:
        """Ignore the OOM kills so far when deciding whether this process was OOM-killed."""

    def discard(self) -> None:
        """Kill a worker that will not be used, and close its sockets."""
        self.kill()
        self.connection.close()
        self.copy_connection.close()


class Executor(Protocol):
    """Runs the ranks of one replica."""

    async def launch(self) -> list[Worker]:
        """Start a worker for each rank. A retry may help after a `ShortageError`, and no other."""

    async def launch_standby(self) -> list[Worker]:
        """Like `launch`, beside the running workers. A failure leaves those as they are."""

    async def close(self) -> None:
        """Free the memory that was kept for the workers, and end their fork server."""
