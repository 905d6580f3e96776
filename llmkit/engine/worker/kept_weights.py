"""A rank's weights, packed once into shared memory that every later worker maps read-only."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import msgspec
import numpy as np
import torch
import xxhash
from torch import Tensor

from llmkit.engine.memory_store import StoreClient, StoreEntry, StoreKey
from llmkit.engine.worker.staging import to_device
from llmkit.kernels.interface import Kernels
from llmkit.kernels.memory import open_shared_region
from llmkit.kernels.memory.arena import Arena
from llmkit.kernels.memory.region import SharedRegion, SharingError, TensorSpec, aligned
from llmkit.kernels.operands import Entries
from llmkit.models.loader.catalog import WeightCatalog

_CHECKSUM_BYTES = 2**16  # the piece of a region that one task reads


class DamagedWeightsError(Exception):
    """The weights have changed since they were loaded. The host knows this class by its name."""


class _Layout(msgspec.Struct):
    """The metadata of the store's entry."""

    sizes: list[int]  # of each region
    used: list[int]
    catalogs: bytes  # with each tensor as its region, offset, shape and type
    checksum: int = 0


class KeptWeights:
    """The weights of a rank's model and draft model, in memory that the store keeps."""

    def __init__(self, store: StoreClient, key: StoreKey, kernels: Kernels) -> None:
        self.missing = "the memory that held them is gone"  # why they were loaded, if they were
        self.is_shared = False
        self._store, self._key, self._kernels = store, key, kernels
        self._regions: Sequence[SharedRegion] = ()
        self._layout, self.generation = _Layout([], [], b""), 0

    def map(self, *, may_replace: bool) -> list[WeightCatalog] | None:
        """Return the kept weights, or None if the caller `may_replace` them and must `pack`."""
        while entry := self._store.claim(self._key, self._kernels.board.advance):
            try:
                self._map(entry)
            except SharingError as error:
                if not may_replace:
                    raise
                self.missing = str(error)
                self._store.drop(self._key, entry.generation)
            else:
                self.missing, self.is_shared = "", True
                self.verify()  # this also maps every page, which the first step would wait for
                return self._catalogs()
        if not may_replace:
            raise SharingError(self.missing)
        return None

    def pack(
        self, load: Callable[[], list[WeightCatalog]], expected_bytes: int
    ) -> list[WeightCatalog]:
        """Run `load` so that it writes to shared memory, or to private memory if there is none."""
        kernels, private = self._kernels, self._kernels.arena
        room = expected_bytes + expected_bytes // 256 + 2**22  # for norms, biases and padding
        arena = Arena(functools.partial(open_shared_region, kernels.device), room)
        regions = cast(list[SharedRegion], arena.regions)
        try:
            kernels.arena = arena
            encoded = msgspec.msgpack.encode(load(), enc_hook=functools.partial(_place, arena))
            self._publish(arena, regions, encoded)
            return self._catalogs()
        except SharingError as error:
            self.missing = str(error)
        finally:
            kernels.arena = private
            for region in regions:
                region.close_descriptor()
        regions.clear()
        self._store.drop(self._key)
        return load()

    def verify(self) -> None:
        """Raise DamagedWeightsError if any bit has changed. The next worker then loads them."""
        if self._checksum() != self._layout.checksum:
            self._store.drop(self._key, self.generation)
            raise DamagedWeightsError(
                f"The weights in the memory of {self._kernels.device} have changed since they "
                "were loaded, although no worker can write to them. Check that device."
            )

    @contextlib.contextmanager
    def unprotected(self) -> Iterator[None]:
        """Allow writes, for fault injection."""
        for region in self._regions:
            region.make_writable()
        yield
        for region in self._regions:
            region.make_read_only()

    def _map(self, entry: StoreEntry) -> None:
        layout, regions = msgspec.msgpack.decode(entry.metadata, type=_Layout), []
        unopened = list(entry.descriptors)
        try:
            if len(unopened) != len(layout.sizes):
                raise SharingError("the worker has reached its limit on open files")
            for size, used in zip(layout.sizes, layout.used, strict=True):
                regions.append(open_shared_region(self._kernels.device, size, unopened.pop(0)))
                regions[-1].close_descriptor()
                regions[-1].make_read_only()
                regions[-1].use_up_to(used)
        finally:
            for descriptor in unopened:  # each would keep its memory in use
                os.close(descriptor)
        self._regions, self._layout, self.generation = regions, layout, entry.generation

    def _publish(self, arena: Arena, regions: Sequence[SharedRegion], catalogs: bytes) -> None:
        arena.trim()
        for region in regions:
            region.make_read_only()
        self._regions = regions
        self._layout = _Layout([len(region.memory) for region in regions], arena.used, catalogs)
        self._layout.checksum = self._checksum()
        descriptors = [region.descriptor for region in regions]
        metadata = msgspec.msgpack.encode(self._layout)
        self.generation = self._store.put(self._key, metadata, descriptors)
        self.is_shared = bool(self.generation)
        if not self.is_shared:
            self.missing = "the server has reached its limit on open files"

    def _catalogs(self) -> list[WeightCatalog]:
        def view(_: type, place: tuple[int, int, list[int], str]) -> Tensor:
            region, offset, shape, dtype = place
            spec = TensorSpec(tuple(shape), getattr(torch, dtype))
            return spec.view(self._regions[region].memory, offset)

        encoded = self._layout.catalogs
        return msgspec.msgpack.decode(encoded, type=list[WeightCatalog], dec_hook=view)

    def _checksum(self) -> int:
        if not self._regions:
            return 0
        digest, device = xxhash.xxh3_64(), self._kernels.device
        for region, used in zip(self._regions, self._layout.used, strict=True):
            words = region.memory[: aligned(used, _CHECKSUM_BYTES)].view(torch.int32)
            pieces = Entries.undivided(words.view(1, -1, _CHECKSUM_BYTES // 4))
            places = to_device(np.arange(count := pieces.words.shape[1]), device)
            sums = torch.zeros(count, dtype=torch.int64, device=device)
            self._kernels.add_checksums(pieces, places, torch.ones_like(places), sums)
            digest.update(sums.cpu().numpy().tobytes())
        return digest.intdigest()


def _place(arena: Arena, tensor: Tensor) -> tuple[int, int, tuple[int, ...], str]:
    """Locate a tensor in the arena. A small one, such as a bias, is copied there first."""
    if tensor.numel() and not (tensor.is_contiguous() and arena.locate(tensor)):
        tensor = arena.take(tuple(tensor.shape), tensor.dtype).copy_(tensor)
    region, offset = arena.locate(tensor) or (0, 0)
    return region, offset, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")
