"""Allocates a rank's KV cache and recurrent states from its layers' cache specs."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from llmkit.checkpoint.cache_specs import (
    ONE_FULL_GROUP,
    CacheSpec,
    LayerPlace,
    PagedSpec,
    RecurrentSpec,
    Windows,
    has_mixed_heads,
    paged_specs,
    place_layers,
)
from llmkit.kernels.interface import Kernels
from llmkit.kernels.memory.host import lazy_zeros
from llmkit.kernels.memory.region import TensorSpec
from llmkit.kernels.operands import Entries, KVCache, States

Cache = KVCache | States
Allocator = Callable[[Sequence[TensorSpec], torch.device], list[Tensor]]

_ALIGNMENT = 16  # elements, so that a GPU can load whole vectors


class CacheSizes(NamedTuple):
    """How many blocks the pool has, and how many states each recurrent layer has."""

    blocks: int
    block_size: int
    states: int
    windows: Windows = ONE_FULL_GROUP
    rollback: int = 0  # how many of a step's last positions the next step may compute again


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
        places, paged = place_layers(specs, sizes.windows), paged_specs(specs)
        layout: _PoolLayout = (_PackedPool if has_mixed_heads(specs) else _StackedPool)(
            kernels, sizes, {places[index]: spec for index, spec in paged.items()}
        )
        wanted = [*layout.tensors]
        recurrent = [spec for spec in specs if isinstance(spec, RecurrentSpec)]
        shapes = recurrent[0].shapes(kernels.chunks_recurrence, sizes.rollback) if recurrent else {}
        for shape in shapes.values():
            wanted.append(TensorSpec((len(recurrent), sizes.states, *shape), torch.float32))
        tensors = allocate(wanted, kernels.device) if wanted else []
        pool, states = tensors[: len(layout.tensors)], tensors[len(layout.tensors) :]

        # All the memory, in the form that `Kernels.add_checksums` takes.
        self.blocks = layout.entries(pool)
        self.states = [Entries.undivided(_words(each, 1, sizes.states)) for each in states]
        self.block_views = layout.block_views(pool)  # all of the pool; the first index is the block
        is_fp8 = any(spec.fp8 for spec in paged.values())
        self.clipped = torch.zeros(1, dtype=torch.int32, device=kernels.device) if is_fp8 else None

        def kv_cache(spec: PagedSpec, place: LayerPlace) -> KVCache:
            stored = layout.of_layer(pool, place)
            return KVCache(
                keys=stored[0],
                values=stored[-1],
                block_size=sizes.block_size,
                kv_heads=spec.kv_heads,
                head_dim=spec.head_dim,
                window=spec.window,
                group=place.group,
                clipped=self.clipped,
                latent_dim=spec.latent_dim,
                is_shared=spec.is_shared,
            )

        by_layer = (
            States(**dict(zip(shapes, each, strict=True))) for each in zip(*states, strict=True)
        )
        self.layers: list[Cache] = [
            kv_cache(paged[index], places[index]) if index in paged else next(by_layer)
            for index in range(len(specs))
        ]


class _PoolLayout(Protocol):
    """How the layers of all cache groups share the memory of the pool's blocks."""

    tensors: list[TensorSpec]  # the methods take these, allocated

    def of_layer(self, pool: Sequence[Tensor], place: LayerPlace) -> list[Tensor]:
        """A layer's keys and values, or its latents."""

    def entries(self, pool: Sequence[Tensor]) -> list[Entries]: ...

    def block_views(self, pool: Sequence[Tensor]) -> list[Tensor]: ...


class _StackedPool:
    """For layers that have the same heads. The nth layer of every group uses the same tensors."""

    def __init__(
        self, kernels: Kernels, sizes: CacheSizes, layers: Mapping[LayerPlace, PagedSpec]
    ) -> None:
        self._kernels, self._sizes, self.tensors = kernels, sizes, []
        if spec := next(iter(layers.values()), None):
            count = 1 + max(place.order for place in layers)
            shapes = _stored_shapes(kernels, spec, sizes.blocks, sizes.block_size)
            self.tensors = [TensorSpec((count, *shape), _dtype(spec)) for shape in shapes]

    def of_layer(self, pool: Sequence[Tensor], place: LayerPlace) -> list[Tensor]:
        return [stacked[place.order] for stacked in pool]

    def entries(self, pool: Sequence[Tensor]) -> list[Entries]:
        kernels, sizes, entries = self._kernels, self._sizes, []
        dim = 1 + kernels.cache_block_dim
        for index, stacked in enumerate(pool, -len(pool)):  # a latent has the layout of values
            positions = kernels.cache_positions(sizes.block_size, stacked.dtype)[index]
            words = _words(stacked, dim, sizes.blocks)
            by_word = positions.expand(stacked.shape[dim + 1 :]).reshape(words.shape[2], -1)
            entries.append(Entries(words, by_word.amax(dim=1).to(kernels.device, torch.int32)))
        return entries

    def block_views(self, pool: Sequence[Tensor]) -> list[Tensor]:
        dim = self._kernels.cache_block_dim
        return [each.movedim(dim, 0) for layer in zip(*pool, strict=True) for each in layer]


class _PackedPool:
    """For layers that differ in their heads. Within a block, a group's layers lie end to end.

    Which position a byte belongs to then depends on the group, so only whole blocks have checksums.
    """

    def __init__(
        self, kernels: Kernels, sizes: CacheSizes, layers: Mapping[LayerPlace, PagedSpec]
    ) -> None:
        self._block_dim, used = kernels.cache_block_dim, Counter[int]()
        self._parts: dict[LayerPlace, list[tuple[int, tuple[int, ...]]]] = {}
        for place, spec in layers.items():
            for shape in _stored_shapes(kernels, spec, 1, sizes.block_size):
                self._parts.setdefault(place, []).append((used[place.group], shape))
                used[place.group] += -(-math.prod(shape) // _ALIGNMENT) * _ALIGNMENT
        self.tensors = [TensorSpec((sizes.blocks, max(used.values())), _dtype(spec))]

    def of_layer(self, pool: Sequence[Tensor], place: LayerPlace) -> list[Tensor]:
        dim, views = self._block_dim, []
        for start, shape in self._parts[place]:
            own = pool[0].narrow(1, start, math.prod(shape))
            views.append(torch.unflatten(own, 1, shape[:dim] + shape[dim + 1 :]).movedim(0, dim))
        return views

    def entries(self, pool: Sequence[Tensor]) -> list[Entries]:
        return [Entries.undivided(_words(pool[0], 0, len(pool[0])))]

    def block_views(self, pool: Sequence[Tensor]) -> list[Tensor]:
        return list(pool)


def _stored_shapes(
    kernels: Kernels, spec: PagedSpec, blocks: int, block_size: int
) -> list[tuple[int, ...]]:
    shapes = kernels.cache_shapes(blocks, block_size, spec.kv_heads, spec.head_dim)
    return shapes[1:] if spec.latent_dim else shapes


def _dtype(spec: PagedSpec) -> torch.dtype:
    return torch.uint8 if spec.fp8 else getattr(torch, spec.dtype)


def _words(stacked: Tensor, dim: int, entries: int) -> Tensor:
    """View a tensor whose dimension `dim` runs over `entries` as `[parts, entries, words]`."""
    octets = stacked.view(math.prod(stacked.shape[:dim]), entries, -1).view(torch.uint8)
    return octets.view(torch.int16 if octets.shape[-1] % 4 else torch.int32)
