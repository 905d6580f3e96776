"""Runs a draft model before a step, and writes its draft tokens into the requests' histories.

The draft model samples with the requests' own seeds, and so with the same noise as the target
model. Where the two models nearly agree they sample the same token, at any temperature.
"""

from collections.abc import Callable, Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from llmkit.checkpoint.cache_specs import ONE_FULL_GROUP
from llmkit.engine.limits import Limits
from llmkit.engine.step import NO_LOGPROBS, Ints, Longs, Step, ranges, select_spans, table_offsets

_NONE: Ints = np.empty(0, np.int32)


class DraftModelRunner:
    """Proposes draft tokens with a draft model.

    `launch` runs a step on the draft model, with the target model's tokens and block tables.
    """

    def __init__(self, launch: Callable[[Step], object], limits: Limits, filled: Ints) -> None:
        self._launch, self._most_rows, self._block_size = (
            launch,
            limits.max_tokens,
            limits.block_size,
        )
        # How many positions of each block the draft model has computed. This lasts as long as its
        # KV cache. Neither is verified after a failure, since a wrong draft token is only rejected.
        self._filled = filled
        self._num_computed = np.zeros(limits.max_seqs + 1, np.int32)  # the same, for each slot

    def forget(self, blocks: Sequence[int]) -> None:
        self._filled[list(blocks)] = 0

    def propose(self, step: Step) -> None:
        """Write the step's draft tokens. Call it for every step, even one with no draft tokens."""
        slots, computed = step.slots, self._num_computed
        blocks, before = self._blocks_of(step, step.starts)
        self._filled[blocks] = np.minimum(self._filled[blocks], before)
        for span in np.flatnonzero(step.token_counts):
            computed[slots[span]] = self._count_filled(step, int(span))
        computed[slots] = np.minimum(computed[slots], step.starts)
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
        part = replace(part, starts=starts, lengths=ends - starts)
        self._launch(
            replace(
                part,
                checked_blocks=_NONE,
                checked_lengths=_NONE,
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
        blocks, filled = self._blocks_of(part, ends)
        self._filled[blocks] = np.maximum(self._filled[blocks], filled)

    def _blocks_of(self, step: Step, positions: Ints) -> tuple[Ints, Longs]:
        """The blocks that the spans write, and how much of each is before its span's position."""
        size = self._block_size
        firsts = step.starts // size
        counts = (step.starts + step.lengths - 1) // size + 1 - firsts
        indices, (offsets,) = ranges(firsts, counts), table_offsets(step, ONE_FULL_GROUP, size)
        before = np.clip(positions.repeat(counts) - indices * size, 0, size)
        return step.blocks[offsets.repeat(counts) + indices], before

    def _count_filled(self, step: Step, span: int) -> int:
        """How many leading positions of a newly admitted request the draft model has computed."""
        size, first = self._block_size, int(step.block_counts[:span].sum())
        table = step.blocks[first : first + step.starts[span] // size]
        return size * int(np.logical_and.accumulate(self._filled[table] == size).sum())
