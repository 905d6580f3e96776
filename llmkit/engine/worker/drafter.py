"""Runs a draft model ahead of a step, and leaves its guesses among the requests' tokens.

It samples with the requests' own seeds, and so with the target's noise: where the two models
nearly agree they draw the same token, at any temperature.
"""

from collections.abc import Callable

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from llmkit.engine.limits import Limits
from llmkit.engine.step import NO_LOGPROBS, Ints, Step, select_spans

_NONE: Ints = np.empty(0, np.int32)


class Drafter:
    """`launch` runs a step on the draft model, with the target's tokens and block tables."""

    def __init__(self, launch: Callable[[Step], object], limits: Limits) -> None:
        self._launch, self._most_rows = launch, limits.max_tokens
        # No prefix hit covers its cache, so it reads each request from the start.
        self._read = np.zeros(limits.max_seqs, np.int32)

    def guess(self, step: Step) -> None:
        """It must see every step."""
        slots, read = step.slots, self._read
        read[slots] = np.where(step.token_counts, 0, np.minimum(read[slots], step.starts))
        if not step.draft_counts.any():
            return
        for span in np.flatnonzero((step.draft_counts > 0) & (read[slots] < step.starts - 1)):
            alone = np.arange(len(slots)) == span
            while read[slots[span]] < step.starts[span]:
                ends = np.minimum(read[slots] + self._most_rows, step.starts)
                self._advance(step, alone, ends, samples=False)
        for index in range(step.draft_counts.max()):
            self._advance(step, step.draft_counts > index, step.starts + index + 1, samples=True)

    def _advance(self, step: Step, chosen: NDArray[np.bool_], ends: Ints, *, samples: bool) -> None:
        part, ends = select_spans(step, chosen), ends[chosen]
        starts, zeros = self._read[part.slots], np.zeros(len(ends), np.int32)
        self._read[part.slots] = ends
        self._launch(
            replace(
                part,
                starts=starts,
                lengths=ends - starts,
                logit_counts=zeros + samples,
                samples=(zeros + samples).astype(np.uint8),
                logprobs=zeros + NO_LOGPROBS,
                prompt_logprobs=zeros + NO_LOGPROBS,
                draft_counts=zeros,
                tail_counts=zeros,
                tails=_NONE,
                token_counts=zeros,
                tokens=_NONE,
                awaits_masks=False,
            )
        )
