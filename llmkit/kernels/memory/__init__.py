"""Allocates the weights and the KV cache, in memory that is private or that processes can share."""

import torch

from llmkit.kernels.memory.host import SharedHostRegion
from llmkit.kernels.memory.region import SharedRegion, SharingError


def open_shared_region(
    device: torch.device, size: int, descriptor: int | None = None
) -> SharedRegion:
    """Allocate `size` bytes or more, or map the region that `descriptor` refers to.

    The region takes over the descriptor. Raises SharingError.
    """
    if device.type == "cpu":
        return SharedHostRegion(size, descriptor)
    if device.type != "cuda" or torch.version.hip:
        raise SharingError(f"llmkit cannot share the memory of {device}")
    try:
        from llmkit.kernels.memory.cuda import SharedCudaRegion
    except ImportError as error:
        raise SharingError(f"{error}. Run: pip install cuda-bindings") from error
    return SharedCudaRegion(device, size, descriptor)
