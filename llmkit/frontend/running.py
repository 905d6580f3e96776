"""The base class of what collects the output of requests that were submitted together."""

import asyncio
from collections.abc import Callable
from typing import Generic, Self, TypeVar

from llmkit.engine.request import EngineOutput
from llmkit.engine.request_tracker import Ending

T = TypeVar("T")

AbortRequest = Callable[[str, Ending], None]


class RunningRequests(Generic[T]):
    """Knows which requests are still running. Leaving the `with` block aborts them."""

    def __init__(self, running: dict[str, T], abort_request: AbortRequest) -> None:
        self.aborted = False
        self.on_output: Callable[[EngineOutput], None] | None = None  # called once it is stored
        self._open = running  # by the engine's request id
        self._abort_request = abort_request
        self._changed = asyncio.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()

    def abort(self) -> None:
        """Aborts the requests that are still running, and wakes the reader."""
        while self._open:
            self.aborted = True
            self._abort_request(self._open.popitem()[0], "abort")
        self._changed.set()

    def discard(self) -> None:
        """Aborts, and frees the output that has not been read."""
        self.abort()
        self.on_output = None

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()
