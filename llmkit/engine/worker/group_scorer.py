"""Scores the rows for which the `score` kernel alone is not enough.

Those are rows with another `--logprobs-mode`, with `logprob_token_ids`, or with very many
alternatives. Rows that ask for the same form a group, so that a wide one does not widen the others.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llmkit.engine.step import (
    LOGPROBS_MODES,
    MAX_TOP_WIDTH,
    NO_LOGPROBS,
    Flags,
    Ints,
    ScoreGroup,
    Step,
    ranges,
)
from llmkit.engine.worker.processed_logits import process_logits
from llmkit.engine.worker.staging import download, to_device
from llmkit.kernels.interface import Kernels
from llmkit.kernels.operands import Scores

_GROUP_LOGITS = 2**21  # in one group, whose temporary tensors take about 50 bytes for each
_LOWEST_LOGIT = -1e38  # replaces -inf for the kernels, which rank only finite values


class _Form(NamedTuple):
    """What the rows of a group ask for."""

    width: int
    is_listed: bool
    is_processed: bool
    is_logits: bool


class GroupPlan(NamedTuple):
    """The rows of one group. They are in the same tile of the sampler."""

    form: _Form
    step: Step
    rows: Ints  # indices among the step's positions with logits
    spans: Ints
    positions: Ints


class GroupScorer:
    """Divides rows into groups, and scores each group without waiting for the device."""

    def __init__(self, kernels: Kernels, history: Tensor, vocab_size: int, tile_rows: int) -> None:
        self._kernels, self._history, self._tile_rows = kernels, history, tile_rows
        self._group_rows = max(_GROUP_LOGITS // vocab_size, 1)

    def plan(
        self, step: Step, spans: Ints, positions: Ints, samples: Flags, widths: Ints
    ) -> list[GroupPlan]:
        """Group the rows that need it. Each array has an entry for each position with logits."""
        modes, listed = step.logprobs_modes[spans], (step.listed_counts[spans] > 0) & (samples > 0)
        special = (widths != NO_LOGPROBS) & ((modes > 0) | listed | (widths > MAX_TOP_WIDTH))
        alike: dict[tuple[int, _Form], list[int]] = defaultdict(list)
        for row in np.flatnonzero(special).tolist():
            stage, _, values = LOGPROBS_MODES[modes[row]].partition("_")
            is_processed = stage == "processed" and bool(samples[row])
            form = _Form(int(widths[row]), bool(listed[row]), is_processed, values == "logits")
            alike[row // self._tile_rows, form].append(row)
        plans = []
        for (_, form), members in alike.items():
            for first in range(0, len(members), self._group_rows):
                rows = np.array(members[first : first + self._group_rows], np.int32)
                plans.append(GroupPlan(form, step, rows, spans[rows], positions[rows]))
        return plans

    def score(self, plan: GroupPlan, tile_logits: Tensor, tile_tokens: Tensor) -> ScoreGroup:
        """Score a group, from the logits and the tokens of its tile. See `download`."""
        form, device = plan.form, self._kernels.device
        rows = to_device(plan.rows % self._tile_rows, device)
        logits, tokens = tile_logits.index_select(0, rows), tile_tokens.index_select(0, rows)
        if form.is_processed:
            process_logits(logits, tokens, self._history, plan.step, plan.spans, plan.positions)

        needs_sort = form.is_listed or form.width > MAX_TOP_WIDTH
        scores = Scores.empty(len(rows), 1 if needs_sort else max(form.width, 1), device)
        self._kernels.enter_head_rows(rows)
        self._kernels.score(logits.clamp(min=_LOWEST_LOGIT), tokens, scores)
        top_ids, top_ranks = scores.top_ids[:, : form.width].long(), np.empty(0, np.int32)
        if needs_sort:
            order = logits.argsort(dim=1, descending=True, stable=True)
            top_ids = order[:, : form.width]
            if form.is_listed:
                top_ids = _listed_ids(plan, device)
                top_ranks = download(_ranks(order).gather(1, top_ids))

        def values_of(ids: Tensor) -> Tensor:
            values = logits.gather(1, ids)
            if form.is_logits:
                return values
            # The same operations as the kernels', so that a token has one value however it is read.
            peaks = logits.gather(1, scores.top_ids[:, :1].long())
            return values - peaks + scores.top_logprobs[:, :1]

        self._kernels.board.advance()
        return ScoreGroup(
            rows=plan.rows,
            logprobs=download(values_of(tokens[:, None].long())),
            ranks=download(scores.ranks),
            top_width=form.width,
            top_ids=download(top_ids.int().contiguous()),
            top_logprobs=download(values_of(top_ids)),
            top_ranks=top_ranks,
        )


def _listed_ids(plan: GroupPlan, device: torch.device) -> Tensor:
    counts = plan.step.listed_counts
    places = ranges((counts.cumsum() - counts)[plan.spans], counts[plan.spans])
    return to_device(plan.step.listed_ids[places], device, torch.int64).view(len(plan.spans), -1)


def _ranks(order: Tensor) -> Tensor:
    """Return the rank of every token, given each row's tokens from the likeliest on."""
    places = torch.arange(1, order.shape[1] + 1, dtype=torch.int32, device=order.device)
    return places.new_empty(order.shape).scatter_(1, order, places.expand_as(order))
