"""Collects the vectors of inputs that were submitted together."""

from collections.abc import Sequence

from llmkit.engine.request import EngineOutput
from llmkit.errors import EngineError
from llmkit.frontend.pooling.vectors import Vector
from llmkit.frontend.running import AbortRequest, RunningRequests


class VectorCollector(RunningRequests[int]):
    """Holds each input's vector or error, by its index."""

    def __init__(self, request_ids: Sequence[str], abort_request: AbortRequest) -> None:
        super().__init__({id_: index for index, id_ in enumerate(request_ids)}, abort_request)
        self.request_ids = request_ids
        self.vectors: dict[int, Vector] = {}
        self.errors: dict[int, EngineError] = {}
        self.cached_tokens = [0] * len(request_ids)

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

    def discard(self) -> None:
        super().discard()
        self.vectors = {}

    async def wait(self, *, for_all: bool = False) -> None:
        """Waits for every input to end. Unless `for_all` is set, the first error is raised."""
        while self._open and (for_all or not self.errors):
            await self._next_change()
        if self.errors and not for_all:
            raise next(iter(self.errors.values()))
