"""A region is one large allocation on a device, which tensors are views of."""

import math
import os
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

ALIGNMENT = 256  # of each tensor in a region, as cuBLAS prefers
HUGE_PAGE = 2 * 2**20


class SharingError(Exception):
    """Memory cannot be shared between processes here. The message says why."""


class TensorSpec(NamedTuple):
    """The shape and type of a tensor that is yet to be allocated."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, memory: Tensor, offset: int) -> Tensor:
        return memory[offset : offset + self.nbytes].view(self.dtype).view(self.shape)


class Region:
    """Bytes on a device, which are zeros at first."""

    memory: Tensor

    def use_up_to(self, end: int) -> None:
        """Prepare the first `end` bytes to be read in every step."""

    def free_from(self, start: int) -> None:
        """Give back the physical memory from `start` on, where the device allows that."""


class SharedRegion(Region):
    """A region that lasts for as long as any process maps it or holds its file descriptor."""

    descriptor: int

    def make_read_only(self) -> None:
        """From now on, a write by this process is a fault."""
        raise NotImplementedError

    def make_writable(self) -> None:
        raise NotImplementedError

    def close_descriptor(self) -> None:
        """Close this process's descriptor, which the mapping does not need."""
        os.close(self.descriptor)


def aligned(size: int, unit: int = ALIGNMENT) -> int:
    return -(-size // unit) * unit


def total_bytes(specs: Sequence[TensorSpec]) -> int:
    return sum(aligned(spec.nbytes) for spec in specs)


def split(memory: Tensor, specs: Sequence[TensorSpec]) -> list[Tensor]:
    """Divide `total_bytes(specs)` of memory into one tensor for each spec."""
    return [spec.view(memory, total_bytes(specs[:index])) for index, spec in enumerate(specs)]
