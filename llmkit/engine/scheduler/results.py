"""What the scheduler returns to its supervisor."""

from typing import NamedTuple

from llmkit.engine.limits import StepSize
from llmkit.engine.request import EngineOutput, Request
from llmkit.engine.scheduler.placement import Span
from llmkit.engine.step import Step


class InflightStep(NamedTuple):
    """A step that was scheduled and is not yet committed."""

    step: Step
    spans: list[Span]

    @property
    def size(self) -> StepSize:
        return StepSize(int(self.step.lengths.sum()) or 1, len(self.spans))


class CommitResult(NamedTuple):
    """The outputs of a step, and the requests whose logits were bad."""

    outputs: list[EngineOutput]
    # These requests were preempted, and will be recomputed without the prefix cache.
    non_finite: list[Request]
    diverged: list[Request]  # a recomputed position had a different checksum
