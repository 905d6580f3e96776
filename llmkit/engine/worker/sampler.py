"""Runs the LM head on the positions that need logits, then samples and scores tokens."""

from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llmkit.engine.limits import Limits
from llmkit.engine.masks import mask_words
from llmkit.engine.step import (
    NO_FLOATS,
    NO_LOGPROBS,
    NO_MASK,
    Flags,
    Floats,
    Ints,
    Longs,
    ScoreGroup,
    Step,
    unmasked_drafts,
)
from llmkit.engine.worker.adapters import StagedAdapters
from llmkit.engine.worker.group_scorer import GroupPlan, GroupScorer
from llmkit.engine.worker.recordings import Recordings
from llmkit.engine.worker.staging import StagedTensor, download
from llmkit.kernels.interface import Kernels
from llmkit.kernels.operands import SamplingMetadata, Scores
from llmkit.models.decoder import Decoder
from llmkit.models.interface import GeneratingModel
from llmkit.models.lora import LoraSlots
from llmkit.models.workspace import Workspace

_BIASES_PER_SPAN = 256  # on average; a step with more is not replayed from a recording
_SPAN_ARRAYS = {
    "slots": torch.int32,
    "prompt_lens": torch.int32,
    "seeds": torch.int64,
    "temperatures": torch.float32,
    "top_ks": torch.int32,
    "top_ps": torch.float32,
    "min_ps": torch.float32,
    "repetition_penalties": torch.float32,
    "presence_penalties": torch.float32,
    "frequency_penalties": torch.float32,
}
_NONE = np.empty(0, np.int32)


class Sampled(NamedTuple):
    """The fields of a `StepResult` that have an entry for each position with logits."""

    checksums: Longs
    tokens: Ints
    finite: Ints
    logprobs: Floats = NO_FLOATS
    ranks: Ints = _NONE
    top_ids: Ints = _NONE
    top_logprobs: Floats = NO_FLOATS
    pooled: Floats = NO_FLOATS

    @classmethod
    def join(cls, tiles: list["Sampled"]) -> "Sampled":
        if len(tiles) == 1:
            return tiles[0]
        columns = zip(*tiles, strict=True) if tiles else [[_NONE]] * len(cls._fields)
        return cls(*map(np.concatenate, columns))


class SamplingPlan(NamedTuple):
    """The rows of a step that need logits."""

    rows: Ints
    spans: Ints
    positions: Ints
    samples: Flags
    mask_starts: Ints
    top_width: int  # of the rows that are in no group
    groups: list[GroupPlan]


