"""Log probabilities, ranks and the likeliest alternatives. Each task handles one row."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from llmkit.kernels.cpu.native import Call, FloatPointer, IntPointer, float32, helper, int64, kernel
from llmkit.kernels.cpu.vector import advance, exponentiate, floats_at, largest
from llmkit.kernels.operands import Scores


class _Score(NamedTuple):
    logits: FloatPointer
    tokens: IntPointer
    vocab: int
    width: int
    logprobs: FloatPointer
    ranks: IntPointer
    top_ids: IntPointer
    top_logprobs: FloatPointer


def score(logits: Tensor, tokens: Tensor, out: Scores) -> Call:
    rows, vocab = logits.shape
    return _score.call(
        _Score(logits, tokens, vocab, out.top_ids.shape[1], **vars(out)), rows, vocab
    )


@kernel(_Score)
def _score(call: Any, row: int, scratch: int) -> None:
    a = call[0]
    logits, token = advance(a.logits, row * a.vocab), a.tokens[row]
    peak = largest(logits, a.vocab)
    log_total = math.log(exponentiate(logits, floats_at(scratch), a.vocab, peak, float32(1)))
    own, rank = logits[token], 1
    for other in range(a.vocab):
        rank += (logits[other] > own) | ((logits[other] == own) & (other < token))
    a.logprobs[row], a.ranks[row] = own - peak - log_total, rank

    top = advance(a.top_ids, row * a.width)
    if a.width:
        _select(logits, a.vocab, top, a.width)
    for i in range(a.width):
        a.top_logprobs[row * a.width + i] = logits[top[i]] - peak - log_total


@helper
def _select(logits: Any, count: int, heap: Any, width: int) -> None:
    """Write the `width` likeliest ids to `heap`, in order, using a heap whose root is the worst."""
    for i in range(width):
        heap[i] = i
    for i in range(width // 2, -1, -1):
        _sift(logits, heap, i, width)
    for token in range(width, count):
        if logits[token] > logits[heap[0]]:
            heap[0] = token
            _sift(logits, heap, int64(0), width)
    for size in range(width - 1, 0, -1):
        heap[0], heap[size] = heap[size], heap[0]
        _sift(logits, heap, int64(0), size)


@helper
def _sift(logits: Any, heap: Any, parent: Any, size: int) -> None:
    while 2 * parent + 1 < size:
        child = 2 * parent + 1
        if child + 1 < size and _worse(logits, heap[child + 1], heap[child]):
            child += 1
        if not _worse(logits, heap[child], heap[parent]):
            return
        heap[parent], heap[child] = heap[child], heap[parent]
        parent = child


@helper
def _worse(logits: Any, one: int, other: int) -> Any:
    return logits[one] < logits[other] or (logits[one] == logits[other] and one > other)
