"""Regions of a GPU's memory that outlive their process, through CUDA's virtual memory API.

The driver frees an allocation once no mapping, handle or exported file descriptor refers to it. So
a process that only holds the descriptor keeps it, and needs no CUDA context.
"""

import contextlib
import os
import weakref
from typing import Any

import torch
from cuda.bindings import driver

from llmkit.kernels.memory.region import SharedRegion, SharingError, aligned

_BY_DESCRIPTOR = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
_GRANULARITY = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
_ON_DEVICE = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
_READ = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READ
_READ_WRITE = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE


class _Mapping:
    """An allocation at an address of this process. A tensor that is made from it keeps it alive."""

    def __init__(self, handle: Any, size: int, granularity: int) -> None:
        (self.address,) = _call("cuMemAddressReserve", size, granularity, 0, 0)
        weakref.finalize(self, _unmap, self.address, size).atexit = False
        _call("cuMemMap", self.address, size, 0, handle, 0)
        self.size = size
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (int(self.address), False),  # PyTorch refuses the flag for read-only memory
            "version": 3,
        }


class SharedCudaRegion(SharedRegion):
    """An allocation from `cuMemCreate`, exported as a file descriptor."""

    def __init__(self, device: torch.device, size: int, descriptor: int | None = None) -> None:
        self._device = device
        properties = driver.CUmemAllocationProp()
        properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type, properties.location.id = _ON_DEVICE, device.index
        properties.requestedHandleTypes = _BY_DESCRIPTOR
        with contextlib.ExitStack() as on_error, contextlib.ExitStack() as handles:
            if descriptor is not None:
                on_error.callback(os.close, descriptor)
            (granularity,) = _call("cuMemGetAllocationGranularity", properties, _GRANULARITY)
            size = aligned(size, granularity)
            if descriptor is None:
                torch.cuda.empty_cache()  # the driver cannot use what PyTorch's allocator holds
                (handle,) = _call("cuMemCreate", size, properties, 0)
            else:
                (handle,) = _call("cuMemImportFromShareableHandle", descriptor, _BY_DESCRIPTOR)
            handles.callback(driver.cuMemRelease, handle)  # the mapping holds its own reference
            self._mapping = _Mapping(handle, size, granularity)
            self.make_writable()
            self.memory = torch.as_tensor(self._mapping, device=device)
            if descriptor is None:
                self.memory.zero_()
                torch.cuda.synchronize(device)  # another process may use it next
                (descriptor,) = _call("cuMemExportToShareableHandle", handle, _BY_DESCRIPTOR, 0)
            self.descriptor = int(descriptor)
            on_error.pop_all()

    def make_read_only(self) -> None:
        torch.cuda.synchronize(self._device)  # writes may still be queued
        self._set_access(_READ)

    def make_writable(self) -> None:
        self._set_access(_READ_WRITE)

    def _set_access(self, flags: Any) -> None:
        access = driver.CUmemAccessDesc()
        access.location.type, access.location.id = _ON_DEVICE, self._device.index
        access.flags = flags
        _call("cuMemSetAccess", self._mapping.address, self._mapping.size, [access], 1)


def _call(name: str, *arguments: Any) -> list[Any]:
    """Call a function of the driver, and return its outputs."""
    try:
        status, *outputs = getattr(driver, name)(*arguments)
    except RuntimeError as error:  # the driver's library or this function is missing
        raise SharingError(f"{name} is not available: {error}") from error
    if status != driver.CUresult.CUDA_SUCCESS:
        raise SharingError(f"{name} failed with {status.name}")
    return list(outputs)


def _unmap(address: Any, size: int) -> None:
    driver.cuMemUnmap(address, size)
    driver.cuMemAddressFree(address, size)