class Sampler:
    """Computes logits and samples, in tiles of at most `Kernels.head_rows` rows."""

    def __init__(
        self,
        model: GeneratingModel,
        kernels: Kernels,
        limits: Limits,
        hidden: Tensor,
        history: Tensor,
        lora_slots: LoraSlots | None,
        eager: bool,
    ) -> None:
        self._model, self._kernels, self._hidden, self._history = model, kernels, hidden, history
        self._tile_rows = min(kernels.head_rows, limits.max_tokens)
        self._workspace = Workspace(kernels, self._tile_rows)
        self._adapters = lora_slots and StagedAdapters(lora_slots, kernels, self._workspace)
        self._adapter_slots = _NONE  # of the step's spans
        self.recordings = Recordings(kernels, self._call_kernels, self._tile_rows, eager)
        self._group_scorer = GroupScorer(kernels, history, model.spec.vocab_size, self._tile_rows)

        def staged(size: int, dtype: torch.dtype = torch.int32) -> StagedTensor:
            return StagedTensor(size, dtype, kernels.device)

        spans, biases = limits.max_seqs, limits.max_seqs * _BIASES_PER_SPAN
        self._by_span = {name: staged(spans, dtype) for name, dtype in _SPAN_ARRAYS.items()}
        self._bias_ends = staged(spans + 1)
        self._bias_ids, self._bias_values = staged(biases), staged(biases, torch.float32)
        self._many_biases: tuple[Tensor, Tensor] | None = None
        self._mask_starts = staged(self._tile_rows)
        self._mask_starts.write(np.full(self._tile_rows, NO_MASK, np.int32))
        self._masks = staged(spans * mask_words(model.spec.vocab_size))
        self._rows, self._spans, self._positions, self._samples, self._tokens, self._finite = (
            staged(self._tile_rows) for _ in range(6)
        )
        self._checksums = staged(self._tile_rows, torch.int64)
        if model.token_ids is not None:  # the other tokens are never written
            self._logits(self._tile_rows).fill_(-torch.inf)

    def stage(self, step: Step, ends: Ints, spans: Ints, positions: Ints) -> SamplingPlan:
        """Upload the step's sampling inputs. This can run before the forward pass."""
        self._stage_spans(step)
        rows = np.arange(len(spans), dtype=np.int32)
        rows = rows[rows >= (ends - step.logit_counts)[spans]]
        spans, positions = spans[rows], positions[rows]
        first_sample = (step.starts + step.lengths - step.draft_counts - 1)[spans]
        samples = (positions >= first_sample) & step.samples[spans]
        wanted = np.where(samples, step.logprobs[spans], step.prompt_logprobs[spans])
        width, groups = max(wanted.tolist(), default=NO_LOGPROBS), []
        if width != NO_LOGPROBS:
            groups = self._group_scorer.plan(step, spans, positions, samples, wanted)
            for group in groups:
                wanted[group.rows] = NO_LOGPROBS
            width = max(wanted.tolist())
        mask_starts = step.mask_starts[spans]
        if len(step.masks) and len(step.tails):
            mask_starts[(positions > first_sample) & unmasked_drafts(step)[spans]] = NO_MASK
        plan = SamplingPlan(rows, spans, positions, samples, mask_starts, width, groups)
        self._stage_tile(plan, 0)
        return plan

    def run(self, plan: SamplingPlan) -> tuple[list[Sampled], list[ScoreGroup]]:
        tiles, groups = [], []
        for start in range(0, len(plan.rows), self._tile_rows):
            if start:
                self._stage_tile(plan, start)
            count = min(len(plan.rows) - start, self._tile_rows)
            call = self._call_kernels if self._many_biases else self.recordings.run
            call(self.recordings.padded(count))
            tiles.append(self._collect(count, plan.top_width))
            for group in plan.groups:
                if start <= group.rows[0] < start + count:
                    logits, tokens = self._logits(count), self._tokens.tensor[:count]
                    groups.append(self._group_scorer.score(group, logits, tokens))
        return tiles, groups

    def _stage_tile(self, plan: SamplingPlan, start: int) -> None:
        if count := min(len(plan.rows) - start, self._tile_rows):
            tile, padded = slice(start, start + count), self.recordings.padded(count)
            self._rows.write_padded(plan.rows[tile], padded, 0)
            self._spans.write_padded(plan.spans[tile], padded, 0)
            self._positions.write_padded(plan.positions[tile], padded, 0)
            self._samples.write_padded(plan.samples[tile], padded, 0)
            self._mask_starts.write_padded(plan.mask_starts[tile], padded, NO_MASK)
            if self._adapters:
                self._adapters.stage(self._adapter_slots[plan.spans[tile]])

    def _stage_spans(self, step: Step) -> None:
        for name, staged in self._by_span.items():
            staged.write(getattr(step, name))
        self._adapter_slots = step.adapter_slots
        if len(step.masks):
            self._masks.write(step.masks)
        ends = np.zeros(len(step.slots) + 1, np.int32)
        step.bias_counts.cumsum(out=ends[1:])
        self._bias_ends.write(ends)
        self._many_biases, device = None, self._kernels.device
        if ends[-1] > len(self._bias_ids.tensor):
            ids, values = (
                torch.tensor(a, device=device) for a in (step.bias_ids, step.bias_values)
            )
            self._many_biases = ids, values
        elif ends[-1]:
            self._bias_ids.write(step.bias_ids)
            self._bias_values.write(step.bias_values)

    def _collect(self, rows: int, width: int) -> Sampled:
        scores = [] if width == NO_LOGPROBS else self._score(rows, width)
        drawn = (staged.read(rows) for staged in (self._checksums, self._tokens, self._finite))
        return Sampled(*drawn, *scores)

    def _call_kernels(self, rows: int) -> None:
        kernels = self._kernels
        hidden = self._workspace.get("hidden", rows, self._hidden.shape[1])
        logits = self._logits(rows)
        bias_ids, bias_values = self._many_biases or (
            self._bias_ids.tensor,
            self._bias_values.tensor,
        )
        metadata = SamplingMetadata(
            spans=self._spans.tensor[:rows],
            positions=self._positions.tensor[:rows],
            samples=self._samples.tensor[:rows],
            history=self._history,
            bias_ends=self._bias_ends.tensor,
            bias_ids=bias_ids,
            bias_values=bias_values,
            mask_starts=self._mask_starts.tensor,
            masks=self._masks.tensor,
            **{name: staged.tensor for name, staged in self._by_span.items()},
        )
        kernels.gather_rows(self._hidden, self._rows.tensor[:rows], hidden)
        self._compute_logits(hidden, logits)
        kernels.all_finite(logits, self._finite.tensor[:rows])
        kernels.checksum(logits, self._checksums.tensor[:rows])
        kernels.sample(logits, metadata, self._tokens.tensor[:rows])

    def _compute_logits(self, hidden: Tensor, logits: Tensor) -> None:
        kernels, rows, token_ids = self._kernels, len(hidden), self._model.token_ids
        head, widths = self._model.head, self._model.shard.vocab_widths
        own = whole = logits
        if token_ids is not None:
            own = whole = self._workspace.get("some logits", rows, len(token_ids), torch.float32)
        if len(widths) > 1:
            own = self._workspace.get("own logits", rows, head.outputs, torch.float32)
        kernels.linear(hidden, head, own)
        if self._adapters:
            self._adapters.first(rows).add(cast(Decoder, self._model).head_site, hidden, own)
        if len(widths) > 1:  # every rank samples, so that each has the token for the next step
            kernels.all_gather(own, widths, whole)
        if token_ids is not None:
            kernels.scatter_columns(whole, token_ids, logits)
        self._model.adjust_logits(kernels, logits)

    def _score(self, rows: int, width: int) -> list[NDArray[Any]]:
        out = Scores.empty(rows, width, self._kernels.device)
        self._kernels.score(self._logits(rows), self._tokens.tensor[:rows], out)
        parts = (out.logprobs, out.ranks, out.top_ids, out.top_logprobs)
        return [download(part) for part in parts]

    def _logits(self, rows: int) -> Tensor:
        return self._workspace.get("logits", rows, self._model.spec.vocab_size, torch.float32)
