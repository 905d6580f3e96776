"""Checksums of cache entries and of weights."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from llmkit.kernels.cpu.native import Call, IntPointer, LongPointer, kernel
from llmkit.kernels.cpu.vector import advance
from llmkit.kernels.noise import CHECKSUM_FACTOR


class _AddChecksums(NamedTuple):
    words: IntPointer
    places: IntPointer
    out: LongPointer
    parts: int
    entries: int
    width: int


def add_checksums(words: Tensor, places: Tensor, out: Tensor) -> Call:
    return _add_checksums.call(_AddChecksums(words, places, out, *words.shape), len(places))


@kernel(_AddChecksums)
def _add_checksums(call: Any, task: int, scratch: int) -> None:
    a = call[0]
    total = np.uint64(a.out[task])
    for part in range(a.parts):
        words = advance(a.words, (part * a.entries + a.places[task]) * a.width)
        first = part * a.width * CHECKSUM_FACTOR + 1
        for i in range(a.width):
            factor = np.uint32(first + i * CHECKSUM_FACTOR)
            total += np.uint64(np.uint32(words[i])) * np.uint64(factor)
    a.out[task] = total
