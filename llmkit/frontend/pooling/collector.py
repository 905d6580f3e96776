"""Collects the vectors of inputs that were submitted together."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Self

from llmkit.engine.request import EngineOutput
from llmkit.engine.request_tracker import Ending
from llmkit.errors import EngineError
from llmkit.frontend.pooling.vectors import Vector


class VectorCollector:
    """Holds each input's vector or error, by its index.

    Leaving the `with` block aborts the inputs that are still running.
    """

    def __init__(
        self, request_ids: Sequence[str], abort_request: Callable[[str, Ending], None]
    ) -> None:
        self.request_ids = request_ids
        self.vectors: dict[int, Vector] = {}
        self.errors: dict[int, EngineError] = {}
        self.cached_tokens = [0] * len(request_ids)
        self.aborted = False
        self.on_output: Callable[[EngineOutput], None] | None = None  # called once it is stored
        self._open = {request_id: index for index, request_id in enumerate(request_ids)}
        self._abort_request = abort_request
        self._changed = asyncio.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()

    def receive(self, output: EngineOutput) -> None:
        """Takes one output from the engine, which calls this."""
        index = self._open.pop(output.request_id)
        if output.error is not None:
            self.errors[index] = output.error
        else:
            assert output.pooled is not None
            self.vectors[index], self.cached_tokens[index] = output.pooled, output.cached_tokens
        if output.error is not None or not self._open:
            self._changed.set()
        if self.on_output:
            self.on_output(output)

    def abort(self) -> None:
        """Aborts the inputs that are still running, and wakes the reader."""
        while self._open:
            self.aborted = True
            self._abort_request(self._open.popitem()[0], "abort")
        self._changed.set()

    def discard(self) -> None:
        """Aborts, and frees the vectors."""
        self.abort()
        self.on_output = None
        self.vectors = {}

    async def wait(self, *, for_all: bool = False) -> None:
        """Waits for every input to end. Unless `for_all` is set, the first error is raised."""
        while self._open and (for_all or not self.errors):
            self._changed.clear()
            await self._changed.wait()
        if self.errors and not for_all:
            raise next(iter(self.errors.values()))
