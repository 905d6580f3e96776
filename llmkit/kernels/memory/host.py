"""Regions of host memory. Decoding reads every weight for each token, so weights use huge pages."""

import contextlib
import ctypes
import mmap
import os

import torch
from torch import Tensor

from llmkit.kernels.memory.region import (
    HUGE_PAGE,
    Region,
    SharedRegion,
    SharingError,
    TensorSpec,
    aligned,
)

_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25  # Linux 6.1

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Return a tensor of zeros that takes no physical memory until it is written."""
    pages = _map_private(TensorSpec(shape, dtype).nbytes)
    return torch.frombuffer(pages, dtype=dtype).view(shape)


def _map_private(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)


class PrivateHostRegion(Region):
    """Anonymous memory, which ends with this process."""

    def __init__(self, size: int) -> None:
        self._pages = _map_private(size)
        with contextlib.suppress(AttributeError, OSError):  # not Linux, or no huge pages
            self._pages.madvise(mmap.MADV_HUGEPAGE)
        self.memory = torch.frombuffer(self._pages, dtype=torch.uint8)

    def free_from(self, start: int) -> None:
        if (start := aligned(start, mmap.PAGESIZE)) < len(self._pages):
            self._pages.madvise(mmap.MADV_DONTNEED, start)


class SharedHostRegion(SharedRegion):
    """A memfd, which does not count against /dev/shm. It takes memory only where it is touched."""

    def __init__(self, size: int, descriptor: int | None = None) -> None:
        if not hasattr(os, "memfd_create"):
            raise SharingError("this system has no memfd_create")
        size, self._used = aligned(size, HUGE_PAGE), 0
        try:
            with contextlib.ExitStack() as on_error:
                self.descriptor = os.memfd_create("llmkit") if descriptor is None else descriptor
                on_error.callback(self.close_descriptor)
                if descriptor is None:
                    os.ftruncate(self.descriptor, size)
                elif os.fstat(descriptor).st_size != size:
                    raise SharingError("the shared memory has changed its size")
                self._map(size)
                on_error.pop_all()
        except OSError as error:
            raise SharingError(f"shared memory is not available ({error.strerror})") from error

    def _map(self, size: int) -> None:
        # A huge page needs an aligned address, which Python's mmap cannot ask for. So it only
        # reserves the addresses, and unmaps them when the last tensor is gone.
        self._pages = _map_private(size + HUGE_PAGE)
        reserved = torch.frombuffer(self._pages, dtype=torch.uint8)
        self._offset = -reserved.data_ptr() % HUGE_PAGE
        self.memory = reserved[self._offset : self._offset + size]
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
        _check(_libc.mmap(self.memory.data_ptr(), size, access, flags, self.descriptor, 0))

    def use_up_to(self, end: int) -> None:
        # Most systems give shared memory no huge pages unless they are asked for in this way. It
        # needs one small page in each, and is far quicker before the rest are written.
        start, self._used = self._used, max(self._used, aligned(end, HUGE_PAGE))
        if start < self._used:
            self.memory[start : self._used : HUGE_PAGE].sum()
            with contextlib.suppress(OSError):  # an older kernel, or no free huge page
                self._pages.madvise(_MADV_COLLAPSE, self._offset + start, self._used - start)

    def free_from(self, start: int) -> None:
        if (start := aligned(start, HUGE_PAGE)) < self._used:
            with contextlib.suppress(OSError):  # a sandbox may not support it
                self._pages.madvise(mmap.MADV_REMOVE, self._offset + start, self._used - start)
            self._used = start

    def make_read_only(self) -> None:
        self._protect(mmap.PROT_READ)

    def make_writable(self) -> None:
        self._protect(mmap.PROT_READ | mmap.PROT_WRITE)

    def _protect(self, access: int) -> None:
        _check(_libc.mprotect(self.memory.data_ptr(), len(self.memory), access))


def _check(result: int) -> None:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
