"""The driver's virtual memory API, with memfds for allocations and real page protection."""

import ctypes
import mmap
import os
from collections import Counter

from cuda.bindings import driver

from tests.gpu.fake_cuda.runtime import require

GRANULARITY = 2 * 2**20
_MAP_FIXED, _PROT_NONE = 0x10, 0
_OK = driver.CUresult.CUDA_SUCCESS
_BY_DESCRIPTOR = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
_PROTECTION = {
    driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READ: mmap.PROT_READ,
    driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE: mmap.PROT_READ | mmap.PROT_WRITE,
}

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class VirtualMemory:
    """Its public methods replace the functions of `cuda.bindings.driver`. A handle is a memfd."""

    def __init__(self, gpus):
        self._gpus = gpus
        self._reserved, self._mapped, self._mappings = {}, {}, Counter()

    def cuMemGetAllocationGranularity(self, prop, option):
        require(isinstance(option, driver.CUmemAllocationGranularity_flags), "not a granularity")
        return _OK, GRANULARITY

    def cuMemCreate(self, size, prop, flags):
        require(size and not size % GRANULARITY and not flags, "cuMemCreate needs a granular size")
        require(prop.type == prop.type.CU_MEM_ALLOCATION_TYPE_PINNED, "not a pinned allocation")
        require(prop.requestedHandleTypes == _BY_DESCRIPTOR, "it could not be exported")
        require(prop.location.id == self._gpus.resolve().index, "not the current device")
        if size > self._gpus.mem_get_info()[0]:
            return driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
        os.ftruncate(handle := os.memfd_create("fake GPU"), size)
        os.pwrite(handle, b"\xa5" * 64, 0)  # new memory is not zeroed
        return _OK, handle

    def cuMemExportToShareableHandle(self, handle, handleType, flags):
        require(handleType == _BY_DESCRIPTOR and not flags, "not a descriptor's type")
        return _OK, os.dup(handle)

    def cuMemImportFromShareableHandle(self, osHandle, shHandleType):
        require(shHandleType == _BY_DESCRIPTOR, "not a descriptor's type")
        if not os.fstat(osHandle).st_size:
            return driver.CUresult.CUDA_ERROR_INVALID_VALUE, None
        return _OK, os.dup(osHandle)

    def cuMemRelease(self, handle):
        os.close(handle)
        return (_OK,)

    def cuMemAddressReserve(self, size, alignment, addr, flags):
        require(not (size % mmap.PAGESIZE or alignment & (alignment - 1) or flags), "a bad range")
        address = _libc.mmap(None, size, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        self._reserved[address] = size
        return _OK, driver.CUdeviceptr(address)

    def cuMemMap(self, ptr, size, offset, handle, flags):
        status = os.fstat(handle)
        require(self._reserved[int(ptr)] >= size, "the range is not reserved")
        require((size, offset, flags) == (status.st_size, 0, 0), "only a whole allocation maps")
        _libc.mmap(int(ptr), size, _PROT_NONE, mmap.MAP_SHARED | _MAP_FIXED, handle, 0)
        self._mapped[int(ptr)] = allocation = self._gpus.resolve().index, status.st_ino, size
        self._count(allocation, 1)
        return (_OK,)

    def cuMemSetAccess(self, ptr, size, desc, count):
        index, _, mapped = self._mapped[int(ptr)]
        require((size, count, desc[0].location.id) == (mapped, len(desc), index), "a bad access")
        queue = self._gpus.queue
        is_idle = queue.completed == queue.submitted
        require(is_idle or _PROTECTION[desc[0].flags] & mmap.PROT_WRITE, "a write may be queued")
        _libc.mprotect(int(ptr), size, _PROTECTION[desc[0].flags])
        return (_OK,)

    def cuMemUnmap(self, ptr, size):
        self._count(self._mapped.pop(int(ptr)), -1)
        return (_OK,)

    def cuMemAddressFree(self, ptr, size):
        require(self._reserved.pop(int(ptr)) == size, "not the reserved size")
        _libc.munmap(int(ptr), size)
        return (_OK,)

    def _count(self, allocation, change):
        """An allocation takes memory once, however often it is mapped."""
        index, _, size = allocation
        before = self._mappings[allocation]
        self._mappings[allocation] += change
        self._gpus.external[index] += size * (bool(before + change) - bool(before))
