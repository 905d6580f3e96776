"""What the engine needs of whatever runs its ranks."""

import asyncio
import socket
from typing import Protocol

from llmkit.engine.messages import RankPlacement
from llmkit.engine.recovery.incident import Exit
from llmkit.util.progress_board import Mark


class Worker(Protocol):
    host: str
    pid: int  # only ever shown
    seat: RankPlacement
    connection: socket.socket  # for commands and their replies
    copy_connection: socket.socket  # for cache blocks, which must not queue up before steps
    exited: asyncio.Future[Exit]  # done once the process is reaped, or out of reach

    def mark(self) -> Mark:
        """The latest state of its progress board."""

    def is_stopped(self) -> bool: ...

    def stderr(self) -> str:
        """The last lines that it wrote."""

    async def stacks(self) -> str:
        """Its Python threads now, or as it died. Empty if it cannot tell."""

    def kill(self) -> None: ...


class Executor(Protocol):
    """Runs the ranks of one replica."""

    async def launch(self) -> list[Worker]:
        """Start a worker for each rank. An LLMKitError means that another try is of no use."""

    async def prepare(self) -> None:
        """Do ahead of time what makes the next `launch` quick."""

    async def close(self) -> None:
        """End whatever `prepare` left running."""
