"""The inputs, caches and buffers of one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from llmkit.kernels.interface import Kernels
from llmkit.kernels.operands import Batch, Routes
from llmkit.models.caches import Cache
from llmkit.models.lora import LoraPass
from llmkit.models.workspace import Workspace


class EmbeddingIds(NamedTuple):
    """Each row's entry in an encoder's tables, in int32."""

    positions: Tensor
    token_types: Tensor


class ImageRows(NamedTuple):
    """The vision encoder's outputs for those rows of a pass that are an image's."""

    sources: Tensor  # [rows], int32: the row of the tables below, or -1 for text
    embeddings: Tensor
    deepstack: Sequence[Tensor]  # the nth is added after the nth layer


@dataclass(frozen=True)
class ForwardContext:
    """Everything that a layer needs in a forward pass, besides its weights and its input."""

    kernels: Kernels
    batches: Sequence[Batch]  # one for each cache group; they differ only in their block tables
    caches: Sequence[Cache]  # one for each layer
    rope_tables: Sequence[Tensor]  # a second one is for windowed layers with their own RoPE
    workspace: Workspace
    embedding_ids: EmbeddingIds | None = None  # only for an encoder
    lora: LoraPass | None = None  # only with --enable-lora
    images: ImageRows | None = None  # only on the first stage of a model that takes images
    # Where to copy the inputs of some layers, by their indices, for a draft head.
    layer_inputs: Sequence[tuple[int, Tensor]] = ()
    _routes: dict[int, Routes] = field(default_factory=dict)

    @property
    def batch(self) -> Batch:
        """The batch, for a kernel that reads no block table."""
        return self.batches[0]

    def routes_to_all(self, count: int) -> Routes:
        """The routes on which every row chooses all of `count` experts. The layers share them."""
        if count not in self._routes:
            rows, device = len(self.batch.positions), self.kernels.device
            self._routes[count] = Routes.to_all(rows, count, device)
        return self._routes[count]

    def buffer(self, name: str, width: int, dtype: torch.dtype | None = None) -> Tensor:
        """Return a buffer with a row for each token. Callers of one name and width share it."""
        return self.workspace.get(name, len(self.batch.positions), width, dtype)
