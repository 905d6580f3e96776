"""The activation buffers of a pass."""

import torch
from torch import Tensor

from llmkit.kernels.interface import Kernels


class Workspace:
    """Named activation buffers at fixed addresses, which recorded steps and CUDA graphs need."""

    def __init__(self, kernels: Kernels, max_rows: int) -> None:
        self._kernels = kernels
        self.max_rows = max_rows
        self._buffers: dict[tuple[str, int], Tensor] = {}

    def get(self, name: str, rows: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
        if (name, width) not in self._buffers:
            self._buffers[name, width] = torch.empty(
                (self.max_rows, width),
                dtype=dtype or self._kernels.activation_dtype,
                device=self._kernels.device,
            )
        return self._buffers[name, width][:rows]
