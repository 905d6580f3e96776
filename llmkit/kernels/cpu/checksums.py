"""Checksums of cache entries and of weights."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from llmkit.kernels.cpu.native import Call, IntPointer, LongPointer, kernel
from llmkit.kernels.cpu.vector import advance
from llmkit.kernels.noise import CHECKSUM_FACTOR
from llmkit.kernels.operands import Entries


class _AddChecksums(NamedTuple):
    words: IntPointer
    positions: IntPointer
    places: IntPointer
    fills: IntPointer
    out: LongPointer
    parts: int
    entries: int
    width: int


def add_checksums(entries: Entries, places: Tensor, fills: Tensor, out: Tensor) -> Call:
    words = entries.words
    arguments = _AddChecksums(words, entries.positions, places, fills, out, *words.shape)
    return _add_checksums.call(arguments, len(places))


@kernel(_AddChecksums)
def _add_checksums(call: Any, task: int, scratch: int) -> None:
    a = call[0]
    total, fill = np.uint64(a.out[task]), a.fills[task]
    for part in range(a.parts):
        words = advance(a.words, (part * a.entries + a.places[task]) * a.width)
        first = part * a.width * CHECKSUM_FACTOR + 1
        for i in range(a.width):
            factor = np.uint32(first + i * CHECKSUM_FACTOR)
            word = np.uint32(words[i] * (a.positions[i] < fill))
            total += np.uint64(word) * np.uint64(factor)
    a.out[task] = total
