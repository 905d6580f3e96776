"""Runs a draft model before a step, and writes its draft tokens into the requests' histories.

The draft model samples with the requests' own seeds, and so with the same noise as the target
model. Where the two models nearly agree they sample the same token, at any temperature.
"""

from collections.abc import Sequence

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from llmkit.checkpoint.cache_specs import ONE_FULL_GROUP
from llmkit.engine.limits import Limits
from llmkit.engine.step import Ints, Longs, Step, drafting_step, ranges, select_spans, table_offsets
from llmkit.engine.worker.runner import ModelRunner
from llmkit.kernels.interface import Kernels
from llmkit.kernels.memory.region import TensorSpec
from llmkit.models.caches import Allocator
from llmkit.models.context import ForwardContext
from llmkit.models.interface import Model


class DraftModelRunner:
    """A `Drafter` that runs a draft model, with the target model's tokens and block tables."""

    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        limits: Limits,
        history: Tensor,
        allocate: Allocator,
        eager: bool,
    ) -> None:
        self._most_rows, self._block_size = limits.max_tokens, limits.block_size
        own = replace(limits, lora=None)
        self.runner = ModelRunner(
            model, kernels, own, eager=eager, history=history, allocate=allocate
        )
        # How many positions of each block the draft model has computed. This lasts as long as its
        # KV cache. Neither is verified after a failure, since a wrong draft token is only rejected.
        counts = TensorSpec((limits.num_blocks + 1,), torch.int32)
        self._filled = allocate([counts], torch.device("cpu"))[0].numpy()
        self._num_computed = np.zeros(limits.max_seqs + 1, np.int32)  # the same, for each slot

    def stage(self, step: Step, padded_rows: int) -> None:
        pass

    def run_model(self, model: Model, ctx: ForwardContext, hidden: Tensor) -> None:
        model(ctx, hidden)

    def forget(self, blocks: Sequence[int]) -> None:
        self._filled[list(blocks)] = 0

    def propose(self, step: Step) -> None:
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
        starts = self._num_computed[part.slots]
        self._num_computed[part.slots] = ends
        self.runner.launch(part := drafting_step(part, starts, ends - starts, samples=samples))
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
