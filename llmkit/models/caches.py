"""Allocates a rank's KV cache and recurrent states from its layers' cache specs."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch

from llmkit.checkpoint.cache_specs import (
    ONE_FULL_GROUP,
    CacheSpec,
    RecurrentSpec,
    Windows,
    place_layers,
)
from llmkit.kernels.interface import Kernels, KVCache, States

Cache = KVCache | States


class CacheSizes(NamedTuple):
    """How many blocks the pool has, and how many states each recurrent layer has."""

    blocks: int
    block_size: int
    states: int
    windows: Windows = ONE_FULL_GROUP


def new_caches(kernels: Kernels, specs: Sequence[CacheSpec], sizes: CacheSizes) -> list[Cache]:
    """Return each layer's cache. Layers of different cache groups share their tensors."""
    places = place_layers(specs, sizes.windows)
    tensors: dict[int, KVCache] = {}
    caches: list[Cache] = []
    for index, spec in enumerate(specs):
        if isinstance(spec, RecurrentSpec):
            parts = [
                torch.empty((sizes.states, *shape), dtype=torch.float32, device=kernels.device)
                for shape in spec.shapes
            ]
            caches.append(States(*parts))
            continue
        group, tensor = places[index]
        if tensor not in tensors:
            shape = (sizes.blocks, sizes.block_size, spec.kv_heads, spec.head_dim)
            tensors[tensor] = kernels.new_cache(*shape, getattr(torch, spec.dtype))
        caches.append(dataclasses.replace(tensors[tensor], window=spec.window, group=group))
    return caches


def distinct_tensors(caches: Sequence[Cache]) -> list[KVCache]:
    """Return one layer's cache for each tensor of the pool."""
    return list({id(c.keys): c for c in caches if isinstance(c, KVCache)}.values())
