"""What a model is given for one pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from llmkit.kernels.interface import Batch, Kernels, KVCache, States

Cache = KVCache | States


class CacheSizes(NamedTuple):
    blocks: int
    block_size: int
    states: int


class Workspace:
    """Named activation buffers at fixed addresses, which recorded steps rely on."""

    def __init__(self, kernels: Kernels, max_rows: int) -> None:
        self._kernels = kernels
        self._max_rows = max_rows
        self._buffers: dict[tuple[str, int], Tensor] = {}

    def get(self, name: str, rows: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
        if (name, width) not in self._buffers:
            self._buffers[name, width] = torch.empty(
                (self._max_rows, width),
                dtype=dtype or self._kernels.activation_dtype,
                device=self._kernels.device,
            )
        return self._buffers[name, width][:rows]


@dataclass(frozen=True)
class ForwardContext:
    kernels: Kernels
    batch: Batch
    caches: Sequence[Cache]  # one a layer
    rope: Tensor
    workspace: Workspace

    def buffer(self, name: str, width: int, dtype: torch.dtype | None = None) -> Tensor:
        """A row for each token. It is overwritten by the next user of the same name."""
        return self.workspace.get(name, len(self.batch.positions), width, dtype)
