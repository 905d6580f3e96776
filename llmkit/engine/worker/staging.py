"""Asynchronous copies between host arrays and tensors at fixed addresses on the device."""

import weakref
from collections import defaultdict, deque
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_SMALLEST_BUFFER = 4096  # bytes


class _PinnedBuffer:
    def __init__(self, size: int) -> None:
        with torch.inference_mode(False):  # so that it can be written in either mode
            self.memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        self.copied = torch.cuda.Event()
        self.reader: weakref.ref[NDArray[Any]] | None = None  # the array that a download returned

    def view(self, dtype: torch.dtype, count: int) -> Tensor:
        return self.memory.view(dtype)[:count]


class PinnedBuffers:
    """Pinned memory for the copies of one stream. It is reused, and never freed.

    When PyTorch frees pinned memory that a copy has used, it calls CUDA from a destructor. After a
    CUDA error that aborts the process, and the worker could not report the error.
    """

    def __init__(self) -> None:
        self._by_size: defaultdict[int, deque[_PinnedBuffer]] = defaultdict(deque)

    def take(self, size: int) -> _PinnedBuffer:
        """Return a free buffer. The caller must record its `copied` event after the copy."""
        size = max(1 << (size - 1).bit_length(), _SMALLEST_BUFFER)
        buffers = self._by_size[size]  # in the order of their last copies
        oldest = next((b for b in buffers if b.reader is None or b.reader() is None), None)
        if oldest and oldest.copied.query():
            buffers.remove(buffer := oldest)
        else:
            buffer = _PinnedBuffer(size)
        buffers.append(buffer)
        return buffer


_pinned = PinnedBuffers()


def upload(values: NDArray[Any], target: Tensor) -> None:
    """Queue a copy of `values` to the start of `target`."""
    count = len(values)
    if not target.is_cuda:
        target[:count].copy_(torch.tensor(values, dtype=target.dtype, device="cpu"))
        return
    buffer = _pinned.take(count * target.element_size())
    staged = buffer.view(target.dtype, count)
    staged.numpy()[:] = values
    target[:count].copy_(staged, non_blocking=True)
    buffer.copied.record()


def scatter(values: NDArray[Any], places: NDArray[Any], target: Tensor) -> None:
    """Write `values` at the indices `places` of the flattened `target`."""
    if target.device.type == "cpu":
        target.numpy().put(places, values)
        return
    indices, entries = (
        target.new_empty(len(places), dtype=torch.int64),
        target.new_empty(len(places)),
    )
    upload(places, indices)
    upload(values, entries)
    target.view(-1).index_copy_(0, indices, entries)


def gather(source: Tensor, places: NDArray[Any]) -> NDArray[Any]:
    """Download the indices `places` of the flattened `source`. See `download`."""
    if source.device.type == "cpu":
        return source.numpy().take(places)
    upload(places, indices := source.new_empty(len(places), dtype=torch.int64))
    return download(source.view(-1)[indices])


def download(source: Tensor) -> NDArray[Any]:
    """Queue a copy to the host. The array is valid only after a later `Fence` has passed."""
    if not source.is_cuda:
        return source.view(-1).to("cpu", copy=True).numpy()
    buffer = _pinned.take(source.nbytes)
    staged = buffer.view(source.dtype, source.numel())
    array = staged.copy_(source.view(-1), non_blocking=True).numpy()
    buffer.copied.record()
    buffer.reader = weakref.ref(array)  # any view of the array keeps the array alive
    return array


class Fence:
    """Marks a point in the device's queue of work, which the host can poll or wait for."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.Event() if device.type == "cuda" else None
        if self._event:
            self._event.record()

    def passed(self) -> bool:
        return not self._event or bool(self._event.query())

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()


class StagedTensor:
    """A device tensor that is written either by the host or by kernels, but never by both.

    On a CPU, the host and the kernels share its memory.
    """

    def __init__(self, size: int, dtype: torch.dtype, device: torch.device) -> None:
        self.tensor = torch.zeros(size, dtype=dtype, device=device)
        self._shared = self.tensor.numpy() if device.type == "cpu" else None
        self._written = b""

    def write(self, values: NDArray[Any]) -> None:
        if self._shared is not None:
            self._shared[: len(values)] = values
        elif (content := values.tobytes()) != self._written:  # most are unchanged between steps
            upload(values, self.tensor)
            self._written = content

    def write_padded(self, values: NDArray[Any], size: int, fill: int) -> None:
        missing = size - len(values)
        self.write(np.append(values, np.full(missing, fill, values.dtype)) if missing else values)

    def read(self, count: int) -> NDArray[Any]:
        """Download the first `count` elements. See `download`."""
        if self._shared is None:
            return download(self.tensor[:count])
        return self._shared[:count].copy()


def to_device(
    values: NDArray[Any], device: torch.device, dtype: torch.dtype = torch.int32
) -> Tensor:
    """Like `upload`, into a new tensor."""
    upload(values, tensor := torch.empty(len(values), dtype=dtype, device=device))
    return tensor
