"""Checks of `add_checksums` for every back end. Tensors are made on torch's default device."""

import torch

from llmkit.kernels.noise import CHECKSUM_FACTOR
from llmkit.kernels.operands import Batch, Entries
from llmkit.models.caches import CacheSizes, CacheTensors
from tests.support.kernels import ints, paged_spec


def checksums(kernels, all_entries, places, fills):
    out = torch.zeros(len(places), dtype=torch.int64)
    for entries in all_entries:
        kernels.add_checksums(entries, ints(places), ints(fills), out)
    return [value % 2**64 for value in out.tolist()]


def check_against_the_formula(kernels, dtype, shape):
    limits = torch.iinfo(dtype)
    words = torch.randint(limits.min, limits.max, shape, dtype=dtype)

    def formula(place):
        values = enumerate(words[:, place].flatten().tolist())
        return sum(w % 2**32 * ((n * CHECKSUM_FACTOR + 1) % 2**32) for n, w in values)

    twice = [Entries.undivided(words)] * 2
    wanted = [2 * formula(place) % 2**64 for place in (3, 0, 3)]
    assert checksums(kernels, twice, [3, 0, 3], [1, 1, 1]) == wanted


def check_partial_blocks(kernels, dtype, head_dim, block_size):
    """Writing a position must change the checksums that include it, and no others."""
    spec = paged_spec(2, head_dim, dtype)
    cache = CacheTensors(kernels, [spec] * 2, CacheSizes(3, block_size, 0))
    for entries in cache.blocks:
        entries.words.zero_()
    fills = list(range(4, block_size + 1, 4))
    places = [0, 2] + [1] * len(fills)
    fills = [block_size] * 2 + fills
    rope, before = torch.ones(block_size, head_dim), [[0] * len(fills)] * 2
    for position in {0, 3, 4, 9, block_size - 5, block_size - 1}:
        history = torch.empty(1, block_size + 1, dtype=torch.int32)
        batch = Batch(ints([0]), ints([position]), ints([0]), ints([1]), history, ints([0, 1]))
        qkv = torch.randn(1, 6 * head_dim).to(kernels.activation_dtype)
        kernels.rope_and_cache(qkv, rope, batch, cache.layers[position % 2], None)
        after = [checksums(kernels, [each], places, fills) for each in cache.blocks]
        for old, new in zip(before, after, strict=True):  # the keys, and the values
            changed = [a != b for a, b in zip(old, new, strict=True)]
            assert changed == [False, False] + [position < fill for fill in fills[2:]]
        before = after
