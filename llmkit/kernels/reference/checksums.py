"""Checksums of cache entries and of weights."""

from collections.abc import Callable

import torch
from torch import Tensor

from llmkit.kernels.noise import CHECKSUM_FACTOR
from llmkit.kernels.operands import Entries

_LOW_32 = 2**32 - 1
_WORDS_AT_ONCE = 2**21


def add_checksums(
    entries: Entries, places: Tensor, fills: Tensor, out: Tensor, advance: Callable[[], None]
) -> None:
    words = entries.words
    parts, _, width = words.shape
    factors = (torch.arange(parts * width, device=words.device) * CHECKSUM_FACTOR + 1) & _LOW_32
    count = max(_WORDS_AT_ONCE // len(factors), 1)
    for some, ends, totals in zip(
        *(each.split(count) for each in (places, fills, out)), strict=True
    ):
        values = words.index_select(1, some).long() & _LOW_32
        values *= entries.positions < ends[:, None]
        totals += (values * factors.view(parts, 1, width)).sum(dim=(0, 2))
        advance()
