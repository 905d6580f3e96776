"""Turns a step's hidden states into vectors. A pooling model has this in place of a sampler.

A vector takes the place of a row of logits: each position that a step counts in `logit_counts`
gets one, with a checksum.
"""

import numpy as np
import torch
from torch import Tensor

from llmkit.engine.limits import Limits
from llmkit.engine.step import NO_LOGPROBS, Ints, ScoreGroup, Step
from llmkit.engine.worker.recordings import Recordings
from llmkit.engine.worker.sampler import Sampled, SamplingPlan
from llmkit.engine.worker.staging import StagedTensor, download
from llmkit.kernels.interface import Kernels
from llmkit.models.interface import PoolingModel
from llmkit.models.workspace import Workspace

_NONE = np.empty(0, np.int32)


class Pooler:
    """Pools, and applies the model's last layers, in tiles of at most `Kernels.head_rows` rows."""

    def __init__(
        self, model: PoolingModel, kernels: Kernels, limits: Limits, hidden: Tensor, eager: bool
    ) -> None:
        assert model.spec.pooling
        self._spec, self._layers = model.spec.pooling, model.pooling_layers
        self._kernels, self._hidden = kernels, hidden
        self._tile_rows = rows = min(kernels.head_rows, limits.max_tokens)
        self._workspace = Workspace(kernels, rows)
        self.recordings = Recordings(kernels, self._call_kernels, rows, eager)
        self._firsts, self._lasts, self._finite = (
            StagedTensor(rows, torch.int32, kernels.device) for _ in range(3)
        )
        self._checksums = StagedTensor(rows, torch.int64, kernels.device)
        self._ranges = _NONE, _NONE  # the first and the last row of each vector of the step

    def stage(self, step: Step, ends: Ints, spans: Ints, positions: Ints) -> SamplingPlan:
        """Find the rows that each of the step's vectors is made from."""
        rows = np.arange(len(spans), dtype=np.int32)
        rows = rows[rows >= (ends - step.logit_counts)[spans]]
        spans, firsts = spans[rows], rows
        if self._spec.method != "last":  # then each span is a whole prompt
            wants_each_token = step.logit_counts[spans] > 1
            firsts = np.where(wants_each_token, rows, (ends - step.lengths)[spans])
        self._ranges = firsts, firsts if self._spec.method == "cls" else rows
        samples, no_masks = step.samples[spans], step.mask_starts[spans]
        return SamplingPlan(rows, spans, positions[rows], samples, no_masks, NO_LOGPROBS, [])

    def run(self, plan: SamplingPlan) -> tuple[list[Sampled], list[ScoreGroup]]:
        tiles = []
        for start in range(0, len(plan.rows), self._tile_rows):
            count = min(len(plan.rows) - start, self._tile_rows)
            padded = self.recordings.padded(count)
            for staged, rows in zip((self._firsts, self._lasts), self._ranges, strict=True):
                staged.write_padded(rows[start : start + count], padded, 0)
            self.recordings.run(padded)
            # llmkit's own requests, such as an isolation search's control, ask for one token.
            tokens = np.zeros(count, np.int32)
            checked = self._checksums.read(count), tokens, self._finite.read(count)
            tiles.append(Sampled(*checked, pooled=download(self._vectors(count))))
        return tiles, []

    def _call_kernels(self, rows: int) -> None:
        kernels, vectors = self._kernels, self._vectors(rows)
        widths = [layer.matrix.inputs for layer in self._layers]
        x, *outputs = (
            *(self._workspace.get(f"input {i}", rows, width) for i, width in enumerate(widths)),
            vectors,
        )
        firsts, lasts = self._firsts.tensor[:rows], self._lasts.tensor[:rows]
        kernels.pool(self._hidden, firsts, lasts, self._spec.method == "max", x)
        for layer, out in zip(self._layers, outputs, strict=True):
            kernels.linear(x, layer.matrix, out)
            if layer.activation:
                kernels.activate(out, layer.activation)
            x = out
        kernels.all_finite(vectors, self._finite.tensor[:rows])
        kernels.checksum(vectors, self._checksums.tensor[:rows])

    def _vectors(self, rows: int) -> Tensor:
        return self._workspace.get("vectors", rows, self._spec.size, torch.float32)
