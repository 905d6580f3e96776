"""Allocates a rank's KV cache in shared memory, where the next worker finds it."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from llmkit.engine.memory_store import StoreClient, StoreKey
from llmkit.kernels.memory import open_shared_region
from llmkit.kernels.memory.region import SharedRegion, SharingError, TensorSpec, split, total_bytes
from llmkit.models.caches import allocate_private


class KeptCache:
    """An `Allocator`. A rank's nth call gets the memory of its earlier workers' nth call.

    The content is not trusted: the host has each entry verified before it relies on it.
    """

    def __init__(
        self, store: StoreClient, owner: str, on_wait: Callable[[], None], *, may_replace: bool
    ) -> None:
        """Unless it `may_replace` memory that it cannot map, it raises SharingError."""
        self.missing = ""  # why some memory is new, if it is
        self.is_shared = True
        self._store, self._owner, self._on_wait = store, owner, on_wait
        self._calls, self._may_replace = itertools.count(), may_replace

    @property
    def exists(self) -> bool:
        """Whether an earlier worker has allocated the cache, so that it needs no more memory."""
        return self._store.has(self._key(0))

    def __call__(self, specs: Sequence[TensorSpec], device: torch.device) -> list[Tensor]:
        key, size = self._key(next(self._calls)), total_bytes(specs)
        try:
            region = self._map(key, size, device) or self._create(key, size, device)
        except SharingError as error:
            if not self._may_replace:
                raise
            self.missing, self.is_shared = str(error), False
        else:
            return split(region.memory, specs)
        self._store.drop(key)
        return allocate_private(specs, device)

    def _key(self, call: int) -> StoreKey:
        return StoreKey("cache", f"{self._owner} {call}")

    def _map(self, key: StoreKey, size: int, device: torch.device) -> SharedRegion | None:
        why = "the memory that held it is gone"
        while entry := self._store.claim(key, self._on_wait):
            try:
                if not entry.descriptors:
                    raise SharingError("the worker has reached its limit on open files")
                region = open_shared_region(device, size, entry.descriptors[0])
            except SharingError as error:
                if not self._may_replace:
                    raise
                why = str(error)
                self._store.drop(key, entry.generation)
            else:
                region.close_descriptor()
                return region
        if not self._may_replace:
            raise SharingError(why)
        self.missing = self.missing or why
        return None

    def _create(self, key: StoreKey, size: int, device: torch.device) -> SharedRegion:
        region = open_shared_region(device, size)
        if not self._store.put(key, b"", [region.descriptor]):
            self.missing, self.is_shared = "the server has reached its limit on open files", False
        region.close_descriptor()
        return region
