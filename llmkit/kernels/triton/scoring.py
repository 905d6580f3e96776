"""Log probabilities, ranks and the likeliest alternatives. Each program handles one row."""

import triton.language as tl
from torch import Tensor

from llmkit.kernels.operands import Scores
from llmkit.kernels.triton.elementwise import row_options
from llmkit.kernels.triton.launch import Call, await_inputs, call, jit
from llmkit.kernels.triton.sampling import largest


def score(logits: Tensor, tokens: Tensor, out: Scores) -> Call:
    rows, vocab = logits.shape
    arguments = (logits, tokens, vocab, out.top_ids.shape[1])
    return call(_score, (rows,), *arguments, **vars(out), **row_options(vocab))


@jit
def _score(
    logits: tl.tensor,
    tokens: tl.tensor,
    vocab: tl.tensor,
    top_width: tl.tensor,
    logprobs: tl.tensor,
    ranks: tl.tensor,
    top_ids: tl.tensor,
    top_logprobs: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    values, token = logits + row * vocab, tl.load(tokens + row)
    own = tl.load(values + token)
    peak, index = largest(values, vocab, float("inf"), -1, BLOCK)
    total, ahead = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, vocab, BLOCK):
        i = start + tl.arange(0, BLOCK)
        value = tl.load(values + i, i < vocab, -float("inf"))
        total += tl.exp(value - peak)
        ahead += ((value > own) | ((value == own) & (i < token))).to(tl.int32)
    log_total = tl.log(tl.sum(total, 0))
    tl.store(logprobs + row, own - peak - log_total)
    tl.store(ranks + row, tl.sum(ahead, 0) + 1)

    best = peak
    for place in range(top_width):
        tl.store(top_ids + row * top_width + place, index)
        tl.store(top_logprobs + row * top_width + place, best - peak - log_total)
        best, index = largest(values, vocab, best, index, BLOCK)
