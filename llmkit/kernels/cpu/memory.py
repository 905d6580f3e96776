"""Large allocations, placed so that the kernel can back them with huge pages."""

import contextlib
import math
import mmap

import torch
from torch import Tensor

_SLAB_BYTES = 64 * 2**20
_ALIGNMENT = 64


def untouched(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Zeros that cost no memory until they are written."""
    return torch.frombuffer(_map(math.prod(shape) * dtype.itemsize), dtype=dtype).view(shape)


def _map(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)


class Arena:
    """Zeros on huge pages. Decoding reads every weight once a token, and would miss the TLB."""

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
        """The start of `taken`. If that was the last to be taken, its rest is used again."""
        kept = taken.view(-1)[: math.prod(shape)]
        start = taken.data_ptr() - self._slab.data_ptr()
        if start >= 0 and start + _aligned(taken.nbytes) == self._used:
            self._slab[start + kept.nbytes : self._used] = 0
            self._used = start + _aligned(kept.nbytes)
        return kept.view(shape)

    def _release_rest(self) -> None:
        """A slab's end that was given back, and that nothing fitted in, still takes memory."""
        start = _aligned(self._used, mmap.PAGESIZE)
        if self._mapping and start < len(self._mapping):
            self._mapping.madvise(mmap.MADV_DONTNEED, start)


def _aligned(size: int, unit: int = _ALIGNMENT) -> int:
    return -(-size // unit) * unit


class Spare:
    """Memory that outlasts a task, for calls that never run at the same time."""

    def __init__(self) -> None:
        self._floats = torch.empty(0)

    def floats(self, count: int) -> Tensor:
        if count > len(self._floats):  # calls that were recorded keep the old one
            self._floats = untouched((count,), torch.float32)
        return self._floats
