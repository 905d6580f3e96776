"""Runs a draft model before a step, and writes its draft tokens into the requests' histories.

The draft model samples with the requests' own seeds, and so with the same noise as the target
model. Where the two models nearly agree they sample the same token, at any temperature.
"""

from collections.abc import Callable

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from llmkit.engine.limits import Limits
from llmkit.engine.step import NO_LOGPROBS, Ints, Step, select_spans

_NONE: Ints = np.empty(0, np.int32)


class DraftModelRunner:
    """Proposes draft tokens with a draft model.

    `launch` runs a step on the draft model, with the target model's tokens and block tables.
    """

    def __init__(self, launch: Callable[[Step], object], limits: Limits) -> None:
        self._launch, self._most_rows = launch, limits.max_tokens
        # How many tokens of each slot the draft model has processed. Prefix cache hits do not cover
        # its KV cache, so it processes each request from the start.
        self._num_computed = np.zeros(limits.max_seqs, np.int32)

    def propose(self, step: Step) -> None:
        """Write the step's draft tokens. Call it for every step, even one with no draft tokens."""
        slots, computed = step.slots, self._num_computed
        computed[slots] = np.where(step.token_counts, 0, np.minimum(computed[slots], step.starts))
        if not step.draft_counts.any():
            return
        for span in np.flatnonzero((step.draft_counts > 0) & (computed[slots] < step.starts - 1)):
            alone = np.arange(len(slots)) == span
            while computed[slots[span]] < step.starts[span]:
                ends = np.minimum(computed[slots] + self._most_rows, step.starts)
                self._advance(step, alone, ends, samples=False)
        for index in range(step.draft_counts.max()):
            self._advance(step, step.draft_counts > index, step.starts + index + 1, samples=True)

    def _advance(self, step: Step, chosen: NDArray[np.bool_], ends: Ints, *, samples: bool) -> None:
        part, ends = select_spans(step, chosen), ends[chosen]
        starts, zeros = self._num_computed[part.slots], np.zeros(len(ends), np.int32)
        self._num_computed[part.slots] = ends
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
