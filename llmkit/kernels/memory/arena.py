"""Allocates a model's weights one after another, in a few large regions."""

from collections.abc import Callable

import torch
from torch import Tensor

from llmkit.kernels.memory.host import PrivateHostRegion
from llmkit.kernels.memory.region import Region, TensorSpec, aligned

_SMALLEST_REGION = 64 * 2**20


class Arena:
    """Allocates tensors of zeros, which are never freed one by one."""

    def __init__(
        self, new_region: Callable[[int], Region] = PrivateHostRegion, expected_bytes: int = 0
    ) -> None:
        """If `expected_bytes` is enough for all the tensors, they share one region."""
        self.regions: list[Region] = []
        self.used: list[int] = []  # the allocated bytes of each region
        self._new_region, self._expected = new_region, expected_bytes

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        spec = TensorSpec(shape, dtype)
        size = aligned(spec.nbytes)
        if not self.regions or self.used[-1] + size > len(self.regions[-1].memory):
            self.trim()
            first = 0 if self.regions else self._expected
            usual = first or max(self._expected // 16, _SMALLEST_REGION)
            self.regions.append(self._new_region(max(size, usual)))
            self.used.append(0)
        self.used[-1] += size
        self.regions[-1].use_up_to(self.used[-1])
        return spec.view(self.regions[-1].memory, self.used[-1] - size)

    def shorten(self, taken: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Shrink `taken` to `shape`. If it was the latest allocation, its remainder is reused."""
        kept = TensorSpec(shape, taken.dtype).view(taken.view(-1).view(torch.uint8), 0)
        index, start = self.locate(taken) or (-1, 0)
        if index == len(self.regions) - 1 and start + aligned(taken.nbytes) == self.used[-1]:
            self.regions[-1].memory[start + kept.nbytes : self.used[-1]] = 0
            self.used[-1] = start + aligned(kept.nbytes)
        return kept

    def trim(self) -> None:
        """Free the unused end of the last region, which takes memory if `shorten` gave it back."""
        if self.regions:
            self.regions[-1].free_from(self.used[-1])

    def locate(self, tensor: Tensor) -> tuple[int, int] | None:
        """Return the index of the tensor's region and its offset there, if it is in this arena."""
        for index, region in enumerate(self.regions):
            offset = tensor.data_ptr() - region.memory.data_ptr()
            if tensor.device == region.memory.device and 0 <= offset < self.used[index]:
                return index, offset
        return None
