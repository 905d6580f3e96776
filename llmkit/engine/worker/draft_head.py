"""Runs a draft head: with every step to fill its KV cache, and before a step to draft tokens.

Like a draft model, it samples with the requests' own seeds.
"""

import dataclasses
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from llmkit.checkpoint.cache_specs import ONE_FULL_GROUP
from llmkit.engine.limits import Limits
from llmkit.engine.step import Ints, Step, drafting_step, ranges, select_spans, table_offsets
from llmkit.engine.worker.runner import ModelRunner
from llmkit.engine.worker.staging import StagedTensor, to_device
from llmkit.kernels.interface import Kernels
from llmkit.kernels.operands import KVCache
from llmkit.models.context import ForwardContext
from llmkit.models.draft_head import DraftHead
from llmkit.models.interface import Model


class DraftHeadRunner:
    """A `Drafter` that runs a draft head, whose cache is the last layer of the target's.

    The host decides which draft tokens are accepted, so any of a span's last rows may be the one
    that the next span continues from. Their features are kept in a ring for each slot.
    """

    def __init__(
        self, head: DraftHead, kernels: Kernels, limits: Limits, target: ModelRunner, eager: bool
    ) -> None:
        assert limits.max_drafts
        self._head, self._kernels, self._limits = head, kernels, limits
        self._cache = cast(KVCache, target.cache.layers[-1])
        # A span with drafts, and the position before it, which a replay's repeat reads again.
        self._ring_size = limits.max_drafts + 2
        rows = min(limits.max_seqs, limits.max_tokens)
        self.runner = ModelRunner(
            head,
            kernels,
            replace(limits, lora=None, windows=ONE_FULL_GROUP, max_tokens=rows),
            eager=eager,
            history=target.history,
            caches=[dataclasses.replace(self._cache, group=0)],
        )
        head.features = self._new_features(rows)
        # The rows of the current pass, and then the ring of each slot and of the padding's.
        rings = (limits.max_seqs + 1) * self._ring_size
        self._features = self._new_features(limits.max_tokens + rings)
        self._sources = StagedTensor(limits.max_tokens, torch.int32, kernels.device)
        self._to_keep: tuple[NDArray[np.int64], ...] = ()  # the last pass's rows, and ring rows

    def forget(self, blocks: Sequence[int]) -> None:
        pass

    def propose(self, step: Step) -> None:
        if self._to_keep:
            rows, ring_rows = map(self._indices, self._to_keep)
            self._features.index_copy_(0, ring_rows, self._features.index_select(0, rows))
        if not step.draft_counts.any():
            return
        step = select_spans(self._with_own_blocks(step), step.draft_counts > 0)
        self._feed(self._features, self._ring_rows(step.slots, step.starts - 1))
        for index in range(step.draft_counts.max()):
            if not (unfinished := step.draft_counts > index).all():
                step = select_spans(step, unfinished)
                self._feed(self._head.features, np.flatnonzero(unfinished))
            ones = np.ones_like(step.starts)
            self.runner.launch(drafting_step(step, step.starts + index, ones, samples=True))

    def stage(self, step: Step, padded_rows: int) -> None:
        if not step.lengths.all():
            step = select_spans(step, step.lengths > 0)
        ends = step.lengths.cumsum()
        firsts, sources = ends - step.lengths, np.arange(-1, step.lengths.sum() - 1, dtype=np.int32)
        # A request's first span has no feature before it, so its first position uses its own.
        before = self._ring_rows(step.slots, step.starts - 1)
        sources[firsts] = np.where(step.token_counts > 0, firsts, before)
        self._sources.write_padded(sources, padded_rows, 0)
        counts = np.minimum(step.lengths, self._ring_size - 1)
        positions = ranges(step.starts + step.lengths - counts, counts)
        ring_rows = self._ring_rows(step.slots.repeat(counts), positions)
        self._to_keep = ranges(ends - counts, counts), ring_rows

    def run_model(self, model: Model, ctx: ForwardContext, hidden: Tensor) -> None:
        head, rows = self._head, len(hidden)
        model(dataclasses.replace(ctx, layer_inputs=head.layer_inputs(ctx)), hidden)
        tables = self.runner.rope_tables
        # The head has no M-RoPE: it gives an image's tokens one position each.
        batches = [
            dataclasses.replace(x, rope_rows=None) if x.rope_rows is not None else x
            for x in ctx.batches
        ]
        own = ForwardContext(self._kernels, batches, [self._cache], tables, ctx.workspace)
        head.extract(own, hidden, self._features[:rows])
        previous = own.buffer("previous features", head.spec.hidden_size)
        self._kernels.gather_rows(self._features, self._sources.tensor[:rows], previous)
        head.write_cache(own, previous)

    def _with_own_blocks(self, step: Step) -> Step:
        """Keep only the block tables of the head's cache group, which has every position."""
        limits = self._limits
        if limits.windows == ONE_FULL_GROUP:
            return step
        offsets = table_offsets(step, limits.windows, limits.block_size)[self._cache.group]
        counts = -(-(step.starts + step.lengths) // limits.block_size)
        return replace(step, blocks=step.blocks[ranges(offsets, counts)], block_counts=counts)

    def _feed(self, features: Tensor, rows: NDArray[np.int64]) -> None:
        """Make these rows the input of the head's next pass."""
        self._head.features[: len(rows)] = features.index_select(0, self._indices(rows))

    def _ring_rows(self, slots: Ints, positions: NDArray[np.integer]) -> NDArray[np.int64]:
        first = self._limits.max_tokens + slots.astype(np.int64) * self._ring_size
        return first + positions % self._ring_size

    def _indices(self, values: NDArray[np.int64]) -> Tensor:
        return to_device(values, self._kernels.device, torch.int64)

    def _new_features(self, rows: int) -> Tensor:
        kernels, shape = self._kernels, (rows, self._head.spec.hidden_size)
        return torch.zeros(shape, dtype=kernels.activation_dtype, device=kernels.device)
