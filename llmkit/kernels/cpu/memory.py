"""Large allocations, placed so that the operating system can back them with huge pages."""

import contextlib
import math
import mmap

import torch
from torch import Tensor

_SLAB_BYTES = 64 * 2**20
_ALIGNMENT = 64


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Return a tensor of zeros that takes no physical memory until it is written."""
    return torch.frombuffer(_map(math.prod(shape) * dtype.itemsize), dtype=dtype).view(shape)


def _map(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)


class Arena:
    """Allocates zeroed tensors on huge pages.

    Decoding reads every weight once for each token, so small pages would cause TLB misses.
    """

    def __init__(self) -> None:
        self._mapping: mmap.mmap | None = None
        self._slab, self._used = torch.empty(0, dtype=torch.uint8), 0

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if self._used + _aligned(size) > len(self._slab):
            self._release_rest()
            slab = self._mapping = _map(max(_aligned(size), _SLAB_BYTES))
            with contextlib.suppress(AttributeError, OSError):  # not Linux, or no huge pages
                slab.madvise(mmap.MADV_HUGEPAGE)
            self._slab, self._used = torch.frombuffer(slab, dtype=torch.uint8), 0
        taken = self._slab[self._used : self._used + size]
        self._used += _aligned(size)
        return taken.view(dtype).view(shape)

    def shorten(self, taken: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Shrink `taken` to `shape`. If it was the latest allocation, its remainder is reused."""
        kept = taken.view(-1)[: math.prod(shape)]
        start = taken.data_ptr() - self._slab.data_ptr()
        if start >= 0 and start + _aligned(taken.nbytes) == self._used:
            self._slab[start + kept.nbytes : self._used] = 0
            self._used = start + _aligned(kept.nbytes)
        return kept.view(shape)

    def _release_rest(self) -> None:
        """Free the unused end of the slab, which still takes memory if `shorten` gave it back."""
        start = _aligned(self._used, mmap.PAGESIZE)
        if self._mapping and start < len(self._mapping):
            self._mapping.madvise(mmap.MADV_DONTNEED, start)


def _aligned(size: int, unit: int = _ALIGNMENT) -> int:
    return -(-size // unit) * unit


class SharedBuffer:
    """A buffer that outlasts a task, shared by calls that never run at the same time."""

    def __init__(self) -> None:
        self._floats = torch.empty(0)

    def floats(self, count: int) -> Tensor:
        if count > len(self._floats):  # recorded calls keep the old buffer alive
            self._floats = lazy_zeros((count,), torch.float32)
        return self._floats
