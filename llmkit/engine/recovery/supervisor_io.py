"""The I/O that the supervisor delegates: sending steps, emitting output, recording incidents."""

from collections.abc import Sequence
from typing import Protocol

from llmkit.engine.recovery.incident import Kind
from llmkit.engine.request import EngineOutput, Request
from llmkit.engine.scheduler.results import InflightStep
from llmkit.engine.step import Step


class SupervisorIO(Protocol):
    """A `Replica` implements this with real workers, and the tests' simulation with fake ones."""

    def send(self, step: Step) -> None: ...

    def send_masks(self, inflight: InflightStep) -> None:
        """Compute and send the token masks that this step awaits. It may finish later."""

    def emit(self, output: EngineOutput) -> None: ...

    def record(self, kind: Kind, inflight: InflightStep, requests: Sequence[Request]) -> str:
        """Log and dump an incident that the workers survived, and return its id."""

    def conclude(self, incident_id: str, conclusion: str, *, by_request: bool) -> None:
        """Log the result of the search that an incident started."""
