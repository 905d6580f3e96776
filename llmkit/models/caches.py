"""Allocates a rank's KV cache and recurrent states from its layers' cache specs."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from llmkit.checkpoint.cache_specs import (
    ONE_FULL_GROUP,
    CacheSpec,
    PagedSpec,
    RecurrentSpec,
    Windows,
    place_layers,
)
from llmkit.kernels.interface import Kernels
from llmkit.kernels.memory.host import lazy_zeros
from llmkit.kernels.memory.region import TensorSpec
from llmkit.kernels.operands import Entries, KVCache, States

Cache = KVCache | States
Allocator = Callable[[Sequence[TensorSpec], torch.device], list[Tensor]]


class CacheSizes(NamedTuple):
    """How many blocks the pool has, and how many states each recurrent layer has."""

    blocks: int
    block_size: int
    states: int
    windows: Windows = ONE_FULL_GROUP


def allocate_private(specs: Sequence[TensorSpec], device: torch.device) -> list[Tensor]:
    """Allocate tensors that end with this process."""
    if device.type == "cpu":
        return [lazy_zeros(*spec) for spec in specs]
    return [torch.empty(spec.shape, dtype=spec.dtype, device=device) for spec in specs]


class CacheTensors:
    """The caches of all of a rank's layers. Each kind is stacked, so one call covers all layers."""

    def __init__(
        self,
        kernels: Kernels,
        specs: Sequence[CacheSpec],
        sizes: CacheSizes,
        allocate: Allocator = allocate_private,
    ) -> None:
        places = place_layers(specs, sizes.windows)
        paged = {index: spec for index, spec in enumerate(specs) if isinstance(spec, PagedSpec)}
        recurrent = [spec for spec in specs if isinstance(spec, RecurrentSpec)]
        wanted, heads = list[TensorSpec](), next(iter(paged.values()), None)
        if heads:
            count = 1 + max(place.tensor for place in places.values())
            dtype = torch.uint8 if heads.fp8 else getattr(torch, heads.dtype)
            layout = (sizes.block_size, heads.kv_heads, heads.head_dim)
            shapes = kernels.cache_shapes(sizes.blocks, *layout)
            wanted += [TensorSpec((count, *shape), dtype) for shape in shapes]
        for shape in recurrent[0].all_shapes(kernels.chunks_recurrence) if recurrent else ():
            wanted.append(TensorSpec((len(recurrent), sizes.states, *shape), torch.float32))
        tensors = allocate(wanted, kernels.device) if wanted else []
        pages, states = (tensors[:2], tensors[2:]) if heads else ([], tensors)

        # All the memory, in the form that `Kernels.add_checksums` takes.
        self.blocks = _block_entries(kernels, pages, sizes) if pages else []
        self.states = [Entries.undivided(_words(each, 1, sizes.states)) for each in states]
        is_fp8 = bool(heads and heads.fp8)
        self.clipped = torch.zeros(1, dtype=torch.int32, device=kernels.device) if is_fp8 else None
        # One cache for each tensor of the pool. Layers of different cache groups share these.
        self.paged = [
            KVCache(keys, values, *layout, clipped=self.clipped)
            for keys, values in zip(*pages, strict=True)
        ]
        by_layer = (States(*parts) for parts in zip(*states, strict=True))
        self.layers: list[Cache] = [
            dataclasses.replace(self.paged[at.tensor], window=paged[index].window, group=at.group)
            if (at := places.get(index))
            else next(by_layer)
            for index in range(len(specs))
        ]


def _block_entries(kernels: Kernels, pages: Sequence[Tensor], sizes: CacheSizes) -> list[Entries]:
    dim, entries = 1 + kernels.cache_block_dim, []
    all_positions = kernels.cache_positions(sizes.block_size, pages[0].dtype)
    for stacked, positions in zip(pages, all_positions, strict=True):
        words = _words(stacked, dim, sizes.blocks)
        one_block = positions.expand(-1, *stacked.shape[dim + 1 :])
        by_word = one_block.reshape(words.shape[2], -1).amax(dim=1)
        entries.append(Entries(words, by_word.to(kernels.device, torch.int32)))
    return entries


def _words(stacked: Tensor, dim: int, entries: int) -> Tensor:
    """View a tensor whose dimension `dim` runs over `entries` as `[parts, entries, words]`."""
    octets = stacked.view(math.prod(stacked.shape[:dim]), entries, -1).view(torch.uint8)
    return octets.view(torch.int16 if octets.shape[-1] % 4 else torch.int32)
