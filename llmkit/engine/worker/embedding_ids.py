"""Finds each row's entry in an encoder's tables of positions and of token types."""

import numpy as np
import torch

from llmkit.checkpoint.spec import EncoderSpec
from llmkit.engine.step import Ints, Step, ranges
from llmkit.engine.worker.staging import StagedTensor
from llmkit.models.context import EmbeddingIds


class StagedEmbeddingIds:
    """The ids of the current step. Padding rows keep earlier ids, which are valid too."""

    def __init__(self, encoder: EncoderSpec, max_rows: int, device: torch.device) -> None:
        self._encoder = encoder
        self._positions = StagedTensor(max_rows, torch.int32, device)
        self._token_types = StagedTensor(max_rows, torch.int32, device)

    def stage(self, step: Step, spans: Ints, positions: Ints) -> None:
        """Upload the ids of a step in which each span is a whole prompt."""
        if self._encoder.token_types > 1:
            second = step.second_segments[spans]
            self._token_types.write(((second > 0) & (positions >= second)).astype(np.int32))
        if (padding := self._encoder.padding_token) is not None:
            # As in transformers, a padding token within a text takes no position.
            tokens = step.tokens[
                ranges(step.token_counts.cumsum() - step.token_counts, step.lengths)
            ]
            counts = (is_text := tokens != padding).cumsum()
            earlier = (counts - is_text)[np.arange(len(positions)) - positions]
            positions = (padding + (counts - earlier) * is_text).astype(np.int32)
        self._positions.write(positions)

    def first(self, rows: int) -> EmbeddingIds:
        return EmbeddingIds(self._positions.tensor[:rows], self._token_types.tensor[:rows])
