"""A group of choices that were submitted together, and that end together if one fails."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Mapping
from typing import Self

from llmkit.engine.request import EngineOutput
from llmkit.engine.request_tracker import Ending
from llmkit.errors import EngineError
from llmkit.frontend.choice import Choice, Delta


class Generation:
    """Collects the engine's outputs for one reader. Leaving its `with` block aborts what is left.

    The engine never waits for the reader: what is unread merges into one delta a choice.
    """

    def __init__(
        self, choices: Mapping[str, Choice], abort_request: Callable[[str, Ending], None]
    ) -> None:
        self.choices = list(choices.values())
        self.aborted = False
        self._open = dict(choices)  # by the engine's request id
        self._abort_request = abort_request
        self._unread: list[Choice] = []
        self._error: EngineError | None = None
        self._changed = asyncio.Event()
        self._streaming = False
        self._silent = False  # since the last pulse
        self._pulse_due = False
        self._timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()

    def receive(self, output: EngineOutput) -> None:
        """The engine's sink."""
        if output.error is not None:
            self._error = output.error
            self.abort()
            return
        choice = self._open[output.request_id]
        if not choice.has_unread:
            self._unread.append(choice)
        choice.add(output)
        if choice.finished:
            del self._open[output.request_id]
            if output.finish_reason is None:  # a stop string, of which the engine knows nothing
                self._abort_request(output.request_id, "stop")
        if self._streaming or not self._open:
            self._changed.set()

    def abort(self) -> None:
        """Stop the choices that are still open, and let the reader go."""
        while self._open:
            self.aborted = True
            self._abort_request(self._open.popitem()[0], "abort")
        self._changed.set()

    async def stream(self, pulse: float | None = None) -> AsyncGenerator[list[Delta]]:
        """What is new, each time that the reader asks. An error follows the tokens before it.

        An empty list says that a whole period of `pulse` seconds has brought nothing.
        """
        self._streaming = True
        if pulse:
            self._tick(pulse)
        try:
            while self._unread or self._open:
                if self._unread or self._pulse_due:
                    unread, self._unread = self._unread, []
                    self._silent, self._pulse_due = not unread, False
                    yield [choice.read() for choice in unread]
                else:
                    await self._next_change()
        finally:
            if self._timer:
                self._timer.cancel()
        if self._error:
            raise self._error

    async def result(self) -> list[Delta]:
        """Each choice whole, or nothing after an abort."""
        while self._open:
            await self._next_change()
        if self._error:
            raise self._error
        return [] if self.aborted else [choice.read() for choice in self.choices]

    def _tick(self, period: float) -> None:
        """One timer a period, where a timeout on each wait would cost one a token."""
        if self._silent:
            self._pulse_due = True
            self._changed.set()
        self._silent = True
        self._timer = asyncio.get_running_loop().call_later(period, self._tick, period)

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()
