"""Steps that are queued on a device, and how their results are read."""

import functools
import logging
from typing import NamedTuple

import numpy as np

from llmkit.engine.messages import StepForwarded
from llmkit.engine.step import Flags, Ints, Longs, ScoreGroup, Step, StepResult
from llmkit.engine.worker.sampler import Sampled, SamplingPlan
from llmkit.engine.worker.staging import Fence

log = logging.getLogger(__name__)


class LaunchedStep(NamedTuple):
    """A step that the device may still be working on."""

    step: Step
    fence: Fence
    finite: Ints
    plan: SamplingPlan
    tiles: list[Sampled]
    groups: list[ScoreGroup]
    grace: int
    drafts: Ints
    cache_sums: Longs
    clipped: Ints | None

    def result(self) -> StepResult:
        self.fence.wait()
        _warn_if_set(self.clipped)
        sampled = Sampled.join(self.tiles)
        return StepResult(
            step_id=self.step.id,
            finite=self._finite_spans(sampled),
            checksums=sampled.checksums,
            tokens=sampled.tokens,
            logprobs=sampled.logprobs,
            ranks=sampled.ranks,
            top_width=max(self.plan.top_width, 0),
            top_ids=sampled.top_ids,
            top_logprobs=sampled.top_logprobs,
            score_groups=tuple(self.groups),
            pooled=sampled.pooled,
            drafts=self.drafts,
            cache_sums=self.cache_sums,
        )

    def _finite_spans(self, sampled: Sampled) -> Flags:
        lengths = self.step.lengths
        if 0 not in self.finite.tolist() + sampled.finite.tolist():  # NumPy is slow when cold
            return np.ones(len(lengths), np.uint8)
        self.finite[self.plan.rows] &= sampled.finite
        finite = np.ones(len(lengths), np.uint8)
        finite[np.arange(len(lengths)).repeat(lengths)[self.finite == 0]] = 0
        return finite


class ForwardedStep(NamedTuple):
    """A launched step on a pipeline stage that does not sample."""

    fence: Fence
    grace: int
    cache_sums: Longs
    clipped: Ints | None

    def result(self) -> StepForwarded:
        self.fence.wait()
        _warn_if_set(self.clipped)
        return StepForwarded(cache_sums=self.cache_sums)


def _warn_if_set(clipped: Ints | None) -> None:
    if clipped is not None and clipped[0]:
        _warn_of_clipping()


@functools.cache
def _warn_of_clipping() -> None:
    log.warning(
        "Some keys or values are too large for the FP8 KV cache, and were clipped, which can ruin "
        "the outputs. Use a checkpoint that has scales for the cache, or a 16-bit --kv-cache-dtype."
    )
