"""Arrays at fixed addresses on the device, written and read from the host without waiting.

Each copy has pinned memory of its own. PyTorch's allocator hands that out again only once the
copy has ended, so none is rewritten while the device may read it.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: NDArray[Any], target: Tensor) -> None:
    pinned = _host_twin(target, len(values))
    pinned.numpy()[:] = values
    target[: len(values)].copy_(pinned, non_blocking=target.is_cuda)


def scatter(values: NDArray[Any], places: NDArray[Any], target: Tensor) -> None:
    """Write to these places of the flattened `target`."""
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
    """As `download`, from these places of the flattened `source`."""
    if source.device.type == "cpu":
        return source.numpy().take(places)
    upload(places, indices := source.new_empty(len(places), dtype=torch.int64))
    return download(source.view(-1)[indices])


def download(source: Tensor) -> NDArray[Any]:
    """The array is filled only once a `Fence` that was made after it has passed."""
    pinned = _host_twin(source, source.numel())
    return pinned.copy_(source.view(-1), non_blocking=source.is_cuda).numpy()


def _host_twin(tensor: Tensor, size: int) -> Tensor:
    return torch.empty(size, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)


class Fence:
    """A point in the device's queue of work."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.Event() if device.type == "cuda" else None
        if self._event:
            self._event.record()

    def passed(self) -> bool:
        return not self._event or bool(self._event.query())

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()


class Staged:
    """Either the host writes it, or the device. On a CPU both see the same memory."""

    def __init__(self, size: int, dtype: torch.dtype, device: torch.device) -> None:
        self.tensor = torch.zeros(size, dtype=dtype, device=device)
        self._shared = self.tensor.numpy() if device.type == "cpu" else None
        self._written = b""

    def write(self, values: NDArray[Any]) -> None:
        if self._shared is not None:
            self._shared[: len(values)] = values
        elif (content := values.tobytes()) != self._written:  # most stay so from step to step
            upload(values, self.tensor)
            self._written = content

    def write_padded(self, values: NDArray[Any], size: int, fill: int) -> None:
        missing = size - len(values)
        self.write(np.append(values, np.full(missing, fill, values.dtype)) if missing else values)

    def read(self, count: int) -> NDArray[Any]:
        """As `download`."""
        if self._shared is None:
            return download(self.tensor[:count])
        return self._shared[:count].copy()
